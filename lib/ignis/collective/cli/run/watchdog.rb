# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Run
        # If the launcher is killed, the kernel kills the ranks but not their children, which do the work when a rank is
        # a shell script. So a small shell waits for the launcher's end, and kills the groups that it is to watch.
        class Watchdog
          SCRIPT = <<~SH
            trap '' HUP INT QUIT TERM USR1 USR2
            groups=
            while read -r group action; do groups="$groups $group"; eval "action_$group=$action"; done
            for group in $groups; do eval "[ \\$action_$group = watch ]" && kill -s KILL -- "-$group"; done
          SH

          def initialize
            reader, @pipe = IO.pipe
            @pid = spawn("/bin/sh", "-c", SCRIPT, in: reader, %i[out err] => File::NULL, pgroup: true)
          rescue Errno::ENOENT
            # A container may have no shell.
            @pid = nil
          ensure
            reader&.close
          end

          def watch(group) = tell(group, "watch")
          def forget(group) = tell(group, "forget")

          # The shell is killed first, so that it does not take the end of its input for the launcher's death.
          def close
            Process.wait(@pid) if @pid && Process.kill("KILL", @pid)
          ensure
            @pipe.close
          end

          private

          # A line this short is written whole or not at all, and the pipe holds those of the largest job.
          def tell(group, action)
            @pipe.write_nonblock("#{group} #{action}\n", exception: false)
          rescue Errno::EPIPE
            nil
          end
        end
      end
    end
  end
end

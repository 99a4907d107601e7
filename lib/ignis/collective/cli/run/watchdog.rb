# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Run
        # If the launcher is killed, the kernel kills the ranks but not their children, which do the work when a rank is
        # a shell script. So a small shell waits for the launcher's end, and kills the groups that it was last told of.
        class Watchdog
          SCRIPT = <<~SH
            trap '' HUP INT QUIT TERM USR1 USR2
            while read -r line; do groups=$line; done
            for group in $groups; do kill -s KILL -- "-$group"; done
          SH

          def initialize
            @groups = []
            reader, @pipe = IO.pipe
            @pid = spawn("/bin/sh", "-c", SCRIPT, in: reader, %i[out err] => File::NULL, pgroup: true)
          rescue Errno::ENOENT
            # A container may have no shell.
            @pid = nil
          ensure
            reader&.close
          end

          def watch(groups)
            @pipe.write_nonblock("#{groups.join(" ")}\n", exception: false) unless groups == @groups
            @groups = groups
          rescue Errno::EPIPE
            nil
          end

          def close
            watch([])
            @pipe.close
            return unless @pid

            Process.kill("KILL", @pid)
            Process.wait(@pid)
          end
        end
      end
    end
  end
end

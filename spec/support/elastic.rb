# frozen_string_literal: true

# For specs of jobs that processes join. It needs "with launchers" too.
RSpec.shared_context "with elastic scripts" do
  # Each line that a rank prints for a change is "pid PID rank RANK of SIZE", with the RANK that it was started with.
  def elastic_script(source = "work") = script(<<~'RUBY' + source)
    def joining? = ENV.key?("IGNIS_JOIN")
    def marked?(name) = File.exist?(File.join(__dir__, name))

    # Shrinks and grows until the job is marked "done", and then prints the sum of ones.
    def work(grows: true)
      shown = nil
      loop do
        puts "pid #{$$} rank #{rank} of #{(shown = comm).size}" unless shown.equal?(comm)
        done, sum = comm.all_reduce([marked?("done") ? 1 : 0, 1].pack("l*"), dtype: :int32).unpack("l*")
        return puts("sum #{sum}") if done.positive?

        $comm = comm.grow if comm.waiting.positive? && grows
        sleep 0.02
      rescue Ignis::Collective::PeerLostError
        $comm = comm.shrink
      end
    end
  RUBY

  def await_output(job, pattern, count = 1)
    eventually { job.output.scan(pattern).size >= count }
    job.output.scan(pattern)
  rescue Timeout::Error
    raise "#{pattern.inspect} has not come #{count} times in:\n#{job.output}"
  end

  # The pid of the +nth+ process that has been that rank in a job of +size+.
  def pid_of(job, rank, size:, nth: 1)
    pids = -> { job.output.scan(/pid (\d+) rank #{rank} of #{size}$/).flatten.uniq }
    await_output(job, /rank #{rank} of #{size}$/)
    eventually { pids.call.size >= nth }
    pids.call[nth - 1].to_i
  end

  # What the launcher has said itself.
  def remarks(job) = job.lines.grep(/\Aignis-collective: /).map { _1.delete_prefix("ignis-collective: ") }
  def ending(job) = job.result.then { |output, status| [output.scan(/sum (\d+)$/).flatten.map(&:to_i), status] }
end

# frozen_string_literal: true

RSpec.describe "Processes in sandboxes" do
  it "start every communicator clean where holes cannot be punched" do
    refusing = %w[strace -f --seccomp-bpf -qq -o /dev/null -e trace=fallocate -e inject=fallocate:error=EOPNOTSUPP]
    skip "needs strace" unless system(*refusing, "true", err: File::NULL)

    crew = crew_of(2, prefixes: [refusing] * 2)
    expect(crew.run(<<~RUBY)).to all(eq([[0, 2, 4, [0]]] * 4))
      Array.new(4) do
        @comm = open_communicator(timeout: 5)
        C::Buffer.zeros(1 << 22).fill(9).free
        C.release_memory
        [*Array.new(3) { comm.all_reduce_value(_1) }, distinct(C::Buffer.zeros(1 << 22))].tap { comm.destroy! }
      end
    RUBY
  end

  it "work together from rootless containers of two users", :hosts do
    containers = %w[54320 54321].map { %W[setpriv --reuid #{_1} --regid #{_1} --clear-groups unshare -Ur] }
    files = [Crew::MAIN, *ENV.fetch("IGNIS_UCX", nil)]
    can_run = system(*containers.first, RbConfig.ruby, "-e", "ARGV.each { File.open(_1) }", *files, err: File::NULL)
    skip "needs root, user namespaces, and a Ruby and a UCX that other users can read" unless can_run

    expect(crew_of(2, env: { "IGNIS_TOKEN" => "secret" }, prefixes: containers).run("roll_call")).to eq([3, 3])
  end
end

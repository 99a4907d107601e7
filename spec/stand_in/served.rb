# frozen_string_literal: true

# Run by spec/stand_in_spec.rb.
RSpec.describe "What reaches the driver and UCX with four GPUs served", mode: Helpers::SERVED_MODES.first do
  let(:crew) { standing_crew(4) }

  it "is one launch a process for a call on a stream, no copy, and transfers of GPU memory" do
    call = "comm.all_reduce(@tensors.pop, stream: @stream); @stream.synchronize; nil"
    crew.run("@stream, @tensors = C::Stream.new(device: comm.device), Array.new(2) { foreign([1] * 200_000) }; #{call}")
    work = StandIn.logged { crew.run(call) }.filter_map { _1[/\Alaunch kernel=(\w+)/, 1] || _1[/\A(copy|adapter)/] }
    expect(work.tally).to match("served" => 4, "adapter" => be_positive)
  end
end

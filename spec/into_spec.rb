# frozen_string_literal: true

RSpec.describe "A call out of place", mode: Helpers::MODES.first do
  let(:comm) { communicator(2) }
  let(:tensors) { comm.buffers([[1, 2], [10, 20]]) }

  def packed(*numbers) = numbers.pack("f*")

  it "reads frozen Strings, and takes a String as its own output" do
    inputs = [packed(1, 2), packed(10, 20)]
    expect(comm.all_reduce(inputs.map { _1.dup.freeze }, into: [packed(0, 0), packed(0, 0)])).to all(eq(packed(11, 22)))
    expect(comm.all_reduce(inputs, into: inputs)).to all(eq(packed(11, 22)))
  end

  it "may read one tensor for every rank" do
    expect(values(comm.all_reduce([tensors.first] * 2, into: comm.buffers([[0, 0]] * 2), scale: 0.5))).to all(eq([1, 2]))
  end

  it "gives a lone rank a copy" do
    lone = communicator(1)
    copies = %i[all_reduce reduce broadcast].map { lone.public_send(_1, tensors.first, into: C::Buffer.zeros(2)) }
    expect(values(copies)).to all(eq([1, 2]))
  end

  context "with bad input", :bad_input do
    {
      "an output of another size" => [-> { comm.all_reduce(tensors, into: comm.buffers([[0], [0]])) }, /Unequal sizes.*output/],
      "a root's output of another size" => [-> { comm.reduce(tensors, into: C::Buffer.zeros(3)) }, /Unequal sizes.*output/],
      "an output of another dtype" => [-> { comm.broadcast(tensors[0], into: comm.buffers([[0, 0]] * 2, dtype: :int32)) }, /Unequal dtypes/],
      "too few outputs" => [-> { comm.all_reduce(tensors, into: tensors.first(1)) }, /Expected 2 tensors, got 1/],
      "another rank's input as an output" => [-> { comm.all_reduce(tensors, into: tensors.reverse) }, /overlaps another/],
      "another rank's input as the root's output" => [-> { comm.reduce(tensors, into: tensors.last) }, /overlaps another/],
      "one output for two ranks" => [-> { comm.all_reduce(tensors, into: [C::Buffer.zeros(2)] * 2) }, /overlaps another/],
      "both recv and into:" => [-> { comm.all_to_all([tensors] * 2, [tensors] * 2, into: [tensors] * 2) }, /recv or as into:/]
    }.each do |what, (call, message)|
      it "refuses #{what}, and changes nothing" do
        expect { instance_exec(&call) }.to raise_error(ArgumentError, message)
        expect(values(tensors)).to eq([[1, 2], [10, 20]])
      end
    end

    it "refuses tensors that overlap, also after calls of their shape whose tensors did not" do
      whole = C::Buffer.from([1, 2, 3, 4])
      3.times { comm.all_reduce(comm.buffers([[1, 2], [3, 4]])) }
      expect { comm.all_reduce([whole.slice(0, 2), whole.slice(1, 2)]) }.to raise_error(ArgumentError, /overlaps another/)
      expect(values(comm.all_reduce([whole.slice(0, 2), whole.slice(2, 2)]))).to all(eq([4, 6]))
    end
  end
end

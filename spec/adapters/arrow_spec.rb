# frozen_string_literal: true

RSpec.describe "Arrow arrays", needs: :arrow do
  let(:comm) { communicator(2) }

  it "reads them, also a slice, and never writes them", :bad_input do
    arrays = [Arrow::Int32Array.new([1, 2]), Arrow::Int32Array.new([0, 10, 20, 30]).slice(1, 2)]
    expect(values(comm.reduce_scatter(arrays))).to eq([[11], [22]])
    expect(values(comm.broadcast(Arrow::DoubleArray.new([0.1])))).to all(eq([0.1]))
    expect { comm.all_reduce(arrays) }.to raise_error(FrozenError, /read-only/)
  end

  it "reads a table's column, if that is in one piece", :bad_input do
    expect(C::Buffer.wrap(Arrow::Table.new(a: Arrow::FloatArray.new([1, 2]))[:a]).to_a).to eq([1, 2])
    chunked = Arrow::ChunkedArray.new([Arrow::FloatArray.new([1]), Arrow::FloatArray.new([2])])
    expect { C::Buffer.wrap(chunked) }.to raise_error(ArgumentError, /2 chunks. Pass chunked_array.pack/)
    expect(C::Buffer.wrap(chunked.pack).to_a).to eq([1, 2])
  end

  it "refuses nulls, packed bits and text", :bad_input do
    expect { C::Buffer.wrap(Arrow::FloatArray.new([1, nil])) }.to raise_error(ArgumentError, /1 nulls/)
    [Arrow::BooleanArray.new([true] * 32), Arrow::StringArray.new(["four"])].each do |array|
      expect { C::Buffer.wrap(array) }.to raise_error(ArgumentError, /no dtype/)
    end
  end
end

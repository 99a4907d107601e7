# frozen_string_literal: true

RSpec.describe "Numo arrays", needs: :numo do
  let(:comm) { communicator(2) }
  let(:kind) { Numo::SFloat }
  let(:maker) { 'require "numo/narray"; def make(rows) = Numo::SFloat.cast(rows)' }
  let(:freeing) { "free" }

  def tensor(rows, _device) = Numo::SFloat.cast(rows)

  include_examples "a library's tensors"

  it "reduces every class that has a dtype as Numo adds it" do
    %i[DFloat SFloat Int64 Int32 Int16 Int8 UInt64 UInt32 UInt16 UInt8 DComplex SComplex].map { Numo.const_get(_1) }.each do |type|
      arrays = [type.new(3, 5).seq(100), type.new(3, 5).seq(-90, 7)].map { _1 * (type.name.end_with?("Complex") ? 1 + 2i : 1) }
      sum = arrays.inject(:+)
      expect(comm.all_gather(comm.all_reduce(arrays)).flatten).to all(be_a(type).and(eq(sum)))
    end
  end

  it "takes arrays with no elements and with no dimensions" do
    expect(comm.all_gather([Numo::SFloat.new(0, 3), Numo::SFloat.cast(2).view]).last.map(&:shape)).to eq([[0, 3], []])
    expect(comm.all_reduce([Numo::DFloat.cast(2), Numo::DFloat.cast(3)]).map(&:to_f)).to eq([5, 5])
  end

  it "fills an array that is new, but does not read one", :bad_input do
    expect(values(comm.broadcast!([Numo::Int32[1, 2], Numo::Int32.new(2)]))).to all(eq([1, 2]))
    [Numo::Int32.new(2), Numo::Int32[1, 2].free, Numo::Int32[1, 2, 3].then { |whole| whole[1..2].tap { whole.free } }].each do |array|
      expect { comm.all_reduce([Numo::Int32[1, 2], array]) }.to raise_error(ArgumentError, /new or freed/)
    end
  end

  it "leaves alone a frozen String whose bytes an array has borrowed" do
    binary = ([1] * 1000).pack("f*").freeze
    arrays = Array.new(2) { Numo::SFloat.new(1000).tap { _1.store_binary(binary) } }
    expect([comm.all_reduce(arrays).last.to_a.uniq, binary.unpack("f*").uniq]).to eq([[2], [1]])
  end

  it "refuses what it cannot take, each with a cure that works", :bad_input do
    { Numo::SFloat[1, 2].swap_byte => /byte-swapped/, Numo::Bit[1, 0] => /no dtype/, Numo::RObject[1, 2] => /no dtype/,
      Numo::SFloat[1, 2].reverse => /not contiguous/, Numo::SFloat[1, 2, 3][[0, 2]] => /not contiguous/ }.each do |array, message|
      expect { C::Buffer.wrap(array) }.to raise_error(ArgumentError, message) do |error|
        expect(C::Buffer.wrap(array.instance_eval(error.message[/Pass array\.(\S+),/, 1])).size).to eq(2)
      end
    end
    expect { C::Buffer.wrap(Numo::SFloat[1, 2, 3][[2]]) }.to raise_error(ArgumentError, /not contiguous/)
    expect { C::Buffer.wrap(Numo::SFloat[1, 2].freeze[0..0]).fill(0) }.to raise_error(FrozenError, /a view of one/)
  end

  it "says that it is on the wrong device for a GPU", :bad_input, gpus: 1 do
    C::Communicator.open(gpu_ids: [0, 0]) do |gpus|
      expect { gpus.all_gather([Numo::SFloat[1], Numo::SFloat[2]]) }.to raise_error(ArgumentError, /is on the host.*GPU 0/)
    end
  end
end

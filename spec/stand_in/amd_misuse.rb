# frozen_string_literal: true

require "rubygems/package"
require "zlib"

# Run by spec/stand_in_spec.rb on the machine mi210, where xGMI joins GPUs 0 and 1, and only PCIe 0 and 2.
RSpec.describe "The stand-in's checks of HIP" do
  let(:runtime) { Fiddle.dlopen("libamdhip64.so.6") }

  # Returns the status. Every argument is a word or a pointer.
  def call(name, *arguments) = Fiddle::Function.new(runtime[name.to_s], [Fiddle::TYPE_VOIDP] * arguments.size, Fiddle::TYPE_INT).call(*arguments)

  def fetch(name, *arguments)
    result = "\0".b * 8
    call(name, result, *arguments).zero? ? result.unpack1("Q") : raise("#{name} failed")
  end

  # A fault in a kernel is for good, so each is made in a process of its own.
  def violations(&) = StandIn.logged { in_child(&) }.grep(/\Aviolation/)

  def code_object(target)
    File.open(File.join(ROOT, "kernels/hip.tar"), "rb") do |file|
      Gem::Package::TarReader.new(file).seek("direct_Bytes_#{target}.co.gz") { return Zlib.gunzip(_1.read) }
    end
  end

  def function(tick: 40)
    loaded = fetch(:hipModuleLoadData, code_object("gfx90a"))
    call(:hipMemcpyHtoD, fetch(:hipModuleGetGlobal, "\0".b * 8, loaded, "nanoseconds_a_tick\0"), [tick].pack("L"), 4)
    fetch(:hipModuleGetFunction, loaded, "direct\0")
  end

  # A Barrier of kernels/abi.cuh for the first of two launches, whose peer has been and gone.
  def barrier(flags)
    address = fetch(:hipExtMallocWithFlags, 1056, flags)
    words = [0, 0, 0, 2, 0, 9, *[0] * 63, address + 32]
    address.tap { call(:hipMemcpyHtoD, address, words.pack("Q*").ljust(1056, "\0"), 1056) }
  end

  def memory_on(device)
    call(:hipDeviceEnablePeerAccess, device, 0) unless device.zero?
    call(:hipSetDevice, device)
    fetch(:hipMalloc, 64).tap { call(:hipSetDevice, 0) }
  end

  # Runs a kernel on GPU 0 that copies 64 bytes between two barriers. Its parameter is a Call with one row.
  def launch(function, barrier, target)
    bytes = [0, 1, barrier, *[0] * 6, 0, 1, 1, 5, 1, 1, 1, 4096, 2, *[0] * 5, 64, 0, 16, memory_on(0), target].pack("Q9L14Q5").ljust(1408, "\0")
    Fiddle::Pointer.malloc(bytes.size, Fiddle::RUBY_FREE) do |parameter|
      parameter[0, bytes.size] = bytes
      call(:hipModuleLaunchKernel, function, 1, 1, 1, 256, 1, 1, 0, 0, [parameter.to_i].pack("Q"), 0).nonzero? || call(:hipStreamSynchronize, 0)
    end
  end

  it "lets a kernel poll fine-grained memory, and write across xGMI" do
    expect(in_child { launch(function, barrier(3), memory_on(1)) }).to eq("0")
  end

  it "faults a kernel that polls coarse-grained memory" do
    expect(violations { launch(function, barrier(0), memory_on(1)) }).to match([/polls .* coarse-grained/])
  end

  it "faults a kernel that trusts a flag for data across PCIe" do
    expect(violations { launch(function, barrier(3), memory_on(2)) }).to match([/across PCIe/])
  end

  it "refuses a kernel with the wrong rate of the clock" do
    expect(violations { launch(function(tick: 10), barrier(3), memory_on(0)) }).to match([/tick for 10 ns, and it is 40/])
  end

  it "refuses PTX, and a code object for another GPU" do
    expect(violations { ["// direct_Bytes_70\n\0", code_object("gfx942")].map { call(:hipModuleLoadData, "\0".b * 8, _1) } })
      .to match([/no code object/, /for gfx942, and the GPU is a gfx90a/])
  end
end

# frozen_string_literal: true

# Run by spec/stand_in_spec.rb, with peer access among GPUs 0 to 3 and among 4 to 7.
RSpec.describe "The stand-in's checks" do
  let(:driver) { Fiddle.dlopen("libcuda.so.1") }

  # Returns the status. Every argument is a word or a pointer.
  def call(name, *arguments) = Fiddle::Function.new(driver[name.to_s], [Fiddle::TYPE_VOIDP] * arguments.size, Fiddle::TYPE_INT).call(*arguments)

  def fetch(name, *arguments)
    result = "\0".b * 8
    call(name, result, *arguments).zero? ? result.unpack1("Q") : raise("#{name} failed")
  end

  def context_of(device) = fetch(:cuDevicePrimaryCtxRetain, device)
  def memory(device, bytes = 64) = on(device) { fetch(:cuMemAlloc_v2, bytes) }
  def fill(device, address, bytes = 64) = on(device) { call(:cuMemsetD8Async, address, 7, bytes, 0).nonzero? || call(:cuStreamSynchronize, 0) }
  def grant(address, device) = call(:cuMemSetAccess, address, 2 << 20, [1, device, 3].pack("L3"), 1)
  def violations(&) = StandIn.logged(&).grep(/\Aviolation/)

  def on(device)
    call(:cuCtxPushCurrent_v2, context_of(device))
    yield
  ensure
    fetch(:cuCtxPopCurrent_v2)
  end

  def mapped(device)
    handle = fetch(:cuMemCreate, 2 << 20, [1, 0, 1, device].pack("L4x16"), 0)
    fetch(:cuMemAddressReserve, 2 << 20, 0, 0, 0).tap { call(:cuMemMap, _1, 2 << 20, 0, handle, 0) }
  end

  def function(device)
    on(device) { fetch(:cuModuleGetFunction, fetch(:cuModuleLoadData, "// direct_Bytes_70\n\0"), "direct\0") }
  end

  # Queues a kernel that copies 64 bytes. Its parameter is a Call of kernels/abi.cuh, with one row.
  def launch(function, source, target, stream = 0)
    bytes = [0, 1, *[0] * 7, 0, 1, 1, 5, 1, 1, 1, 4096, 1, *[0] * 5, 64, 0, 16, source, target].pack("Q9L14Q5").ljust(1408, "\0")
    Fiddle::Pointer.malloc(bytes.size, Fiddle::RUBY_FREE) do |parameter|
      parameter[0, bytes.size] = bytes
      call(:cuLaunchKernel, function, 1, 1, 1, 256, 1, 1, 0, stream, [parameter.to_i].pack("Q"), 0)
    end
  end

  # A fault in a kernel is for good, so each is made in a process of its own.
  def kernel_violations = violations { expect(in_child { on(0) { yield && call(:cuStreamSynchronize, 0) } }).to eq("700") }

  it "wants a current context" do
    expect(violations { call(:cuStreamQuery, 0) }).to match([/cuStreamQuery: no context is current/])
  end

  it "refuses a stream of another context" do
    stream = on(1) { fetch(:cuStreamCreate, 1) }
    expect(violations { on(0) { launch(function(0), memory(0), memory(0), stream) } }).to match([/stream belongs to GPU 1 .* used from GPU 0/])
  end

  it "refuses a function of another context" do
    expect(violations { on(0) { launch(function(1), memory(0), memory(0)) } }).to match([/function belongs to GPU 1 .* used from GPU 0/])
  end

  it "lets any context wait for an event, and only its own record it" do
    event = on(5) { fetch(:cuEventCreate, 2) }
    expect(violations { [on(5) { call(:cuEventRecord, event, 0) }, on(0) { call(:cuStreamWaitEvent, 0, event, 0) }] }).to eq([])
    expect(violations { on(0) { call(:cuEventRecord, event, 0) } }).to match([/event belongs to GPU 5 .* used from GPU 0/])
  end

  it "enables peer access once, in one direction, and only over a link" do
    expect(violations { fill(2, memory(3)) }).to match([/GPU 2 .* uses memory of GPU 3 .* without peer access/])
    expect(on(2) { [3, 3, 4].map { call(:cuCtxEnablePeerAccess, context_of(_1), 0) } }).to eq([0, 704, 217])
    expect([fill(2, memory(3)), fill(3, memory(2))]).to eq([0, 700])
    expect([on(2) { call(:cuCtxDisablePeerAccess, context_of(3)) }, fill(2, memory(3))]).to eq([0, 700])
  end

  it "opens virtual memory only by a grant, and only over a link" do
    address = mapped(6)
    on(7) { call(:cuCtxEnablePeerAccess, context_of(6), 0) }
    expect(violations { fill(7, address) }).to match([/without being granted access/])
    expect([grant(address, 0), fill(0, address), grant(address, 7), fill(7, address)]).to eq([101, 700, 0, 0])
  end

  it "keeps pinned memory that is not portable to its context" do
    own, portable = [2, 3].map { |flags| on(0) { fetch(:cuMemHostAlloc, 64, flags) } }
    expect(violations { [fill(0, own), fill(4, portable), fill(4, own)] }).to match([/GPU 4 .* pinned only for GPU 0/])
  end

  it "refuses freed memory, and a range that overruns" do
    freed = memory(0).tap { |address| on(0) { call(:cuMemFree_v2, address) } }
    expect(violations { [fill(0, freed), fill(0, memory(0), 65)] }).to match([/has been freed/, /65 bytes .* past the end/])
  end

  it "runs a kernel that reaches all its pointers" do
    target = on(0) { fetch(:cuMemHostAlloc, 64, 3) }
    source = memory(0).tap { fill(0, _1) }
    expect(on(0) { [launch(function(0), source, target), call(:cuStreamSynchronize, 0)] }).to eq([0, 0])
    expect(Fiddle::Pointer.new(target)[0, 64]).to eq("\a" * 64)
  end

  it "faults a kernel that uses a peer's pointer without access" do
    expect(kernel_violations { launch(function(0), memory(0), memory(1)) }).to match([/direct_Bytes_70: GPU 0 .* memory of GPU 1 .* without peer/])
  end

  it "faults a kernel that reads past an end, or from pageable memory" do
    expect(kernel_violations { launch(function(0), memory(0, 48), memory(0)) }).to match([/past the end/])
    expect(kernel_violations { launch(function(0), 4096, memory(0)) }).to match([/neither GPU memory nor pinned/])
  end

  it "faults a kernel that stores a pack off its alignment" do
    expect(kernel_violations { launch(function(0), memory(0), memory(0, 80) + 4) }).to match([/misaligned for 16 bytes/])
  end

  it "refuses a word of host memory that is not registered, and memory that is registered twice" do
    page = Fiddle::Pointer.malloc(4096, Fiddle::RUBY_FREE)
    write = -> { call(:cuStreamWriteValue64_v2, 0, page, 7, 0).nonzero? || call(:cuStreamSynchronize, 0) }
    register = -> { call(:cuMemHostRegister_v2, page, 4096, 3) }
    found = violations { on(0) { [write, register, register, write].each(&:call).then { call(:cuMemHostUnregister, page) } } }
    expect([found, page[0, 8]]).to match([[/neither GPU memory nor pinned/, /registered already/], [7].pack("Q")])
  end

  it "faults a kernel whose memory is freed while it is queued" do
    source = mapped(0).tap { grant(_1, 0) }
    expect(kernel_violations { launch(function(0), source, memory(0)) && call(:cuMemUnmap, source, 2 << 20) }).to match([/direct_.* has been freed/])
  end
end

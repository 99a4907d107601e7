# frozen_string_literal: true

# The CUDA driver as another library would use it, apart from the gem.
module Cuda
  extend FFI::Library

  FUNCTIONS = {
    cuDevicePrimaryCtxRetain: %i[pointer int], cuCtxPushCurrent_v2: %i[uint64], cuCtxPopCurrent_v2: %i[pointer],
    cuCtxGetCurrent: %i[pointer], cuCtxSetCurrent: %i[uint64], cuMemAlloc_v2: %i[pointer size_t], cuMemFree_v2: %i[uint64],
    cuMemHostAlloc: %i[pointer size_t uint], cuStreamCreate: %i[pointer uint], cuStreamSynchronize: %i[uint64],
    cuStreamWaitValue32_v2: %i[uint64 uint64 uint uint], cuMemsetD32Async: %i[uint64 uint size_t uint64],
    cuMemcpyHtoD_v2: %i[uint64 pointer size_t], cuMemcpyDtoH_v2: %i[pointer uint64 size_t], cuMemGetInfo_v2: %i[pointer pointer],
    cuStreamBeginCapture_v2: %i[uint64 int], cuStreamEndCapture: %i[uint64 pointer], cuGraphDestroy: %i[uint64],
    cuGraphInstantiateWithFlags: %i[pointer uint64 uint64], cuGraphLaunch: %i[uint64 uint64], cuCtxEnablePeerAccess: %i[uint64 uint],
    cuMemAllocAsync: %i[pointer size_t uint64], cuMemCreate: %i[pointer size_t pointer uint64], cuMemRelease: %i[uint64],
    cuMemAddressReserve: %i[pointer size_t size_t uint64 uint64], cuMemMap: %i[uint64 size_t size_t uint64 uint64],
    cuMemSetAccess: %i[uint64 size_t pointer size_t], cuCtxSynchronize: []
  }.freeze
  PAGE_BYTES = 2 << 20

  # A tensor from cuMemAlloc, of exactly its size, so that a memory checker sees any overrun.
  class Tensor
    attr_reader :data_ptr, :nbytes, :dtype

    def initialize(numbers, device, fill: true)
      @device = device
      @dtype = :float32
      @nbytes = 4 * numbers.size
      @data_ptr = Cuda.on(device) { Cuda.fetch(:cuMemAlloc_v2, nbytes) }
      return unless fill

      staged = FFI::MemoryPointer.new(:float, numbers.size).write_array_of_float(numbers)
      Cuda.on(device) { Cuda.call(:cuMemcpyHtoD_v2, data_ptr, staged, nbytes) }
    end

    def to_a
      host = FFI::MemoryPointer.new(nbytes)
      Cuda.on(@device) { Cuda.call(:cuMemcpyDtoH_v2, host, data_ptr, nbytes) }
      host.read_array_of_float(nbytes / 4)
    end

    def free = Cuda.on(@device) { Cuda.call(:cuMemFree_v2, data_ptr) }
  end

  class << self
    def call(name, *arguments)
      unless respond_to?(name)
        ffi_lib "libcuda.so.1"
        attach_function name, FUNCTIONS.fetch(name), :int
      end
      status = public_send(name, *arguments)
      raise "#{name} failed with #{status}" unless status.zero?
    end

    # Calls a function whose first argument receives the result.
    def fetch(name, *arguments)
      FFI::MemoryPointer.new(:uint64).tap { |result| call(name, result, *arguments) }.read_uint64
    end

    def on(device)
      call(:cuCtxPushCurrent_v2, fetch(:cuDevicePrimaryCtxRetain, device))
      yield
    ensure
      fetch(:cuCtxPopCurrent_v2)
    end

    def non_blocking_stream(device = 0) = on(device) { fetch(:cuStreamCreate, 1) }

    # The address of memory from the driver's pool, which is never freed.
    def pooled_memory(nbytes, device) = on(device) { fetch(:cuMemAllocAsync, nbytes, 0).tap { call(:cuStreamSynchronize, 0) } }

    # The same in pages that are mapped one by one and cannot be shared, as in Torch's expandable segments.
    def virtual_memory(nbytes, device)
      pages = nbytes.fdiv(PAGE_BYTES).ceil
      on(device) do
        fetch(:cuMemAddressReserve, pages * PAGE_BYTES, 0, 0, 0).tap do |address|
          pages.times do |page|
            handle = fetch(:cuMemCreate, PAGE_BYTES, [1, 0, 1, device].pack("L4x16"), 0)
            call(:cuMemMap, address + (page * PAGE_BYTES), PAGE_BYTES, 0, handle, 0)
            call(:cuMemRelease, handle)
          end
          call(:cuMemSetAccess, address, pages * PAGE_BYTES, [1, device, 3].pack("L3"), 1)
        end
      end
    end

    # Captures the block in the global mode. Returns a lambda that replays it and waits.
    def capture(stream)
      graph = FFI::MemoryPointer.new(:uint64)
      on(0) { call(:cuStreamBeginCapture_v2, stream, 0) }
      begin
        yield
      ensure
        on(0) { call(:cuStreamEndCapture, stream, graph) }
      end
      executable = on(0) { fetch(:cuGraphInstantiateWithFlags, graph.read_uint64, 0).tap { call(:cuGraphDestroy, graph.read_uint64) } }
      -> { on(0) { [call(:cuGraphLaunch, executable, stream), call(:cuStreamSynchronize, stream)] } }
    end

    # Holds up a stream for as long as the block runs, or until it calls what it is given.
    def holding(stream, device = 0)
      gate = FFI::Pointer.new(on(device) { fetch(:cuMemHostAlloc, 4, 3) }).write_uint32(0)
      on(device) { call(:cuStreamWaitValue32_v2, stream, gate.address, 1, 0) }
      yield -> { gate.write_uint32(1) }
    ensure
      gate&.write_uint32(1)
    end
  end
end

require_relative "cuda/hip" if ENV.key?("SPEC_HIP")

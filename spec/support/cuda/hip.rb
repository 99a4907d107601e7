# frozen_string_literal: true

# Has the specs' Cuda call HIP, as a library that is built for ROCm does under the same names.
module Hip
  extend FFI::Library

  ffi_lib ENV.fetch("SPEC_HIP")

  # Those that have the same arguments, as far as the specs give them.
  NAMES = {
    cuMemAlloc_v2: :hipMalloc, cuMemFree_v2: :hipFree, cuMemHostAlloc: :hipHostMalloc, cuStreamCreate: :hipStreamCreateWithFlags,
    cuMemcpyHtoD_v2: :hipMemcpyHtoD, cuMemcpyDtoH_v2: :hipMemcpyDtoH, cuCtxSynchronize: :hipDeviceSynchronize,
    cuStreamWaitValue32_v2: :hipStreamWaitValue32, cuStreamBeginCapture_v2: :hipStreamBeginCapture,
    **%w[StreamSynchronize StreamEndCapture MemsetD32Async].to_h { [:"cu#{_1}", :"hip#{_1}"] },
    **%w[Create Release AddressReserve Map SetAccess].to_h { [:"cuMem#{_1}", :"hipMem#{_1}"] }
  }.freeze
  NAMES.each { |of_cuda, own| attach_function of_cuda, own, Cuda::FUNCTIONS.fetch(of_cuda), :int }
  # A context is its GPU's number.
  attach_function :cuCtxEnablePeerAccess, :hipDeviceEnablePeerAccess, %i[int uint], :int
  attach_function :cuCtxGetCurrent, :hipGetDevice, %i[pointer], :int
  attach_function :cuCtxSetCurrent, :hipSetDevice, %i[int], :int
  attach_function :hipGetLastError, [], :int

  def self.cuDevicePrimaryCtxRetain(context, device) = context.write_uint64(device).then { 0 } # rubocop:disable Naming/MethodName

  def call(name, *arguments)
    status = Hip.public_send(name, *arguments)
    raise "#{name} failed with #{status}" unless status.zero?
  end

  def on(device)
    before = fetch(:cuCtxGetCurrent)
    call(:cuCtxSetCurrent, device)
    yield
  ensure
    call(:cuCtxSetCurrent, before)
  end

  Cuda.singleton_class.prepend(self)
end

//! The functions of hip_runtime_api.h that the gem and its specs call. Most are the CUDA driver's under another name. The rules that
//! differ follow HIP's documents and the source of its version 6.4.

mod devices;
mod launches;
mod memory;

use super::{
    Status, contexts, copies, devices as cuda_devices, launches as cuda_launches, memory as cuda_memory, sharing,
    streams,
};
use crate::report::Code;
use crate::world::{Handle, STACK};
use std::cell::Cell;
use std::ffi::{CString, c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

static HAS_STARTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// It stays until it is read, as from HIP 7 on.
    static LAST_ERROR: Cell<Status> = const { Cell::new(0) };
}

/// Any call starts the runtime, and a thread starts on the first GPU.
fn runtime(body: impl FnOnce() -> Status) -> Status {
    let mut status = super::cuInit(0);
    if status == 0 {
        HAS_STARTED.store(true, Ordering::Relaxed);
        if STACK.with_borrow(Vec::is_empty) {
            devices::set_device(0);
        }
        status = body();
    }
    if status != 0 {
        LAST_ERROR.set(status);
    }
    status
}

/// Such as 6030 for 6.3.
fn version() -> u32 {
    crate::setting("STAND_IN_DRIVER_VERSION").unwrap_or(6030)
}

/// Of the layer below HIP.
#[unsafe(no_mangle)]
extern "C" fn hsa_system_get_info(_attribute: u32, _value: *mut c_void) -> Status {
    const NOT_INITIALIZED: Status = 0x100b;
    if HAS_STARTED.load(Ordering::Relaxed) { 0 } else { NOT_INITIALIZED }
}

#[unsafe(no_mangle)]
extern "C" fn hipInit(flags: u32) -> Status {
    runtime(|| if flags == 0 { 0 } else { Code::InvalidValue as Status })
}

#[unsafe(no_mangle)]
extern "C" fn hipRuntimeGetVersion(out: &mut u32) -> Status {
    *out = version() / 1000 * 10_000_000 + version() % 1000 / 10 * 100_000 + 42_134;
    runtime(|| 0)
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> Status {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(code: Status) -> *const c_char {
    CString::new(format!("error {code}")).unwrap_or_default().into_raw()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(_code: Status) -> *const c_char {
    c"see the stand-in's log".as_ptr()
}

macro_rules! aliases {
    ($($name:ident($($argument:ident: $type:ty),*) = $of_cuda:path;)+) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            // SAFETY: the caller's promise, which is the same for both.
            runtime(|| unsafe { $of_cuda($($argument),*) })
        }
    )+};
}

aliases! {
    hipGetDeviceCount(count: &mut i32) = cuda_devices::cuDeviceGetCount;
    hipDeviceGetPCIBusId(out: *mut u8, room: i32, ordinal: i32) = cuda_devices::cuDeviceGetPCIBusId;
    hipDeviceCanAccessPeer(can: &mut i32, from: i32, to: i32) = cuda_devices::cuDeviceCanAccessPeer;
    hipGetDevice(ordinal: &mut i32) = contexts::cuCtxGetDevice;
    hipDeviceSynchronize() = contexts::cuCtxSynchronize;

    hipFree(address: u64) = cuda_memory::cuMemFree_v2;
    hipHostFree(address: u64) = cuda_memory::cuMemFreeHost;
    hipHostRegister(address: u64, bytes: usize, flags: u32) = sharing::cuMemHostRegister_v2;
    hipHostUnregister(address: u64) = sharing::cuMemHostUnregister;
    hipHostGetDevicePointer(on_gpu: &mut u64, address: u64, flags: u32) = sharing::cuMemHostGetDevicePointer_v2;
    hipIpcGetMemHandle(handle: &mut sharing::IpcHandle, address: u64) = sharing::cuIpcGetMemHandle;
    hipIpcCloseMemHandle(address: u64) = sharing::cuIpcCloseMemHandle;

    hipMemGetAllocationGranularity(bytes: &mut usize, properties: &cuda_memory::Properties, option: u32)
        = cuda_memory::cuMemGetAllocationGranularity;
    hipMemCreate(handle: &mut Handle, bytes: usize, properties: &cuda_memory::Properties, flags: u64) = cuda_memory::cuMemCreate;
    hipMemRelease(handle: Handle) = cuda_memory::cuMemRelease;
    hipMemAddressReserve(address: &mut u64, bytes: usize, align: usize, hint: u64, flags: u64) = cuda_memory::cuMemAddressReserve;
    hipMemAddressFree(address: u64, bytes: usize) = cuda_memory::cuMemAddressFree;
    hipMemMap(address: u64, bytes: usize, offset: usize, handle: Handle, flags: u64) = cuda_memory::cuMemMap;
    hipMemUnmap(address: u64, bytes: usize) = cuda_memory::cuMemUnmap;
    hipMemSetAccess(address: u64, bytes: usize, access: &cuda_memory::Access, count: usize) = cuda_memory::cuMemSetAccess;
    hipMemExportToShareableHandle(descriptor: &mut i32, handle: Handle, kind: u32, flags: u64)
        = sharing::cuMemExportToShareableHandle;

    hipMemcpyHtoD(target: u64, source: u64, bytes: usize) = copies::cuMemcpyHtoD_v2;
    hipMemcpyDtoH(target: u64, source: u64, bytes: usize) = copies::cuMemcpyHtoD_v2;
    hipMemsetD8Async(target: u64, byte: u8, bytes: usize, stream: Handle) = copies::cuMemsetD8Async;
    hipMemsetD32Async(target: u64, word: u32, count: usize, stream: Handle) = copies::cuMemsetD32Async;

    hipStreamCreateWithFlags(stream: &mut Handle, flags: u32) = streams::cuStreamCreate;
    hipStreamQuery(stream: Handle) = streams::cuStreamQuery;
    hipStreamSynchronize(stream: Handle) = streams::cuStreamSynchronize;
    hipStreamWaitEvent(stream: Handle, event: Handle, flags: u32) = streams::cuStreamWaitEvent;
    hipStreamWriteValue64(stream: Handle, address: u64, value: u64, flags: u32) = streams::cuStreamWriteValue64_v2;
    hipStreamWaitValue32(stream: Handle, address: u64, value: u32, flags: u32) = streams::cuStreamWaitValue32_v2;
    hipStreamIsCapturing(stream: Handle, state: &mut u32) = streams::cuStreamIsCapturing;
    hipStreamBeginCapture(stream: Handle, mode: u32) = streams::cuStreamBeginCapture_v2;
    hipStreamEndCapture(stream: Handle, graph: &mut Handle) = streams::cuStreamEndCapture;
    hipEventCreateWithFlags(event: &mut Handle, flags: u32) = streams::cuEventCreate;
    hipEventRecord(event: Handle, stream: Handle) = streams::cuEventRecord;
    hipEventQuery(event: Handle) = streams::cuEventQuery;

    hipModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char) = cuda_launches::cuModuleGetFunction;
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(blocks: &mut u32, function: Handle, threads: u32)
        = cuda_launches::cuOccupancyMaxActiveBlocksPerMultiprocessor;
}

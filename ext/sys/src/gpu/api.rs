//! The driver table: the calls that both vendors have, under CUDA's names. A process has one vendor, so each costs one branch.

use super::driver::is_amd;
use super::hip::{self, hip, sys as amd};
use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, *};
use ignis_error::{Error, Result};
use std::ffi::{CStr, c_char, c_void};

/// Calls a function of the table, and turns its status into a `Result` that names it.
macro_rules! gpu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::gpu::api::$function($($argument),*).check()
    };
}
pub(super) use gpu;

/// What a function of either driver has answered. HIP has codes that `CUresult` cannot hold.
#[derive(Clone, Copy)]
#[must_use]
pub struct Status {
    pub code: u32,
    pub function: &'static str,
}

impl Status {
    pub const OUT_OF_MEMORY: u32 = CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
    pub const NOT_READY: u32 = CUresult::CUDA_ERROR_NOT_READY as u32;
    pub const PEER_ACCESS_ALREADY_ENABLED: u32 = CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32;

    pub fn is_ok(self) -> bool {
        self.code == 0
    }

    pub fn check(self) -> Result<()> {
        if self.is_ok() { Ok(()) } else { Err(self.failure()) }
    }

    #[cold]
    fn failure(self) -> Error {
        let Self { code, function } = self;
        let [name, meaning] = if function.starts_with("hip") {
            hip::Library::get().map_or_else(|reason| [format!("error {code}"), reason.into()], |hip| hip.describe(code))
        } else {
            // SAFETY: the code of a CUDA function was a `CUresult`.
            let error = DriverError(unsafe { std::mem::transmute::<u32, CUresult>(code) });
            let text = |text: &CStr| text.to_string_lossy().into_owned();
            [error.error_name(), error.error_string()].map(|found| found.map_or(format!("error {code}"), text))
        };
        let message = format!("{function} failed with {name} ({meaning})");
        if code == Self::OUT_OF_MEMORY { Error::OutOfMemory(message) } else { Error::Device(message) }
    }
}

macro_rules! table {
    ($($name:ident($($argument:ident: $type:ty),*) => $of_hip:ident($($given:expr),*);)+) => {$(
        /// # Safety
        /// As for the CUDA function of this name.
        #[allow(non_snake_case, clippy::too_many_arguments)]
        #[inline]
        pub unsafe fn $name($($argument: $type),*) -> Status {
            // SAFETY: the caller's promise, which HIP's function asks for too.
            unsafe {
                if is_amd() {
                    return hip!($of_hip($($given),*));
                }
                Status { code: sys::$name($($argument),*) as u32, function: stringify!($name) }
            }
        }
    )+};
}

table! {
    cuCtxSynchronize() => hipDeviceSynchronize();
    cuDeviceCanAccessPeer(can: *mut i32, from: CUdevice, to: CUdevice) => hipDeviceCanAccessPeer(can, from, to);

    cuMemAlloc_v2(address: *mut u64, bytes: usize) => hipMalloc(address, bytes);
    cuMemFree_v2(address: u64) => hipFree(address);
    // Kernels poll pinned memory, so it must be coherent whatever HIP_HOST_COHERENT says.
    cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: u32)
        => hipHostMalloc(pointer, bytes, flags | amd::hipHostMallocCoherent);
    cuMemFreeHost(pointer: *mut c_void) => hipHostFree(pointer);
    cuMemHostRegister_v2(pointer: *mut c_void, bytes: usize, flags: u32) => hipHostRegister(pointer, bytes, flags);
    cuMemHostUnregister(pointer: *mut c_void) => hipHostUnregister(pointer);
    cuMemHostGetDevicePointer_v2(address: *mut u64, pointer: *mut c_void, flags: u32)
        => hipHostGetDevicePointer(address, pointer, flags);
    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: u64) => hipIpcGetMemHandle(handle, address);
    cuIpcOpenMemHandle_v2(address: *mut u64, handle: CUipcMemHandle, flags: u32)
        => hipIpcOpenMemHandle(address, handle, flags);
    cuIpcCloseMemHandle(address: u64) => hipIpcCloseMemHandle(address);

    cuMemGetAllocationGranularity(
        bytes: *mut usize, properties: *const CUmemAllocationProp, option: CUmemAllocationGranularity_flags
    ) => hipMemGetAllocationGranularity(bytes, properties, option as u32);
    cuMemCreate(handle: *mut u64, bytes: usize, properties: *const CUmemAllocationProp, flags: u64)
        => hipMemCreate(handle, bytes, properties, flags);
    cuMemRelease(handle: u64) => hipMemRelease(handle);
    cuMemAddressReserve(address: *mut u64, bytes: usize, alignment: usize, hint: u64, flags: u64)
        => hipMemAddressReserve(address, bytes, alignment, hint, flags);
    cuMemAddressFree(address: u64, bytes: usize) => hipMemAddressFree(address, bytes);
    cuMemMap(address: u64, bytes: usize, offset: usize, handle: u64, flags: u64)
        => hipMemMap(address, bytes, offset, handle, flags);
    cuMemUnmap(address: u64, bytes: usize) => hipMemUnmap(address, bytes);
    cuMemSetAccess(address: u64, bytes: usize, access: *const CUmemAccessDesc, count: usize)
        => hipMemSetAccess(address, bytes, access, count);
    cuMemExportToShareableHandle(exported: *mut c_void, handle: u64, kind: CUmemAllocationHandleType, flags: u64)
        => hipMemExportToShareableHandle(exported, handle, kind.0, flags);

    cuMemcpyAsync(target: u64, source: u64, bytes: usize, stream: CUstream)
        => hipMemcpyAsync(target, source, bytes, amd::hipMemcpyDefault, stream);
    cuMemsetD8Async(target: u64, byte: u8, bytes: usize, stream: CUstream) => hipMemsetD8Async(target, byte, bytes, stream);

    cuStreamCreate(stream: *mut CUstream, flags: u32) => hipStreamCreateWithFlags(stream, flags);
    cuStreamQuery(stream: CUstream) => hipStreamQuery(stream);
    cuStreamSynchronize(stream: CUstream) => hipStreamSynchronize(stream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32) => hipStreamWaitEvent(stream, event, flags);
    cuStreamWriteValue64_v2(stream: CUstream, address: u64, value: u64, flags: u32)
        => hipStreamWriteValue64(stream, address, value, flags);
    cuStreamWaitValue64_v2(stream: CUstream, address: u64, value: u64, flags: u32)
        => hipStreamWaitValue64(stream, address, value, flags, u64::MAX);
    cuEventCreate(event: *mut CUevent, flags: u32) => hipEventCreateWithFlags(event, flags);
    cuEventRecord(event: CUevent, stream: CUstream) => hipEventRecord(event, stream);
    cuEventQuery(event: CUevent) => hipEventQuery(event);

    cuModuleLoadData(module: *mut CUmodule, image: *const c_void) => hipModuleLoadData(module, image);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char)
        => hipModuleGetFunction(function, module, name);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut i32, function: CUfunction, threads: i32, shared: usize)
        => hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared);
    cuLaunchKernel(
        function: CUfunction, blocks: u32, grid_y: u32, grid_z: u32, threads: u32, block_y: u32, block_z: u32,
        shared: u32, stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    ) => hipModuleLaunchKernel(function, blocks, grid_y, grid_z, threads, block_y, block_z, shared, stream, parameters, extra);
}

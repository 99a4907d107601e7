//! The part of `hip_runtime_api.h` that we use, which is the same from HIP 6.3 on. Handles, and the structures of virtual
//! memory, are laid out as CUDA's are, so they have cudarc's types.
#![allow(non_snake_case, non_upper_case_globals)]

use crate::c_binding::{constants, functions};
use cudarc::driver::sys::{
    CUevent, CUfunction, CUipcMemHandle, CUmemAccessDesc, CUmemAllocationProp, CUmemLocation, CUmodule, CUstream,
};
use std::ffi::{c_char, c_int, c_uint, c_void};

pub type Code = u32;

constants! {
    hipErrorNoDevice: Code = 100;
    hipMemcpyHostToDevice: c_uint = 1;
    hipMemcpyDefault: c_uint = 4;
    hipDeviceMallocUncached: c_uint = 3;
    hipHostMallocCoherent: c_uint = 0x4000_0000;
    hipMemoryTypeDevice: u32 = 2;
    HIP_POINTER_ATTRIBUTE_MEMORY_TYPE: c_uint = 2;
    HIP_POINTER_ATTRIBUTE_DEVICE_POINTER: c_uint = 3;
    HIP_POINTER_ATTRIBUTE_BUFFER_ID: c_uint = 7;
    HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_uint = 9;
    hipDeviceAttributeComputeCapabilityMajor: c_uint = 23;
    hipDeviceAttributeComputeCapabilityMinor: c_uint = 61;
    hipDeviceAttributeMemoryBusWidth: c_uint = 59;
    hipDeviceAttributeMemoryClockRate: c_uint = 60;
    hipDeviceAttributeMultiprocessorCount: c_uint = 63;
    hipDeviceAttributeVirtualMemoryManagementSupported: c_uint = 89;
    hipDeviceAttributeWallClockRate: c_uint = 10017;
    HSA_AMD_LINK_INFO_TYPE_XGMI: u32 = 4;
    HSA_SYSTEM_INFO_VERSION_MAJOR: c_uint = 0;
}

/// A `hipDeviceProp_tR0600`.
#[repr(C)]
pub struct DeviceProperties {
    pub name: [u8; 256],
    pub uuid: [u8; 16],
    _luid: [u64; 2],
    pub totalGlobalMem: usize,
    _limits: [u8; 864],
    pub gcnArchName: [u8; 256],
    _features: [u8; 56],
}

functions! {
    hipInit(c_uint) -> Code;
    hipRuntimeGetVersion(*mut c_int) -> Code;
    hipGetLastError() -> Code;
    hipGetErrorName(Code) -> *const c_char;
    hipGetErrorString(Code) -> *const c_char;

    hipGetDeviceCount(*mut c_int) -> Code;
    hipGetDevicePropertiesR0600(*mut DeviceProperties, c_int) -> Code;
    hipDeviceGetAttribute(*mut c_int, c_uint, c_int) -> Code;
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> Code;
    hipGetDevice(*mut c_int) -> Code;
    hipSetDevice(c_int) -> Code;
    hipDeviceSynchronize() -> Code;
    hipDeviceCanAccessPeer(*mut c_int, c_int, c_int) -> Code;
    hipExtGetLinkTypeAndHopCount(c_int, c_int, *mut u32, *mut u32) -> Code;
    hipDeviceEnablePeerAccess(c_int, c_uint) -> Code;
    hipDeviceDisablePeerAccess(c_int) -> Code;

    hipMalloc(*mut u64, usize) -> Code;
    hipExtMallocWithFlags(*mut u64, usize, c_uint) -> Code;
    hipFree(u64) -> Code;
    hipHostMalloc(*mut *mut c_void, usize, c_uint) -> Code;
    hipHostFree(*mut c_void) -> Code;
    hipHostRegister(*mut c_void, usize, c_uint) -> Code;
    hipHostUnregister(*mut c_void) -> Code;
    hipHostGetDevicePointer(*mut u64, *mut c_void, c_uint) -> Code;
    hipDrvPointerGetAttributes(c_uint, *mut c_uint, *mut *mut c_void, u64) -> Code;
    hipMemGetAddressRange(*mut u64, *mut usize, u64) -> Code;
    hipIpcGetMemHandle(*mut CUipcMemHandle, u64) -> Code;
    hipIpcOpenMemHandle(*mut u64, CUipcMemHandle, c_uint) -> Code;
    hipIpcCloseMemHandle(u64) -> Code;

    hipMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, c_uint) -> Code;
    hipMemCreate(*mut u64, usize, *const CUmemAllocationProp, u64) -> Code;
    hipMemRelease(u64) -> Code;
    hipMemAddressReserve(*mut u64, usize, usize, u64, u64) -> Code;
    hipMemAddressFree(u64, usize) -> Code;
    hipMemMap(u64, usize, usize, u64, u64) -> Code;
    hipMemUnmap(u64, usize) -> Code;
    hipMemSetAccess(u64, usize, *const CUmemAccessDesc, usize) -> Code;
    hipMemGetAccess(*mut u64, *const CUmemLocation, u64) -> Code;
    hipMemExportToShareableHandle(*mut c_void, u64, c_uint, u64) -> Code;
    hipMemImportFromShareableHandle(*mut u64, *mut c_void, c_uint) -> Code;

    hipMemcpyAsync(u64, u64, usize, c_uint, CUstream) -> Code;
    hipMemcpyPeerAsync(u64, c_int, u64, c_int, usize, CUstream) -> Code;
    hipMemcpy2DAsync(u64, usize, u64, usize, usize, usize, c_uint, CUstream) -> Code;
    hipMemsetD8Async(u64, u8, usize, CUstream) -> Code;

    hipStreamCreateWithFlags(*mut CUstream, c_uint) -> Code;
    hipStreamGetDevice(CUstream, *mut c_int) -> Code;
    hipStreamQuery(CUstream) -> Code;
    hipStreamSynchronize(CUstream) -> Code;
    hipStreamIsCapturing(CUstream, *mut c_uint) -> Code;
    hipStreamWaitEvent(CUstream, CUevent, c_uint) -> Code;
    hipStreamWriteValue64(CUstream, u64, u64, c_uint) -> Code;
    hipStreamWaitValue64(CUstream, u64, u64, c_uint, u64) -> Code;
    hipEventCreateWithFlags(*mut CUevent, c_uint) -> Code;
    hipEventRecord(CUevent, CUstream) -> Code;
    hipEventQuery(CUevent) -> Code;

    hipModuleLoadData(*mut CUmodule, *const c_void) -> Code;
    hipModuleGetFunction(*mut CUfunction, CUmodule, *const c_char) -> Code;
    hipModuleGetGlobal(*mut u64, *mut usize, CUmodule, *const c_char) -> Code;
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, CUfunction, c_int, usize) -> Code;
    hipModuleLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    ) -> Code;
}

/// `rake hip:check` runs these, with AMD's headers and library.
#[cfg(test)]
mod tests {
    use super::super::Library;
    use super::*;
    use crate::c_binding::Claims;
    use crate::gpu::api::Status;
    use cudarc::driver::sys as cuda;
    use std::mem::offset_of;

    /// CUDA's values, which HIP is given or answers with.
    const SHARED_CONSTANTS: &[(&str, i64)] = &[
        ("hipErrorOutOfMemory", Status::OUT_OF_MEMORY as i64),
        ("hipErrorNotReady", Status::NOT_READY as i64),
        ("hipErrorPeerAccessAlreadyEnabled", Status::PEER_ACCESS_ALREADY_ENABLED as i64),
        ("hipStreamNonBlocking", 1),
        ("hipStreamWaitValueGte", 0),
        ("hipStreamCaptureStatusNone", 0),
        ("hipIpcMemLazyEnablePeerAccess", 1),
        ("hipEventDisableTiming", cuda::CUevent_flags::CU_EVENT_DISABLE_TIMING as i64),
        ("hipHostMallocPortable", cuda::CU_MEMHOSTALLOC_PORTABLE as i64),
        ("hipHostMallocMapped", cuda::CU_MEMHOSTALLOC_DEVICEMAP as i64),
        ("hipHostRegisterPortable", cuda::CU_MEMHOSTREGISTER_PORTABLE as i64),
        ("hipHostRegisterMapped", cuda::CU_MEMHOSTREGISTER_DEVICEMAP as i64),
        ("hipMemAllocationTypePinned", cuda::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as i64),
        ("hipMemHandleTypePosixFileDescriptor", crate::gpu::slab::DESCRIPTOR.0 as i64),
        ("hipMemLocationTypeDevice", cuda::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i64),
        ("hipMemAccessFlagsProtReadWrite", cuda::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as i64),
        (
            "hipMemAllocationGranularityMinimum",
            cuda::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM as i64,
        ),
    ];

    #[test]
    #[ignore = "needs HIP's headers"]
    fn layouts_constants_and_signatures_are_those_of_the_header() {
        let fields = [
            ("hipDeviceProp_tR0600", "name", offset_of!(DeviceProperties, name), 256),
            ("hipDeviceProp_tR0600", "uuid", offset_of!(DeviceProperties, uuid), 16),
            ("hipDeviceProp_tR0600", "totalGlobalMem", offset_of!(DeviceProperties, totalGlobalMem), 8),
            ("hipDeviceProp_tR0600", "gcnArchName", offset_of!(DeviceProperties, gcnArchName), 256),
            ("hipMemAllocationProp", "type", offset_of!(CUmemAllocationProp, type_), 4),
            ("hipMemAllocationProp", "requestedHandleType", offset_of!(CUmemAllocationProp, requestedHandleTypes), 4),
            ("hipMemAllocationProp", "location", offset_of!(CUmemAllocationProp, location), 8),
            ("hipMemLocation", "type", offset_of!(CUmemLocation, type_), 4),
            ("hipMemLocation", "id", offset_of!(CUmemLocation, id), 4),
            ("hipMemAccessDesc", "location", offset_of!(CUmemAccessDesc, location), 8),
            ("hipMemAccessDesc", "flags", offset_of!(CUmemAccessDesc, flags), 4),
        ];
        Claims::new(&[CONSTANTS, SHARED_CONSTANTS].concat(), &fields, Functions::SIGNATURES)
            .and(format!("sizeof(hipError_t) == {}", size_of::<Code>()))
            .and(format!("sizeof(hipDeviceProp_tR0600) == {}", size_of::<DeviceProperties>()))
            .and(format!("sizeof(hipMemAllocationProp) == {}", size_of::<CUmemAllocationProp>()))
            .and(format!("sizeof(hipMemAccessDesc) == {}", size_of::<CUmemAccessDesc>()))
            .assert_after(
                "#define __HIP_PLATFORM_AMD__
                #define __HIP_DISABLE_CPP_FUNCTIONS__
                #include <hip/hip_runtime_api.h>
                #include <hsa/hsa_ext_amd.h>",
            );
    }

    #[test]
    #[ignore = "needs HIP's library"]
    fn the_library_has_every_function_and_is_not_started_by_asking() {
        let library = Library::get().unwrap();
        assert!(library.hsa_system_get_info.is_some());
        assert!(!super::super::has_started());
        assert_eq!(library.describe(Status::OUT_OF_MEMORY), ["hipErrorOutOfMemory", "out of memory"]);
    }
}

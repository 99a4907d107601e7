//! Memory from the driver, in pieces that a pool cuts up.

use super::driver::cuda;
use super::{Context, launch_lock};
use crate::Result;
use cudarc::driver::sys;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Virtual memory, which peers and other processes can map.
    Mapped,
    /// For a GPU without virtual memory management.
    Plain,
    /// Host memory that every GPU can address.
    Pinned,
}

pub struct Slab {
    context: &'static Context,
    kind: Kind,
    address: u64,
    bytes: usize,
    /// Stays open so that the memory can be exported.
    handle: Option<sys::CUmemGenericAllocationHandle>,
}

impl Slab {
    pub fn pinned(context: &'static Context, bytes: usize) -> Result<Self> {
        let (_quiet, _entered) = (launch_lock(), context.enter()?);
        let mut pointer = std::ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe {
            cuda!(cuMemHostAlloc(&mut pointer, bytes, sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP))?
        };
        Ok(Self { context, kind: Kind::Pinned, address: pointer as u64, bytes, handle: None })
    }

    pub fn on_gpu(context: &'static Context, bytes: usize) -> Result<Self> {
        let kind = if context.gpu.virtual_memory { Kind::Mapped } else { Kind::Plain };
        let mut slab = Self { context, kind, address: 0, bytes, handle: None };
        slab.map()?;
        slab.grant(context.device)?;
        Ok(slab)
    }

    fn map(&mut self) -> Result<()> {
        let (_quiet, _entered) = (launch_lock(), self.context.enter()?);
        // SAFETY: the pointers are to locals and fields, and all zeros is a valid CUmemAllocationProp.
        // After a failure, Drop undoes the steps that succeeded.
        unsafe {
            if self.kind == Kind::Plain {
                return cuda!(cuMemAlloc_v2(&mut self.address, self.bytes));
            }
            let mut properties: sys::CUmemAllocationProp = std::mem::zeroed();
            properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location = location(self.context.device);
            if self.context.gpu.exports_descriptors {
                properties.requestedHandleTypes =
                    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
            }
            let (mut granularity, mut handle) = (0, 0);
            let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            cuda!(cuMemGetAllocationGranularity(&mut granularity, &properties, minimum))?;
            self.bytes = self.bytes.next_multiple_of(granularity);
            cuda!(cuMemCreate(&mut handle, self.bytes, &properties, 0))?;
            self.handle = Some(handle);
            cuda!(cuMemAddressReserve(&mut self.address, self.bytes, 0, 0, 0))?;
            cuda!(cuMemMap(self.address, self.bytes, 0, handle, 0))
        }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// Lets a GPU read and write the slab. Virtual memory ignores `cuCtxEnablePeerAccess`.
    pub fn grant(&self, device: usize) -> Result<()> {
        if self.kind != Kind::Mapped {
            return Ok(());
        }
        let (_quiet, _entered) = (launch_lock(), self.context.enter()?);
        let access = sys::CUmemAccessDesc {
            location: location(device),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the range is this slab's mapping.
        unsafe { cuda!(cuMemSetAccess(self.address, self.bytes, &access, 1)) }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let (_quiet, Ok(_entered)) = (launch_lock(), self.context.enter()) else { return };
        // SAFETY: the pool holds no allocation in this slab. Each call refuses what was never set up.
        unsafe {
            match (self.kind, self.handle) {
                (Kind::Pinned, _) => _ = sys::cuMemFreeHost(self.address as *mut _),
                (Kind::Plain, _) => _ = sys::cuMemFree_v2(self.address),
                (Kind::Mapped, None) => {}
                (Kind::Mapped, Some(handle)) => {
                    _ = sys::cuMemUnmap(self.address, self.bytes);
                    _ = sys::cuMemAddressFree(self.address, self.bytes);
                    _ = sys::cuMemRelease(handle);
                }
            }
        }
    }
}

fn location(device: usize) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device as i32 }
}

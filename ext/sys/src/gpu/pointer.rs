//! Memory that is in no pool of ours: what the driver knows about a pointer, and allocations that a program frees itself.

use super::api::gpu;
use super::driver::{is_amd, is_loaded, uses_hip};
use super::{Context, hip};
use cudarc::driver::sys::{self, CUpointer_attribute as Attribute, CUresult};
use ignis_error::Result;
use std::num::NonZeroU64;

/// The rest of a GPU allocation, from some address in it.
pub struct Extent {
    pub device: usize,
    /// That of the whole allocation.
    pub start: u64,
    pub bytes: usize,
    /// How many of those are known to be mapped. Virtual memory reports its whole reservation.
    pub mapped_bytes: usize,
    /// An address may come back as other memory, but this never does.
    pub id: Option<NonZeroU64>,
}

/// `None` unless the address is GPU memory. Never starts the driver: until someone has, none is.
pub fn locate(address: u64) -> Option<Extent> {
    if uses_hip() {
        return hip::locate(address);
    }
    if !is_loaded() {
        return None;
    }
    let mut attributes = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        Attribute::CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
        Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
    ];
    let mut values = [0u64; 7];
    let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
    // SAFETY: no attribute is longer than its value, whose low half a shorter one fills. The address is only looked up.
    let status = unsafe { sys::cuPointerGetAttributes(7, attributes.as_mut_ptr(), places.as_mut_ptr(), address) };
    let [kind, ordinal, start, size, mapping_start, mapping_size, id] = values;
    let on_gpu = status == CUresult::CUDA_SUCCESS && kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u64;
    on_gpu.then(|| Extent {
        device: ordinal as usize,
        start,
        bytes: (start + size).saturating_sub(address) as usize,
        mapped_bytes: (mapping_start + mapping_size).saturating_sub(address) as usize,
        id: NonZeroU64::new(id),
    })
}

impl Context {
    /// Whether this context's kernels may read and write the address. Peer access does not settle that:
    /// stream-ordered pools and virtual memory have access rights of their own.
    pub fn reaches(&self, address: u64) -> Result<bool> {
        const READ_WRITE: u32 = 3;
        let (_entered, mut flags) = (self.enter()?, 0u32);
        if is_amd() {
            return Ok(hip::reaches(self, address));
        }
        // SAFETY: the value has the attribute's type. The address is only looked up.
        let status = unsafe {
            sys::cuPointerGetAttribute((&raw mut flags).cast(), Attribute::CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, address)
        };
        Ok(status == CUresult::CUDA_SUCCESS && flags == READ_WRITE)
    }

    /// As `cudaMalloc`.
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let (_entered, mut address) = (self.enter()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { gpu!(cuMemAlloc_v2(&mut address, bytes)) }.map(|()| address)
    }

    /// As `cudaFree`, which waits for the GPU.
    ///
    /// # Safety
    /// No later work may use the memory.
    pub unsafe fn free(&self, address: u64) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller's promise. The driver refuses an address that it has not allocated.
        unsafe { gpu!(cuMemFree_v2(address)) }
    }
}

//! What the driver knows about another library's pointer.

use super::Context;
use super::driver::is_loaded;
use cudarc::driver::sys::{self, CUpointer_attribute as Attribute, CUresult};
use ignis_error::Result;

/// The rest of a GPU allocation, from some address in it.
pub struct Extent {
    pub device: usize,
    /// That of the whole allocation.
    pub start: u64,
    pub bytes: usize,
}

/// `None` unless the address is GPU memory. Never starts the driver: until someone has, none is.
pub fn locate(address: u64) -> Option<Extent> {
    if !is_loaded() {
        return None;
    }
    let (mut kind, mut ordinal, mut start, mut size) = (0u32, 0i32, 0u64, 0usize);
    let mut attributes = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let mut values =
        [(&raw mut kind).cast(), (&raw mut ordinal).cast(), (&raw mut start).cast(), (&raw mut size).cast()];
    // SAFETY: each value has its attribute's type. The address is only looked up.
    let status = unsafe { sys::cuPointerGetAttributes(4, attributes.as_mut_ptr(), values.as_mut_ptr(), address) };
    let on_gpu = status == CUresult::CUDA_SUCCESS && kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
    on_gpu.then(|| Extent {
        device: ordinal as usize,
        start,
        bytes: (start + size as u64).saturating_sub(address) as usize,
    })
}

impl Context {
    /// Whether this context's kernels may read and write the address. Peer access does not settle that:
    /// stream-ordered pools and virtual memory have access rights of their own.
    pub fn reaches(&self, address: u64) -> Result<bool> {
        const READ_WRITE: u32 = 3;
        let (_entered, mut flags) = (self.enter()?, 0u32);
        // SAFETY: the value has the attribute's type. The address is only looked up.
        let status = unsafe {
            sys::cuPointerGetAttribute((&raw mut flags).cast(), Attribute::CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, address)
        };
        Ok(status == CUresult::CUDA_SUCCESS && flags == READ_WRITE)
    }
}

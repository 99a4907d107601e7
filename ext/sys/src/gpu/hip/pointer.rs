//! What HIP knows about a pointer. Its attributes for a range's size and for access do not mean what CUDA's do.

use super::{hip, sys};
use crate::gpu::slab::location;
use crate::gpu::{Context, DeviceManager, Extent};
use std::ffi::c_uint;
use std::num::NonZeroU64;

/// The values are 0 for memory that HIP does not know.
fn attributes<const N: usize>(mut names: [c_uint; N], address: u64) -> [u64; N] {
    let mut values = [0u64; N];
    let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
    // SAFETY: no attribute is longer than its value, whose low half a shorter one fills. The address is only looked up.
    _ = unsafe { hip!(hipDrvPointerGetAttributes(N as c_uint, names.as_mut_ptr(), places.as_mut_ptr(), address)) };
    values
}

/// Whether a GPU may read and write virtual memory. `None` for any other kind.
fn is_granted(address: u64, device: usize) -> Option<bool> {
    const READ_WRITE: u64 = 3;
    let mut flags = 0;
    // SAFETY: the pointers are to locals. The address is only looked up.
    unsafe { hip!(hipMemGetAccess(&mut flags, &location(device), address)) }.is_ok().then_some(flags == READ_WRITE)
}

pub fn locate(address: u64) -> Option<Extent> {
    let names = [
        sys::HIP_POINTER_ATTRIBUTE_MEMORY_TYPE,
        sys::HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        sys::HIP_POINTER_ATTRIBUTE_BUFFER_ID,
    ];
    let [kind, ordinal, id] = attributes(names, address);
    let (mut start, mut size) = (0, 0);
    // SAFETY: the pointers are to locals. The address is only looked up.
    let mut has_range = || unsafe { hip!(hipMemGetAddressRange(&mut start, &mut size, address)) }.is_ok();
    if kind != u64::from(sys::hipMemoryTypeDevice) || !has_range() {
        return None;
    }
    let (device, mapped_bytes) = (ordinal as usize, (start + size as u64).saturating_sub(address) as usize);
    // Of virtual memory HIP reports one mapping, and a tensor may go on into the next.
    let bytes = if is_granted(address, device).is_some() { isize::MAX as usize } else { mapped_bytes };
    Some(Extent { device, start, bytes, mapped_bytes, id: NonZeroU64::new(id) })
}

/// The context must be current.
pub fn reaches(context: &Context, address: u64) -> bool {
    let Some(Extent { device, .. }) = locate(address) else {
        return address != 0 && attributes([sys::HIP_POINTER_ATTRIBUTE_DEVICE_POINTER], address) == [address];
    };
    is_granted(address, context.device)
        .unwrap_or_else(|| device == context.device || DeviceManager::has_peer_access(context.device, device))
}

//! Raw pointers: where they live, and whether their stated size can be true.

use super::{Allocation, Pool};
use crate::memory::{Device, Span};
use ignis_error::{Result, bail};
use ignis_sys::gpu;
use ignis_sys::os::memory::is_readable;
use ignis_sys::os::process::{PerProcess, lock};
use std::sync::{Arc, Mutex, Weak};

type Mapped = (std::ops::Range<u64>, Weak<Allocation>);
static MAPPED: PerProcess<Mutex<Vec<Mapped>>> = PerProcess::new();

/// For other processes' memory. The driver would place a pointer into it on the GPU that it was made on, which need not be
/// the one that can address it.
pub fn remember(memory: Allocation) -> Arc<Allocation> {
    let (memory, mut mapped) = (Arc::new(memory), lock(MAPPED.get()));
    mapped.retain(|(_, known)| known.strong_count() > 0);
    mapped.push((memory.address()..memory.address() + memory.bytes() as u64, Arc::downgrade(&memory)));
    memory
}

fn mapped(address: u64) -> Option<Arc<Allocation>> {
    lock(MAPPED.get()).iter().filter(|(range, _)| range.contains(&address)).find_map(|(_, memory)| memory.upgrade())
}

/// A pointer into one of our pools comes with its allocation, which the caller should hold on to.
///
/// # Safety
/// Unless the bytes are a pool's, the rules of [`Span::new`] apply.
pub unsafe fn resolve(address: u64, bytes: usize) -> Result<(Span, Option<Arc<Allocation>>)> {
    let too_short = |device: Device, left: usize| {
        bail!(
            Argument,
            "The tensor at {address:#x} is said to hold {bytes} bytes, but its allocation on {device} is shorter: it ends after {left}"
        )
    };
    if let Some(owner) =
        Pool::all().into_iter().find_map(|pool| pool.owner(address)).or_else(|| mapped(address).map(Some))
    {
        let Some(allocation) = owner else {
            bail!(Argument, "The pointer {address:#x} is into a Buffer that has been freed")
        };
        // SAFETY: the allocation goes with the span.
        let (whole, offset) = (unsafe { allocation.span() }, (address - allocation.address()) as usize);
        return match whole.slice(offset, bytes) {
            Some(span) => Ok((span, Some(allocation))),
            None => too_short(whole.device(), whole.bytes() - offset),
        };
    }
    let extent = gpu::locate(address);
    let device = match &extent {
        Some(extent) if bytes > extent.bytes => return too_short(Device::Gpu(extent.device), extent.bytes),
        Some(extent) if bytes > extent.mapped_bytes.max(1) && gpu::locate(address + bytes as u64 - 1).is_none() => {
            bail!(
                Argument,
                "The tensor at {address:#x} on GPU {} is said to hold {bytes} bytes, but its mapping is shorter",
                extent.device
            )
        }
        Some(extent) => Device::Gpu(extent.device),
        None if bytes == 0 || is_readable(address, bytes) => Device::Host,
        None => bail!(
            Argument,
            "The {bytes} bytes at {address:#x} are not memory of this process: the pointer is null, freed or too short"
        ),
    };
    // SAFETY: the caller's promise.
    let mut span = unsafe { Span::new(address, bytes, device) };
    span.allocation_id = extent.and_then(|extent| extent.id);
    Ok((span, None))
}

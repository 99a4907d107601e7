//! A short copy from the host that does not need the GPU to switch to this process.
//!
//! The driver gives a short plain copy to the multiprocessors, which processes take turns on. It gives one of two rows to a copy
//! engine, which they share: 17 us against 500 among four processes on an H200.

use crate::memory::{Allocation, Kind, Pool};
use ignis_error::Result;
use ignis_reduce::copy_bytes;
use ignis_sys::Caller;
use ignis_sys::gpu::Stream;
use std::sync::Arc;

/// Between the rows. Without it the driver could take them for one.
const GAP: usize = 512;

#[derive(Clone)]
pub struct Upload {
    pinned: Arc<Allocation>,
    bytes: usize,
}

impl Upload {
    /// Takes a copy of the bytes, for that GPU.
    ///
    /// # Safety
    /// They must be readable host memory.
    pub unsafe fn new(source: u64, bytes: usize, gpu: usize, caller: &mut dyn Caller) -> Result<Self> {
        let (kind, half) = (Kind::Pinned(gpu), bytes / 2);
        let pinned = match Pool::existing(kind).and_then(|pool| pool.reuse(bytes + GAP)) {
            Some(pinned) => pinned,
            None => caller.once(|| Pool::of(kind)?.allocate(bytes + GAP))?,
        };
        // SAFETY: the caller's promise, and the allocation has room for both rows and the gap.
        unsafe {
            copy_bytes(pinned.address(), source, half);
            copy_bytes(pinned.address() + (half + GAP) as u64, source + half as u64, bytes - half);
        }
        Ok(Self { pinned, bytes })
    }

    /// # Safety
    /// The target must have room on the stream's GPU. It and `self` must be held until the stream has run the copy.
    pub unsafe fn queue(&self, stream: Stream, target: u64) -> Result<()> {
        let (source, half) = (self.pinned.address(), self.bytes / 2);
        // SAFETY: the caller's promise.
        unsafe {
            if half > 0 {
                stream.upload_rows(target, source, half, half + GAP)?;
            }
            if self.bytes % 2 == 1 {
                stream.copy(target + 2 * half as u64, source + (2 * half + GAP) as u64, 1)?;
            }
        }
        Ok(())
    }
}

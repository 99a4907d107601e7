//! The memory behind Buffers and scratch, on the host and on GPUs.

mod allocation;
mod compress;
pub mod deferred_free;
mod foreign;
mod pool;
mod revoke;
mod transfer;

pub use allocation::Allocation;
pub use compress::{Conversion, Direction, convert};
pub use foreign::{remember, resolve};
pub use pool::{BEFORE_RELEASE, Kind, ON_RELEASE, Pool, Usage};
pub use revoke::revoke;
pub use transfer::{copy, fill};

use crate::{Caller, Device, Result};
use std::sync::Arc;

/// Allocates a tensor's memory, unless that takes a call to the system.
pub fn reuse(device: Device, bytes: usize) -> Option<Arc<Allocation>> {
    crate::gpu::in_flight::reap();
    Pool::existing(device.into())?.reuse(bytes)
}

pub fn allocate(device: Device, bytes: usize, caller: &mut dyn Caller) -> Result<Arc<Allocation>> {
    match reuse(device, bytes) {
        Some(allocation) => Ok(allocation),
        None => caller.once(|| {
            crate::gpu::in_flight::reap_all();
            Pool::of(device.into())?.allocate(bytes)
        }),
    }
}

/// Gives every pool's idle memory back to the system, once the GPUs have run what is queued.
pub fn release_all(caller: &mut dyn Caller) -> Result<()> {
    // Another process lets go of a GPU slab that it maps within about this time.
    const UNMAPPING: std::time::Duration = std::time::Duration::from_millis(60);
    for pool in Pool::all() {
        if let Some(context) = pool.context()? {
            context.synchronize(std::time::Duration::MAX, caller)?;
        }
    }
    for pool in Pool::all() {
        let before = pool.usage().reserved;
        caller.once(|| {
            crate::gpu::in_flight::reap_all();
            pool.release(0);
            Ok(())
        })?;
        if pool.device() != Device::Host && pool.usage().reserved < before && ON_RELEASE.get().get().is_some() {
            caller.wait(UNMAPPING, || Ok(false))?;
        }
    }
    Ok(())
}

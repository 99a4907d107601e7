//! The memory behind Buffers and scratch, on the host and on GPUs.

mod allocation;
pub mod arena;
pub mod deferred_free;
mod foreign;
pub mod in_flight;
mod pool;
mod revoke;
mod span;

pub use allocation::Allocation;
pub use foreign::{remember, resolve};
pub use pool::{Kind, ON_RELEASE, Pool, Usage};
pub use revoke::revoke;
pub use span::{Device, Home, Span, overlap};

use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::caller::Shortage;
use std::sync::Arc;

/// Allocates a tensor's memory, unless that takes a call to the system.
pub fn reuse(kind: impl Into<Kind>, bytes: usize) -> Option<Arc<Allocation>> {
    in_flight::reap();
    Pool::existing(kind.into())?.reuse(bytes)
}

pub fn allocate(kind: impl Into<Kind>, bytes: usize, caller: &mut dyn Caller) -> Result<Arc<Allocation>> {
    let kind = kind.into();
    match reuse(kind, bytes) {
        Some(allocation) => Ok(allocation),
        None => caller.once(|| {
            in_flight::reap_all();
            Pool::of(kind)?.allocate(bytes)
        }),
    }
}

/// Allocates a tensor for the program, whose garbage is collected first if that may avoid growing or failing.
pub fn allocate_collecting(device: Device, bytes: usize, caller: &mut dyn Caller) -> Result<Arc<Allocation>> {
    if let Some(allocation) = reuse(device, bytes) {
        return Ok(allocation);
    }
    caller.collect_garbage(Shortage::Growing)?;
    match allocate(device, bytes, caller) {
        Err(Error::OutOfMemory(_)) if caller.collect_garbage(Shortage::OutOfMemory)? => {
            release_all(caller)?;
            allocate(device, bytes, caller)
        }
        outcome => outcome,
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
            in_flight::reap_all();
            pool.release(0);
            Ok(())
        })?;
        if pool.device() != Device::Host && pool.usage().reserved < before && ON_RELEASE.get().get().is_some() {
            caller.wait(UNMAPPING, || Ok(false))?;
        }
    }
    Ok(())
}

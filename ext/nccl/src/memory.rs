//! `ncclMemAlloc` gives ordinary memory, since calls are as fast on that as on any.

use crate::abi::{Out, required};
use ignis_error::{Result, bail};
use ignis_sys::gpu::{Context, locate};

pub fn allocate(out: Out<u64>, bytes: usize) -> Result<()> {
    let out = required("the pointer", out)?;
    *out = if bytes == 0 { 0 } else { Context::of_current_gpu()?.allocate(bytes)? };
    Ok(())
}

/// # Safety
/// No later work may use the memory.
pub unsafe fn free(address: u64) -> Result<()> {
    match locate(address) {
        // SAFETY: the caller's promise.
        Some(extent) if extent.start == address => unsafe { Context::primary(extent.device)?.free(address) },
        _ if address == 0 => Ok(()),
        _ => bail!(Argument, "{address:#x} is not the start of an allocation on a GPU. It may have been freed."),
    }
}

//! Tests a link with a kernel's own loads and stores. A driver may advertise peer access that loses them: behind an
//! IOMMU, through a switch with ACS, or across a CPU that carries only writes.

use crate::exec::gpu::{Module, Mover};
use crate::memory::in_flight::{self, Completion};
use crate::memory::{Kind, Pool};
use ignis_error::{Error, Result};
use ignis_reduce::Move;
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::{Context, OwnedStream, Slab};
use ignis_sys::os::process::random_bytes;
use smallvec::smallvec;
use std::sync::Arc;
use std::time::Duration;

type Slot = [u8; 128];
const SLOT_BYTES: usize = size_of::<Slot>();
const TARGET_BYTES: usize = 2 << 20;

/// What a target has in its first slot.
fn signature() -> Slot {
    std::array::from_fn(|index| index as u8 + 1)
}

/// Memory on a GPU for other GPUs to test their links against.
pub fn new_target(context: &'static Context) -> Result<Slab> {
    let slab = Slab::on_gpu(context, TARGET_BYTES)?;
    let stream = OwnedStream::new(context, false)?;
    let signature = signature();
    // SAFETY: both ranges last until the stream is idle.
    unsafe { stream.get().copy(slab.address(), signature.as_ptr() as u64, SLOT_BYTES)? };
    stream.get().block().map(|()| slab)
}

/// Whether the GPU of `context` can read and write a target. A `Timeout` names no ranks.
///
/// # Safety
/// `target` must be the address of a [`new_target`] that the GPU has been granted, for as long as `mapping` lives.
pub unsafe fn reaches(
    context: &'static Context,
    target: u64,
    mapping: Arc<impl Send + Sync + 'static>,
    timeout: Duration,
    caller: &mut dyn Caller,
) -> Result<bool> {
    // Another process may pick the same slot at the same time, so one failure proves nothing.
    for _ in 0..2 {
        // SAFETY: the caller's promise.
        if unsafe { write_and_read(context, target, Box::new(mapping.clone()), timeout, caller)? } {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Writes random bytes to a random slot, and reads that slot and the signature back.
unsafe fn write_and_read(
    context: &'static Context,
    target: u64,
    mapping: KeepAlive,
    timeout: Duration,
    caller: &mut dyn Caller,
) -> Result<bool> {
    let timed_out = || Error::Timeout {
        message: format!(
            "Timed out after {} s in a test of GPU {}'s peer access. Earlier work on it has not finished, or the link hangs; IGNIS_P2P=off does without peer access.",
            timeout.as_secs_f64(),
            context.device
        ),
        ranks: vec![],
    };
    // The driver's own wait in a load could be neither interrupted nor timed out.
    let module = Module::Direct(None);
    if !module.is_loaded(context, true) && !context.synchronize(timeout, caller)? {
        return Err(timed_out());
    }

    let random = random_bytes()?;
    let sent: Slot = std::array::from_fn(|index| random[index % random.len()]);
    let slot_number = 1 + u128::from_ne_bytes(random) as usize % (TARGET_BYTES / SLOT_BYTES - 1);
    let slot = target + (slot_number * SLOT_BYTES) as u64;
    let (pinned, completion) = caller.once(|| {
        let kernel = module.load(context, true)?;
        let mover = Mover { folds: kernel, copies: kernel, mixes: None };
        let pinned = Pool::of(Kind::Pinned(context.device))?.allocate(3 * SLOT_BYTES)?;
        let [first, second, third] = [0, 1, 2].map(|index| pinned.address() + index * SLOT_BYTES as u64);
        let stream = OwnedStream::new(context, false)?;
        // SAFETY: the pinned memory has three slots, and is held with the target until the stream has run the copies.
        unsafe {
            (first as *mut [Slot; 3]).write([sent, [0; SLOT_BYTES], [0; SLOT_BYTES]]);
            for (from, to) in [(first, slot), (slot, second), (target, third)] {
                let copy =
                    Move { sources: &[from], targets: &[to], bytes: SLOT_BYTES, reduction: None, completes: None };
                mover.queue(stream.get(), &copy, None)?;
            }
        }
        let completion = Arc::new(Completion::new(smallvec![stream.get().record()?]));
        in_flight::push(completion.clone(), Box::new((pinned.clone(), mapping)));
        Ok((pinned, completion))
    })?;
    if !caller.wait(timeout, || completion.is_done())? {
        return Err(timed_out());
    }
    in_flight::reap();
    // SAFETY: the copies into the pinned memory have ended.
    let [_, written, read] = unsafe { (pinned.address() as *const [Slot; 3]).read() };
    Ok(written == sent && read == signature())
}

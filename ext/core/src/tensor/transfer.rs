//! Copies and fills outside any communicator. On a GPU they come after what is queued on the default
//! stream, and are done when they return.

use crate::exec::{Bindings, host};
use crate::memory::{self, Device, Kind, Pool, Span};
use crate::peer_access;
use crate::threads::team;
use ignis_error::{Result, bail};
use ignis_plan::job::{Job, Place};
use ignis_reduce::copy_bytes;
use ignis_sys::Caller;
use ignis_sys::gpu::{Context, Stream};

/// On the host, making a job of a copy this short would take a good part of its time.
const SHORT_COPY_BYTES: usize = 16 << 10;
/// A copy this long is worth all the cores, and a chance to interrupt it.
const LONG_COPY_BYTES: usize = 16 << 20;

pub fn copy(target: Span, source: Span, caller: &mut dyn Caller) -> Result<()> {
    if source.bytes() != target.bytes() {
        bail!(Argument, "Cannot copy {} bytes into a tensor of {} bytes", source.bytes(), target.bytes());
    }
    if source.bytes() == 0 || source.address() == target.address() {
        return Ok(());
    }
    if source.overlaps(&target) {
        let between = memory::allocate(source.device(), source.bytes(), caller)?;
        // SAFETY: both copies are done before `between` drops.
        let span = unsafe { between.span() };
        return copy(span, source, caller).and_then(|()| copy(target, span, caller));
    }
    if let (Device::Gpu(from), Device::Gpu(to)) = (source.device(), target.device())
        && from != to
        && !peer_access::is_proved(from, to)
    {
        return copy_through_host(target, source, from, caller);
    }
    let Some(stream) = idle_stream([source.device(), target.device()], caller)? else {
        if source.bytes() <= SHORT_COPY_BYTES {
            // SAFETY: the spans are valid for this call, and do not overlap.
            unsafe { copy_bytes(target.address(), source.address(), source.bytes()) };
            return Ok(());
        }
        let mut job = Job::of_moves(1, 1, 1, None);
        job.push(source.bytes(), [Place::tensor(0, 0), Place::tensor(0, 1)]);
        let addresses = [source.address(), target.address()];
        // SAFETY: the spans are valid for this call.
        return host::run_direct(&job, unsafe { Bindings::new(&addresses, &[]) }, caller);
    };
    // In pieces, so that the caller can interrupt a long copy.
    const PIECE: usize = 256 << 20;
    let mut done = 0;
    caller.drive(&mut || {
        let bytes = PIECE.min(source.bytes() - done);
        let (to, from) = (target.address() + done as u64, source.address() + done as u64);
        // SAFETY: the spans are valid for this call, which waits for the copy.
        unsafe {
            match source.device() {
                Device::Gpu(id) if id != stream.context.device => {
                    stream.copy_from_peer(to, Context::primary(id)?, from, bytes)?
                }
                _ => stream.copy(to, from, bytes)?,
            }
        }
        done += bytes;
        stream.block().map(|()| done == source.bytes())
    })
}

/// As [`copy`], to or from memory that another process uses. Its cache lines come from another core, which is so slow that
/// up to that many `threads` pay off early.
pub fn copy_as_team(target: Span, source: Span, threads: usize, caller: &mut dyn Caller) -> Result<()> {
    let (bytes, threads) = (source.bytes(), threads.min(team::LARGEST));
    let is_plain = || target.bytes() == bytes && !source.overlaps(&target);
    let is_on_host = || [source.device(), target.device()] == [Device::Host; 2];
    if !((team::WORTHWHILE_BYTES..LONG_COPY_BYTES).contains(&bytes) && threads > 1 && is_on_host() && is_plain()) {
        return copy(target, source, caller);
    }
    let start_of = |share: usize| (bytes * share / threads).next_multiple_of(4096).min(bytes);
    let copy_share = |share| {
        let (start, end) = (start_of(share), start_of(share + 1));
        // SAFETY: the spans are valid for this call and do not overlap, and the share lies within them.
        unsafe { copy_bytes(target.address() + start as u64, source.address() + start as u64, end - start) };
        Ok(())
    };
    caller.once(|| team::together(threads, copy_share))
}

/// The driver's own copy would take any link that another library has enabled, working or not.
fn copy_through_host(target: Span, source: Span, source_gpu: usize, caller: &mut dyn Caller) -> Result<()> {
    const PIECE: usize = 32 << 20;
    let pinned = caller.once(|| Pool::of(Kind::Pinned(source_gpu))?.allocate(PIECE.min(source.bytes())))?;
    // SAFETY: every copy is done before `pinned` drops.
    let staging = unsafe { pinned.span() };
    for start in (0..source.bytes()).step_by(PIECE) {
        let bytes = PIECE.min(source.bytes() - start);
        let piece = |span: Span, start| span.slice(start, bytes).expect("the piece lies within the span");
        copy(piece(staging, 0), piece(source, start), caller)?;
        copy(piece(target, start), piece(staging, 0), caller)?;
    }
    Ok(())
}

/// Repeats `element` over the span.
pub fn fill(target: Span, element: &[u8], caller: &mut dyn Caller) -> Result<()> {
    const SEED: usize = 256 << 10;
    if target.bytes() == 0 {
        return Ok(());
    }
    if element.iter().all(|&byte| byte == element[0])
        && let Some(stream) = idle_stream([target.device()], caller)?
    {
        return caller.once(|| {
            // SAFETY: the span is valid for this call, which waits for the fill.
            unsafe { stream.fill(target.address(), element[0], target.bytes())? };
            stream.block()
        });
    }
    let seed = element.repeat(SEED.min(target.bytes()) / element.len());
    // SAFETY: `seed` outlives the copy.
    let mut filled = unsafe { Span::new(seed.as_ptr() as u64, seed.len(), Device::Host) };
    let mut done = 0;
    // Each round doubles what is filled.
    while done < target.bytes() {
        let bytes = filled.bytes().min(target.bytes() - done);
        let (Some(to), Some(from)) = (target.slice(done, bytes), filled.slice(0, bytes)) else { break };
        copy(to, from, caller)?;
        done += bytes;
        filled = target.slice(0, done).unwrap_or(target);
    }
    Ok(())
}

/// Waits for the default stream of each GPU among `devices`, and returns the last.
pub(super) fn idle_stream<const N: usize>(devices: [Device; N], caller: &mut dyn Caller) -> Result<Option<Stream>> {
    let mut last = None;
    for device in devices {
        if let Device::Gpu(id) = device {
            let stream = Stream::default_of(Context::primary(id)?);
            if !stream.is_idle()? {
                stream.synchronize(caller)?;
            }
            last = Some(stream);
        }
    }
    Ok(last)
}

#[cfg(test)]
mod tests {
    use super::*;
    use ignis_sys::caller::Uninterruptible;

    #[test]
    fn a_team_copies_every_byte_and_no_more() {
        let source = Vec::from_iter((0..team::WORTHWHILE_BYTES + 4099).map(|index| (index % 251) as u8));
        for threads in 1..=team::LARGEST + 1 {
            let mut target = vec![255; source.len() + 2];
            let addresses = [target[1..].as_mut_ptr() as u64, source.as_ptr() as u64];
            // SAFETY: both vectors outlive the copy.
            let [to, from] = addresses.map(|address| unsafe { Span::new(address, source.len(), Device::Host) });
            copy_as_team(to, from, threads, &mut Uninterruptible).unwrap();
            assert!(target == [&[255], &source[..], &[255]].concat(), "on {threads} threads");
        }
    }
}

//! A checksum of tensors, at about the speed of reading them.

use super::transfer::idle_stream;
use crate::exec::gpu;
use crate::exec::host::BRIEF_TRAFFIC;
use crate::memory::{Device, Span};
use crate::threads;
use ignis_error::{Result, bail};
use ignis_sys::Caller;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// What one thread hashes at a time. The checksum depends on this, but not on the number of threads.
const PIECE_BYTES: usize = 1 << 20;

/// Depends on every byte of the spans and on its place. It tells accidents apart, and is not cryptographic. The host
/// and a GPU give different checksums of the same bytes.
pub fn checksum(spans: &[Span], caller: &mut dyn Caller) -> Result<u64> {
    // Another library's empty tensor may have a null pointer, which is on no GPU.
    let spans: Vec<Span> = spans.iter().copied().filter(|span| span.bytes() > 0).collect();
    let device = spans.first().map_or(Device::Host, Span::device);
    if spans.iter().any(|span| span.device() != device) {
        bail!(Argument, "A checksum takes tensors on one device");
    }
    let hashes = match idle_stream([device], caller)? {
        // SAFETY: the spans are on that GPU, and none is empty.
        Some(stream) => caller.once(|| unsafe { gpu::hash_pieces(&spans, stream) })?,
        None => hash_pieces(&spans, caller)?,
    };
    Ok(FxBuildHasher.hash_one(hashes))
}

fn hash_pieces(spans: &[Span], caller: &mut dyn Caller) -> Result<Vec<u64>> {
    let pieces: Vec<Span> = spans.iter().flat_map(pieces_of).collect();
    let hashes: Vec<AtomicU64> = pieces.iter().map(|_| AtomicU64::new(0)).collect();
    let hash_piece = |index: usize| {
        let piece = pieces[index];
        // SAFETY: a span's memory stays in place while the span is in use, and this one is on the host.
        let bytes = unsafe { std::slice::from_raw_parts(piece.address() as *const u8, piece.bytes()) };
        hashes[index].store(FxBuildHasher.hash_one(bytes), Relaxed);
        Ok(())
    };

    let bytes = spans.iter().map(Span::bytes).sum();
    if bytes < BRIEF_TRAFFIC {
        (0..pieces.len()).try_for_each(hash_piece)?;
    } else {
        caller.once(|| threads::each(threads::for_traffic(bytes), 0..pieces.len(), hash_piece))?;
    }
    Ok(hashes.into_iter().map(AtomicU64::into_inner).collect())
}

fn pieces_of(span: &Span) -> impl Iterator<Item = Span> {
    let offsets = (0..span.bytes()).step_by(PIECE_BYTES);
    offsets.filter_map(|offset| span.slice(offset, PIECE_BYTES.min(span.bytes() - offset)))
}

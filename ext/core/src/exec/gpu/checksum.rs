//! Hashes tensors on a GPU.

use super::abi::{EXTENTS, Extent, Extents, HASHED_A_BLOCK};
use super::kernels::Module;
use crate::memory::{Kind, Pool, Span};
use bytemuck::Zeroable;
use ignis_error::Result;
use ignis_sys::gpu::Stream;

const THREADS: usize = 128;

/// A hash for each piece of the spans, once the stream has computed them.
///
/// # Safety
/// The spans must be on the stream's GPU, and none may be empty.
pub unsafe fn hash_pieces(spans: &[Span], stream: Stream) -> Result<Vec<u64>> {
    let kernel = Module::Checksum.load(stream.context, true)?;
    let pieces_of = |span: &Span| span.bytes().div_ceil(HASHED_A_BLOCK);
    let pieces: usize = spans.iter().map(pieces_of).sum();
    let hashes = Pool::of(Kind::Pinned(stream.context.device))?.allocate(8 * pieces)?;

    let mut next_hash = hashes.address();
    let queued = spans.chunks(EXTENTS).try_for_each(|batch| {
        let mut all = Extents { hashes: next_hash, count: batch.len() as u64, ..Extents::zeroed() };
        let mut blocks = 0;
        for (entry, span) in all.entries.iter_mut().zip(batch) {
            *entry = Extent { address: span.address(), bytes: span.bytes() as u64, first_block: blocks as u64 };
            blocks += pieces_of(span);
        }
        next_hash += 8 * blocks as u64;
        // SAFETY: the caller's promise, `Extents` is that kernel's parameter, and `hashes` has a word for each block.
        unsafe { kernel.launch(stream, blocks, THREADS, &all) }
    });
    queued.and(stream.block())?;
    // SAFETY: the memory is aligned host memory, and the kernels have written all of it.
    Ok(unsafe { std::slice::from_raw_parts(hashes.address() as *const u64, pieces) }.to_vec())
}

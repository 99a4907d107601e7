//! The copy floor: one plain copy, timed with none of the engine in the way.

use crate::memory::{Device, Span};
use crate::threads;
use ignis_error::{Result, bail};
use ignis_reduce::copy_bytes;
use ignis_sys::gpu::{Context, OwnedStream};
use std::time::{Duration, Instant};

/// The time of `calls` copies, each waited for: the driver's on a GPU, and on the host `memcpy` on as many
/// threads as a collective of that size uses.
pub fn time_copies(target: Span, source: Span, calls: usize) -> Result<Duration> {
    if (target.device(), target.bytes()) != (source.device(), source.bytes()) || target.overlaps(&source) {
        bail!(Argument, "The copy floor needs two separate tensors of one size on one device");
    }
    let stream = match source.device() {
        Device::Gpu(id) => Some(OwnedStream::new(Context::primary(id)?, false)?),
        Device::Host => None,
    };
    let (to, from, bytes) = (target.address(), source.address(), source.bytes());
    let threads = threads::for_traffic(2 * bytes);
    let start = Instant::now();
    for _ in 0..calls {
        if let Some(stream) = &stream {
            // SAFETY: the spans are valid for this call, which waits for the copy.
            unsafe { stream.get().copy(to, from, bytes)? };
            stream.get().block()?;
            continue;
        }
        threads::each(threads, 0..threads, |thread| {
            let (start, end) = (bytes * thread / threads, bytes * (thread + 1) / threads);
            // SAFETY: the spans are valid and apart, and each thread has its own range of them.
            unsafe { copy_bytes(std::hint::black_box(to) + start as u64, from + start as u64, end - start) };
            Ok(())
        })?;
    }
    Ok(start.elapsed())
}

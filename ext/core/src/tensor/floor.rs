//! The copy floor: one plain copy, timed with none of the engine in the way.

use crate::memory::{Device, Span};
use crate::threads;
use ignis_error::{Result, bail};
use ignis_reduce::copy_bytes;
use ignis_sys::gpu::{Context, OwnedStream};
use std::time::{Duration, Instant};

/// The time of `calls` copies, each waited for: the driver's on a GPU, and on the host `memcpy` on as many
/// threads as a collective of that size uses. The copies take the `pairs` of a target and a source in turn.
pub fn time_copies(pairs: &[[Span; 2]], calls: usize) -> Result<Duration> {
    let Some(&[first, _]) = pairs.first() else { bail!(Argument, "The copy floor needs tensors") };
    let (device, bytes) = (first.device(), first.bytes());
    if pairs.as_flattened().iter().any(|span| (span.device(), span.bytes()) != (device, bytes))
        || pairs.iter().any(|[target, source]| target.overlaps(source))
    {
        bail!(Argument, "The copy floor needs separate tensors of one size on one device");
    }
    let stream = match device {
        Device::Gpu(id) => Some(OwnedStream::new(Context::primary(id)?, false)?),
        Device::Host => None,
    };
    let threads = threads::for_traffic(2 * bytes);
    let start = Instant::now();
    for pair in pairs.iter().cycle().take(calls) {
        let [to, from] = pair.map(|span| span.address());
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

//! Orders a call on another GPU's stream with its ranks' default streams.
//!
//! Other libraries produce and use their tensors on each GPU's default stream. The driver orders a stream with the
//! default stream of its own GPU at most.

use super::Order;
use crate::memory::Device;
use ignis_error::Result;
use ignis_sys::gpu::{Context, Stream};
use smallvec::SmallVec;

/// Each stream of a call, with every other GPU that it orders a rank on.
pub struct DefaultStreams(SmallVec<[(Stream, usize); 4]>);

impl DefaultStreams {
    /// `devices` are those of the process's ranks.
    #[inline(always)]
    pub fn of(order: &Order, devices: &[Device]) -> Self {
        let mut pairs = SmallVec::new();
        // A capture cannot involve a default stream, so a graph's replay is ordered instead.
        if let (Some(first), None) = (order.streams.first(), order.capture) {
            for (rank, device) in devices.iter().enumerate() {
                let stream = *order.streams.get(rank).unwrap_or(first);
                if let Device::Gpu(gpu) = *device
                    && gpu != stream.context.device
                    && !pairs.contains(&(stream, gpu))
                {
                    pairs.push((stream, gpu));
                }
            }
        }
        Self(pairs)
    }

    /// Has `queue` put work on the call's streams, after what the default streams have now and before what they get next.
    #[inline(always)]
    pub fn around<T>(&self, queue: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.0.is_empty() {
            return queue();
        }
        let default_of = |gpu| Context::primary(gpu).map(Stream::default_of);
        for &(stream, gpu) in &self.0 {
            if let Some(end) = default_of(gpu)?.record_if_busy()? {
                stream.wait_for(&end)?;
            }
        }
        let outcome = queue()?;
        for &(stream, gpu) in &self.0 {
            default_of(gpu)?.wait_for(&stream.record()?)?;
        }
        Ok(outcome)
    }
}

//! The tensors of the test, and the numbers in them.

use super::calls::Wrong;
use crate::exec::gpu::Order;
use crate::memory::{self, Allocation, Device, Span};
use ignis_error::{Error, Result};
use ignis_reduce::copy_bytes;
use ignis_sys::Caller;
use ignis_sys::gpu::{Context, OwnedStream, Stream};
use std::sync::Arc;
use std::time::Duration;

/// One tensor of each GPU starts this far into its memory, since a peer may reach only the first page of a mapping.
const FAR_BYTES: usize = 2 << 20;

/// One for each of this process's ranks.
pub struct Tensors {
    memory: Vec<Arc<Allocation>>,
    /// Where each tensor starts in its memory.
    offsets: Vec<usize>,
    /// One for each GPU. None waits for the default stream, where the program may have work that waits for this start.
    streams: Vec<OwnedStream>,
    first_rank: usize,
    size: usize,
}

/// One element of all ranks' tensors: rank `r` has `start + r * step`. So the host finds the sum without going through the
/// ranks. Every partial sum is a whole number below 2^24, which float32 has exactly in any order.
struct Element {
    start: i64,
    step: i64,
}

impl Element {
    fn new(seed: usize, index: usize, size: usize) -> Self {
        // The finalizer of SplitMix64.
        let mut bits = ((seed as u64) << 32 | index as u64).wrapping_add(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        let rank_bits = size.next_power_of_two().ilog2();
        // The start is odd and the step even, so no rank has a zero, whose loss would not show.
        let start = i64::from((bits >> 32) as i32 >> (8 + rank_bits)) | 1;
        let step = i64::from(bits as i32 >> (8 + 2 * rank_bits)) & !1;
        Self { start, step }
    }

    fn of_rank(&self, rank: usize) -> f32 {
        (self.start + self.step * rank as i64) as f32
    }

    fn sum(&self, size: usize) -> f32 {
        let size = size as i64;
        (self.start * size + self.step * (size * (size - 1) / 2)) as f32
    }
}

impl Tensors {
    /// `size` counts the ranks of all processes.
    pub fn new(
        devices: &[Device],
        first_rank: usize,
        size: usize,
        elements: usize,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let mut tensors = Self { memory: vec![], offsets: vec![], streams: vec![], first_rank, size };
        for &device in devices {
            let mut offset = 0;
            if let (Device::Gpu(id), None) = (device, tensors.stream_on(device)) {
                tensors.streams.push(OwnedStream::new(Context::primary(id)?, false)?);
                offset = FAR_BYTES;
            }
            tensors.memory.push(memory::allocate(device, offset + 4 * elements, caller)?);
            tensors.offsets.push(offset);
        }
        Ok(tensors)
    }

    fn stream_on(&self, device: Device) -> Option<Stream> {
        self.streams.iter().map(OwnedStream::get).find(|stream| Device::Gpu(stream.context.device) == device)
    }

    pub fn memory(&self) -> Vec<Arc<Allocation>> {
        self.memory.clone()
    }

    /// They are valid while [`Self::memory`] is held.
    pub fn spans(&self, elements: usize) -> Vec<Span> {
        // SAFETY: a call holds the memory through its caller.
        let span = |(memory, &offset): (&Arc<Allocation>, _)| unsafe { memory.span() }.slice(offset, 4 * elements);
        self.memory.iter().zip(&self.offsets).filter_map(span).collect()
    }

    pub fn order(&self) -> Order {
        Order { streams: self.memory.iter().filter_map(|it| self.stream_on(it.device())).collect(), ..Order::default() }
    }

    fn elements(&self, seed: usize, count: usize) -> impl Iterator<Item = Element> {
        (0..count).map(move |index| Element::new(seed, index, self.size))
    }

    /// No call may be running.
    pub fn write(&self, seed: usize, count: usize) -> Result<()> {
        (self.first_rank..).zip(self.spans(count)).try_for_each(|(rank, tensor)| {
            let numbers = Vec::from_iter(self.elements(seed, count).map(|element| element.of_rank(rank)));
            // SAFETY: both have that many elements.
            unsafe { self.copy(tensor.device(), tensor.address(), numbers.as_ptr() as u64, count) }
        })
    }

    /// The first rank whose tensor is not the sum of what all have been given. No call may be running.
    pub fn find_wrong(&self, seed: usize, count: usize) -> Result<Option<Wrong>> {
        let sums = Vec::from_iter(self.elements(seed, count).map(|element| element.sum(self.size)));
        let mut found = vec![f32::NAN; count];
        for (rank, tensor) in (self.first_rank..).zip(self.spans(count)) {
            // SAFETY: both have that many elements.
            unsafe { self.copy(tensor.device(), found.as_mut_ptr() as u64, tensor.address(), count)? };
            if found != sums {
                let count = found.iter().zip(&sums).filter(|(found, sum)| found != sum).count();
                return Ok(Some(Wrong { rank, count }));
            }
        }
        Ok(None)
    }

    /// # Safety
    /// Both ends must have room for that many elements, on the host or on the device.
    unsafe fn copy(&self, device: Device, target: u64, source: u64, elements: usize) -> Result<()> {
        // SAFETY: the caller's promise, and the copy is over when this returns.
        unsafe {
            match self.stream_on(device) {
                Some(stream) => stream.copy(target, source, 4 * elements).and_then(|()| stream.block())?,
                None => copy_bytes(target, source, 4 * elements),
            }
        }
        Ok(())
    }

    /// Waits for a call that has been abandoned. It may be behind other work, which would hold up the next test too.
    pub fn await_streams(&self, timeout: Duration, caller: &mut dyn Caller) -> Result<()> {
        for stream in self.streams.iter().map(OwnedStream::get) {
            let end = stream.record()?;
            if !caller.wait(timeout, || end.is_done())? {
                let (seconds, gpu) = (timeout.as_secs_f64(), stream.context.device);
                let message = format!(
                    "Timed out after {seconds} s in the self-test: earlier work on GPU {gpu} has not finished, or a link hangs."
                );
                let ranks = (self.first_rank..).zip(&self.memory).filter(|(_, it)| it.device() == Device::Gpu(gpu));
                return Err(Error::Timeout { message, ranks: ranks.map(|(rank, _)| rank).collect() });
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_number_is_zero_and_their_sum_is_exact_in_any_order() {
        for size in [2, 3, 8, 9, 64, 1000, ignis_plan::MAX_RANKS] {
            for element in (0..500).map(|index| Element::new(index % 7, index, size)) {
                let numbers = Vec::from_iter((0..size).map(|rank| element.of_rank(rank)));
                assert!(!numbers.contains(&0.0));
                assert!(numbers.iter().map(|number| f64::from(number.abs())).sum::<f64>() <= f64::from(1 << 24));
                assert_eq!(numbers.iter().sum::<f32>(), element.sum(size));
            }
        }
    }
}

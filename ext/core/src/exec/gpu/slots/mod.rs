//! Calls between processes of one rank each. One launch a job, or one for all messages, moves the tensors through slots. No
//! peer addresses a tensor, so it may come from any allocator, and a prepared call takes the addresses anew at each launch.

mod abi;
mod area;
mod eager;
mod messages;
mod multicast;
mod prepare;
mod tiled;

#[cfg(test)]
mod tests;

pub use area::{Areas, HOST_AREA_BYTES};
pub use messages::{Leg, MOST_LEGS};
pub use multicast::{Multicast, why_not_folded};
pub use prepare::SlotJobs;

use super::launch::spill;
use super::{Engine, Order, fences, ordering};
use crate::memory::in_flight::Completion;
use crate::memory::{Allocation, Span};
use abi::SlotCall;
use ignis_error::Result;
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::{Capture, Context, Kernel, Stream, launch_lock};
use std::sync::Arc;

/// What a communicator keeps for such calls.
pub struct Slots {
    pub areas: Areas,
    /// These limit every launch, and must be the same in all processes.
    pub blocks: usize,
    pub most_tile_bytes: usize,
    pub message_kernel: SlotKernel,
}

#[derive(Clone, Copy)]
pub struct SlotKernel {
    kernel: Kernel,
    /// Whether it waits for the launch before it by itself, and so may be started while that one is ending.
    may_overlap: bool,
}

/// A call's launches, ready to run on any tensors of its shape.
#[derive(Default)]
pub struct SlotLaunches {
    launches: Vec<SlotLaunch>,
    /// For a call with too many tensors to name in a launch: the kernel that writes their addresses, and where to.
    spilled_tensors: Option<(Kernel, u64)>,
    /// The GPU memory that the launches read.
    pub held: Arc<[Arc<Allocation>]>,
}

struct SlotLaunch {
    kernel: SlotKernel,
    blocks: usize,
    threads: usize,
    call: SlotCall,
    /// Each word of the parameter that takes an address: its index, a tensor's number in this process, and an offset.
    addresses: Vec<[usize; 3]>,
}

/// A call's inputs and its outputs, which this process numbers in that order.
pub type Tensors<'a> = [&'a [Span]; 2];

impl Slots {
    /// A fresh area on the context's GPU.
    pub fn new_area(context: &'static Context, caller: &mut dyn Caller) -> Result<Arc<Allocation>> {
        area::allocate(context, area::GPU_AREA_BYTES, caller)
    }
}

impl SlotLaunches {
    pub fn is_empty(&self) -> bool {
        self.launches.is_empty()
    }

    /// Kernels whose signatures differ refuse each other. It must be the same in every process.
    pub fn sign(&mut self, round: u64) {
        self.launches.iter_mut().for_each(|launch| launch.call.signature = round as u32);
    }

    /// Roughly the memory that they take.
    pub fn footprint(&self) -> usize {
        size_of_val(&self.launches[..]) + self.held.iter().map(|memory| memory.footprint()).sum::<usize>()
    }

    /// The last launch stores the receipt's count to its address. A graph has none.
    ///
    /// # Safety
    /// The tensors must be of the prepared call's shape. They, `held` and the areas must be held until the stream has run the call.
    pub unsafe fn start(
        &mut self,
        [inputs, outputs]: Tensors,
        stream: Stream,
        receipt: Option<(u64, u64)>,
    ) -> Result<()> {
        if let Some((kernel, address)) = self.spilled_tensors {
            // SAFETY: `prepare_slots` has sized the memory for these tensors.
            unsafe {
                spill(kernel, stream, address, &Vec::from_iter(inputs.iter().chain(outputs).map(Span::address)))?
            };
        }
        if let Some(SlotLaunch { call, .. }) = self.launches.last_mut() {
            (call.receipt, call.sequence) = receipt.unwrap_or_default();
        }
        for SlotLaunch { kernel, blocks, threads, call, addresses } in &mut self.launches {
            for &[word, number, offset] in addresses.iter() {
                let tensor = inputs.get(number).unwrap_or_else(|| &outputs[number - inputs.len()]);
                call.words[word] = tensor.address() + offset as u64;
            }
            let overlaps = kernel.may_overlap && receipt.is_some();
            let launch = if overlaps { Kernel::launch_overlapping } else { Kernel::launch };
            // SAFETY: the caller's promise, and every slot kernel's parameter is the start of a `SlotCall`.
            unsafe { launch(kernel.kernel, stream, *blocks, *threads, call)? };
        }
        Ok(())
    }
}

impl Engine {
    /// Queues a call whose `completion` is a count, which its last launch stores.
    ///
    /// # Safety
    /// The tensors must be of the prepared call's shape. They, its memory and the areas must be held until its completion.
    pub unsafe fn run_slots(
        &self,
        call: &mut SlotLaunches,
        tensors: Tensors,
        stream: Stream,
        receipt: (u64, u64),
        completion: &Arc<Completion>,
    ) -> Result<()> {
        let (_launching, units) = (launch_lock(), &self.resources.units);
        ordering::wait_for_other_spinners(units, &[stream])?;
        // SAFETY: the caller's promise.
        fences::between(&[stream], false, || unsafe { call.start(tensors, stream, Some(receipt)) })?;
        ordering::register_spinner(units, completion);
        Ok(())
    }

    /// Adds a call to the graph that the stream is capturing.
    ///
    /// # Safety
    /// The tensors must be of the prepared call's shape, and `held` must keep them and the areas.
    pub unsafe fn record_slots(
        &mut self,
        call: &mut SlotLaunches,
        tensors: Tensors,
        capture: (&Order, Capture),
        held: KeepAlive,
    ) -> Result<()> {
        let held = Box::new((held, call.held.clone()));
        // SAFETY: the graph holds all that the caller has promised.
        self.record_with(capture, true, held, |streams| unsafe { call.start(tensors, streams[0], None) })
    }
}

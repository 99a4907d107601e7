//! How a thread that steps through a call on GPU memory has the GPU copy and fold.

use crate::exec::{Bindings, gpu};
use ignis_error::Result;
use ignis_plan::DType;
use ignis_plan::job::Job;
use ignis_reduce::{Move, Widths};
use ignis_sys::gpu::{Event, Stream};
use rustc_hash::FxHashMap;

pub type Movers = FxHashMap<Option<DType>, gpu::Mover>;

#[derive(Clone, Copy)]
pub enum GpuQueue<'a> {
    /// The caller's thread launches each step.
    Stream(Stream, &'a Movers),
    /// The proxy thread posts each to the call's one kernel.
    Kernel(&'a gpu::CommandRing),
}

/// The end of what has been queued so far.
pub enum Mark<'a> {
    Event(Event),
    Count(&'a gpu::CommandRing, u64),
}

impl Mark<'_> {
    pub fn is_reached(&self) -> Result<bool> {
        match self {
            Self::Event(event) => event.is_done(),
            Self::Count(ring, count) => Ok(ring.has_done(*count)),
        }
    }
}

impl<'a> GpuQueue<'a> {
    pub fn mark(self) -> Result<Mark<'a>> {
        match self {
            Self::Stream(stream, _) => stream.record().map(Mark::Event),
            Self::Kernel(ring) => Ok(Mark::Count(ring, ring.count_posted())),
        }
    }

    /// # Safety
    /// As for [`gpu::Mover::queue`].
    pub unsafe fn queue(self, work: &Move, widths: Option<Widths>) -> Result<Mark<'a>> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Stream(stream, movers) => {
                    movers[&work.reduction.map(|reduction| reduction.dtype)].queue(stream, work, widths)?
                }
                Self::Kernel(ring) => ring.queue(work, widths)?,
            }
        }
        self.mark()
    }

    pub fn queue_copies(self, copies: &Job, bindings: Bindings) -> Result<Mark<'a>> {
        for copy in copies.transfers() {
            let [source, target] = [0, 1].map(|column| bindings.address(copy.places[column]));
            let work =
                Move { sources: &[source], targets: &[target], bytes: copy.bytes, reduction: None, completes: None };
            // SAFETY: the tensors and the staging memory are held until the GPU is done with the call.
            unsafe {
                match self {
                    Self::Stream(stream, _) => stream.copy(target, source, copy.bytes)?,
                    Self::Kernel(ring) => ring.queue(&work, None)?,
                }
            }
        }
        self.mark()
    }
}

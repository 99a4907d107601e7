//! How a rank's steps reach the other ranks.

use super::ordering::OnStream;
use super::steps::{Collective, MessageLimits, Step};
use crate::exec::gpu::slots::Leg;
use crate::memory::{Allocation, Kind, Pool};
use ignis_error::Result;
use ignis_sys::Caller;
use std::sync::Arc;

pub trait Route: Send {
    fn message_limits(&self) -> MessageLimits;

    /// Lays the step out and finds memory for it, so that its launch need not.
    fn prepare(&mut self, step: &Step, caller: &mut dyn Caller) -> Result<()>;

    /// `number` counts the rank's collectives from 1.
    ///
    /// # Safety
    /// The tensors must be valid until the stream has run the step, and the rank's earlier steps come before it there.
    unsafe fn collective(
        &mut self,
        step: &Collective,
        number: u64,
        on: &mut OnStream,
        caller: &mut dyn Caller,
    ) -> Result<()>;

    /// # Safety
    /// As for [`Self::collective`].
    unsafe fn messages(&mut self, legs: &[Leg], on: &mut OnStream) -> Result<()>;

    /// For when all steps have run, and before the rank leaves.
    fn flush(&mut self, _: &mut dyn Caller) {}
}

/// Memory that serves one step after another, and grows to fit the largest.
pub struct WorkingMemory {
    kind: Kind,
    memory: Option<Arc<Allocation>>,
}

impl WorkingMemory {
    /// Beyond this much it no longer doubles.
    const LARGEST_STEP: usize = 64 << 20;

    pub fn new(kind: Kind) -> Self {
        Self { kind, memory: None }
    }

    pub fn at_least(&mut self, bytes: usize) -> Result<Arc<Allocation>> {
        if let Some(memory) = self.memory.as_ref().filter(|memory| memory.bytes() >= bytes) {
            return Ok(memory.clone());
        }
        self.memory = None;
        let room = bytes.next_power_of_two().min(bytes.max(1).next_multiple_of(Self::LARGEST_STEP));
        Ok(self.memory.insert(Pool::of(self.kind)?.allocate(room)?).clone())
    }
}

//! The outputs that a call makes for itself, once it knows the size of every input.

use super::checks::{Tensor, common_dtype};
use super::request::{Kind, Ranks};
use crate::memory::Allocation;
use crate::{Caller, DType, Result, Span};
use std::sync::Arc;

#[derive(Clone, Default)]
pub struct Made {
    pub memory: Vec<Arc<Allocation>>,
    pub dtype: Option<DType>,
}

impl Made {
    pub(super) fn spans(&self) -> Vec<Span> {
        let span = |memory: &Arc<Allocation>| {
            // SAFETY: the call holds what it has made until it is done.
            let mut span = unsafe { memory.span() };
            span.dtype = self.dtype;
            span
        };
        self.memory.iter().map(span).collect()
    }
}

/// Among themselves, plain bytes are float32 if they all divide into that, and otherwise uint8.
pub fn dtype(inputs: &[Tensor], asked: Option<DType>) -> Result<DType> {
    let plain = if inputs.iter().all(|input| input.span.bytes() % 4 == 0) { DType::Float32 } else { DType::UInt8 };
    Ok(common_dtype(inputs.iter(), asked, false)?.unwrap_or(plain))
}

/// `inputs` are those of all processes.
pub fn make(kind: Kind, dtype: DType, inputs: &[Tensor], ranks: &Ranks, caller: &mut dyn Caller) -> Result<Made> {
    let mut memory = vec![];
    for (rank, &device) in (ranks.first..).zip(&ranks.devices) {
        let (first, step, count) = match kind {
            Kind::AllToAll => (rank, ranks.size, ranks.size),
            Kind::Scatter { .. } => (rank, 1, 1),
            Kind::Gather { root } if rank != root => continue,
            _ => (0, 1, ranks.size),
        };
        for input in inputs.iter().skip(first).step_by(step).take(count) {
            memory.push(caller.allocate(device, input.span.bytes())?);
        }
    }
    Ok(Made { memory, dtype: Some(dtype) })
}

//! The outputs that a call makes for itself, once it knows the size of every input.

use super::checks::{Tensor, common_dtype};
use super::request::{Kind, Ranks};
use crate::memory::{self, Allocation, Span};
use ignis_error::Result;
use ignis_plan::{DType, is_large};
use ignis_sys::Caller;
use std::sync::Arc;

#[derive(Clone, Default)]
pub struct Made {
    pub memory: Vec<Arc<Allocation>>,
    /// If there are any, each memory holds results of these lengths, end to end. Otherwise it is one result.
    pub lengths: Vec<usize>,
    pub dtype: Option<DType>,
    /// For each result, the label of the input that it is a copy of. Empty if no input has one.
    pub labels: Vec<String>,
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
    let plain = DType::of_plain(inputs.iter().map(|input| input.span.bytes()));
    Ok(common_dtype(inputs.iter(), asked, false)?.unwrap_or(plain))
}

/// `inputs` are those of all processes, and so are `labels` if there are any.
pub fn make(
    kind: Kind,
    dtype: DType,
    (inputs, labels): (&[Tensor], &[String]),
    ranks: &Ranks,
    caller: &mut dyn Caller,
) -> Result<Made> {
    let mut made = Made { dtype: Some(dtype), ..Made::default() };
    // With a tensor for every pair of ranks, each process of a large world would have to learn of a million.
    if kind == Kind::AllGather && is_large(ranks.size) {
        made.lengths = inputs.iter().map(|input| input.span.bytes()).collect();
        for &device in &ranks.devices {
            made.memory.push(memory::allocate_collecting(device, made.lengths.iter().sum(), caller)?);
            made.labels.extend_from_slice(labels);
        }
        return Ok(made);
    }
    for (rank, &device) in (ranks.first..).zip(&ranks.devices) {
        let (first, step, count) = match kind {
            Kind::AllToAll => (rank, ranks.size, ranks.size),
            Kind::Scatter { .. } => (rank, 1, 1),
            Kind::Gather { root } if rank != root => continue,
            _ => (0, 1, ranks.size),
        };
        for (index, input) in inputs.iter().enumerate().skip(first).step_by(step).take(count) {
            made.memory.push(memory::allocate_collecting(device, input.span.bytes(), caller)?);
            made.labels.extend(labels.get(index).cloned());
        }
    }
    Ok(made)
}

//! A process's tensors, as its signature describes them.

use crate::communicator::jobs;
use crate::communicator::request::{Kind, Ranks, Request};
use crate::control;
use crate::control::segment::{PAYLOAD_BYTES, RELAYED_BYTES};
use crate::memory::Span;
use crate::transport::RemoteAddress;
use ignis_error::Result;
use ignis_plan::DType;
use ignis_reduce::copy_bytes;
use serde::{Deserialize, Serialize};
use std::fmt::Write;

/// Addresses carry their process above this bit, so that those of two processes never seem to overlap.
pub const PROCESS_SHIFT: u32 = 63 - ignis_plan::MAX_RANKS.ilog2();
/// In an all-reduce each process reads all the payloads. Above this much, it is faster for each to take a slice.
const MOST_FOLDED_BYTES: usize = 32 << 10;

/// Between nodes each process would get every payload, so in a larger group the inputs go by a plan.
pub const MOST_RELAYED_PROCESSES: usize = 64;

/// Which inputs can travel with the agreement, as inline payloads.
#[derive(Clone, Copy, PartialEq)]
pub enum Inlining {
    Never,
    /// Short ones.
    Relayed,
    /// Longer ones too, if they would be staged anyway and no process reads more than it would then. That saves the barriers,
    /// and lets the root of a broadcast copy its next input in while the others still copy the last one out.
    InSharedMemory,
}

/// The most input that one process can send as an inline payload in any call.
pub fn inline_bytes(processes: usize) -> usize {
    RELAYED_BYTES.min(MOST_FOLDED_BYTES / processes)
}

impl Inlining {
    /// Whether the call's tensors are so small that staging a Buffer costs no more than finding it in its process.
    pub fn is_small(self, request: &Request, ranks: &Ranks) -> bool {
        self.takes(request, ranks)
            && total_bytes(request.inputs) <= inline_bytes(ranks.processes)
            && total_bytes(request.outputs) <= MOST_FOLDED_BYTES
    }

    fn takes(self, request: &Request, ranks: &Ranks) -> bool {
        let takes_long = self == Self::InSharedMemory
            && !matches!(request.kind, Kind::AllReduce | Kind::Reduce { .. } | Kind::Group)
            && request.inputs.iter().all(|input| input.home.is_none());
        self != Self::Never
            && total_bytes(request.inputs) <= if takes_long { PAYLOAD_BYTES } else { inline_bytes(ranks.processes) }
            && request.may_be_direct()
    }
}

fn total_bytes(spans: &[Span]) -> usize {
    spans.iter().map(Span::bytes).sum()
}

#[derive(Serialize, Deserialize)]
pub struct Item {
    /// Only for finding overlaps. Later calls of the same shape have other addresses.
    pub address: u64,
    pub bytes: usize,
    pub dtype: Option<DType>,
    /// `None` if peers are not to address the tensor.
    pub remote: Option<RemoteAddress>,
}

/// A process's tensors in one collective.
#[derive(Serialize, Deserialize)]
pub struct Items {
    pub inputs: Vec<Item>,
    /// `None` until they have been made.
    pub outputs: Option<Vec<Item>>,
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    /// Only a group has several.
    pub calls: Vec<Items>,
    /// One an input, or none.
    pub labels: Vec<String>,
    /// Whether the inputs are in the record's payload, end to end.
    pub is_inline: bool,
    /// Whether the call is on no stream, between nodes.
    pub waits: bool,
    pub asks_for_slots: bool,
}

impl Offer {
    pub fn new(
        request: &Request,
        ranks: &Ranks,
        inlining: Inlining,
        waits: bool,
        asks_for_slots: bool,
    ) -> Result<Self> {
        let calls = request.calls();
        calls.iter().try_for_each(|call| jobs::check_own(call, ranks))?;
        let hides_buffers = inlining.is_small(request, ranks);
        let describe = |spans: &[Span]| {
            let item = |span: &Span| Item {
                address: span.address() % (1 << PROCESS_SHIFT),
                bytes: span.bytes(),
                dtype: span.dtype.or(request.plain_dtype()),
                remote: span.home.filter(|_| !hides_buffers).map(|home| RemoteAddress::new(home, span.address())),
            };
            spans.iter().map(item).collect()
        };
        let items = |call: &Request| Items {
            inputs: describe(call.inputs),
            outputs: (!call.makes_outputs).then(|| describe(call.outputs)),
        };
        Ok(Self {
            calls: calls.iter().map(items).collect(),
            labels: request.labels.as_deref().unwrap_or_default().to_vec(),
            is_inline: inlining.takes(request, ranks),
            waits,
            asks_for_slots,
        })
    }

    pub fn signature(&self, request: &Request, local: usize) -> Result<Vec<u8>> {
        let place = if request.order.capture.is_some() { " in a graph" } else { "" };
        if request.kind == Kind::Group {
            let subjects = Vec::from_iter(request.calls().iter().map(|call| subject(call, local)));
            let runs = subjects.chunk_by(|one, other| one == other).map(|run| format!("{} x {}", run.len(), run[0]));
            return control::signature(&format!("a group of [{}]{place}", Vec::from_iter(runs).join("; ")), "", self);
        }
        let detail = match self.calls[0].inputs.first() {
            Some(Item { bytes, dtype: Some(dtype), .. }) => format!(" ({} {dtype})", bytes / dtype.bytes()),
            Some(Item { bytes, .. }) => format!(" ({bytes} bytes)"),
            None => String::new(),
        };
        control::signature(&(subject(request, local) + place), &detail, self)
    }
}

/// What all processes must say alike of a call. `local` is the number of this one's ranks.
fn subject(call: &Request, local: usize) -> String {
    let (kind, mut subject) = (call.kind, String::from(call.kind.name()));
    match kind {
        Kind::AllReduce if call.inputs.len() != local => {
            _ = write!(subject, "_many of {} tensors", call.inputs.len() / local)
        }
        Kind::AllGather if call.outputs.len() == local => subject.push_str(" with into:"),
        _ => {}
    }
    if kind.collective().folds() {
        _ = write!(subject, " with op :{}", call.op);
    }
    call.scale.into_iter().for_each(|scale| _ = write!(subject, " and scale {:?}", scale.factor()));
    kind.root().into_iter().for_each(|root| _ = write!(subject, " with root {root}"));
    call.method().into_iter().for_each(|algorithm| _ = write!(subject, " by {algorithm}"));
    subject
}

/// Copies the inputs to a payload, end to end, and returns their length. `first_rank` is this process's.
///
/// # Safety
/// The inputs must fit inline, and `payload` be that of this process's next record.
pub unsafe fn write_payload(request: &Request, first_rank: usize, payload: u64) -> usize {
    request.inputs.iter().zip(first_rank..).fold(0, |length, (input, rank)| {
        if !matches!(request.kind, Kind::Broadcast { root } if root != rank) {
            // SAFETY: the caller's promise.
            unsafe { copy_bytes(payload + length as u64, input.address(), input.bytes()) };
        }
        length + input.bytes()
    })
}

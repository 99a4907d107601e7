//! A process's tensors as its signature describes them, and the whole call that all the signatures make up.

use crate::communicator::checks::{Tensor, identify};
use crate::communicator::jobs::{self, Jobs};
use crate::communicator::request::{Kind, Ranks, Request};
use crate::communicator::{Method, results};
use crate::control;
use crate::control::segment::PAYLOAD_BYTES;
use crate::job::{Job, Place};
use crate::memory::{Device, Home, Span};
use ignis_error::{Error, Result};
use ignis_plan::DType;
use ignis_reduce::copy_bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::fmt::Write;

/// Addresses carry their process above this bit, so that those of two processes never seem to overlap.
const PROCESS_SHIFT: u32 = 57;
/// Each process reads all the payloads. Above this much, it is faster for each to take a slice.
const MOST_INLINE_BYTES: usize = 32 << 10;

/// The most input that one process can send as an inline payload.
pub fn inline_bytes(processes: usize) -> usize {
    PAYLOAD_BYTES.min(MOST_INLINE_BYTES / processes)
}

pub fn own_address(address: u64) -> u64 {
    address % (1 << PROCESS_SHIFT)
}

#[derive(Serialize, Deserialize)]
struct Item {
    address: u64,
    bytes: usize,
    dtype: Option<DType>,
    home: Option<Home>,
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    inputs: Vec<Item>,
    /// `None` until they have been made.
    outputs: Option<Vec<Item>>,
    /// One an input, or none.
    labels: Vec<String>,
    /// Whether the inputs are in the record's payload, end to end.
    pub is_inline: bool,
    /// Whether the call is on no stream, between nodes.
    waits: bool,
}

impl Offer {
    pub fn new(request: &Request, ranks: &Ranks, may_inline: bool, waits: bool) -> Result<Self> {
        jobs::check_own(request, ranks)?;
        let plain = request.dtype.or(request.kind.collective().folds().then_some(DType::Float32));
        let describe = |spans: &[Span]| {
            let item = |span: &Span| Item {
                address: own_address(span.address()),
                bytes: span.bytes(),
                dtype: span.dtype.or(plain),
                home: span.home,
            };
            spans.iter().map(item).collect()
        };
        let bytes: usize = request.inputs.iter().map(Span::bytes).sum();
        let is_small = bytes <= inline_bytes(ranks.size / ranks.devices.len());
        let is_inline =
            may_inline && is_small && algorithm(request).is_none_or(|algorithm| algorithm == Method::DIRECT);
        Ok(Self {
            inputs: describe(request.inputs),
            outputs: (!request.makes_outputs).then(|| describe(request.outputs)),
            labels: request.labels.as_deref().unwrap_or_default().to_vec(),
            is_inline,
            waits,
        })
    }

    pub fn signature(&self, request: &Request, local: usize) -> Result<Vec<u8>> {
        let (kind, mut subject) = (request.kind, String::from(request.kind.name()));
        match kind {
            Kind::AllReduce if self.inputs.len() != local => {
                _ = write!(subject, "_many of {} tensors", self.inputs.len() / local)
            }
            Kind::AllGather if request.outputs.len() == local => subject.push_str(" with into:"),
            _ => {}
        }
        if kind.collective().folds() {
            _ = write!(subject, " with op :{}", request.op);
        }
        request.scale.into_iter().for_each(|scale| _ = write!(subject, " and scale {:?}", scale.factor()));
        kind.root().into_iter().for_each(|root| _ = write!(subject, " with root {root}"));
        algorithm(request).into_iter().for_each(|algorithm| _ = write!(subject, " by {algorithm}"));
        let detail = match self.inputs.first() {
            Some(Item { bytes, dtype: Some(dtype), .. }) => format!(" ({} {dtype})", bytes / dtype.bytes()),
            Some(Item { bytes, .. }) => format!(" ({bytes} bytes)"),
            None => String::new(),
        };
        control::signature(&subject, &detail, self)
    }
}

fn algorithm(request: &Request) -> Option<Method> {
    match request.algorithm.as_ref()? {
        Method::BuiltIn(algorithm) => Some(Method::BuiltIn(algorithm.for_collective(request.kind.collective()))),
        custom => Some(custom.clone()),
    }
}

/// Copies the inputs to a payload, and returns their length.
///
/// # Safety
/// The inputs must fit inline, and `payload` be that of this process's next record.
pub unsafe fn write_payload(inputs: &[Span], payload: u64) -> usize {
    inputs.iter().fold(0, |length, input| {
        // SAFETY: the caller's promise.
        unsafe { copy_bytes(payload + length as u64, input.address(), input.bytes()) };
        length + input.bytes()
    })
}

/// The tensors of every process. None of their addresses can be used as it is.
pub struct Call<'a> {
    kind: Kind<'a>,
    ranks: Ranks,
    inputs: Vec<Span>,
    outputs: Vec<Span>,
    labels: Vec<String>,
    pub lacks_outputs: bool,
    pub all_wait: bool,
    /// Then each input's home is its process's payload.
    pub is_inline: bool,
}

impl<'a> Call<'a> {
    pub fn new(kind: Kind<'a>, size: usize, offers: &[Offer]) -> Self {
        let (is_inline, lacks_outputs) =
            (offers.iter().all(|offer| offer.is_inline), offers.iter().any(|offer| offer.outputs.is_none()));
        let (mut inputs, mut outputs, mut labels) = (vec![], vec![], vec![]);
        for (process, offer) in offers.iter().enumerate() {
            let (tag, mut offset) = ((process as u64) << PROCESS_SHIFT, 0);
            let span = |item: &Item, home: Option<Home>| {
                // SAFETY: these spans are only measured and compared. Their jobs are translated before they run.
                let mut span = unsafe { Span::new(item.address + tag, item.bytes, Device::Host) };
                (span.dtype, span.home) =
                    (item.dtype, home.map(|home| Home { base: home.base.wrapping_add(tag), ..home }));
                span
            };
            if !offer.labels.is_empty() {
                labels.resize(inputs.len(), String::new());
                labels.extend_from_slice(&offer.labels);
            }
            for item in &offer.inputs {
                inputs.push(span(
                    item,
                    if is_inline {
                        Some(Home { id: Home::ARENA, base: item.address.wrapping_sub(offset) })
                    } else {
                        item.home
                    },
                ));
                offset += item.bytes as u64;
            }
            outputs.extend(offer.outputs.iter().flatten().filter(|_| !lacks_outputs).map(|item| span(item, item.home)));
        }
        if !labels.is_empty() {
            labels.resize(inputs.len(), String::new());
        }
        Self {
            kind,
            ranks: Ranks { devices: vec![Device::Host; size], first: 0, size },
            inputs,
            outputs,
            labels,
            lacks_outputs,
            all_wait: offers.iter().all(|offer| offer.waits),
            is_inline,
        }
    }

    /// Every process comes to the same conclusion here, so a fault is a disagreement.
    fn examine<T>(
        &self,
        own: &Request,
        examine: impl FnOnce(&Request, &[Tensor], &[Tensor]) -> Result<T>,
    ) -> Result<T> {
        let (inputs, outputs, makes_outputs) = (&self.inputs, &self.outputs, self.lacks_outputs);
        let request = Request { kind: self.kind, inputs, outputs, makes_outputs, dtype: None, ..own.clone() };
        identify(&request, &self.ranks)
            .and_then(|(inputs, outputs)| examine(&request, &inputs, &outputs))
            .map_err(|error| Error::Mismatch(format!("The processes disagree on {}. {error}", self.kind.name())))
    }

    pub fn jobs(&self, own: &Request) -> Result<Jobs> {
        self.examine(own, |request, inputs, outputs| jobs::build(request, self.ranks.size, inputs, outputs))
    }

    /// Nothing, for a process that has brought its outputs.
    pub fn make_outputs(
        &self,
        own: &Request,
        ranks: &Ranks,
        caller: &mut dyn ignis_sys::Caller,
    ) -> Result<results::Made> {
        self.examine(own, |_, inputs, _| {
            let dtype = results::dtype(inputs, None)?;
            Ok(if own.makes_outputs {
                results::make(self.kind, dtype, (inputs, &self.labels), ranks, caller)
            } else {
                Ok(Default::default())
            })
        })?
    }
}

/// What this process does in an inline call: it fills its own targets from everyone's payloads.
pub fn from_payloads(jobs: &[Job], ranks: &Ranks, payload_of: impl Fn(usize) -> u64) -> Vec<Job> {
    let mut moves = vec![];
    for job in jobs {
        for transfer in job.transfers().filter(|transfer| transfer.bytes > 0) {
            let own = transfer.places[job.shape.target_columns()].iter().filter(|place| ranks.holds(place.rank));
            let targets: SmallVec<[Place; 4]> =
                own.map(|place| Place::at(place.rank, own_address(place.address))).collect();
            let source = |place: &Place| {
                Place::at(
                    place.rank,
                    payload_of(place.rank) + place.home.map_or(0, |home| home.offset_of(place.address)),
                )
            };
            if !targets.is_empty() {
                let sources = transfer.places[..job.shape.sources].iter().map(source);
                super::schedule::moves_like(&mut moves, job, targets.len())
                    .push(transfer.bytes, sources.chain(targets));
            }
        }
    }
    moves
}

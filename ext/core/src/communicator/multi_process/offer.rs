//! A process's tensors as its signature describes them, and the whole call that all the signatures make up.

use crate::communicator::checks::{Tensor, identify};
use crate::communicator::jobs::{self, Jobs};
use crate::communicator::request::{Kind, Ranks, Request};
use crate::communicator::{Method, results};
use crate::control;
use crate::control::segment::PAYLOAD_BYTES;
use crate::memory::{Device, Home, Span};
use ignis_error::{Error, Result};
use ignis_plan::DType;
use ignis_plan::job::{Job, Place, Region};
use ignis_reduce::copy_bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::fmt::Write;
use std::num::NonZeroU64;

/// Addresses carry their process above this bit, so that those of two processes never seem to overlap.
const PROCESS_SHIFT: u32 = 57;
/// Each process reads all the payloads. Above this much, it is faster for each to take a slice.
const MOST_INLINE_BYTES: usize = 32 << 10;

/// The most input that one process can send as an inline payload.
pub fn inline_bytes(processes: usize) -> usize {
    PAYLOAD_BYTES.min(MOST_INLINE_BYTES / processes)
}

/// Whether the call's tensors are so small that staging a Buffer costs no more than finding it in its process.
pub fn is_small(request: &Request, ranks: &Ranks, may_inline: bool) -> bool {
    fits_inline(request, ranks, may_inline)
        && request.outputs.iter().map(Span::bytes).sum::<usize>() <= MOST_INLINE_BYTES
}

fn fits_inline(request: &Request, ranks: &Ranks, may_inline: bool) -> bool {
    may_inline
        && request.inputs.iter().map(Span::bytes).sum::<usize>() <= inline_bytes(ranks.processes)
        && algorithm(request).is_none_or(|algorithm| algorithm == Method::DIRECT)
}

/// Where a Buffer is in its own process, for a peer to map it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RemoteAddress {
    pub home: NonZeroU64,
    pub offset: u64,
}

impl RemoteAddress {
    pub fn new(home: Home, address: u64) -> Self {
        Self { home: home.id, offset: home.offset_of(address) }
    }
}

#[derive(Serialize, Deserialize)]
struct Item {
    /// Only for finding overlaps. Later calls of the same shape have other addresses.
    address: u64,
    bytes: usize,
    dtype: Option<DType>,
    /// `None` if peers are not to address the tensor.
    remote: Option<RemoteAddress>,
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
        let hides_buffers = is_small(request, ranks, may_inline);
        let describe = |spans: &[Span]| {
            let item = |span: &Span| Item {
                address: span.address() % (1 << PROCESS_SHIFT),
                bytes: span.bytes(),
                dtype: span.dtype.or(plain),
                remote: span.home.filter(|_| !hides_buffers).map(|home| RemoteAddress::new(home, span.address())),
            };
            spans.iter().map(item).collect()
        };
        Ok(Self {
            inputs: describe(request.inputs),
            outputs: (!request.makes_outputs).then(|| describe(request.outputs)),
            labels: request.labels.as_deref().unwrap_or_default().to_vec(),
            is_inline: fits_inline(request, ranks, may_inline),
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

/// Where one of a call's tensors is.
#[derive(Clone, Copy)]
pub struct Origin {
    pub process: usize,
    /// Its number in that process's own request.
    pub number: usize,
    pub bytes: usize,
    pub remote: Option<RemoteAddress>,
    /// Where an input starts in its process's inline payload.
    payload_offset: usize,
}

/// The tensors of every process.
pub struct Call<'a> {
    kind: Kind<'a>,
    ranks: Ranks,
    /// The inputs and then the outputs. They are only measured and compared, since their addresses mean nothing here.
    spans: Vec<Span>,
    input_count: usize,
    /// One for each span.
    pub origins: Vec<Origin>,
    labels: Vec<String>,
    pub lacks_outputs: bool,
    pub all_wait: bool,
    pub is_inline: bool,
}

impl<'a> Call<'a> {
    pub fn new(kind: Kind<'a>, size: usize, offers: &[Offer]) -> Self {
        let mut call = Self {
            kind,
            ranks: Ranks { devices: vec![Device::Host; size], first: 0, size, process: 0, processes: 1 },
            spans: vec![],
            input_count: offers.iter().map(|offer| offer.inputs.len()).sum(),
            origins: vec![],
            labels: vec![],
            lacks_outputs: offers.iter().any(|offer| offer.outputs.is_none()),
            all_wait: offers.iter().all(|offer| offer.waits),
            is_inline: offers.iter().all(|offer| offer.is_inline),
        };
        for (process, offer) in offers.iter().enumerate() {
            if !offer.labels.is_empty() {
                call.labels.resize(call.spans.len(), String::new());
                call.labels.extend_from_slice(&offer.labels);
            }
            call.add(process, 0, &offer.inputs);
        }
        if !call.labels.is_empty() {
            call.labels.resize(call.input_count, String::new());
        }
        if !call.lacks_outputs {
            call.add_outputs(offers);
        }
        call
    }

    fn add_outputs(&mut self, offers: &[Offer]) {
        let outputs = offers.iter().map(|offer| offer.outputs.as_deref().unwrap_or_default());
        let is_out_of_place = self.kind == Kind::AllReduce && outputs.clone().any(|outputs| !outputs.is_empty());
        for (process, (offer, outputs)) in offers.iter().zip(outputs).enumerate() {
            if is_out_of_place && outputs.is_empty() {
                // This process reduces in place, and others do not.
                self.add(process, 0, &offer.inputs);
            } else {
                self.add(process, offer.inputs.len(), outputs);
            }
        }
    }

    fn add(&mut self, process: usize, first_number: usize, items: &[Item]) {
        let mut payload_offset = 0;
        for (number, &Item { address, bytes, dtype, remote }) in (first_number..).zip(items) {
            // SAFETY: the span is never read or written.
            let mut span = unsafe { Span::new(address + ((process as u64) << PROCESS_SHIFT), bytes, Device::Host) };
            span.dtype = dtype;
            self.spans.push(span);
            self.origins.push(Origin { process, number, bytes, remote, payload_offset });
            payload_offset += bytes;
        }
    }

    /// Whether the place is in a Buffer that other processes may address.
    pub fn is_mappable(&self, place: &Place) -> bool {
        matches!(place.region, Region::Tensor(number) if self.origins[number].remote.is_some())
    }

    /// Every process comes to the same conclusion here, so a fault is a disagreement.
    fn examine<T>(
        &self,
        own: &Request,
        examine: impl FnOnce(&Request, &[Tensor], &[Tensor]) -> Result<T>,
    ) -> Result<T> {
        let (inputs, outputs) = self.spans.split_at(self.input_count);
        let makes_outputs = self.lacks_outputs;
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

    /// What this process does in an inline call: it fills its own targets from everyone's payloads, which take the place
    /// of staging memory.
    pub fn inline_moves(&self, jobs: &[Job], ranks: &Ranks) -> Vec<Job> {
        let in_payload = |place: &Place| match place.region {
            Region::Tensor(number) => {
                Place { region: Region::Staging, ..place.plus(self.origins[number].payload_offset) }
            }
            _ => *place,
        };
        let mut moves = vec![];
        for job in jobs {
            for transfer in job.transfers().filter(|transfer| transfer.bytes > 0) {
                let sources = transfer.places[..job.shape.sources].iter().map(in_payload);
                let targets = transfer.places[job.shape.target_columns()].iter().copied();
                let own: SmallVec<[Place; 4]> = targets.filter(|place| ranks.holds(place.rank)).collect();
                if !own.is_empty() {
                    super::schedule::moves_like(&mut moves, job, own.len()).push(transfer.bytes, sources.chain(own));
                }
            }
        }
        moves
    }
}

//! The whole call that all the processes' signatures make up.

use super::offer::{Item, Offer, PROCESS_SHIFT};
use crate::communicator::checks::identify;
use crate::communicator::group::Grouped;
use crate::communicator::jobs::{self, Jobs};
use crate::communicator::request::{Kind, Ranks, Request};
use crate::communicator::results;
use crate::memory::{Device, Span};
use crate::transport::RemoteAddress;
use ignis_error::{Error, Result};
use ignis_plan::job::{Place, Region};

/// Where one of a call's tensors is.
#[derive(Clone, Copy)]
pub struct Origin {
    pub process: usize,
    /// Its number in that process's own request.
    pub number: usize,
    pub bytes: usize,
    pub remote: Option<RemoteAddress>,
    /// Where an input starts in its process's inline payload.
    pub payload_offset: usize,
}

/// A process's tensors in one collective, each with where it is.
type Located<'a> = Vec<(&'a Item, Origin)>;

/// The inputs and the outputs of each of a process's collectives.
fn locate<'a>(process: usize, offer: &'a Offer) -> Vec<[Located<'a>; 2]> {
    let (mut number, mut payload_offset) = (0, 0);
    let mut locate = |item: &'a Item| {
        let Item { bytes, remote, .. } = *item;
        let origin = Origin { process, number, bytes, remote, payload_offset };
        (number, payload_offset) = (number + 1, payload_offset + bytes);
        (item, origin)
    };
    let inputs: Vec<Located> = offer.calls.iter().map(|call| call.inputs.iter().map(&mut locate).collect()).collect();
    let outputs = offer.calls.iter().map(|call| call.outputs.iter().flatten().map(&mut locate).collect());
    inputs.into_iter().zip(outputs).map(Into::into).collect()
}

/// The tensors of every process.
pub struct Call {
    ranks: Ranks,
    /// The inputs and then the outputs. They are only measured and compared, since their addresses mean nothing here.
    spans: Vec<Span>,
    /// How many of those each collective has. Only a group has several.
    counts: Vec<[usize; 2]>,
    /// One for each span.
    pub origins: Vec<Origin>,
    labels: Vec<String>,
    pub lacks_outputs: bool,
    pub all_wait: bool,
    pub is_inline: bool,
    pub takes_slots: bool,
}

impl Call {
    /// `own` is this process's request.
    pub fn new(own: &Request, size: usize, offers: &[Offer]) -> Self {
        let lacks_outputs = offers.iter().flat_map(|offer| &offer.calls).any(|call| call.outputs.is_none());
        let by_process: Vec<_> = offers.iter().enumerate().map(|(process, offer)| locate(process, offer)).collect();
        let (mut inputs, mut outputs, mut counts) = (Located::new(), Located::new(), vec![]);
        for (index, call) in own.calls().iter().enumerate() {
            let (before, offered) = ([inputs.len(), outputs.len()], by_process.iter().map(|calls| &calls[index]));
            let is_out_of_place = call.kind == Kind::AllReduce && offered.clone().any(|[_, into]| !into.is_empty());
            for [given, into] in offered {
                inputs.extend(given);
                if !lacks_outputs {
                    // One process may reduce in place while others do not.
                    outputs.extend(if is_out_of_place && into.is_empty() { given } else { into });
                }
            }
            counts.push([inputs.len() - before[0], outputs.len() - before[1]]);
        }
        let label = |(_, origin): &(&Item, Origin)| offers[origin.process].labels.get(origin.number).cloned();
        let has_labels = offers.iter().any(|offer| !offer.labels.is_empty());
        let span = |(item, origin): &(&Item, Origin)| {
            let address = item.address + ((origin.process as u64) << PROCESS_SHIFT);
            // SAFETY: the span is never read or written.
            unsafe { Span::new(address, item.bytes, Device::Host) }.with_dtype(item.dtype)
        };
        Self {
            ranks: Ranks { devices: vec![Device::Host; size], first: 0, size, process: 0, processes: 1 },
            spans: inputs.iter().chain(&outputs).map(span).collect(),
            counts,
            origins: inputs.iter().chain(&outputs).map(|(_, origin)| *origin).collect(),
            labels: inputs.iter().filter(|_| has_labels).map(|input| label(input).unwrap_or_default()).collect(),
            lacks_outputs,
            all_wait: offers.iter().all(|offer| offer.waits),
            is_inline: offers.iter().all(|offer| offer.is_inline),
            takes_slots: offers.iter().any(|offer| offer.asks_for_slots),
        }
    }

    /// Whether the place is in a Buffer that other processes may address.
    pub fn is_mappable(&self, place: &Place) -> bool {
        matches!(place.region, Region::Tensor(number) if self.origins[number].remote.is_some())
    }

    /// Gives `examine` the request that one process with all the ranks would make. Every process comes to the same conclusion
    /// there, so a fault is a disagreement.
    fn examine<T>(&self, own: &Request, examine: impl FnOnce(&Request) -> Result<T>) -> Result<T> {
        let (inputs, outputs) = self.spans.split_at(self.counts.iter().map(|[inputs, _]| inputs).sum());
        let whole = |(call, &[inputs, outputs]): (&Grouped, &[usize; 2])| Grouped { inputs, outputs, ..*call };
        let grouped = own.grouped.as_ref().map(|calls| calls.iter().zip(&self.counts).map(whole).collect());
        examine(&Request { inputs, outputs, grouped, makes_outputs: self.lacks_outputs, dtype: None, ..own.clone() })
            .map_err(|error| Error::Mismatch(format!("The processes disagree on {}. {error}", own.kind.name())))
    }

    pub fn jobs(&self, own: &Request) -> Result<Jobs> {
        self.examine(own, |request| jobs::build(request, &self.ranks))
    }

    /// Nothing, for a process that has brought its outputs.
    pub fn make_outputs(
        &self,
        own: &Request,
        ranks: &Ranks,
        caller: &mut dyn ignis_sys::Caller,
    ) -> Result<results::Made> {
        self.examine(own, |request| {
            let (inputs, _) = identify(request, &self.ranks)?;
            let dtype = results::dtype(&inputs, None)?;
            Ok(if own.makes_outputs {
                results::make(own.kind, dtype, (&inputs, &self.labels), ranks, caller)
            } else {
                Ok(Default::default())
            })
        })?
    }
}

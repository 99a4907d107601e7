//! Sends and receives between ranks of one process, where nothing can wait for the other side.

use super::checks::{Footprint, Tensor, common_dtype, same_size};
use super::request::{Kind, Pair, Request};
use crate::memory::{self, Allocation, Device};
use ignis_error::{Result, bail};
use ignis_plan::job::{Job, Place};
use ignis_plan::{Collective, DType, Placement};
use ignis_sys::Caller;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::Arc;

/// How many `send_recv` calls in a row are remembered.
const REMEMBERED: usize = 4096;

/// A copy of what was sent, on the sender's device.
struct Message {
    memory: Arc<Allocation>,
    dtype: Option<DType>,
}

#[derive(Default)]
pub struct Mailbox {
    pending: FxHashMap<Pair, VecDeque<Message>>,
    filled: Filled,
}

/// The sender and the address of each buffer that a `send_recv` has just filled.
#[derive(Default)]
pub struct Filled(VecDeque<(usize, u64)>);

impl Filled {
    /// Whether the request is the original gem's idiom: a `recv` into one of them, with no message pending.
    pub fn confirms(&mut self, request: &Request, is_pending: impl FnOnce(Pair) -> bool) -> bool {
        let (Kind::Exchange { sends: [], recvs: [pair] }, [buffer]) = (request.kind, request.outputs) else {
            return false;
        };
        let index = self.0.iter().position(|&filled| filled == (pair.from, buffer.address()));
        index.filter(|_| !is_pending(*pair)).and_then(|index| self.0.remove(index)).is_some()
    }

    /// Notes a call that has run.
    pub fn record(&mut self, request: &Request) {
        match (request.kind, request.inputs, request.outputs) {
            (Kind::SendRecv(pair), [_], [buffer]) => {
                self.0.truncate(REMEMBERED - 1);
                self.0.push_front((pair.from, buffer.address()));
            }
            _ => self.0.clear(),
        }
    }
}

pub fn nothing_sent<T>(Pair { from, to }: Pair) -> Result<T> {
    bail!(
        Communicator,
        "Nothing has been sent from rank {from} to rank {to}, and within one process a receive cannot wait. Send first."
    )
}

/// What an exchange changes in the mailbox, once it has run.
#[derive(Default)]
pub struct Delivery {
    taken: Vec<Pair>,
    posted: Vec<(Pair, Message)>,
    /// The messages' memory. The job numbers it after the request's own tensors.
    pub held: Vec<Arc<Allocation>>,
}

impl Delivery {
    fn hold(&mut self, request: &Request, rank: usize, memory: &Arc<Allocation>) -> Place {
        self.held.push(memory.clone());
        Place::tensor(rank, request.inputs.len() + request.outputs.len() + self.held.len() - 1)
    }
}

impl Mailbox {
    pub fn confirms(&mut self, request: &Request) -> bool {
        self.filled.confirms(request, |pair| self.pending.get(&pair).is_some_and(|messages| !messages.is_empty()))
    }

    /// Whether an exchange would neither leave a message nor take one.
    pub fn is_bypassed(&self, sends: &[Pair], recvs: &[Pair]) -> bool {
        let count = |pairs: &[Pair], pair: &Pair| pairs.iter().filter(|other| *other == pair).count();
        let is_matched =
            |pair| count(sends, pair) == count(recvs, pair) && self.pending.get(pair).is_none_or(VecDeque::is_empty);
        sends.iter().chain(recvs).all(is_matched)
    }

    /// A receive takes the oldest message of its pair, or else a send of this very call, uncopied.
    pub fn match_up<'a>(
        &self,
        request: &Request,
        devices: &[Device],
        (inputs, outputs): (&'a [Tensor<'a>], &'a [Tensor<'a>]),
        caller: &mut dyn Caller,
    ) -> Result<(Job, Delivery)> {
        let (mut job, mut delivery, mut footprint) = (
            Job::new(Collective::AllToAll, Placement::Usual, devices.len(), None),
            Delivery::default(),
            Footprint::default(),
        );
        let Kind::Exchange { sends, recvs } = request.kind else { return Ok((job, delivery)) };
        for tensor in inputs.iter().chain(outputs) {
            common_dtype([tensor].into_iter(), request.dtype, false)?;
            footprint.add(tensor);
        }
        footprint.check()?;

        let mut unmatched: Vec<_> = sends.iter().zip(inputs).collect();
        for (pair, output) in recvs.iter().zip(outputs) {
            let earlier = delivery.taken.iter().filter(|taken| *taken == pair).count();
            let source = if let Some(message) = self.pending.get(pair).and_then(|messages| messages.get(earlier)) {
                message.check_fits(*pair, output)?;
                delivery.taken.push(*pair);
                delivery.hold(request, pair.from, &message.memory)
            } else if let Some(index) = unmatched.iter().position(|(sent, _)| *sent == pair) {
                let (_, input) = unmatched.remove(index);
                same_size(input, output).and(common_dtype([input, output].into_iter(), None, false))?;
                input.place()
            } else {
                return nothing_sent(*pair);
            };
            job.push(output.span.bytes(), [source, output.place()]);
        }
        for (pair, input) in unmatched {
            let memory = memory::allocate(devices[pair.from], input.span.bytes(), caller)?;
            job.push(memory.bytes(), [input.place(), delivery.hold(request, pair.from, &memory)]);
            delivery.posted.push((*pair, Message { memory, dtype: input.span.dtype.or(request.dtype) }));
        }
        Ok((job, delivery))
    }

    /// Notes a call that has run.
    pub fn record(&mut self, request: &Request, delivery: Delivery) {
        for pair in delivery.taken {
            self.pending.entry(pair).or_default().pop_front();
        }
        for (pair, message) in delivery.posted {
            self.pending.entry(pair).or_default().push_back(message);
        }
        self.filled.record(request);
    }
}

impl Message {
    fn check_fits(&self, pair: Pair, output: &Tensor) -> Result<()> {
        let (from, sent, room) = (pair.from, self.memory.bytes(), output.span.bytes());
        if sent != room {
            bail!(
                Argument,
                "Unequal sizes: rank {from} sent {sent} bytes, but {output} has {room}. The message is still pending."
            );
        }
        match self.dtype.zip(output.span.dtype) {
            Some((sent, held)) if sent != held => bail!(
                Argument,
                "Unequal dtypes: rank {from} sent {sent}, but {output} is {held}. The message is still pending."
            ),
            _ => Ok(()),
        }
    }
}

//! Sends and receives in a communicator of one process, where nothing can wait for the other side.

use super::checks::{Footprint, Tensor, common_dtype, same_size};
use super::message_queue::{Message, MessageQueue, count_of, nothing_sent, numbered};
use super::request::{Pair, Request};
use crate::memory::{self, Allocation, Device};
use ignis_error::{Result, bail};
use ignis_plan::job::{Job, Place};
use ignis_plan::{Collective, Placement};
use ignis_sys::Caller;
use std::sync::Arc;

/// Each message is a copy on its sender's device.
pub type LocalQueue = MessageQueue<Arc<Allocation>>;

/// What an exchange changes in the queue, once it has run.
#[derive(Default)]
pub struct Delivery {
    taken: Vec<Pair>,
    posted: Vec<(Pair, Message<Arc<Allocation>>)>,
    /// The messages' memory. The job numbers it after the request's own tensors.
    pub held: Vec<Arc<Allocation>>,
}

impl Delivery {
    /// Whether an exchange would neither leave a message nor take one.
    pub fn bypasses(queue: &LocalQueue, sends: &[Pair], recvs: &[Pair]) -> bool {
        let is_matched = |&pair: &Pair| count_of(pair, sends) == count_of(pair, recvs) && queue.count(pair) == 0;
        sends.iter().chain(recvs).all(is_matched)
    }

    /// A receive takes the oldest message of its pair, or else a send of this very call, uncopied.
    pub fn match_up<'a>(
        queue: &LocalQueue,
        request: &Request,
        devices: &[Device],
        (inputs, outputs): (&'a [Tensor<'a>], &'a [Tensor<'a>]),
        caller: &mut dyn Caller,
    ) -> Result<(Job, Self)> {
        let mut footprint = Footprint::default();
        for tensor in inputs.iter().chain(outputs) {
            common_dtype([tensor].into_iter(), request.dtype, false)?;
            footprint.add(tensor);
        }
        footprint.check()?;

        let (sends, recvs) = request.pairs();
        let mut job = Job::new(Collective::AllToAll, Placement::Usual, devices.len(), None);
        let mut delivery = Self::default();
        let mut unmatched: Vec<_> = sends.iter().zip(inputs.iter().enumerate()).collect();
        for ((pair, nth), output) in numbered(recvs).zip(outputs) {
            let source = if let Some(message) = queue.peek(pair, nth) {
                if let Some(fault) = message.misfit(pair, output.span.bytes(), output.span.dtype) {
                    bail!(Argument, "{fault}. The message is still pending.");
                }
                delivery.taken.push(pair);
                delivery.hold(request, pair.from, &message.content)
            } else if let Some(index) = unmatched.iter().position(|(sent, _)| **sent == pair) {
                let (_, (_, input)) = unmatched.remove(index);
                same_size(input, output).and(common_dtype([input, output].into_iter(), None, false))?;
                input.place()
            } else {
                return nothing_sent(pair);
            };
            job.push(output.span.bytes(), [source, output.place()]);
        }
        for (pair, (index, input)) in unmatched {
            let bytes = input.span.bytes();
            let content = memory::allocate(devices[pair.from], bytes, caller)?;
            job.push(bytes, [input.place(), delivery.hold(request, pair.from, &content)]);
            let dtype = input.span.dtype.or(request.dtype);
            delivery.posted.push((*pair, Message { bytes, dtype, label: request.label(index), content }));
        }
        Ok((job, delivery))
    }

    fn hold(&mut self, request: &Request, rank: usize, memory: &Arc<Allocation>) -> Place {
        self.held.push(memory.clone());
        Place::tensor(rank, request.inputs.len() + request.outputs.len() + self.held.len() - 1)
    }

    /// For a call that has run.
    pub fn commit(self, queue: &mut LocalQueue) {
        for pair in self.taken {
            queue.take(pair);
        }
        for (pair, message) in self.posted {
            queue.push(pair, message);
        }
    }
}

//! The greetings that two workers exchange over TCP before anything else.
//!
//! Before its first long message an endpoint sends a wireup request, which the peer's UCX answers. UCX 1.13 aborts the
//! process if a connection closes while either waits in a queue, and later versions may write to freed memory. So each
//! side holds back all it has until its own greeting has gone and the peer's has come. The connection is then up and
//! idle, and neither has to wait.

use super::{Memory, Operation, Ticket, Worker};
use crate::ucx::sys::UCP_AM_SEND_FLAG_REPLY;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::Cell;
use std::collections::BTreeMap;

/// No other message has this tag.
const TAG: u64 = u64::MAX;

/// UCX must wire an endpoint up for an active message that can be replied to. An empty one is never delivered.
const WIREUP: Operation = Operation::ActiveMessage { address: 0, bytes: 0, flags: UCP_AM_SEND_FLAG_REPLY };

#[derive(Clone, Copy)]
enum Held {
    Waiting(usize, Operation),
    Started(Ticket),
}

#[derive(Default)]
pub(super) struct Greetings {
    /// A greeting is its sender's number. UCX reads the first of these, and writes the second.
    ours: Box<Cell<u64>>,
    theirs: Box<Cell<u64>>,
    receipt: Option<Ticket>,
    heard: FxHashSet<usize>,
    /// The peers that have greeted first, and still need an endpoint.
    callers: Vec<usize>,
    /// Our greeting to each peer for which operations are held back.
    unfinished: FxHashMap<usize, Ticket>,
    /// By the numbers of their tickets, and so in their order.
    held: BTreeMap<u64, Held>,
}

impl Greetings {
    pub fn holds_back(&self, peer: usize) -> bool {
        self.unfinished.contains_key(&peer)
    }

    pub fn hold(&mut self, number: u64, peer: usize, operation: Operation) -> Ticket {
        self.held.insert(number, Held::Waiting(peer, operation));
        Ticket::Pending(number)
    }

    /// Fails all that is held.
    pub fn abandon(&mut self) {
        self.unfinished.clear();
        self.held.clear();
    }
}

fn memory_of(greeting: &Cell<u64>) -> Memory {
    Memory { address: greeting.as_ptr() as u64, bytes: size_of::<u64>(), on_gpu: false }
}

impl Worker {
    /// Sets the number by which peers know this worker. It must come before [`Self::connect`].
    pub fn set_number(&mut self, number: usize) {
        self.greetings.ours.set(number as u64);
    }

    /// A peer that waits for this worker to connect to it.
    pub fn take_caller(&mut self) -> Option<usize> {
        self.greetings.callers.pop()
    }

    pub(super) fn greet(&mut self, peer: usize) {
        // SAFETY: the greeting outlives UCX's worker.
        let greeting =
            unsafe { self.start(peer, Operation::Data { tag: TAG, memory: memory_of(&self.greetings.ours) }) };
        self.greetings.unfinished.insert(peer, greeting);
    }

    pub(super) fn listen_for_greeting(&mut self) {
        // SAFETY: the place outlives UCX's worker.
        self.greetings.receipt = Some(unsafe { self.receive(TAG, memory_of(&self.greetings.theirs)) });
    }

    /// Returns whether anything has happened.
    pub(super) fn move_greetings(&mut self) -> bool {
        let mut moved = false;
        while let Some(Ticket::Done) = self.greetings.receipt.map(|receipt| self.check(receipt)) {
            let peer = self.greetings.theirs.get() as usize;
            self.greetings.heard.insert(peer);
            self.greetings.callers.extend((!self.endpoints.contains_key(&peer)).then_some(peer));
            self.listen_for_greeting();
            moved = true;
        }
        if self.greetings.unfinished.is_empty() {
            return moved;
        }
        for (peer, greeting) in std::mem::take(&mut self.greetings.unfinished) {
            match self.check(greeting) {
                Ticket::Done if self.greetings.heard.remove(&peer) => self.release(peer),
                // The endpoint has failed, and so will all that is held for it.
                Ticket::Failed => self.release(peer),
                greeting => {
                    self.greetings.unfinished.insert(peer, greeting);
                    continue;
                }
            }
            moved = true;
        }
        moved
    }

    fn release(&mut self, peer: usize) {
        // SAFETY: it has no memory.
        let wireup = unsafe { self.start(peer, WIREUP) };
        self.outgoing.push((wireup, vec![]));
        let mut held = std::mem::take(&mut self.greetings.held);
        for entry in held.values_mut() {
            if let Held::Waiting(to, operation) = *entry
                && to == peer
            {
                // SAFETY: its ticket is still pending, so its memory is valid.
                *entry = Held::Started(unsafe { self.start(peer, operation) });
            }
        }
        self.greetings.held = held;
    }

    /// As [`Self::check`], for a ticket that was given out for a held operation.
    pub(super) fn check_held(&mut self, number: u64) -> Ticket {
        let outcome = match self.greetings.held.get(&number) {
            Some(&Held::Started(ticket)) => self.check(ticket),
            Some(Held::Waiting(..)) => Ticket::Pending(number),
            None => Ticket::Failed,
        };
        if let Ticket::Pending(_) = outcome {
            return Ticket::Pending(number);
        }
        self.greetings.held.remove(&number);
        outcome
    }
}

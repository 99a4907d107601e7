//! Carries messages between this process and the others. A message is a copy in its sender's memory or in a slot, and an
//! envelope that says where, in a ring of its sender's control segment. To another node both are sent, and the copy is in the
//! receiver's memory.

use crate::communicator::message_queue::{Message, MessageQueue, numbered};
use crate::communicator::request::Pair;
use crate::control::Members;
use crate::control::network::{self, Network};
use crate::control::segment::{ENVELOPE_BYTES, RING_ENTRIES, SLOT_BYTES, SLOTS};
use crate::memory::{Allocation, deferred_free};
use crate::set::Set;
use crate::transport::RemoteAddress;
use ignis_plan::DType;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// With more than this on its way to one process, a send waits for that one to catch up.
const MOST_PENDING_BYTES: usize = 256 << 20;

#[derive(Serialize, Deserialize)]
pub struct Envelope {
    pub pair: Pair,
    /// The sender's last agreement round.
    pub round: u64,
    pub bytes: usize,
    pub dtype: Option<DType>,
    pub label: String,
    pub content: Result<Content, Refusal>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Refusal {
    pub reason: String,
    /// How many messages the refused call had for the receiver's process.
    pub messages: usize,
}

/// A message in the queue.
pub struct Arrival {
    /// Its number in its sender's ring.
    pub number: u64,
    pub round: u64,
    pub content: Result<Content, Refusal>,
    /// Whether its receive has raised an earlier call's error instead.
    pub was_missed: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Content {
    Slot,
    /// In the memory of another process on this node.
    Remote(RemoteAddress),
    /// At that address in the receiver's own process.
    Local(u64),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unwanted {
    Always,
    IfRefusal,
}

/// The messages between this process and one other, or itself.
#[derive(Default)]
struct Ring {
    posted: u64,
    published: u64,
    /// The copies of the last messages, from the oldest that is not known to have been taken, and their bytes.
    untaken: VecDeque<Option<Arc<Allocation>>>,
    untaken_bytes: usize,
    /// Our GPU slabs that the other process has been given.
    given: FxHashSet<NonZeroU64>,
    seen: u64,
    /// The messages from another node, by their numbers, until they are acknowledged.
    fetched: FxHashMap<u64, network::Message>,
    /// The pairs whose next message is to be dropped, in order.
    unwanted: Vec<(Pair, Unwanted)>,
}

pub struct Rings {
    members: Arc<Members>,
    peers: Vec<Ring>,
    /// Spares each collective a look at every peer's `unwanted`.
    has_unwanted: bool,
    pub queue: MessageQueue<Arrival>,
}

impl Rings {
    pub fn new(members: &Arc<Members>) -> Self {
        Self {
            members: members.clone(),
            peers: (0..members.count()).map(|_| Ring::default()).collect(),
            has_unwanted: false,
            queue: MessageQueue::new(),
        }
    }

    /// Frees the copies that have been taken. Returns whether there is room for `count` more.
    pub fn reclaim(&mut self, to: usize, count: usize) -> bool {
        if let Some(network) = network_to(&self.members, to) {
            let (messages, bytes) = network.traffic().messages_pending(to);
            return messages + count <= RING_ENTRIES && bytes <= MOST_PENDING_BYTES;
        }
        let (ring, entries) = (&mut self.peers[to], self.members.ring(self.members.me, to));
        // Each look is a cache miss, so it is put off while there is nothing to free and a slot to spare.
        if ring.untaken_bytes == 0 && ring.untaken.len() < SLOTS {
            return true;
        }
        let oldest = |ring: &Ring| ring.posted + 1 - ring.untaken.len() as u64;
        while !ring.untaken.is_empty() && entries.message(oldest(ring)).taken.load(Acquire) == oldest(ring) {
            ring.untaken_bytes -= ring.untaken.pop_front().flatten().map_or(0, |copy| copy.footprint());
        }
        ring.untaken.len() + count <= RING_ENTRIES
            && (to == self.members.me || ring.untaken_bytes <= MOST_PENDING_BYTES)
    }

    /// Whether a message of that size has a slot, if it is among the next `count` to that process.
    pub fn has_slot(&self, to: usize, bytes: usize, count: usize) -> bool {
        let is_on_host = self.members.is_near(to) && !self.members.has_gpus.load(Relaxed);
        is_on_host && bytes <= SLOT_BYTES && self.peers[to].untaken.len() + count <= SLOTS
    }

    /// The address of the slot for the next message to that process.
    pub fn next_slot(&self, to: usize) -> u64 {
        self.members.ring(self.members.me, to).slot(self.peers[to].posted + 1)
    }

    /// Whether that process has yet to be given this slab of ours.
    pub fn is_new_to(&mut self, to: usize, slab: NonZeroU64) -> bool {
        self.peers[to].given.insert(slab)
    }

    pub fn reclaim_all(&mut self) {
        (0..self.peers.len()).for_each(|to| _ = !self.peers[to].untaken.is_empty() && self.reclaim(to, 0));
    }

    /// Returns the message's number. Its receiver sees it after [`Self::publish`], and reads it once it is filled.
    pub fn post(&mut self, envelope: &Envelope, copy: Option<Arc<Allocation>>, is_filled: bool) -> u64 {
        let (to, mut room) = (self.members.ranks.process_of(envelope.pair.to), [0; ENVELOPE_BYTES]);
        let encoded = postcard::to_slice(envelope, &mut room).unwrap_or_default();
        if let Some(network) = network_to(&self.members, to) {
            if network.traffic().send_message(to, encoded, copy) {
                network.rest();
            }
            return 0;
        }
        let (ring, entries) = (&mut self.peers[to], self.members.ring(self.members.me, to));
        ring.posted += 1;
        ring.untaken_bytes += copy.as_ref().map_or(0, |copy| copy.footprint());
        ring.untaken.push_back(copy);
        // SAFETY: the message that had this place has been taken.
        unsafe { entries.message(ring.posted).envelope.set(encoded) };
        if is_filled {
            entries.message(ring.posted).filled.store(ring.posted, Release);
        }
        ring.posted
    }

    pub fn publish(&mut self, receivers: Set) {
        for to in (receivers & self.members.near()).iter() {
            let (ring, entries) = (&mut self.peers[to], self.members.ring(self.members.me, to));
            let new = std::mem::replace(&mut ring.published, ring.posted) + 1..=ring.posted;
            new.for_each(|number| entries.message(number).posted.store(number, Release));
        }
        self.members.wake(receivers);
    }

    /// Takes in the next message from that process. `None` if there is none.
    fn collect(&mut self, from: usize) -> Option<()> {
        let ring = &mut self.peers[from];
        let number = ring.seen + 1;
        let envelope = if let Some(network) = network_to(&self.members, from) {
            let message = network.traffic().collect_message(from)?;
            let mut envelope = postcard::from_bytes::<Envelope>(&message.envelope).ok()?;
            envelope.content = envelope.content.and_then(|_| match &message.content {
                Ok(copy) => Ok(Content::Local(copy.address())),
                Err(error) => {
                    Err(Refusal { reason: format!("its message has found no room here. {error}"), messages: 1 })
                }
            });
            ring.fetched.insert(number, message);
            envelope
        } else {
            let message = self.members.ring(from, self.members.me).message(number);
            (message.posted.load(Acquire) == number).then_some(())?;
            // SAFETY: a message stays as it is until it has been taken.
            postcard::from_bytes(unsafe { message.envelope.get() }).ok()?
        };
        ring.seen = number;
        let Envelope { pair, round, bytes, dtype, label, content } = envelope;
        let place = ring.unwanted.iter().position(|&(unwanted, _)| unwanted == pair);
        match place.map(|place| ring.unwanted.remove(place).1) {
            Some(when) if when == Unwanted::Always || content.is_err() => self.acknowledge(from, number),
            when => {
                let content = Arrival { number, round, content, was_missed: when.is_some() };
                self.queue.push(pair, Message { bytes, dtype, label, content });
            }
        }
        Some(())
    }

    /// Takes in messages until the pair has `count` pending. Returns whether it has.
    pub fn collect_for(&mut self, pair: Pair, count: usize) -> bool {
        let from = self.members.ranks.process_of(pair.from);
        while self.queue.count(pair) < count {
            if self.collect(from).is_none() {
                return false;
            }
        }
        true
    }

    /// How many messages have been posted to that process.
    pub fn count_posted(&self, to: usize) -> u64 {
        self.peers[to].posted
    }

    /// How many messages have come from that process, unless the next is to be dropped.
    pub fn count_seen(&self, from: usize) -> Option<u64> {
        self.peers[from].unwanted.is_empty().then_some(self.peers[from].seen)
    }

    /// Drops the pair's next message, now or when it comes.
    pub fn discard(&mut self, pair: Pair, when: Unwanted) {
        let from = self.members.ranks.process_of(pair.from);
        let Some(Message { content: oldest, .. }) = self.queue.oldest_mut(pair) else {
            self.peers[from].unwanted.push((pair, when));
            self.has_unwanted = true;
            self.collect_for(pair, 1);
            return;
        };
        if when == Unwanted::IfRefusal && oldest.content.is_ok() {
            oldest.was_missed = true;
        } else if let Some(message) = self.queue.take(pair) {
            self.acknowledge(from, message.content.number);
        }
    }

    pub fn has_unwanted(&self) -> bool {
        self.has_unwanted
    }

    /// Drops the unwanted messages that have come, which makes room at their senders. Returns the processes that still owe one.
    pub fn drop_unwanted(&mut self) -> Set {
        let pairs: FxHashSet<Pair> = self.peers.iter().flat_map(|peer| &peer.unwanted).map(|&(pair, _)| pair).collect();
        pairs.into_iter().for_each(|pair| _ = self.collect_for(pair, 1));
        let owes = |from: usize| self.peers[from].unwanted.iter().any(|&(_, when)| when == Unwanted::Always);
        let owing = self.members.any_where(owes);
        self.has_unwanted = owing.any();
        owing
    }

    /// Lets the sender have its copy back.
    pub fn acknowledge(&mut self, from: usize, number: u64) {
        if let Some(network) = network_to(&self.members, from) {
            return self.peers[from]
                .fetched
                .remove(&number)
                .into_iter()
                .for_each(|message| network.traffic().take_message(from, message));
        }
        self.members.ring(from, self.members.me).message(number).taken.store(number, Release);
        // With no fence, a sender that is just falling asleep for lack of room may miss this, and wake only after its nap.
        self.members.segment(from).doorbell.wake();
    }

    /// The other processes from which one of these messages has yet to come.
    pub fn awaited(&mut self, recvs: &[Pair]) -> Set {
        let mut missing = Set::NONE;
        for (pair, nth) in numbered(recvs) {
            if !self.collect_for(pair, nth + 1) {
                missing.insert(self.members.ranks.process_of(pair.from));
            }
        }
        missing & !Set::of(self.members.me)
    }
}

fn network_to(members: &Members, process: usize) -> Option<&Network> {
    members.network().filter(|_| !members.is_near(process))
}

impl Drop for Rings {
    /// A message outlives its sender's communicator.
    fn drop(&mut self) {
        self.reclaim_all();
        for (to, ring) in
            self.peers.drain(..).enumerate().filter(|(to, ring)| *to != self.members.me && ring.untaken_bytes > 0)
        {
            let members = self.members.clone();
            let is_done = move || members.segment(to).lifecycle.left.load(Acquire) || members.peer(to).is_torn_down();
            deferred_free::hold_until(is_done, Box::new(ring.untaken));
        }
    }
}

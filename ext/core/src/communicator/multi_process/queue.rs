//! The queues of messages between this process and the others. A message is a copy in its sender's memory or in a slot,
//! and an envelope in its sender's control segment that says where. To another node both are sent, and the copy is in the
//! receiver's memory.

use super::offer::RemoteAddress;
use crate::communicator::mailbox::{Filled, nothing_sent};
use crate::communicator::request::Pair;
use crate::control::network::{Message, Network};
use crate::control::segment::{ENVELOPE_BYTES, RING_ENTRIES, SLOT_BYTES, SLOTS};
use crate::control::{Members, Set, each_of};
use crate::memory::{Allocation, deferred_free};
use ignis_error::Result;
use ignis_plan::DType;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// With more than this on its way to one process, a send waits for that one to catch up.
const MOST_PENDING_BYTES: usize = 256 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Envelope {
    pub pair: Pair,
    /// The sender's last agreement round.
    pub round: u64,
    pub bytes: usize,
    pub dtype: Option<DType>,
    /// Where the copy is, or why the send was refused.
    pub content: std::result::Result<Content, String>,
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
struct PeerQueue {
    posted: u64,
    published: u64,
    /// The copies of the last messages, from the oldest that is not known to have been taken, and their bytes.
    untaken: VecDeque<Option<Arc<Allocation>>>,
    untaken_bytes: usize,
    /// Our GPU slabs that the other process has been given.
    given: FxHashSet<NonZeroU64>,
    seen: u64,
    arrived: VecDeque<(u64, Envelope)>,
    /// The messages from another node, by their numbers, until they are acknowledged.
    fetched: FxHashMap<u64, Message>,
    /// The pairs whose next message is to be dropped, in order.
    unwanted: Vec<(Pair, Unwanted)>,
}

pub struct MessageQueue {
    members: Arc<Members>,
    peers: Vec<PeerQueue>,
    /// Spares each collective a look at every peer's `unwanted`.
    has_unwanted: bool,
    pub filled: Filled,
}

impl MessageQueue {
    pub fn new(members: &Arc<Members>) -> Self {
        Self {
            members: members.clone(),
            peers: (0..members.count()).map(|_| PeerQueue::default()).collect(),
            has_unwanted: false,
            filled: Filled::default(),
        }
    }

    /// Frees the copies that have been taken. Returns whether there is room for `count` more.
    pub fn reclaim(&mut self, to: usize, count: usize) -> bool {
        if let Some(network) = network_to(&self.members, to) {
            let (messages, bytes) = network.traffic().messages_pending(to);
            return messages + count <= RING_ENTRIES && bytes <= MOST_PENDING_BYTES;
        }
        let (peer_queue, ring) = (&mut self.peers[to], &self.members.mine().rings[to]);
        // Each look is a cache miss, so it is put off while there is nothing to free and a slot to spare.
        if peer_queue.untaken_bytes == 0 && peer_queue.untaken.len() < SLOTS {
            return true;
        }
        let oldest = |peer_queue: &PeerQueue| peer_queue.posted + 1 - peer_queue.untaken.len() as u64;
        while !peer_queue.untaken.is_empty()
            && ring.message(oldest(peer_queue)).taken.load(Acquire) == oldest(peer_queue)
        {
            peer_queue.untaken_bytes -= peer_queue.untaken.pop_front().flatten().map_or(0, |copy| copy.footprint());
        }
        peer_queue.untaken.len() + count <= RING_ENTRIES
            && (to == self.members.me || peer_queue.untaken_bytes <= MOST_PENDING_BYTES)
    }

    /// Whether a message of that size has a slot, if it is among the next `count` to that process.
    pub fn has_slot(&self, to: usize, bytes: usize, count: usize) -> bool {
        let is_on_host = self.members.is_near(to) && !self.members.has_gpus.load(Relaxed);
        is_on_host && bytes <= SLOT_BYTES && self.peers[to].untaken.len() + count <= SLOTS
    }

    /// The address of the slot for the next message to that process.
    pub fn next_slot(&self, to: usize) -> u64 {
        self.members.mine().slot(to, self.peers[to].posted + 1)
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
        let (peer_queue, ring) = (&mut self.peers[to], &self.members.mine().rings[to]);
        peer_queue.posted += 1;
        peer_queue.untaken_bytes += copy.as_ref().map_or(0, |copy| copy.footprint());
        peer_queue.untaken.push_back(copy);
        // SAFETY: the message that had this place has been taken.
        unsafe { ring.message(peer_queue.posted).envelope.set(encoded) };
        if is_filled {
            ring.message(peer_queue.posted).filled.store(peer_queue.posted, Release);
        }
        peer_queue.posted
    }

    pub fn publish(&mut self, receivers: Set) {
        for to in each_of(receivers) {
            let (peer_queue, ring) = (&mut self.peers[to], &self.members.mine().rings[to]);
            let new = std::mem::replace(&mut peer_queue.published, peer_queue.posted) + 1..=peer_queue.posted;
            new.for_each(|number| ring.message(number).posted.store(number, Release));
        }
        self.members.wake(receivers);
    }

    /// Takes in the next message from that process. `None` if there is none.
    fn collect(&mut self, from: usize) -> Option<()> {
        let peer_queue = &mut self.peers[from];
        let number = peer_queue.seen + 1;
        let envelope = if let Some(network) = network_to(&self.members, from) {
            let message = network.traffic().collect_message(from)?;
            let mut envelope = postcard::from_bytes::<Envelope>(&message.envelope).ok()?;
            envelope.content = envelope.content.and_then(|_| match &message.content {
                Ok(copy) => Ok(Content::Local(copy.address())),
                Err(error) => Err(format!("its message has found no room here. {error}")),
            });
            peer_queue.fetched.insert(number, message);
            envelope
        } else {
            let message = self.members.segment(from).rings[self.members.me].message(number);
            (message.posted.load(Acquire) == number).then_some(())?;
            // SAFETY: a message stays as it is until it has been taken.
            postcard::from_bytes(unsafe { message.envelope.get() }).ok()?
        };
        peer_queue.seen = number;
        peer_queue.arrived.push_back((number, envelope));
        Some(())
    }

    /// The place of the pair's `nth` oldest message among those that have arrived, counted from 0.
    fn find(&mut self, pair: Pair, mut nth: usize) -> Option<usize> {
        let (from, mut place) = (self.members.ranks.process_of(pair.from), 0);
        loop {
            let peer_queue = &mut self.peers[from];
            match peer_queue.arrived.get(place) {
                None => self.collect(from)?,
                Some((_, envelope)) if envelope.pair != pair => place += 1,
                Some((number, envelope)) => match peer_queue.unwanted.iter().position(|unwanted| unwanted.0 == pair) {
                    Some(index) => {
                        let number = *number;
                        if peer_queue.unwanted.remove(index).1 == Unwanted::Always || envelope.content.is_err() {
                            peer_queue.arrived.remove(place);
                            self.acknowledge(from, number);
                        }
                    }
                    None if nth == 0 => return Some(place),
                    None => (nth, place) = (nth - 1, place + 1),
                },
            }
        }
    }

    /// Drops the pair's next message, now or when it comes.
    pub fn discard(&mut self, pair: Pair, when: Unwanted) {
        self.peers[self.members.ranks.process_of(pair.from)].unwanted.push((pair, when));
        self.has_unwanted = true;
        self.find(pair, 0);
    }

    pub fn has_unwanted(&self) -> bool {
        self.has_unwanted
    }

    /// Drops the unwanted messages that have come, which makes room at their senders. Returns the processes that still owe one.
    pub fn drop_unwanted(&mut self) -> Set {
        let pairs: FxHashSet<Pair> = self.peers.iter().flat_map(|peer| &peer.unwanted).map(|&(pair, _)| pair).collect();
        pairs.into_iter().for_each(|pair| _ = self.find(pair, 0));
        let owes = |from: usize| self.peers[from].unwanted.iter().any(|&(_, when)| when == Unwanted::Always);
        let owing = self.members.any_where(owes) & !(1 << self.members.me);
        self.has_unwanted = owing != 0;
        owing
    }

    pub fn peek(&mut self, pair: Pair, nth: usize) -> Option<&Envelope> {
        self.find(pair, nth).map(|place| &self.peers[self.members.ranks.process_of(pair.from)].arrived[place].1)
    }

    pub fn take(&mut self, pair: Pair) -> Result<(u64, Envelope)> {
        let place = self.find(pair, 0);
        place
            .and_then(|place| self.peers[self.members.ranks.process_of(pair.from)].arrived.remove(place))
            .map_or_else(|| nothing_sent(pair), Ok)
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
        self.members.segment(from).rings[self.members.me].message(number).taken.store(number, Release);
        // With no fence, a sender that is just falling asleep for lack of room may miss this, and wake only after its nap.
        self.members.segment(from).doorbell.wake();
    }

    /// The other processes from which one of these messages has yet to come.
    pub fn awaited(&mut self, recvs: &[Pair]) -> Set {
        let missing = numbered(recvs).fold(0, |set, (pair, nth)| {
            set | Set::from(self.find(pair, nth).is_none()) << self.members.ranks.process_of(pair.from)
        });
        missing & !(1 << self.members.me)
    }
}

/// Each pair, with how often it has come before. A group may have several messages of one pair.
pub fn numbered(pairs: &[Pair]) -> impl Iterator<Item = (Pair, usize)> {
    pairs.iter().enumerate().map(|(index, pair)| (*pair, pairs[..index].iter().filter(|&other| other == pair).count()))
}

fn network_to(members: &Members, process: usize) -> Option<&Network> {
    members.network().filter(|_| !members.is_near(process))
}

impl Drop for MessageQueue {
    /// A message outlives its sender's communicator.
    fn drop(&mut self) {
        self.reclaim_all();
        for (to, peer_queue) in self
            .peers
            .drain(..)
            .enumerate()
            .filter(|(to, peer_queue)| *to != self.members.me && peer_queue.untaken_bytes > 0)
        {
            let members = self.members.clone();
            let is_done = move || members.segment(to).lifecycle.left.load(Acquire) || members.peer(to).is_torn_down();
            deferred_free::hold_until(is_done, Box::new(peer_queue.untaken));
        }
    }
}

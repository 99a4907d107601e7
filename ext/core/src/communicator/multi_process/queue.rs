//! The queues of messages between this process and the others. A message is a copy in its sender's memory, and an
//! envelope in its sender's control segment that says where. To another node both are sent, and the copy is in the
//! receiver's memory.

use crate::communicator::mailbox::{Filled, nothing_sent};
use crate::communicator::request::Pair;
use crate::control::network::{Message, Network};
use crate::control::segment::RING_ENTRIES;
use crate::control::{Members, Set, each_of};
use crate::memory::{Allocation, Home, deferred_free};
use ignis_error::Result;
use ignis_plan::{DType, MAX_RANKS};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

/// With more than this on its way to one process, a send waits for that one to catch up.
const MOST_PENDING_BYTES: usize = 256 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Envelope {
    pub pair: Pair,
    pub bytes: usize,
    pub dtype: Option<DType>,
    /// The copy's home and its offset there, or why the send was refused.
    pub content: std::result::Result<(NonZeroU64, u64), String>,
}

/// The messages between this process and one other, or itself.
#[derive(Default)]
struct PeerQueue {
    posted: u64,
    /// The copies of the last messages, from the oldest that has not been taken.
    untaken: VecDeque<Option<Arc<Allocation>>>,
    /// Our GPU slabs that the other process has been given.
    given: FxHashSet<NonZeroU64>,
    seen: u64,
    arrived: VecDeque<(u64, Envelope)>,
    /// The messages from another node, by their numbers, until they are acknowledged.
    fetched: FxHashMap<u64, Message>,
    /// The pairs whose next message is to be dropped.
    unwanted: Vec<Pair>,
}

pub struct MessageQueue {
    members: Arc<Members>,
    peers: Vec<PeerQueue>,
    pub filled: Filled,
}

impl MessageQueue {
    pub fn new(members: &Arc<Members>) -> Self {
        Self {
            members: members.clone(),
            peers: (0..members.count()).map(|_| PeerQueue::default()).collect(),
            filled: Filled::default(),
        }
    }

    /// Frees the copies that have been taken. Returns whether there is room for a call's messages.
    pub fn reclaim(&mut self, to: usize) -> bool {
        if let Some(network) = network_to(&self.members, to) {
            let (messages, bytes) = network.traffic().messages_pending(to);
            return messages + MAX_RANKS <= RING_ENTRIES && bytes <= MOST_PENDING_BYTES;
        }
        let (peer_queue, ring) = (&mut self.peers[to], &self.members.mine().rings[to]);
        let oldest = |peer_queue: &PeerQueue| peer_queue.posted + 1 - peer_queue.untaken.len() as u64;
        while !peer_queue.untaken.is_empty()
            && ring.message(oldest(peer_queue)).taken.load(Acquire) == oldest(peer_queue)
        {
            peer_queue.untaken.pop_front();
        }
        let bytes = || peer_queue.untaken.iter().flatten().map(|copy| copy.bytes()).sum::<usize>();
        peer_queue.untaken.len() + MAX_RANKS <= RING_ENTRIES && (to == self.members.me || bytes() <= MOST_PENDING_BYTES)
    }

    /// Whether that process has yet to be given this slab of ours.
    pub fn is_new_to(&mut self, to: usize, slab: NonZeroU64) -> bool {
        self.peers[to].given.insert(slab)
    }

    pub fn reclaim_all(&mut self) {
        (0..self.peers.len()).for_each(|to| _ = !self.peers[to].untaken.is_empty() && self.reclaim(to));
    }

    /// Returns the message's number. Its receiver sees it after [`Self::publish`], and reads it once it is filled.
    pub fn post(&mut self, envelope: &Envelope, copy: Option<Arc<Allocation>>, is_filled: bool) -> u64 {
        let (to, encoded) =
            (self.members.ranks.process_of(envelope.pair.to), postcard::to_stdvec(envelope).unwrap_or_default());
        if let Some(network) = network_to(&self.members, to) {
            if network.traffic().send_message(to, &encoded, copy) {
                network.rest();
            }
            return 0;
        }
        let (peer_queue, ring) = (&mut self.peers[to], &self.members.mine().rings[to]);
        peer_queue.posted += 1;
        peer_queue.untaken.push_back(copy);
        // SAFETY: the message that had this place has been taken.
        unsafe { ring.message(peer_queue.posted).envelope.set(&encoded) };
        if is_filled {
            ring.message(peer_queue.posted).filled.store(peer_queue.posted, Release);
        }
        peer_queue.posted
    }

    pub fn publish(&self, receivers: Set) {
        each_of(receivers).for_each(|to| self.members.mine().rings[to].posted.store(self.peers[to].posted, Release));
        self.members.wake(receivers);
    }

    fn collect(&mut self, from: usize) {
        let peer_queue = &mut self.peers[from];
        let Some(network) = network_to(&self.members, from) else {
            let ring = &self.members.segment(from).rings[self.members.me];
            while peer_queue.seen < ring.posted.load(Acquire) {
                peer_queue.seen += 1;
                // SAFETY: a message stays as it is until it has been taken.
                let envelope = postcard::from_bytes(unsafe { ring.message(peer_queue.seen).envelope.get() });
                peer_queue.arrived.extend(envelope.ok().map(|envelope| (peer_queue.seen, envelope)));
            }
            return;
        };
        for message in std::iter::from_fn(|| network.traffic().collect_message(from)) {
            let Ok(mut envelope) = postcard::from_bytes::<Envelope>(&message.envelope) else { continue };
            match (&mut envelope.content, &message.content) {
                (Err(_), _) => {}
                (Ok(place), Ok(copy)) => *place = (Home::ARENA, copy.address()),
                (content, Err(error)) => *content = Err(format!("its message has found no room here. {error}")),
            }
            peer_queue.seen += 1;
            peer_queue.arrived.push_back((peer_queue.seen, envelope));
            peer_queue.fetched.insert(peer_queue.seen, message);
        }
    }

    /// The place of the pair's oldest message among those that have arrived.
    pub fn find(&mut self, pair: Pair) -> Option<usize> {
        let from = self.members.ranks.process_of(pair.from);
        self.collect(from);
        let peer_queue = &mut self.peers[from];
        let oldest = peer_queue.arrived.iter().position(|(_, envelope)| envelope.pair == pair)?;
        let Some(index) = peer_queue.unwanted.iter().position(|&unwanted| unwanted == pair) else {
            return Some(oldest);
        };
        peer_queue.unwanted.swap_remove(index);
        let (number, _) = peer_queue.arrived.remove(oldest)?;
        self.acknowledge(from, number);
        self.find(pair)
    }

    /// Drops the pair's next message, now or when it comes.
    pub fn discard(&mut self, pair: Pair) {
        self.peers[self.members.ranks.process_of(pair.from)].unwanted.push(pair);
        self.find(pair);
    }

    pub fn peek(&mut self, pair: Pair) -> Option<&Envelope> {
        self.find(pair).map(|index| &self.peers[self.members.ranks.process_of(pair.from)].arrived[index].1)
    }

    pub fn take(&mut self, pair: Pair) -> Result<(u64, Envelope)> {
        let index = self.find(pair);
        index
            .and_then(|index| self.peers[self.members.ranks.process_of(pair.from)].arrived.remove(index))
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
        self.members.wake(1 << from);
    }

    /// The other processes from which one of these messages has yet to come.
    pub fn awaited(&mut self, recvs: &[Pair]) -> Set {
        let missing = recvs.iter().fold(0, |set, &pair| {
            set | Set::from(self.find(pair).is_none()) << self.members.ranks.process_of(pair.from)
        });
        missing & !(1 << self.members.me)
    }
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
            .filter(|(to, peer_queue)| *to != self.members.me && !peer_queue.untaken.is_empty())
        {
            let members = self.members.clone();
            let is_done = move || members.segment(to).lifecycle.left.load(Acquire) || members.peer(to).is_torn_down();
            deferred_free::hold_until(is_done, Box::new(peer_queue.untaken));
        }
    }
}

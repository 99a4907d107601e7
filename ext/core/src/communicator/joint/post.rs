//! The letters between this process and the others. A letter is a copy in its sender's memory, and an envelope
//! on its sender's board that says where. To another host both are sent, and the copy is in the receiver's memory.

use crate::communicator::mailbox::{Filled, nothing_sent};
use crate::communicator::request::Pair;
use crate::group::board::LETTERS;
use crate::group::network::{Letter, Network};
use crate::group::{Members, Set, each_of};
use crate::memory::{Allocation, lingering};
use crate::{DType, Home, MAX_RANKS, Result};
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

/// The letters between this process and one other, or itself.
#[derive(Default)]
struct Line {
    posted: u64,
    /// The copies of the last letters, from the oldest that has not been taken.
    untaken: VecDeque<Option<Arc<Allocation>>>,
    /// Our GPU slabs that the other process has been given.
    given: FxHashSet<NonZeroU64>,
    seen: u64,
    arrived: VecDeque<(u64, Envelope)>,
    /// Those from another host, by their numbers, until they are acknowledged.
    fetched: FxHashMap<u64, Letter>,
    /// A letter of each of these is to be dropped.
    unwanted: Vec<Pair>,
}

pub struct Post {
    members: Arc<Members>,
    lines: Vec<Line>,
    pub filled: Filled,
}

impl Post {
    pub fn new(members: &Arc<Members>) -> Self {
        Self {
            members: members.clone(),
            lines: (0..members.count()).map(|_| Line::default()).collect(),
            filled: Filled::default(),
        }
    }

    /// Frees the copies that have been taken. Returns whether there is room for a call's letters.
    pub fn reclaim(&mut self, to: usize) -> bool {
        if let Some(network) = network_to(&self.members, to) {
            let (letters, bytes) = network.traffic().letters_pending(to);
            return letters + MAX_RANKS <= LETTERS && bytes <= MOST_PENDING_BYTES;
        }
        let (line, tray) = (&mut self.lines[to], &self.members.mine().trays[to]);
        let oldest = |line: &Line| line.posted + 1 - line.untaken.len() as u64;
        while !line.untaken.is_empty() && tray.letter(oldest(line)).taken.load(Acquire) == oldest(line) {
            line.untaken.pop_front();
        }
        let bytes = || line.untaken.iter().flatten().map(|copy| copy.bytes()).sum::<usize>();
        line.untaken.len() + MAX_RANKS <= LETTERS && (to == self.members.me || bytes() <= MOST_PENDING_BYTES)
    }

    /// Whether that process has yet to be given this slab of ours.
    pub fn is_new_to(&mut self, to: usize, slab: NonZeroU64) -> bool {
        self.lines[to].given.insert(slab)
    }

    pub fn reclaim_all(&mut self) {
        (0..self.lines.len()).for_each(|to| _ = !self.lines[to].untaken.is_empty() && self.reclaim(to));
    }

    /// Returns the letter's number. Its receiver sees it after [`Self::publish`], and reads it once it is filled.
    pub fn post(&mut self, envelope: &Envelope, copy: Option<Arc<Allocation>>, is_filled: bool) -> u64 {
        let (to, encoded) = (envelope.pair.to / self.members.each, postcard::to_stdvec(envelope).unwrap_or_default());
        if let Some(network) = network_to(&self.members, to) {
            if network.traffic().send_letter(to, &encoded, copy) {
                network.rest();
            }
            return 0;
        }
        let (line, tray) = (&mut self.lines[to], &self.members.mine().trays[to]);
        line.posted += 1;
        line.untaken.push_back(copy);
        // SAFETY: the letter that had this place has been taken.
        unsafe { tray.letter(line.posted).envelope.set(&encoded) };
        if is_filled {
            tray.letter(line.posted).filled.store(line.posted, Release);
        }
        line.posted
    }

    pub fn publish(&self, receivers: Set) {
        each_of(receivers).for_each(|to| self.members.mine().trays[to].posted.store(self.lines[to].posted, Release));
        self.members.ring(receivers);
    }

    fn collect(&mut self, from: usize) {
        let line = &mut self.lines[from];
        let Some(network) = network_to(&self.members, from) else {
            let tray = &self.members.board(from).trays[self.members.me];
            while line.seen < tray.posted.load(Acquire) {
                line.seen += 1;
                // SAFETY: a letter stays as it is until it has been taken.
                let envelope = postcard::from_bytes(unsafe { tray.letter(line.seen).envelope.get() });
                line.arrived.extend(envelope.ok().map(|envelope| (line.seen, envelope)));
            }
            return;
        };
        for letter in std::iter::from_fn(|| network.traffic().collect_letter(from)) {
            let Ok(mut envelope) = postcard::from_bytes::<Envelope>(&letter.envelope) else { continue };
            match (&mut envelope.content, &letter.content) {
                (Err(_), _) => {}
                (Ok(place), Ok(copy)) => *place = (Home::ARENA, copy.address()),
                (content, Err(error)) => *content = Err(format!("its message has found no room here. {error}")),
            }
            line.seen += 1;
            line.arrived.push_back((line.seen, envelope));
            line.fetched.insert(line.seen, letter);
        }
    }

    /// The place of the pair's oldest letter among those that have arrived.
    pub fn find(&mut self, pair: Pair) -> Option<usize> {
        let from = pair.from / self.members.each;
        self.collect(from);
        let line = &mut self.lines[from];
        let oldest = line.arrived.iter().position(|(_, envelope)| envelope.pair == pair)?;
        let Some(index) = line.unwanted.iter().position(|&unwanted| unwanted == pair) else { return Some(oldest) };
        line.unwanted.swap_remove(index);
        let (number, _) = line.arrived.remove(oldest)?;
        self.acknowledge(from, number);
        self.find(pair)
    }

    /// Drops the pair's next letter, now or when it comes.
    pub fn discard(&mut self, pair: Pair) {
        self.lines[pair.from / self.members.each].unwanted.push(pair);
        self.find(pair);
    }

    pub fn peek(&mut self, pair: Pair) -> Option<&Envelope> {
        self.find(pair).map(|index| &self.lines[pair.from / self.members.each].arrived[index].1)
    }

    pub fn take(&mut self, pair: Pair) -> Result<(u64, Envelope)> {
        let index = self.find(pair);
        index
            .and_then(|index| self.lines[pair.from / self.members.each].arrived.remove(index))
            .map_or_else(|| nothing_sent(pair), Ok)
    }

    /// Lets the sender have its copy back.
    pub fn acknowledge(&mut self, from: usize, number: u64) {
        if let Some(network) = network_to(&self.members, from) {
            return self.lines[from]
                .fetched
                .remove(&number)
                .into_iter()
                .for_each(|letter| network.traffic().take_letter(from, letter));
        }
        self.members.board(from).trays[self.members.me].letter(number).taken.store(number, Release);
        self.members.ring(1 << from);
    }

    /// The other processes from which one of these letters has yet to come.
    pub fn awaited(&mut self, recvs: &[Pair]) -> Set {
        let each = self.members.each;
        let missing =
            recvs.iter().filter(|&&pair| self.find(pair).is_none()).fold(0, |set, pair| set | 1 << (pair.from / each));
        missing & !(1 << self.members.me)
    }
}

fn network_to(members: &Members, process: usize) -> Option<&Network> {
    members.network().filter(|_| !members.is_near(process))
}

impl Drop for Post {
    /// A letter outlives its sender's communicator.
    fn drop(&mut self) {
        self.reclaim_all();
        for (to, line) in
            self.lines.drain(..).enumerate().filter(|(to, line)| *to != self.members.me && !line.untaken.is_empty())
        {
            let members = self.members.clone();
            let is_done = move || members.board(to).standing.left.load(Acquire) || members.peer(to).is_buried();
            lingering::hold_until(is_done, Box::new(line.untaken));
        }
    }
}

//! The words in which a process proposes to stream a call's messages to one other. Exactly one of the two settles a proposal: the
//! receiver by accepting it, or the sender by withdrawing it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

const SETTLED: u64 = 0;
const OPEN: u64 = 1;
const OPEN_FOR_GRAPH: u64 = 2;
const STATE_BITS: u32 = 2;

#[repr(C)]
pub struct Rendezvous {
    /// The number of the last proposal, above its state.
    word: AtomicU64,
    digest: AtomicU64,
}

#[derive(Clone, Copy)]
pub struct Proposal {
    word: u64,
    /// Stands for all that the two ends must agree on.
    pub digest: u64,
}

impl Proposal {
    pub fn number(self) -> u64 {
        self.word >> STATE_BITS
    }

    pub fn is_for_graph(self) -> bool {
        self.word % (1 << STATE_BITS) == OPEN_FOR_GRAPH
    }
}

impl Rendezvous {
    /// For the sender, once its last proposal has been settled. Returns the number of the new one.
    pub fn propose(&self, digest: u64, is_for_graph: bool) -> u64 {
        let number = (self.word.load(Relaxed) >> STATE_BITS) + 1;
        self.digest.store(digest, Relaxed);
        self.word.store(number << STATE_BITS | if is_for_graph { OPEN_FOR_GRAPH } else { OPEN }, Release);
        number
    }

    /// The proposal that is open. Its digest is known to be its own only once [`Self::settle`] has succeeded.
    pub fn open(&self) -> Option<Proposal> {
        let word = self.word.load(Acquire);
        (word % (1 << STATE_BITS) != SETTLED).then(|| Proposal { word, digest: self.digest.load(Relaxed) })
    }

    /// Returns false if the other end has been first.
    pub fn settle(&self, proposal: Proposal) -> bool {
        self.word.compare_exchange(proposal.word, proposal.number() << STATE_BITS | SETTLED, AcqRel, Acquire).is_ok()
    }
}

//! Finds two acts that touch one slot in no fixed order, within a call or from one call to the next.
//!
//! A rank's call starts when it likes, and ends with its last block. Outside it, the tensors are the caller's.

use super::acts::{Acts, Deed};
use super::order::Order;
use crate::Buffer;
use crate::clock::Clock;
use ignis_error::{Result, bail};

#[derive(Clone, Default)]
struct History {
    /// The first write, and a bit for each rank whose call has surely started by then.
    first: Option<(usize, u64)>,
    write: Option<usize>,
    reads: Vec<usize>,
}

pub struct Accesses<'a> {
    acts: &'a Acts<'a>,
    slots: Vec<History>,
    /// An act that may touch a slot of a tensor before its rank's call.
    early: Option<(usize, usize)>,
    /// What each rank knows when its call ends. `None` for one without steps.
    ends: Vec<Option<Clock>>,
}

impl History {
    fn last(&self) -> impl Iterator<Item = usize> {
        self.write.iter().chain(&self.reads).copied()
    }
}

impl<'a> Accesses<'a> {
    /// Fails on a race within one call.
    pub fn trace(acts: &'a Acts, order: &mut Order) -> Result<Self> {
        let slots = vec![History::default(); acts.slots.len()];
        let mut this = Self { acts, slots, early: None, ends: vec![] };
        this.ends = order.walk(|act, clock| this.visit(act, clock))?;
        Ok(this)
    }

    fn has_started(&self, rank: usize, clock: &Clock) -> bool {
        let blocks = &self.acts.script.blocks;
        let first = blocks.partition_point(|block| (block.rank as usize) < rank);
        (first..blocks.len())
            .take_while(|&block| self.acts.rank_of(block) == rank)
            .any(|block| clock.time_of(block) > 0)
    }

    fn visit(&mut self, act: usize, clock: &Clock) -> Result<()> {
        let acts = self.acts;
        let Deed::Move { sources, targets } = &acts.all[act].deed else { return Ok(()) };
        for (slot, writes) in sources.iter().map(|&slot| (slot, false)).chain(targets.iter().map(|&slot| (slot, true)))
        {
            let (history, chunk) = (&self.slots[slot], acts.chunk(slot));
            let count = if writes { usize::MAX } else { history.write.iter().len() };
            let rival = history.last().take(count).find(|&other| !clock.follows(Order::moment(acts, other)));
            if let Some(other) = rival {
                let verb = |writes: bool| if writes { "writes" } else { "reads" };
                bail!(
                    Plan,
                    "A race on {chunk}: {} {} it and {} {} it, and nothing puts one before the other",
                    acts.describe(other),
                    verb(history.write == Some(other)),
                    acts.describe(act),
                    verb(writes)
                );
            }
            if chunk.buffer != Buffer::Scratch && !self.has_started(chunk.rank, clock) {
                self.early.get_or_insert((act, slot));
            }
            if !writes {
                self.slots[slot].reads.push(act);
                continue;
            }
            let is_reused = chunk.buffer == Buffer::Scratch && acts.slots[slot].packer.is_none();
            let started = (0..acts.layout.frame.ranks).filter(|&rank| self.has_started(rank, clock));
            let first = history.first.or_else(|| is_reused.then(|| (act, started.map(|rank| 1 << rank).sum())));
            self.slots[slot] = History { first, write: Some(act), reads: vec![] };
        }
        Ok(())
    }

    fn is_over(&self, act: usize, rank: usize) -> bool {
        self.ends[rank].as_ref().is_some_and(|end| end.follows(Order::moment(self.acts, act)))
    }

    pub fn check_tensors(&self) -> Result<()> {
        let acts = self.acts;
        if let Some((act, slot)) = self.early {
            let (chunk, rank) = (acts.chunk(slot), acts.chunk(slot).rank);
            bail!(
                Plan,
                "A race on {chunk}: {} may touch it before rank {rank} has made the call, while its previous call or its caller still has it. Wait for a signal from rank {rank} first.",
                acts.describe(act)
            );
        }
        for (slot, history) in self.slots.iter().enumerate() {
            let (chunk, rank) = (acts.chunk(slot), acts.chunk(slot).rank);
            if let Some(act) = history.last().find(|&act| chunk.buffer != Buffer::Scratch && !self.is_over(act, rank)) {
                bail!(
                    Plan,
                    "A race on {chunk}: {} may touch it after rank {rank} has ended the call, when its caller or its next call has it. Signal rank {rank} afterwards, and have it wait.",
                    acts.describe(act)
                );
            }
        }
        Ok(())
    }

    /// Packets and double scratch are kept apart by the executors.
    pub fn check_scratch(&self) -> Result<()> {
        for (slot, history) in self.slots.iter().enumerate().filter(|_| !self.acts.script.header.double_scratch) {
            let Some((first, started)) = history.first else { continue };
            let is_safe = |act| (0..self.ends.len()).any(|rank| started >> rank & 1 == 1 && self.is_over(act, rank));
            if let Some(late) = history.reads.iter().chain(&history.write).find(|&&act| !is_safe(act)) {
                bail!(
                    Plan,
                    "A race on {} between one call and the next: {} of the next call may write it before {} of this call is done. Signal back after the last use, or give double_scratch: true.",
                    self.acts.chunk(slot),
                    self.acts.describe(first),
                    self.acts.describe(*late)
                );
            }
        }
        Ok(())
    }
}

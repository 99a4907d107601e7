//! The direct algorithm for ranks that can address only their own tensors, and a few slots of each other's.
//!
//! A job's transfers become moves in up to three stages. A move of one stage writes slots, and one of the next reads them. The
//! moves are gathered into batches, in each of which a slot is written once. An executor takes a batch a tile at a time, so a slot
//! holds one tile, and keeps the stages of each tile in order.

mod proof;
mod router;

#[cfg(test)]
mod tests;

use crate::job::{Job, Memory, Place};
use ignis_error::Result;
use router::Router;
use smallvec::SmallVec;

pub const STAGES: usize = 3;
/// What one rank may have in one stage of a batch.
pub const MOVES_A_STAGE: usize = 32;
pub const OPERANDS_A_STAGE: usize = 96;
/// With more, the moves of one transfer would not fit in a batch.
pub const MOST_RANKS: usize = MOVES_A_STAGE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    /// Every source goes to a slot of every target, its own rank's too, and each target folds for itself. That takes one hop.
    Eager,
    /// Each rank folds a slice, and hands the result round. That takes two hops, and the fewest bytes.
    Sliced,
    /// Each source goes to a slot of its own rank. One move then has an NVSwitch fold those, or copy one, into every target's.
    Multicast,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot {
    /// The rank in whose memory it lies.
    pub holder: usize,
    pub memory: Memory,
    /// The rank that writes it, and in which stage.
    pub sender: usize,
    pub stage: usize,
    /// Among the slots of that holder, memory and stage. With [`Protocol::Eager`], among those of that holder and sender.
    pub index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operand {
    Tensor(Place),
    Slot(Slot),
    /// Every rank's slot of this one's stage and index. As a source it is their fold, in any order.
    Multicast(Slot),
}

impl Operand {
    pub fn slot(&self) -> Option<&Slot> {
        match self {
            Self::Tensor(_) => None,
            Self::Slot(slot) | Self::Multicast(slot) => Some(slot),
        }
    }
}

pub type Operands = SmallVec<[Operand; 2]>;

/// Copies its one source, or folds its sources in order, into every target.
#[derive(Clone, Debug)]
pub struct Move {
    pub rank: usize,
    pub stage: usize,
    pub bytes: usize,
    pub sources: Operands,
    pub targets: Operands,
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub moves: Vec<Move>,
    /// The longest move of any rank.
    pub bytes: usize,
}

/// The same in every process.
pub struct Terms<'a> {
    pub protocol: Protocol,
    /// Whether two ranks' GPUs can address each other's memory. If not, their slots are on the host.
    pub are_mapped: &'a (dyn Fn(usize, usize) -> bool + Sync),
}

/// One rank's share of a job.
pub struct Schedule {
    pub batches: Vec<Batch>,
    /// The stages that any rank has moves in.
    pub stages: usize,
    /// The most slots that any batch takes in one memory, or eagerly between two ranks, by the stage that writes them.
    pub slots: [usize; STAGES - 1],
    /// The most moves that any rank has in one stage of a batch.
    pub most_moves: usize,
}

impl Schedule {
    /// With `proves`, the verifier checks the moves of all ranks.
    pub fn new(job: &Job, terms: &Terms, rank: usize, proves: bool) -> Result<Self> {
        let mut schedule = Self { batches: vec![], stages: 0, slots: [0; STAGES - 1], most_moves: 0 };
        let mut transfers = job.transfers().filter(|transfer| transfer.bytes > 0).peekable();
        while transfers.peek().is_some() {
            let (mut router, mut covered) = (Router::new(job, terms), job.emptied());
            while let Some(transfer) = transfers.next_if(|&transfer| router.add(transfer)) {
                covered.push(transfer.bytes, transfer.places.iter().copied());
            }
            assert!(covered.bytes() > 0, "one transfer always fits in a batch");
            let moves = router.finish();
            if proves {
                proof::prove(&covered, &moves, terms)?;
            }
            schedule.add(moves, rank);
        }
        Ok(schedule)
    }

    fn add(&mut self, moves: Vec<Move>, rank: usize) {
        let mut counts = [[0; STAGES]; MOST_RANKS];
        for step in &moves {
            counts[step.rank][step.stage] += 1;
            self.most_moves = self.most_moves.max(counts[step.rank][step.stage]);
            self.stages = self.stages.max(step.stage + 1);
            for slot in step.targets.iter().filter_map(Operand::slot) {
                self.slots[slot.stage] = self.slots[slot.stage].max(slot.index + 1);
            }
        }
        let bytes = moves.iter().map(|step| step.bytes).max().unwrap_or(0);
        self.batches.push(Batch { bytes, moves: moves.into_iter().filter(|step| step.rank == rank).collect() });
    }

    pub fn slot_count(&self) -> usize {
        self.slots.iter().sum()
    }

    /// Numbers the slots of one memory from 0 to [`Self::slot_count`].
    pub fn number_of(&self, slot: Slot) -> usize {
        self.slots[..slot.stage].iter().sum::<usize>() + slot.index
    }
}

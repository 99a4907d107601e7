//! Where a script's data starts and must end. Thread block groups and loops work on parts of chunks, so each chunk is
//! cut into slots, which no step divides.

use crate::custom::script::{MOST_CHUNKS, Op, Script};
use crate::{Buffer, Builder, Chunk, Collective, Piece, Plan};
use ignis_error::{Result, bail};
use std::collections::BTreeSet;
use std::ops::Range;

/// Positions within a chunk are counted in this many parts. That tells all shares of up to 4,096 blocks apart.
const FINE: u128 = 1 << 32;

#[derive(Clone)]
pub struct Layout {
    /// Has no steps. Its chunks are the slots.
    pub frame: Plan,
    in_place: bool,
    /// Where the shares of groups start within a chunk.
    cuts: Vec<u128>,
    /// How often a loop repeats.
    pub iterations: usize,
}

fn share_start(count: u32, index: u32, blocks: u32) -> u128 {
    u128::from(count) * u128::from(index) * FINE / u128::from(blocks.max(1))
}

impl Layout {
    pub fn new(script: &Script, iterations: usize) -> Result<Self> {
        let ((collective, chunks), mut cuts) = (script.header.check()?, BTreeSet::from([0]));
        for op in script.ops() {
            if let Op::Move(step) = op {
                let ends = step.share.iter().flat_map(|&(at, of)| [at, at.saturating_add(1)].map(|at| (at, of)));
                cuts.extend(ends.map(|(at, of)| share_start(step.count, at, of) % FINE));
            }
        }
        if chunks * cuts.len() > MOST_CHUNKS {
            bail!(Plan, "The plan is too large: its thread block groups cut a tensor into over {MOST_CHUNKS} slices");
        }
        let mut frame =
            Builder::new(collective, script.header.ranks as usize, chunks * cuts.len() * iterations).finish();
        frame.scratch = script.header.scratch.iter().map(|&chunks| chunks as usize * cuts.len() * iterations).collect();
        Ok(Self { frame, in_place: script.header.in_place, cuts: cuts.into_iter().collect(), iterations })
    }

    /// The slots in one chunk.
    pub fn slots(&self) -> usize {
        self.cuts.len() * self.iterations
    }

    /// The chunks in a buffer, as the script counts them.
    pub fn chunks_in(&self, rank: usize, buffer: Buffer) -> usize {
        let is_twin = buffer == Buffer::Output && self.frame.collective.in_place();
        self.frame.chunks_in(rank, if is_twin { Buffer::Input } else { buffer }) / self.slots()
    }

    /// The slices that one block takes of `count` chunks. Each has a slot for every iteration.
    pub fn slices(&self, count: u32, (index, blocks): (u32, u32)) -> Range<usize> {
        let [start, end] = [index, index + 1].map(|index| {
            let at = share_start(count, index, blocks);
            (at / FINE) as usize * self.cuts.len() + self.cuts.partition_point(|&cut| cut < at % FINE)
        });
        start..end
    }

    /// One name for a slot that is both input and output.
    pub fn canonical(&self, slot: Chunk) -> Chunk {
        let own = slot.index + slot.rank * self.frame.chunks;
        match (self.frame.collective, slot.buffer) {
            _ if !self.in_place => slot,
            (Collective::AllGather, Buffer::Input) => Chunk { buffer: Buffer::Output, index: own, ..slot },
            (Collective::AllGather, _) => slot,
            (Collective::ReduceScatter, Buffer::Output) => Chunk { buffer: Buffer::Input, index: own, ..slot },
            (_, Buffer::Output) => Chunk { buffer: Buffer::Input, ..slot },
            _ => slot,
        }
    }

    pub fn input(&self, rank: usize, piece: Piece) -> Chunk {
        self.canonical(self.frame.input(rank, piece))
    }

    pub fn output(&self, rank: usize, piece: Piece) -> Chunk {
        self.canonical(Chunk { buffer: Buffer::Output, ..self.frame.output(rank, piece) })
    }

    /// The piece of its rank's input that a slot holds at the start.
    pub fn first_content(&self, slot: Chunk) -> Option<Piece> {
        let Self { frame, .. } = self;
        let is_own = |piece: &Piece| {
            frame.collective.sources(frame.ranks, piece.part).contains(&slot.rank)
                && self.input(slot.rank, *piece) == slot
        };
        frame.piece_of(slot).filter(is_own)
    }

    /// Whether the caller counts on a slot to stay as it is.
    pub fn is_kept(&self, slot: Chunk) -> bool {
        slot.buffer == Buffer::Input
            && match self.frame.collective {
                _ if !self.in_place => true,
                Collective::Broadcast { root } => slot.rank == root,
                Collective::Reduce { root } => slot.rank != root,
                Collective::ReduceScatter => slot.index / self.frame.chunks != slot.rank,
                _ => false,
            }
    }

    /// The chunk that a slot is part of.
    pub fn whole(&self, slot: Chunk) -> Chunk {
        Chunk { index: slot.index / self.slots(), ..slot }
    }
}

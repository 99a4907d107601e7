//! Runs the moves on symbols, and keeps what flows where. With no race, every schedule gives the same.

use super::acts::{Acts, Deed};
use crate::{Buffer, Chunk, Piece};
use ignis_error::{Result, bail};
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use std::hash::BuildHasher;

/// What a slot holds from one write until the next.
#[derive(Clone, Copy)]
pub struct Cell {
    pub slot: Chunk,
    pub piece: Piece,
    pub is_packets: bool,
    /// The transfer that writes it. `None` for an input.
    pub writer: Option<usize>,
    /// The cells of its slot before and after it.
    pub previous: Option<usize>,
    pub next: Option<usize>,
    pub is_result: bool,
}

pub type Cells = SmallVec<[usize; 2]>;

#[derive(Clone)]
pub struct Transfer {
    pub rank: usize,
    pub block: usize,
    pub sources: Cells,
    pub targets: Cells,
    /// Whether it is the fold that first has every rank's share.
    pub completes: bool,
}

#[derive(Clone, Default)]
pub struct Flow {
    pub cells: Vec<Cell>,
    /// In an order in which they can run.
    pub transfers: Vec<Transfer>,
}

/// The fold of some ranks' inputs.
#[derive(Clone, Copy)]
struct Sum {
    ranks: u64,
    /// A hash of how it was bracketed.
    order: u64,
    act: Option<usize>,
}

struct Run<'a> {
    acts: &'a Acts<'a>,
    flow: Flow,
    /// One a cell.
    sums: Vec<Sum>,
    held: FxHashMap<Chunk, usize>,
}

/// Also returns whether all ranks fold each piece in the same order.
pub fn follow(acts: &Acts, schedule: &[usize]) -> Result<(Flow, bool)> {
    let mut run = Run { acts, flow: Flow::default(), sums: vec![], held: FxHashMap::default() };
    for &act in schedule {
        if let Deed::Move { sources, targets } = &acts.all[act].deed {
            run.carry(act, sources, targets)?;
        }
    }
    run.check_results().map(|same_order| (run.flow, same_order))
}

impl Run<'_> {
    fn add(&mut self, slot: Chunk, piece: Piece, is_packets: bool, sum: Sum) -> usize {
        let (cell, writer) = (self.sums.len(), sum.act.map(|_| self.flow.transfers.len()));
        let previous = self.held.insert(slot, cell);
        previous.into_iter().for_each(|previous| self.flow.cells[previous].next = Some(cell));
        self.flow.cells.push(Cell { slot, piece, is_packets, writer, previous, next: None, is_result: false });
        self.sums.push(sum);
        cell
    }

    fn find(&mut self, slot: Chunk) -> Option<usize> {
        self.held.get(&slot).copied().or_else(|| {
            let piece = self.acts.layout.first_content(slot)?;
            Some(self.add(slot, piece, false, Sum { ranks: 1 << slot.rank, order: slot.rank as u64, act: None }))
        })
    }

    /// Such as "rank 2's input[1]", for the first of the inputs in a cell.
    fn content(&self, cell: usize) -> Chunk {
        let (layout, rank) = (&self.acts.layout, self.sums[cell].ranks.trailing_zeros() as usize);
        layout.whole(layout.frame.input(rank, self.flow.cells[cell].piece))
    }

    fn carry(&mut self, act: usize, sources: &[usize], targets: &[usize]) -> Result<()> {
        let (acts, mut cells, mut ranks) = (self.acts, Cells::new(), 0);
        for &slot in sources {
            let Some(cell) = self.find(acts.slots[slot].chunk) else {
                let (chunk, me) = (acts.chunk(slot), acts.describe(act));
                let what = if chunk.buffer == Buffer::Scratch { "unwritten scratch" } else { "an unwritten chunk" };
                bail!(Plan, "A read of {what}: {me} reads {chunk} before anything is written there");
            };
            cells.push(cell);
            if self.flow.cells[cell].piece != self.flow.cells[cells[0]].piece {
                let (one, other, me) = (self.content(cells[0]), self.content(cell), acts.describe(act));
                bail!(Plan, "A wrong result: {me} folds {one} with {other}, which belongs elsewhere in the result");
            }
            if let doubled @ 1.. = ranks & self.sums[cell].ranks {
                bail!(
                    Plan,
                    "A wrong result: {} doubles the input of rank {}, which {} counts twice",
                    acts.chunk(targets[0]),
                    doubled.trailing_zeros(),
                    acts.describe(act)
                );
            }
            ranks |= self.sums[cell].ranks;
        }
        // Every op commutes, so the first two operands may change places.
        let mut orders = SmallVec::<[u64; 4]>::from_iter(cells.iter().map(|&cell| self.sums[cell].order));
        orders[..cells.len().min(2)].sort_unstable();
        let order = if let [only] = orders[..] { only } else { FxBuildHasher.hash_one(&orders) };

        let (piece, block) = (self.flow.cells[cells[0]].piece, acts.all[act].block);
        let write = |&slot: &usize| {
            let (chunk, is_packets) = (acts.slots[slot].chunk, acts.slots[slot].packer.is_some());
            self.add(chunk, piece, is_packets, Sum { ranks, order, act: Some(act) })
        };
        let targets = targets.iter().map(write).collect();
        let completes = cells.len() > 1 && ranks.count_ones() as usize == acts.layout.frame.ranks;
        self.flow.transfers.push(Transfer { rank: acts.rank_of(block), block, sources: cells, targets, completes });
        Ok(())
    }

    fn check_results(&mut self) -> Result<bool> {
        let (acts, mut same_order) = (self.acts, true);
        let (layout, frame) = (&acts.layout, &acts.layout.frame);
        for piece in frame.pieces() {
            let (sources, mut first_order) = (frame.collective.sources(frame.ranks, piece.part), None);
            for rank in frame.collective.targets(frame.ranks, piece.part) {
                let cell = self.find(layout.output(rank, piece));
                let own = cell.filter(|&cell| self.flow.cells[cell].piece == piece);
                let ranks = own.map_or(0, |cell| self.sums[cell].ranks);
                let missing = Vec::from_iter(sources.clone().filter(|source| ranks >> source & 1 == 0));
                let Some(cell) = own.filter(|_| missing.is_empty()) else {
                    let why = match cell.and_then(|cell| self.sums[cell].act.map(|act| (cell, acts.describe(act)))) {
                        None => "No step writes it".into(),
                        Some((_, last)) if own.is_some() => format!("The last to write it is {last}"),
                        Some((cell, last)) => format!("It gets data of {} instead, from {last}", self.content(cell)),
                    };
                    let (chunk, missing) = (layout.whole(frame.output(rank, piece)), ignis_error::name_ranks(&missing));
                    bail!(Plan, "A wrong result: in the end {chunk} lacks the input of {missing}. {why}.");
                };
                self.flow.cells[cell].is_result = true;
                same_order &= *first_order.get_or_insert(self.sums[cell].order) == self.sums[cell].order;
            }
        }
        Ok(same_order)
    }
}

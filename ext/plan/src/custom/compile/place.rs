//! Gives every cell a chunk that an executor has.
//!
//! A cell stays in its author's slot where it can. It moves to scratch if that slot is in a tensor that the caller keeps,
//! is meant for another piece, whose length may differ, or may be the memory of an input that is still needed.

use crate::custom::MOST_RANKS;
use crate::custom::proof::flow::{Cell, Flow};
use crate::custom::proof::layout::Layout;
use crate::{Buffer, Builder, Chunk, Chunks, Collective, Piece};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

/// A move with no signals around it yet.
pub struct Placed {
    pub rank: usize,
    pub block: usize,
    pub piece: Piece,
    pub sources: Chunks,
    pub targets: Chunks,
    pub completes: bool,
}

struct Placer<'a> {
    layout: &'a Layout,
    builder: Builder,
    /// What is added to every rank, for a call with another root than the plan's.
    shift: usize,
    /// The scratch that stands for each slot.
    scratch: FxHashMap<Chunk, Chunk>,
    /// The last transfer that reads what each chunk now holds.
    needed_until: FxHashMap<Chunk, usize>,
}

/// In a collective that only copies, an input also stands for any copy on the rank that it came from.
pub fn is_input(Layout { frame, .. }: &Layout, cell: &Cell) -> bool {
    let is_home = frame.collective.sources(frame.ranks, cell.piece.part).contains(&cell.slot.rank);
    cell.writer.is_none() || (is_home && !frame.collective.folds())
}

/// The builder has the scratch, and no steps. The moves are in an order in which they can run.
pub fn place(layout: &Layout, flow: &Flow, collective: Collective) -> (Builder, Vec<Placed>) {
    let (frame, mut moves) = (&layout.frame, vec![]);
    let shift = collective.root().unwrap_or(0) + frame.ranks - frame.collective.root().unwrap_or(0);
    let (builder, (scratch, needed_until)) = (Builder::new(collective, frame.ranks, frame.chunks), Default::default());
    let mut placer = Placer { layout, builder, shift, scratch, needed_until };

    let mut last_read = vec![0; flow.cells.len()];
    for (index, transfer) in flow.transfers.iter().enumerate() {
        transfer.sources.iter().for_each(|&cell| last_read[cell] = index);
    }
    let mut chunks = Vec::from_iter(flow.cells.iter().map(|cell| placer.as_input(cell)));
    for (chunk, &last) in chunks.iter().zip(&last_read) {
        chunk.iter().for_each(|&chunk| placer.hold(chunk, last));
    }
    for (index, transfer) in flow.transfers.iter().enumerate() {
        let sources: Chunks = transfer.sources.iter().filter_map(|&cell| chunks[cell]).collect();
        let mut targets = Chunks::new();
        for &cell in &transfer.targets {
            let until = if flow.cells[cell].is_result { usize::MAX } else { last_read[cell] };
            let (chunk, builder) = (placer.settle(&flow.cells[cell], index, until), &placer.builder);
            match sources[..] {
                // A copy onto what may be the same memory is left out. It would be a write that nothing is ordered with.
                [source] if !transfer.completes && builder.aliased(source) == builder.aliased(chunk) => {
                    chunks[cell] = Some(source)
                }
                _ => targets.push(*chunks[cell].insert(chunk)),
            }
        }
        if !targets.is_empty() {
            let (rank, piece) = (placer.turned(transfer.rank), flow.cells[transfer.sources[0]].piece);
            moves.push(Placed { rank, block: transfer.block, piece, sources, targets, completes: transfer.completes });
        }
    }

    let results = flow.cells.iter().zip(chunks).filter(|(cell, _)| cell.is_result);
    let strays = results.filter_map(|(cell, chunk)| {
        let output = placer.builder.output(placer.turned(cell.slot.rank), cell.piece);
        chunk.filter(|&chunk| chunk != output).map(|chunk| (cell.piece, chunk, output))
    });
    deliver(&mut moves, strays);
    (placer.builder, moves)
}

/// Copies results that lie elsewhere to their outputs. A rank's own input goes along with another copy of it.
fn deliver(moves: &mut Vec<Placed>, strays: impl Iterator<Item = (Piece, Chunk, Chunk)>) {
    let (mut blocks, mut copies) = (FxHashMap::default(), FxHashMap::default());
    for (index, Placed { rank, block, sources, targets, .. }) in moves.iter().enumerate() {
        blocks.insert(*rank, *block);
        if matches!(sources[..], [own] if own.rank == *rank && own.buffer == Buffer::Input)
            && targets.len() < MOST_RANKS
        {
            copies.insert(sources[0], index);
        }
    }
    for (piece, source, output) in strays {
        let (rank, block) = (output.rank, blocks.get(&output.rank).copied().unwrap_or(0));
        match copies.get(&source) {
            Some(&index) => moves[index].targets.push(output),
            None => moves.push(Placed {
                rank,
                block,
                piece,
                sources: smallvec![source],
                targets: smallvec![output],
                completes: false,
            }),
        }
    }
}

impl Placer<'_> {
    fn turned(&self, rank: usize) -> usize {
        (rank + self.shift) % self.builder.ranks
    }

    fn as_input(&self, cell: &Cell) -> Option<Chunk> {
        is_input(self.layout, cell).then(|| self.builder.input(self.turned(cell.slot.rank), cell.piece))
    }

    fn hold(&mut self, chunk: Chunk, until: usize) {
        let held = self.needed_until.entry(self.builder.aliased(chunk)).or_default();
        *held = until.max(*held);
    }

    /// The chunk for a cell that transfer `index` writes.
    fn settle(&mut self, cell: &Cell, index: usize, until: usize) -> Chunk {
        let (Cell { slot, piece, .. }, rank) = (*cell, self.turned(cell.slot.rank));
        let Self { layout, builder, .. } = self;
        let is_target = builder.collective.targets(builder.ranks, piece.part).contains(&rank);
        let is_output = slot == layout.output(slot.rank, piece)
            || (builder.collective == Collective::AllReduce && slot == layout.input(slot.rank, piece));
        let mut chunk = match is_target && is_output {
            true => builder.output(rank, piece),
            false => *self.scratch.entry(slot).or_insert_with(|| builder.new_scratch(rank)),
        };
        if self.needed_until.get(&builder.aliased(chunk)).is_some_and(|&last| last > index) {
            chunk = builder.new_scratch(rank);
        }
        if cell.is_packets {
            builder.hold_packets(chunk, piece);
        }
        self.hold(chunk, until);
        chunk
    }
}

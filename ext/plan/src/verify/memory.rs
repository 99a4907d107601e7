//! Memory that holds symbols, and remembers who touched it.

use super::{TILES, describe};
use crate::clock::{Clock, Moment};
use crate::{Buffer, Chunk, Collective, Piece, Plan, Position};
use fixedbitset::FixedBitSet;
use ignis_error::{Result, bail};
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::rc::Rc;

/// The fold of some ranks' inputs for one tile of one piece.
#[derive(Clone)]
pub struct Value {
    tile: usize,
    pub piece: Piece,
    ranks: Rc<FixedBitSet>,
    /// A hash of how the fold was bracketed and ordered.
    order: u64,
}

/// A read or a write, as its index in the list of accesses.
type Access = u32;

/// A plan of 1,024 ranks has millions of these, so they are small.
#[derive(Clone, Copy, Default)]
struct Cell {
    /// The last write, and the index of its value. Without one, the cell holds its input or nothing.
    write: Option<(Access, u32)>,
    /// The index of the last read since then.
    read: Option<u32>,
}

struct Read {
    access: Access,
    /// The read of the same cell before it.
    previous: Option<u32>,
}

pub struct Memory<'a> {
    plan: &'a Plan,
    aliased: bool,
    /// Those of the tensors, piece by piece, and then each rank's scratch.
    cells: Vec<Cell>,
    /// How many a tile of a piece has, and where each rank's scratch starts.
    width: usize,
    scratch_starts: Vec<usize>,
    /// One for each step that has touched memory.
    accesses: Vec<(Moment, Position)>,
    reads: Vec<Read>,
    values: Vec<Value>,
    /// The set of each rank alone, which all its inputs share.
    singles: Vec<Rc<FixedBitSet>>,
}

impl<'a> Memory<'a> {
    pub fn new(plan: &'a Plan, aliased: bool) -> Self {
        let single = |rank: usize| {
            let mut ranks = FixedBitSet::with_capacity(plan.ranks);
            ranks.insert(rank);
            Rc::new(ranks)
        };
        let shape = plan.collective.shape(plan.ranks, plan.placement);
        let width = if plan.collective.in_place() { 2 * plan.ranks } else { shape.width() };
        let (starts, scratch) = plan.pack_scratch(1, |_| 0);
        let tensors = plan.parts() * plan.chunks * TILES * width;
        Self {
            plan,
            aliased,
            cells: vec![Cell::default(); tensors + scratch[0]],
            width,
            scratch_starts: starts.into_iter().map(|start| tensors + start).collect(),
            accesses: vec![],
            reads: vec![],
            values: vec![],
            singles: (0..plan.ranks).map(single).collect(),
        }
    }

    fn canonical(&self, chunk: Chunk) -> Chunk {
        if self.aliased { self.plan.aliased(chunk) } else { chunk }
    }

    pub fn same(&self, a: Chunk, b: Chunk) -> bool {
        self.canonical(a) == self.canonical(b)
    }

    fn index(&self, chunk: Chunk, tile: usize) -> usize {
        let (plan, chunk) = (self.plan, self.canonical(chunk));
        let Some(piece) = plan.piece_of(chunk) else { return self.scratch_starts[chunk.rank] + chunk.index };
        let column = match chunk.buffer {
            _ if !plan.collective.in_place() => plan.column_of(chunk),
            Buffer::Output => plan.ranks + chunk.rank,
            _ => chunk.rank,
        };
        ((piece.part * plan.chunks + piece.index) * TILES + tile) * self.width + column
    }

    fn value(&self, cell: Cell, chunk: Chunk, tile: usize) -> Option<Value> {
        if let Some((_, value)) = cell.write {
            return Some(self.values[value as usize].clone());
        }
        let (plan, chunk) = (self.plan, self.canonical(chunk));
        let is_source = |piece: &Piece| plan.collective.sources(plan.ranks, piece.part).contains(&chunk.rank);
        let piece = plan.piece_of(chunk).filter(|piece| chunk.buffer == Buffer::Input && is_source(piece))?;
        Some(Value { tile, piece, ranks: self.singles[chunk.rank].clone(), order: chunk.rank as u64 })
    }

    fn access(&mut self, at: Position, clock: &Clock) -> Access {
        if self.accesses.last().is_none_or(|(_, last)| *last != at) {
            self.accesses.push((clock.moment(), at));
        }
        self.accesses.len() as Access - 1
    }

    fn check_order(&self, at: Position, clock: &Clock, chunk: Chunk, earlier: Access) -> Result<()> {
        let (moment, other) = self.accesses[earlier as usize];
        if !clock.follows(moment) {
            bail!(Plan, "{} races with {} on {chunk}", describe(self.plan, at), describe(self.plan, other));
        }
        Ok(())
    }

    pub fn read(&mut self, at: Position, clock: &Clock, chunk: Chunk) -> Result<Value> {
        let index = self.index(chunk, at.tile);
        let cell = self.cells[index];
        if let Some((write, _)) = cell.write {
            self.check_order(at, clock, chunk, write)?;
        }
        let access = self.access(at, clock);
        self.cells[index].read = Some(self.reads.len() as u32);
        self.reads.push(Read { access, previous: cell.read });
        match self.value(cell, chunk, at.tile) {
            Some(value) if value.tile == at.tile => Ok(value),
            _ => bail!(Plan, "{} reads {chunk} before anything is written there", describe(self.plan, at)),
        }
    }

    /// Keeps a value, for writes to name it by.
    pub fn keep(&mut self, value: Value) -> u32 {
        self.values.push(value);
        self.values.len() as u32 - 1
    }

    pub fn write(&mut self, at: Position, clock: &Clock, chunk: Chunk, value: u32) -> Result<()> {
        let plan = self.plan;
        if let Some(piece) = plan.piece_of(chunk) {
            let is_target = plan.collective.targets(plan.ranks, piece.part).contains(&chunk.rank);
            let is_broadcast_source =
                chunk.buffer == Buffer::Input && plan.collective == Collective::Broadcast { root: chunk.rank };
            if !is_target || is_broadcast_source || plan.output(chunk.rank, piece) != chunk {
                bail!(Plan, "{} writes {chunk}, which must stay unchanged", describe(plan, at));
            }
            // Pieces differ in length, so one cannot be parked in another's chunk.
            if piece != self.values[value as usize].piece {
                bail!(Plan, "{} writes another chunk's data to {chunk}", describe(plan, at));
            }
        }
        let index = self.index(chunk, at.tile);
        let Cell { write, mut read } = self.cells[index];
        if let Some((write, _)) = write {
            self.check_order(at, clock, chunk, write)?;
        }
        while let Some(Read { access, previous }) = read.map(|read| &self.reads[read as usize]) {
            self.check_order(at, clock, chunk, *access)?;
            read = *previous;
        }
        self.cells[index] = Cell { write: Some((self.access(at, clock), value)), read: None };
        Ok(())
    }

    pub fn fold(&self, at: Position, values: Vec<Value>, completes: bool) -> Result<Value> {
        let step = || describe(self.plan, at);
        let mut sum = values[0].clone();
        for value in &values[1..] {
            if value.piece != sum.piece {
                bail!(Plan, "{} folds the data of two different chunks", step());
            }
            if !value.ranks.is_disjoint(&sum.ranks)
                && let Some(rank) = value.ranks.intersection(&sum.ranks).next()
            {
                bail!(Plan, "{} counts the input of rank {rank} twice", step());
            }
            Rc::make_mut(&mut sum.ranks).union_with(&value.ranks);
        }
        if values.len() > 1 {
            sum.order = FxBuildHasher.hash_one(values.iter().map(|value| value.order).collect::<Vec<_>>());
        }
        match sum.ranks.zeroes().next() {
            Some(rank) if completes => bail!(Plan, "{} completes a sum that lacks the input of rank {rank}", step()),
            None if completes != (values.len() > 1) => {
                bail!(Plan, "{} would make an average divide twice or never", step())
            }
            _ => Ok(sum),
        }
    }

    /// Returns whether all copies of each piece were folded alike.
    pub fn check_outputs(&self, tile: usize) -> Result<bool> {
        let (plan, mut same_bits) = (self.plan, true);
        for piece in plan.pieces() {
            let mut first_order = None;
            for rank in plan.collective.targets(plan.ranks, piece.part) {
                let chunk = plan.output(rank, piece);
                let Some(value) = self.value(self.cells[self.index(chunk, tile)], chunk, tile) else {
                    bail!(Plan, "Nothing is written to {chunk}")
                };
                let mut sources = plan.collective.sources(plan.ranks, piece.part);
                if !value.ranks.contains_all_in_range(sources.clone())
                    && let Some(missing) = sources.find(|&source| !value.ranks[source])
                {
                    bail!(Plan, "In the end {chunk} lacks the input of rank {missing}");
                }
                same_bits &= *first_order.get_or_insert(value.order) == value.order;
            }
        }
        Ok(same_bits)
    }
}

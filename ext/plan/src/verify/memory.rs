//! Memory that holds symbols, and remembers who touched it.

use super::describe;
use crate::clock::{Clock, Moment};
use crate::{Buffer, Chunk, Collective, Piece, Plan, Position};
use fixedbitset::FixedBitSet;
use ignis_error::{Result, bail};
use rustc_hash::{FxBuildHasher, FxHashMap};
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

#[derive(Default)]
struct Cell {
    value: Option<Value>,
    write: Option<(Moment, Position)>,
    reads: Vec<(Moment, Position)>,
}

pub struct Memory<'a> {
    plan: &'a Plan,
    aliased: bool,
    cells: FxHashMap<(Chunk, usize), Cell>,
}

impl<'a> Memory<'a> {
    pub fn new(plan: &'a Plan, aliased: bool) -> Self {
        Self { plan, aliased, cells: FxHashMap::default() }
    }

    fn canonical(&self, chunk: Chunk) -> Chunk {
        if self.aliased { self.plan.aliased(chunk) } else { chunk }
    }

    pub fn same(&self, a: Chunk, b: Chunk) -> bool {
        self.canonical(a) == self.canonical(b)
    }

    fn cell(&mut self, chunk: Chunk, tile: usize) -> &mut Cell {
        let (plan, chunk) = (self.plan, self.canonical(chunk));
        let key = (chunk, if chunk.buffer == Buffer::Scratch { 0 } else { tile });
        self.cells.entry(key).or_insert_with(|| {
            let is_source = |piece: &Piece| plan.collective.sources(plan.ranks, piece.part).contains(&chunk.rank);
            let piece = plan.piece_of(chunk).filter(|piece| chunk.buffer == Buffer::Input && is_source(piece));
            let value = piece.map(|piece| {
                let mut ranks = FixedBitSet::with_capacity(plan.ranks);
                ranks.insert(chunk.rank);
                Value { tile, piece, ranks: Rc::new(ranks), order: chunk.rank as u64 }
            });
            Cell { value, ..Cell::default() }
        })
    }

    pub fn read(&mut self, at: Position, clock: &Clock, chunk: Chunk) -> Result<Value> {
        let plan = self.plan;
        let cell = self.cell(chunk, at.tile);
        check_order(plan, at, clock, chunk, cell.write.iter())?;
        cell.reads.push((clock.moment(), at));
        match &cell.value {
            Some(value) if value.tile == at.tile => Ok(value.clone()),
            _ => bail!(Plan, "{} reads {chunk} before anything is written there", describe(plan, at)),
        }
    }

    pub fn write(&mut self, at: Position, clock: &Clock, chunk: Chunk, value: Value) -> Result<()> {
        let plan = self.plan;
        if let Some(piece) = plan.piece_of(chunk) {
            let is_target = plan.collective.targets(plan.ranks, piece.part).contains(&chunk.rank);
            let is_broadcast_source =
                chunk.buffer == Buffer::Input && plan.collective == Collective::Broadcast { root: chunk.rank };
            if !is_target || is_broadcast_source || plan.output(chunk.rank, piece) != chunk {
                bail!(Plan, "{} writes {chunk}, which must stay unchanged", describe(plan, at));
            }
            // Pieces differ in length, so one cannot be parked in another's chunk.
            if piece != value.piece {
                bail!(Plan, "{} writes another chunk's data to {chunk}", describe(plan, at));
            }
        }
        let cell = self.cell(chunk, at.tile);
        check_order(plan, at, clock, chunk, cell.write.iter().chain(&cell.reads))?;
        *cell = Cell { value: Some(value), write: Some((clock.moment(), at)), reads: vec![] };
        Ok(())
    }

    pub fn fold(&self, at: Position, values: Vec<Value>, completes: bool) -> Result<Value> {
        let step = || describe(self.plan, at);
        let mut sum = values[0].clone();
        for value in &values[1..] {
            if value.piece != sum.piece {
                bail!(Plan, "{} folds the data of two different chunks", step());
            }
            if let Some(rank) = value.ranks.intersection(&sum.ranks).next() {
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
    pub fn check_outputs(&mut self, tile: usize) -> Result<bool> {
        let (plan, mut same_bits) = (self.plan, true);
        for piece in plan.pieces() {
            let mut first_order = None;
            for rank in plan.collective.targets(plan.ranks, piece.part) {
                let chunk = plan.output(rank, piece);
                let Some(value) = &self.cell(chunk, tile).value else { bail!(Plan, "Nothing is written to {chunk}") };
                if let Some(missing) =
                    plan.collective.sources(plan.ranks, piece.part).find(|&source| !value.ranks[source])
                {
                    bail!(Plan, "In the end {chunk} lacks the input of rank {missing}");
                }
                same_bits &= *first_order.get_or_insert(value.order) == value.order;
            }
        }
        Ok(same_bits)
    }
}

fn check_order<'c>(
    plan: &Plan,
    at: Position,
    clock: &Clock,
    chunk: Chunk,
    mut earlier: impl Iterator<Item = &'c (Moment, Position)>,
) -> Result<()> {
    match earlier.find(|(moment, _)| !clock.follows(*moment)) {
        Some((_, other)) => bail!(Plan, "{} races with {} on {chunk}", describe(plan, at), describe(plan, *other)),
        None => Ok(()),
    }
}

//! Writes a rank's moves as the table that the slot kernels read. It names tensors by number, so it serves every call of one shape.

use super::abi::{BATCH_WORDS, IS_SLOT, NUMBER_SHIFT, SENDER_SHIFT};
use super::area::Areas;
use super::grid::Grid;
use ignis_plan::job::Region;
use ignis_plan::slots::{Batch, Operand, STAGES};

pub struct Table {
    pub words: Vec<u64>,
    pub tiles: usize,
}

impl Table {
    /// `own_number` takes a tensor's number in the job to its number among this process's tensors.
    pub fn new(grid: &Grid, areas: &Areas, own_number: &dyn Fn(usize) -> usize) -> Self {
        let encode = |operand: &Operand| match *operand {
            Operand::Tensor(place) => {
                let Region::Tensor(number) = place.region else { unreachable!("a job moves only tensors") };
                (own_number(number) as u64) << NUMBER_SHIFT | place.offset as u64
            }
            Operand::Slot(slot) => {
                let offset = grid.slots_start + grid.schedule.number_of(slot) * grid.slot_bytes;
                IS_SLOT | (slot.sender as u64) << SENDER_SHIFT | (areas.holding(slot) + offset as u64)
            }
        };
        let batches = &grid.schedule.batches;
        let mut table = Self { words: vec![0; batches.len() * BATCH_WORDS], tiles: 0 };
        for (index, batch) in batches.iter().enumerate() {
            table.tiles += batch.bytes.div_ceil(grid.tile_bytes);
            table.words[index * BATCH_WORDS] = table.tiles as u64;
            for stage in 0..STAGES {
                table.words[index * BATCH_WORDS + 1 + stage] = table.add_stage(batch, stage, &encode);
            }
        }
        table
    }

    /// Returns the stage's word in its batch.
    fn add_stage(&mut self, batch: &Batch, stage: usize, encode: &dyn Fn(&Operand) -> u64) -> u64 {
        let (start, moves) = (self.words.len(), || batch.moves.iter().filter(|step| step.stage == stage));
        let mut first_operand = 0;
        for step in moves() {
            let (sources, targets) = (step.sources.len() as u64, step.targets.len() as u64);
            self.words.push(step.bytes as u64);
            self.words.push(first_operand | sources << 16 | targets << 24 | u64::from(sources > 1) << 32);
            first_operand += sources + targets;
        }
        self.words.extend(moves().flat_map(|step| step.sources.iter().chain(&step.targets)).map(encode));
        start as u64 | (moves().count() as u64) << 32
    }
}

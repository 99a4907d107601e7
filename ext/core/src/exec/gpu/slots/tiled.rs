//! Lays a job out for kernels/tiles.cuh, which moves it a tile at a time. That file describes the table.

use super::Slots;
use super::abi::{SlotCall, WARP};
use super::area::{TILES_BYTES, TILES_START};
use super::prepare::Layout;
use crate::exec::gpu::kernels::Module;
use ignis_error::Result;
use ignis_plan::job::{Job, Place};
use ignis_plan::slots::{Batch, Operand, Protocol, STAGES, Schedule, Slot};

const BATCH_WORDS: usize = 1 + STAGES;
const NUMBER_SHIFT: u32 = 43;
const IS_SLOT: u64 = 1 << 63;
const BUFFERS: usize = 4;
const THREADS: usize = 16 * WARP;
/// What one warp copies at once.
pub const PIECE_BYTES: usize = 4 << 10;
/// Slots that take more than this fall out of L2, but with less than two pieces a block waits for its flags.
const CACHED_BYTES: usize = 7 << 20;
const FEWEST_PIECES: usize = 2;

/// What the tiles of a launch may take. It is the same on every rank.
#[derive(Clone, Copy)]
pub struct Room {
    pub blocks: usize,
    pub most_tile_bytes: usize,
    /// For all slots together.
    pub bytes: usize,
}

/// Where a job's operands are.
pub struct Locations<'a> {
    /// The number of a place's tensor among this process's.
    pub own_number: &'a dyn Fn(Place) -> usize,
    /// The address of the first slot of the memory that an operand is in.
    pub first_slot: &'a dyn Fn(&Operand, Slot) -> u64,
}

pub fn lay_out(job: &Job, slots: &Slots, call: SlotCall, own_number: &dyn Fn(Place) -> usize) -> Result<Layout> {
    let room = Room { blocks: slots.blocks, most_tile_bytes: slots.most_tile_bytes, bytes: TILES_BYTES };
    let locations = Locations { own_number, first_slot: &|_, slot| slots.areas.holding(slot) + TILES_START as u64 };
    Ok(lay_out_schedule(&slots.areas.schedule(job, Protocol::Sliced)?, room, &locations, call))
}

pub fn lay_out_schedule(schedule: &Schedule, room: Room, locations: &Locations, mut call: SlotCall) -> Layout {
    let (blocks, tile_bytes) = choose_tiles(schedule, room);
    let encode = |operand: &Operand| match *operand {
        Operand::Tensor(place) => ((locations.own_number)(place) as u64) << NUMBER_SHIFT | place.offset as u64,
        Operand::Slot(slot) | Operand::Multicast(slot) => {
            IS_SLOT | ((locations.first_slot)(operand, slot) + (schedule.number_of(slot) * tile_bytes) as u64)
        }
    };
    let mut table = vec![0; schedule.batches.len() * BATCH_WORDS];
    for (index, batch) in schedule.batches.iter().enumerate() {
        call.tiles += batch.bytes.div_ceil(tile_bytes) as u64;
        table[index * BATCH_WORDS] = call.tiles;
        for stage in 0..STAGES {
            table[index * BATCH_WORDS + 1 + stage] = add_stage(&mut table, batch, stage, &encode);
        }
    }
    call.batches = schedule.batches.len() as u32;
    // Blocks exchange flags only in a launch that has a second stage.
    call.stages = schedule.stages.max(2) as u32;
    (call.tile_bytes, call.buffer_bytes) = (tile_bytes as u32, (schedule.slot_count() * tile_bytes) as u32);
    let blocks = blocks.min(call.tiles as usize);
    Layout { module: Module::Slots, blocks, threads: THREADS, call, patches: vec![], table }
}

/// The most blocks, and the bytes of a tile. Every rank comes to the same answer.
fn choose_tiles(schedule: &Schedule, room: Room) -> (usize, usize) {
    let bytes_a_piece = BUFFERS * PIECE_BYTES * schedule.slot_count().max(1);
    let blocks = room.blocks.min(room.bytes / bytes_a_piece);
    let pieces =
        (CACHED_BYTES / (blocks * bytes_a_piece)).max(FEWEST_PIECES).min(room.bytes / (blocks * bytes_a_piece));
    let total: usize = schedule.batches.iter().map(|batch| batch.bytes).sum();
    (blocks, (pieces.min(total.div_ceil(blocks * PIECE_BYTES)) * PIECE_BYTES).min(room.most_tile_bytes))
}

/// Returns the stage's word in its batch.
fn add_stage(table: &mut Vec<u64>, batch: &Batch, stage: usize, encode: &dyn Fn(&Operand) -> u64) -> u64 {
    let (start, moves) = (table.len(), || batch.moves.iter().filter(|step| step.stage == stage));
    let mut first_operand = 0;
    for step in moves() {
        let (sources, targets) = (step.sources.len(), step.targets.len());
        table.extend([step.bytes as u64, (first_operand | sources << 16 | targets << 24) as u64]);
        first_operand += sources + targets;
    }
    table.extend(moves().flat_map(|step| step.sources.iter().chain(&step.targets)).map(encode));
    (start | moves().count() << 32) as u64
}

//! The direct algorithm over mapped links: one launch a unit, each with its share of the transfers.

use super::kernels::Module;
use super::launch::Launch;
use super::resources::Resources;
use super::table::Table;
use crate::exec::Bindings;
use ignis_error::Result;
use ignis_plan::job::{Job, Transfer};
use ignis_sys::Caller;
use smallvec::SmallVec;
use std::ops::Range;

pub const THREADS: usize = 256;
/// One 16-byte access a thread. Larger tiles spread the blocks in flight over more of memory, which
/// costs 5% on an H200.
pub const TILE_BYTES: usize = 16 * THREADS;
pub const MOST_THREADS: usize = 1024;
const CACHE_LINE: u64 = 128;
const MOST_BLOCKS: usize = i32::MAX as usize;

pub fn prepare(
    job: &Job,
    bindings: Bindings,
    resources: &mut Resources,
    caller: &mut dyn Caller,
) -> Result<SmallVec<[Launch; 1]>> {
    let (units, dtype) = (resources.units.clone(), job.reduction.map(|reduction| reduction.dtype));
    let mut launches = SmallVec::new();
    for unit in 0..units.all.len() {
        let allowed = resources.settings.blocks_a_rank() * units.ranks_of(unit);
        let (threads, tile_bytes) = block_shape(job, units.count, allowed);
        let (mut table, mut aligned) = (Table::new(job.shape, tile_bytes), true);
        for transfer in job.transfers() {
            let share = share(job, transfer, units.first + unit, units.count, &units.of_rank);
            aligned &= push_rows(
                &mut table,
                share.len(),
                transfer.places.iter().map(|place| bindings.address(place.plus(share.start))),
            );
        }
        table.add_guide(1);
        let alone = units.count == 1 && table.tiles <= MOST_BLOCKS;
        let loaded = resources
            .kernels(if alone && aligned { Module::DirectAligned(dtype) } else { Module::Direct(dtype) }, caller)?
            [unit];
        // Launches that share a barrier must all be resident at once.
        let resident = loaded.resident_blocks(threads) / (units.sharing(unit).count() * units.neighbours);
        let most = if alone { MOST_BLOCKS } else { resident.min(allowed) };
        let launch = Launch::new(loaded.kernel, (table.tiles.min(most), threads), &table, job.reduction, job.ranks);
        launches.push(launch.on_unit(unit, table, resources, caller)?);
    }
    Ok(launches)
}

/// The threads and the tile of a block. Launches that wait for each other have few blocks, so in a long call each is as large as
/// can be, and a copy has four loads a thread in flight as a fold does.
fn block_shape(job: &Job, units: usize, allowed_blocks: usize) -> (usize, usize) {
    let packs_a_block = job.bytes() / (16 * units * allowed_blocks);
    match packs_a_block {
        _ if units == 1 || packs_a_block <= THREADS => (THREADS, TILE_BYTES),
        packs if packs >= 4 * MOST_THREADS && job.reduction.is_none() => (MOST_THREADS, 4 * 16 * MOST_THREADS),
        _ => (MOST_THREADS, 16 * MOST_THREADS),
    }
}

/// A transfer that all ranks have the same part in is sliced among the units. Any other goes to the unit of its only
/// source or target, so that its bytes cross one link and not two.
fn share(job: &Job, transfer: Transfer, unit: usize, units: usize, unit_of: &[usize]) -> Range<usize> {
    if job.collective.in_place() {
        let slice = transfer.bytes.div_ceil(units).next_multiple_of(TILE_BYTES);
        return (unit * slice).min(transfer.bytes)..((unit + 1) * slice).min(transfer.bytes);
    }
    let owner = transfer.places[if job.shape.sources == 1 { 0 } else { job.shape.first_target }];
    0..if unit_of[owner.rank] == unit { transfer.bytes } else { 0 }
}

/// Adds a move. If its addresses are all equally far off a 16-byte boundary, its head gets a row of its
/// own, so that the rest is aligned. Returns whether the kernel for aligned rows can take it.
fn push_rows(table: &mut Table, bytes: usize, addresses: impl Iterator<Item = u64> + Clone) -> bool {
    let first = addresses.clone().next().unwrap_or(0);
    let in_step = addresses.clone().all(|address| address % 16 == first % 16);
    let head = if in_step && bytes > THREADS { (first.wrapping_neg() % CACHE_LINE) as usize } else { 0 };
    for range in [0..head, head..bytes].into_iter().filter(|range| !range.is_empty()) {
        push_row(table, range.len(), addresses.clone().map(|address| address + range.start as u64));
    }
    in_step || bytes <= THREADS
}

pub fn push_row(table: &mut Table, bytes: usize, addresses: impl Iterator<Item = u64> + Clone) {
    let width = 1 << addresses.clone().fold(16, |bits, address| bits | address).trailing_zeros();
    table.push(bytes, table.tiles..table.tiles + bytes.div_ceil(table.tile_bytes), width, addresses);
}

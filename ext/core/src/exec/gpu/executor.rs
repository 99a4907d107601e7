//! Runs any plan over mapped links, as one launch a unit.

use super::direct::{MOST_THREADS, THREADS};
use super::kernels::Module;
use super::launch::Launch;
use super::peers::Peers;
use super::resources::{BLOCK_SIZES, Purpose, Resources};
use super::table::Table;
use crate::exec::Bindings;
use ignis_error::Result;
use ignis_plan::Plan;
use ignis_plan::job::{Job, Tiling};
use ignis_sys::Caller;
use smallvec::SmallVec;
use std::sync::Arc;

/// Long enough to dwarf a hop's few microseconds, and short enough that the next hop finds it in L2.
const TILE_BYTES: usize = 32 << 10;

/// Beyond this, the few blocks of a launch are as large as can be.
const LONG_CHUNK_BYTES: usize = 128 << 10;

/// `None` if a GPU cannot hold even one instance of the plan's lanes at once.
pub fn prepare(
    plan: &Arc<Plan>,
    job: &Job,
    bindings: Bindings,
    resources: &mut Resources,
    peers: &mut dyn Peers,
    caller: &mut dyn Caller,
) -> Result<Option<SmallVec<[Launch; 1]>>> {
    let module = if plan.packets.is_empty() { Module::Plan } else { Module::Packets };
    let kernels = resources.kernels(module(job.reduction.map(|reduction| reduction.dtype)), caller)?;
    let programs = resources.programs(plan, peers, caller)?;
    let units = resources.units.clone();

    let job = &job.clone().in_plan_order();
    let (longest, blocks_a_rank) = (Tiling::longest_chunk(plan, job), resources.settings.blocks_a_rank());
    // A launch takes few blocks, but at least one instance of the plan.
    let allowed = |unit: usize| (blocks_a_rank * units.ranks_of(unit) / programs.lanes[unit].max(1)).max(1);
    // Lanes spin on each other, so every block must be resident.
    let fitting = |threads: usize| {
        let on_gpu = |unit: usize| {
            kernels[unit].resident_blocks(threads)
                / (units.sharing(unit).map(|other| programs.lanes[other]).sum::<usize>() * units.neighbours)
        };
        (0..kernels.len()).map(|unit| on_gpu(unit).min(allowed(unit))).min().unwrap_or(usize::MAX)
    };
    let is_long = longest > LONG_CHUNK_BYTES && resources.settings.tile_bytes.is_none_or(|most| most >= TILE_BYTES);
    let sizes = BLOCK_SIZES.into_iter().filter(|&threads| threads < MOST_THREADS || is_long);
    let mut choices = sizes.map(|threads| Ok((threads, peers.least(fitting(threads), caller)?)));
    let choice: Option<Result<_>> = choices.find(|choice| !matches!(choice, Ok((_, 0))));
    let Some((threads, instances)) = choice.transpose()? else { return Ok(None) };
    let instances = instances.min(programs.most_instances);

    let most = TILE_BYTES * (threads / THREADS).max(1);
    let wanted =
        longest.div_ceil(instances).next_multiple_of(16 * threads).min(most).min(longest.next_multiple_of(512));
    let wanted =
        wanted.min(Tiling::limit(plan, job)).min(if plan.packets.is_empty() { wanted } else { programs.packet_bytes });
    let tiling = Tiling::new(plan, job, resources.settings.tile_bytes(wanted, plan.tiles_held() * instances));
    let instances = instances.min(tiling.tiles());

    let mut own = vec![];
    for (unit, chunks) in programs.scratch_chunks[units.first..][..kernels.len()].iter().enumerate() {
        own.push(resources.allocation(Purpose::Scratch { unit }, chunks * instances * tiling.tile_bytes, caller)?);
    }
    let scratch = peers.addresses(&own, caller)?;
    let mut launches = SmallVec::new();
    for (unit, loaded) in kernels.iter().enumerate() {
        let mut table = Table::new(job.shape, tiling.tile_bytes);
        for (row, transfer) in job.transfers().enumerate() {
            let addresses = transfer.places.iter().map(|&place| bindings.address(place));
            table.push(
                transfer.bytes,
                tiling.tiles_of(row / plan.parts()),
                Tiling::chunk_bytes(plan, transfer.bytes),
                addresses,
            );
        }
        table.words.extend_from_slice(&scratch);
        table.add_guide(plan.parts());
        let mut launch =
            Launch::new(loaded.kernel, (instances * programs.lanes[unit], threads), &table, job.reduction, job.ranks);
        launch.call.program = programs.memory[unit].address();
        (launch.call.packet_bytes, launch.call.stands_alone) =
            (programs.packet_bytes as u32, programs.stands_alone.into());
        launches.push(launch.on_unit(unit, table, resources, caller)?);
    }
    Ok(Some(launches))
}

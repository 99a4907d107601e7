//! Runs any plan on host memory. Each thread runs an instance of the whole plan on tiles of its own.

use super::{BRIEF_TRAFFIC, WAVE_TRAFFIC};
use crate::exec::Slots;
use crate::exec::{Backend, Bindings, ChunkMap, Extent};
use crate::memory::{Kind, Pool};
use crate::settings::Settings;
use crate::threads;
use ignis_error::{Result, bail};
use ignis_plan::job::{Job, Tiling};
use ignis_plan::{Collective, Plan, Progress, Signals, Stepper};
use ignis_reduce::{Move, Widths, copy_bytes};
use ignis_sys::Caller;

/// What one tile of all the chunks may fill, so that a partial sum is still in cache at its next hop.
const CACHE_BYTES: usize = 512 << 10;

fn chunks_touched(plan: &Plan) -> usize {
    plan.parts() * plan.chunks * plan.collective.shape(plan.ranks, plan.placement).width()
}

/// The tile for a job, when a rank's scratch budget must hold `copies` times what the plan needs.
pub fn plan_tile_bytes(plan: &Plan, job: &Job, settings: &Settings, copies: usize) -> usize {
    let wanted = (CACHE_BYTES / chunks_touched(plan)).max(4096).min(Tiling::longest_chunk(plan, job));
    settings.tile_bytes(wanted.min(Tiling::limit(plan, job)), plan.tiles_held() * copies)
}

pub fn run_plan(
    plan: &Plan,
    job: &Job,
    bindings: Bindings,
    settings: &Settings,
    caller: &mut dyn Caller,
) -> Result<()> {
    let rounds = (job.collective == Collective::AllToAll).then(|| job.clone().in_plan_order());
    let job = rounds.as_ref().unwrap_or(job);
    let instances = threads::for_traffic(job.traffic());
    let tiling = Tiling::new(plan, job, plan_tile_bytes(plan, job, settings, instances));

    let (scratch_starts, scratch_chunks) = plan.pack_scratch(1, |_| 0);
    let scratch_bytes = scratch_chunks[0] * tiling.tile_bytes;
    let instance_bytes = scratch_bytes + Slots::<()>::bytes(plan, tiling.tile_bytes);
    let memory = Pool::of(Kind::Host)?.allocate(instances * instance_bytes)?;

    let wave = instances * (WAVE_TRAFFIC / (4 * chunks_touched(plan) * tiling.tile_bytes)).max(1);
    let mut done = 0;
    let mut run_wave = || {
        let tiles = wave.min(tiling.tiles() - done);
        threads::each(instances, 0..instances, |index| {
            let scratch = memory.address() + (index * instance_bytes) as u64;
            let (first, end) = (done + tiles * index / instances, done + tiles * (index + 1) / instances);
            let slots = Slots::new(plan, scratch + scratch_bytes as u64, tiling.tile_bytes);
            let scratch = scratch_starts.iter().map(|start| scratch + (start * tiling.tile_bytes) as u64).collect();
            let chunks = ChunkMap { first_tile: first, ..ChunkMap::new(tiling.clone(), bindings, scratch) };
            let mut instance = Instance { signals: Signals::new(plan), slots };
            if Stepper::new(plan, end - first).run(&mut chunks.interpreter(&mut instance))? == Progress::Stalled {
                bail!(Plan, "The plan stalled, though it was verified");
            }
            Ok(())
        })?;
        done += tiles;
        Ok(done == tiling.tiles())
    };
    if job.traffic() < BRIEF_TRAFFIC && tiling.tiles() * plan.lanes.len() < 256 && run_wave()? {
        return Ok(());
    }
    caller.drive(&mut run_wave)
}

/// The backend for one instance, whose lanes all run on one thread.
struct Instance {
    signals: Signals<()>,
    slots: Slots<()>,
}

impl Backend for Instance {
    unsafe fn try_move(&mut self, _: usize, work: &Move, widths: Option<Widths>) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { work.run_with(widths) };
        Ok(true)
    }

    fn signal(&mut self, _: usize, channel: usize) -> Result<()> {
        self.signals.signal(channel, ());
        Ok(())
    }

    fn try_wait(&mut self, _: usize, channel: usize) -> Result<bool> {
        Ok(self.signals.take(channel).is_some())
    }

    unsafe fn try_send(&mut self, _: usize, link: usize, source: Extent) -> Result<bool> {
        self.slots.try_send(link, source.bytes, |slot, _| {
            // SAFETY: a slot holds a whole tile.
            unsafe { copy_bytes(slot, source.address, source.bytes) };
            Ok(None)
        })
    }

    unsafe fn try_recv(&mut self, _: usize, link: usize, target: Extent) -> Result<bool> {
        self.slots.try_recv(link, |slot, bytes, _| {
            // SAFETY: the length fits both the slot and the chunk.
            unsafe { copy_bytes(target.address, slot, bytes.min(target.bytes)) };
            Ok(None)
        })
    }
}

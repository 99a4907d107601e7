//! Runs any plan on host memory. Each thread runs an instance of the whole plan on tiles of its own.

use super::fold::{Move, copy_bytes};
use super::{BRIEF_TRAFFIC, WAVE_TRAFFIC, threads};
use crate::job::{Job, Tiling};
use crate::memory::{Kind, Pool};
use crate::plan::{Chunk, Machine, Plan, Position, Progress, Signals, Step, Stepper};
use crate::settings::Settings;
use crate::transport::Slots;
use crate::{Caller, Op, Result, bail};
use smallvec::SmallVec;

/// What one tile of all the chunks may fill, so that a partial sum is still in cache at its next hop.
const CACHE_BYTES: usize = 512 << 10;

pub fn run_plan(plan: &Plan, job: &Job, settings: &Settings, caller: &mut dyn Caller) -> Result<()> {
    let job = &job.in_plan_order();
    let instances = threads::for_traffic(job.traffic());
    let chunks_touched = plan.parts() * plan.chunks * job.shape.width();
    let wanted = (CACHE_BYTES / chunks_touched).max(4096).min(Tiling::longest_chunk(plan, job));
    let tiling = Tiling::new(plan, job, settings.tile_bytes(wanted, plan.tiles_held() * instances));

    let (scratch_starts, scratch_chunks) = plan.pack_scratch(1, |_| 0);
    let scratch_bytes = scratch_chunks[0] * tiling.tile_bytes;
    let instance_bytes = scratch_bytes + Slots::<()>::bytes(plan, tiling.tile_bytes);
    let memory = Pool::of(Kind::Host)?.allocate(instances * instance_bytes)?;

    let wave = instances * (WAVE_TRAFFIC / (4 * chunks_touched * tiling.tile_bytes)).max(1);
    let mut done = 0;
    let mut run_wave = || {
        let tiles = wave.min(tiling.tiles() - done);
        threads::each(instances, 0..instances, |index| {
            let scratch = memory.address() + (index * instance_bytes) as u64;
            let (first, end) = (done + tiles * index / instances, done + tiles * (index + 1) / instances);
            let slots = Slots::new(plan, scratch + scratch_bytes as u64, tiling.tile_bytes);
            let mut instance = Instance {
                tiling: &tiling,
                first,
                scratch,
                scratch_starts: &scratch_starts,
                signals: Signals::new(plan),
                slots,
            };
            if Stepper::new(plan, end - first).run(&mut instance)? == Progress::Stalled {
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

struct Instance<'a> {
    tiling: &'a Tiling<'a>,
    first: usize,
    scratch: u64,
    scratch_starts: &'a [usize],
    signals: Signals<()>,
    slots: Slots<()>,
}

impl Instance<'_> {
    fn locate(&self, at: Position, chunk: Chunk) -> (u64, usize) {
        let Tiling { tile_bytes, .. } = *self.tiling;
        let scratch =
            || (self.scratch + ((self.scratch_starts[chunk.rank] + chunk.index) * tile_bytes) as u64, tile_bytes);
        self.tiling.locate(self.tiling.tile(self.first + at.tile), chunk).unwrap_or_else(scratch)
    }
}

impl Machine for Instance<'_> {
    fn try_step(&mut self, at: Position, step: &Step) -> Result<bool> {
        let job = self.tiling.job;
        match *step {
            Step::Move { ref sources, ref targets, completes } => {
                let mut bytes = usize::MAX;
                let addresses = sources.iter().chain(targets).map(|&chunk| {
                    let (address, length) = self.locate(at, chunk);
                    bytes = bytes.min(length);
                    address
                });
                let addresses: SmallVec<[u64; 16]> = addresses.collect();
                let (sources, targets) = addresses.split_at(sources.len());
                let divisor =
                    job.reduction.filter(|reduction| completes && reduction.op == Op::Avg).map(|_| job.ranks as u32);
                // SAFETY: `bytes` fits every chunk, and the verifier has ruled out races.
                unsafe { Move { sources, targets, bytes, divisor }.run(job.reduction) };
                Ok(true)
            }
            Step::Signal(channel) => {
                self.signals.signal(channel, ());
                Ok(true)
            }
            Step::Wait(channel) => Ok(self.signals.take(channel).is_some()),
            Step::Send { link, chunk } => {
                let (source, bytes) = self.locate(at, chunk);
                self.slots.try_send(link, bytes, |slot, _| {
                    // SAFETY: a slot holds a whole tile.
                    unsafe { copy_bytes(slot, source, bytes) };
                    Ok(None)
                })
            }
            Step::Recv { link, chunk } => {
                let (target, room) = self.locate(at, chunk);
                self.slots.try_recv(link, |slot, bytes, _| {
                    // SAFETY: the length fits both the slot and the chunk.
                    unsafe { copy_bytes(target, slot, bytes.min(room)) };
                    Ok(None)
                })
            }
        }
    }
}

//! Runs any plan on host memory. Each thread runs an instance of the whole plan on tiles of its own.

use super::{BRIEF_TRAFFIC, WAVE_TRAFFIC};
use crate::exec::Bindings;
use crate::memory::{Kind, Pool};
use crate::settings::Settings;
use crate::threads;
use crate::transport::Slots;
use ignis_error::{Result, bail};
use ignis_plan::job::{Job, Tiling};
use ignis_plan::{Chunk, Machine, Plan, Position, Progress, Signals, Step, Stepper};
use ignis_reduce::{Move, copy_bytes};
use ignis_sys::Caller;
use smallvec::SmallVec;

/// What one tile of all the chunks may fill, so that a partial sum is still in cache at its next hop.
const CACHE_BYTES: usize = 512 << 10;

fn chunks_touched(plan: &Plan, job: &Job) -> usize {
    plan.parts() * plan.chunks * job.shape.width()
}

/// The tile for a job in plan order, when a rank's scratch budget must hold `copies` times what the plan needs.
pub fn plan_tile_bytes(plan: &Plan, job: &Job, settings: &Settings, copies: usize) -> usize {
    let wanted = (CACHE_BYTES / chunks_touched(plan, job)).max(4096).min(Tiling::longest_chunk(plan, job));
    settings.tile_bytes(wanted.min(Tiling::limit(plan, job)), plan.tiles_held() * copies)
}

pub fn run_plan(
    plan: &Plan,
    job: &Job,
    bindings: Bindings,
    settings: &Settings,
    caller: &mut dyn Caller,
) -> Result<()> {
    let job = &job.in_plan_order();
    let instances = threads::for_traffic(job.traffic());
    let tiling = Tiling::new(plan, job, plan_tile_bytes(plan, job, settings, instances));

    let (scratch_starts, scratch_chunks) = plan.pack_scratch(1, |_| 0);
    let scratch_bytes = scratch_chunks[0] * tiling.tile_bytes;
    let instance_bytes = scratch_bytes + Slots::<()>::bytes(plan, tiling.tile_bytes);
    let memory = Pool::of(Kind::Host)?.allocate(instances * instance_bytes)?;

    let wave = instances * (WAVE_TRAFFIC / (4 * chunks_touched(plan, job) * tiling.tile_bytes)).max(1);
    let mut done = 0;
    let mut run_wave = || {
        let tiles = wave.min(tiling.tiles() - done);
        threads::each(instances, 0..instances, |index| {
            let scratch = memory.address() + (index * instance_bytes) as u64;
            let (first, end) = (done + tiles * index / instances, done + tiles * (index + 1) / instances);
            let slots = Slots::new(plan, scratch + scratch_bytes as u64, tiling.tile_bytes);
            let scratch: Vec<u64> =
                scratch_starts.iter().map(|start| scratch + (start * tiling.tile_bytes) as u64).collect();
            let mover = Mover { tiling: &tiling, bindings, first, scratch: &scratch };
            let mut instance = Instance { mover, signals: Signals::new(plan), slots };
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

/// Carries out a plan's moves.
pub struct Mover<'a> {
    pub tiling: &'a Tiling<'a>,
    pub bindings: Bindings<'a>,
    /// The tile that the stepper counts from.
    pub first: usize,
    /// The address of each rank's scratch.
    pub scratch: &'a [u64],
}

impl Mover<'_> {
    fn locate(&self, at: Position, chunk: Chunk) -> (u64, usize) {
        let Tiling { tile_bytes, .. } = *self.tiling;
        let scratch = || (self.scratch[chunk.rank] + (chunk.index * tile_bytes) as u64, tile_bytes);
        self.bindings.locate(self.tiling, self.tiling.tile(self.first + at.tile), chunk).unwrap_or_else(scratch)
    }

    pub fn run(&self, at: Position, sources: &[Chunk], targets: &[Chunk], completes: bool) {
        let (job, mut bytes) = (self.tiling.job, usize::MAX);
        let addresses = sources.iter().chain(targets).map(|&chunk| {
            let (address, length) = self.locate(at, chunk);
            bytes = bytes.min(length);
            address
        });
        let addresses: SmallVec<[u64; 16]> = addresses.collect();
        let (sources, targets) = addresses.split_at(sources.len());
        let completes = completes.then_some(job.ranks as u32);
        // SAFETY: `bytes` fits every chunk, and the verifier has ruled out races.
        unsafe { Move { sources, targets, bytes, reduction: job.reduction, completes }.run() };
    }
}

struct Instance<'a> {
    mover: Mover<'a>,
    signals: Signals<()>,
    slots: Slots<()>,
}

impl Machine for Instance<'_> {
    fn try_step(&mut self, at: Position, step: &Step) -> Result<bool> {
        match *step {
            Step::Move { ref sources, ref targets, completes } => {
                self.mover.run(at, sources, targets, completes);
                Ok(true)
            }
            Step::Signal(channel) => {
                self.signals.signal(channel, ());
                Ok(true)
            }
            Step::Wait(channel) => Ok(self.signals.take(channel).is_some()),
            Step::Send { link, chunk } => {
                let (source, bytes) = self.mover.locate(at, chunk);
                self.slots.try_send(link, bytes, |slot, _| {
                    // SAFETY: a slot holds a whole tile.
                    unsafe { copy_bytes(slot, source, bytes) };
                    Ok(None)
                })
            }
            Step::Recv { link, chunk } => {
                let (target, room) = self.mover.locate(at, chunk);
                self.slots.try_recv(link, |slot, bytes, _| {
                    // SAFETY: the length fits both the slot and the chunk.
                    unsafe { copy_bytes(target, slot, bytes.min(room)) };
                    Ok(None)
                })
            }
        }
    }
}

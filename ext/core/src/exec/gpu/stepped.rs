//! Runs a plan from the host, for proxied links: each step is queued on its unit's stream, and events stand for
//! signals. Steps are queued in an order in which the plan can run, so no stream waits for work that is behind it.

use super::kernels::Module;
use super::mover::Mover;
use super::resources::{Loaded, Purpose, Resources};
use super::units::Units;
use crate::exec::{Bindings, OwnedBindings};
use crate::transport::Slots;
use ignis_error::{Result, bail};
use ignis_plan::job::{Job, Tiling};
use ignis_plan::{Chunk, Machine, Plan, Position, Progress, Signals, Step, Stepper};
use ignis_reduce::Move;
use ignis_sys::Caller;
use ignis_sys::gpu::{Event, Stream};
use smallvec::SmallVec;
use std::sync::Arc;

/// With two, each on its own stream, one's copies out overlap the other's copies in.
pub const INSTANCES: usize = 2;
/// A copy of this size takes far longer than queueing it.
const TILE_BYTES: usize = 2 << 20;

pub struct Stepped {
    plan: Arc<Plan>,
    job: Job,
    bindings: OwnedBindings,
    kernels: Arc<[Loaded]>,
    copiers: Arc<[Loaded]>,
    instances: usize,
    tile_bytes: usize,
    /// The address of each rank's scratch, as `[chunk][instance]`.
    scratch: Vec<u64>,
    slots: u64,
}

impl Stepped {
    pub fn prepare(
        plan: &Arc<Plan>,
        job: &Job,
        bindings: Bindings,
        resources: &mut Resources,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let kernels = resources.kernels(Module::Direct(job.reduction.map(|reduction| reduction.dtype)), caller)?;
        let copiers = resources.kernels(Module::Direct(None), caller)?;
        let (units, job) = (resources.units.clone(), job.in_plan_order());
        let instances = units.all[0].streams.len();
        let wanted =
            TILE_BYTES.min(Tiling::longest_chunk(plan, &job).next_multiple_of(512)).min(Tiling::limit(plan, &job));
        let tile_bytes = resources.settings.tile_bytes(wanted, plan.tiles_held() * instances);

        let (starts, chunks) = plan.pack_scratch(units.all.len(), |rank| units.of_rank[rank]);
        let allocate = |(unit, chunks): (usize, &usize)| {
            resources.memory(Purpose::Scratch { unit }, chunks * instances * tile_bytes, caller)
        };
        let bases: Vec<u64> = chunks.iter().enumerate().map(allocate).collect::<Result<_>>()?;
        let scratch = starts
            .iter()
            .zip(&units.of_rank)
            .map(|(start, &unit)| bases[unit] + (start * instances * tile_bytes) as u64)
            .collect();
        let slots = resources.memory(Purpose::Slots, instances * Slots::<Event>::bytes(plan, tile_bytes), caller)?;
        Ok(Self {
            plan: plan.clone(),
            job,
            bindings: bindings.to_owned(),
            kernels,
            copiers,
            instances,
            tile_bytes,
            scratch,
            slots,
        })
    }

    /// Queues the whole job. That is slow, and blocks whenever the driver's queues are full.
    ///
    /// # Safety
    /// The call's tensors and working memory must be held until the units' streams have run it.
    pub unsafe fn enqueue(&self, units: &Units, caller: &mut dyn Caller) -> Result<()> {
        let (plan, tiling) = (&*self.plan, &Tiling::new(&self.plan, &self.job, self.tile_bytes));
        let instance = |index: usize| {
            let slots = Slots::new(
                plan,
                self.slots + (index * Slots::<Event>::bytes(plan, self.tile_bytes)) as u64,
                self.tile_bytes,
            );
            let tiles = (tiling.tiles() + self.instances - 1 - index) / self.instances;
            (
                Stepper::new(plan, tiles),
                Instance { stepped: self, units, tiling, index, signals: Signals::new(plan), slots },
            )
        };
        let mut instances: Vec<_> = (0..self.instances).map(instance).collect();
        caller.drive(&mut || {
            let mut done = true;
            for (stepper, instance) in &mut instances {
                match stepper.advance(instance)? {
                    Progress::Done => {}
                    Progress::Moved => done = false,
                    Progress::Stalled => bail!(Plan, "The plan stalled, though it was verified"),
                }
            }
            Ok(done)
        })
    }
}

struct Instance<'a> {
    stepped: &'a Stepped,
    units: &'a Units,
    tiling: &'a Tiling<'a>,
    index: usize,
    signals: Signals<Option<Event>>,
    slots: Slots<Event>,
}

impl Instance<'_> {
    fn unit(&self, lane: usize) -> usize {
        self.units.of_rank[self.stepped.plan.lanes[lane].rank]
    }

    fn locate(&self, at: Position, chunk: Chunk) -> (u64, usize) {
        let Stepped { instances, tile_bytes, ref scratch, .. } = *self.stepped;
        let scratch =
            || (scratch[chunk.rank] + ((chunk.index * instances + self.index) * tile_bytes) as u64, tile_bytes);
        self.stepped
            .bindings
            .get()
            .locate(self.tiling, self.tiling.tile(at.tile * instances + self.index), chunk)
            .unwrap_or_else(scratch)
    }

    fn launch(
        &self,
        at: Position,
        stream: Stream,
        sources: &[Chunk],
        targets: &[Chunk],
        completes: bool,
    ) -> Result<()> {
        let places: SmallVec<[_; 16]> = sources.iter().chain(targets).map(|&chunk| self.locate(at, chunk)).collect();
        let bytes = places.iter().map(|&(_, bytes)| bytes).min().unwrap_or(0);
        let addresses: SmallVec<[u64; 16]> = places.iter().map(|&(address, _)| address).collect();
        let ((sources, targets), Stepped { job, kernels, copiers, .. }) =
            (addresses.split_at(sources.len()), self.stepped);
        let work = Move {
            sources,
            targets,
            bytes,
            reduction: job.reduction,
            completes: completes.then_some(job.ranks as u32),
        };
        let mover = Mover {
            folds: kernels[self.unit(at.lane)].kernel,
            copies: copiers[self.unit(at.lane)].kernel,
            mixes: None,
        };
        // SAFETY: the promise made to `enqueue`.
        unsafe { mover.queue(stream, &work) }
    }
}

impl Machine for Instance<'_> {
    fn try_step(&mut self, at: Position, step: &Step) -> Result<bool> {
        let stream = self.units.all[self.unit(at.lane)].streams[self.index].get();
        match *step {
            Step::Move { ref sources, ref targets, completes } => {
                self.launch(at, stream, sources, targets, completes)?
            }
            Step::Signal(channel) => {
                let crosses = self.unit(self.stepped.plan.channels[channel].to) != self.unit(at.lane);
                self.signals.signal(channel, crosses.then(|| stream.record()).transpose()?);
            }
            Step::Wait(channel) => match self.signals.take(channel) {
                Some(Some(Some(event))) => stream.wait_for(&event)?,
                Some(_) => {}
                None => return Ok(false),
            },
            Step::Send { link, chunk } => {
                let (source, bytes) = self.locate(at, chunk);
                // SAFETY: the promise made to `enqueue`.
                return unsafe { self.slots.stage_out(link, stream, source, bytes) };
            }
            Step::Recv { link, chunk } => {
                let (target, room) = self.locate(at, chunk);
                // SAFETY: the promise made to `enqueue`.
                return unsafe { self.slots.stage_in(link, stream, target, room) };
            }
        }
        Ok(true)
    }
}

//! Runs a plan from the host, for proxied links: each step is queued on its unit's stream, and events stand for
//! signals. Steps are queued in an order in which the plan can run, so no stream waits for work that is behind it.

use super::kernels::Module;
use super::mover::Mover;
use super::resources::{Loaded, Purpose, Resources};
use super::units::Units;
use crate::exec::Slots;
use crate::exec::{Backend, Bindings, ChunkMap, Extent, OwnedBindings};
use ignis_error::{Result, bail};
use ignis_plan::job::{Job, Tiling};
use ignis_plan::{Plan, Progress, Signals, Stepper};
use ignis_reduce::{Move, Widths};
use ignis_sys::Caller;
use ignis_sys::gpu::{Event, Stream};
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
        let (units, job) = (resources.units.clone(), job.clone().in_plan_order());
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
        let (plan, tile_bytes) = (&*self.plan, self.tile_bytes);
        let instance = |index: usize| {
            let scratch = self.scratch.iter().map(|start| start + (index * tile_bytes) as u64).collect();
            let chunks = ChunkMap {
                first_tile: index,
                tile_step: self.instances,
                scratch_step: self.instances * tile_bytes,
                ..ChunkMap::new(Tiling::new(plan, &self.job, tile_bytes), self.bindings.get(), scratch)
            };
            let slots = self.slots + (index * Slots::<Event>::bytes(plan, tile_bytes)) as u64;
            let slots = Slots::new(plan, slots, tile_bytes);
            let streams = Streams { stepped: self, units, index, signals: Signals::new(plan), slots };
            (Stepper::new(plan, chunks.tiles()), chunks, streams)
        };
        let mut instances: Vec<_> = (0..self.instances).map(instance).collect();
        caller.drive(&mut || {
            let mut done = true;
            for (stepper, chunks, streams) in &mut instances {
                match stepper.advance(&mut chunks.interpreter(streams))? {
                    Progress::Done => {}
                    Progress::Moved => done = false,
                    Progress::Stalled => bail!(Plan, "The plan stalled, though it was verified"),
                }
            }
            Ok(done)
        })
    }
}

/// The backend for one instance, which has a stream on each unit.
struct Streams<'a> {
    stepped: &'a Stepped,
    units: &'a Units,
    index: usize,
    signals: Signals<Option<Event>>,
    slots: Slots<Event>,
}

impl Streams<'_> {
    fn unit(&self, lane: usize) -> usize {
        self.units.of_rank[self.stepped.plan.lanes[lane].rank]
    }

    fn stream(&self, lane: usize) -> Stream {
        self.units.all[self.unit(lane)].streams[self.index].get()
    }
}

impl Backend for Streams<'_> {
    unsafe fn try_move(&mut self, lane: usize, work: &Move, widths: Option<Widths>) -> Result<bool> {
        let (Stepped { kernels, copiers, .. }, unit) = (self.stepped, self.unit(lane));
        let mover = Mover { folds: kernels[unit].kernel, copies: copiers[unit].kernel, mixes: None };
        // SAFETY: the promise made to `enqueue`.
        unsafe { mover.queue(self.stream(lane), work, widths) }.map(|()| true)
    }

    fn signal(&mut self, lane: usize, channel: usize) -> Result<()> {
        let crosses = self.unit(self.stepped.plan.channels[channel].to) != self.unit(lane);
        let event = crosses.then(|| self.stream(lane).record()).transpose()?;
        self.signals.signal(channel, event);
        Ok(())
    }

    fn try_wait(&mut self, lane: usize, channel: usize) -> Result<bool> {
        match self.signals.take(channel) {
            Some(Some(Some(event))) => self.stream(lane).wait_for(&event).map(|()| true),
            signal => Ok(signal.is_some()),
        }
    }

    unsafe fn try_send(&mut self, lane: usize, link: usize, source: Extent) -> Result<bool> {
        // SAFETY: the promise made to `enqueue`.
        unsafe { self.slots.stage_out(link, self.stream(lane), source.address, source.bytes) }
    }

    unsafe fn try_recv(&mut self, lane: usize, link: usize, target: Extent) -> Result<bool> {
        // SAFETY: the promise made to `enqueue`.
        unsafe { self.slots.stage_in(link, self.stream(lane), target.address, target.bytes) }
    }
}

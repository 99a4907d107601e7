//! A short all-reduce across the switch, before any tensor is trusted to it. The host fills and reads the slots, and the votes
//! take the place of flags, so no kernel waits for another.

use super::Multicast;
use super::open::{Stop, Team};
use crate::exec::gpu::Engine;
use crate::exec::gpu::slots::tiled::{PIECE_BYTES, Room};
use crate::exec::gpu::slots::{Areas, SlotJobs, area};
use crate::memory::in_flight::{self, Completion};
use crate::memory::{self, Kind};
use ignis_error::{Result, bail};
use ignis_plan::job::{Job, Memory, Place};
use ignis_plan::slots::Protocol;
use ignis_plan::{Collective, DType, Op, Placement, Reduction};
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::{OwnedStream, Stream};
use smallvec::smallvec;
use std::sync::Arc;

/// Each rank has one slot to fold.
const SLOT_BYTES: usize = PIECE_BYTES;
/// Room for a kernel's `SlotState`.
const STATE_BYTES: usize = 16;

/// Whole numbers, whose sums are exact in any order.
fn input(rank: usize, index: usize) -> f32 {
    ((index + 1) * (2 * rank + 3) % 8191) as f32
}

impl Engine {
    pub(super) fn try_multicast(&mut self, multicast: &Multicast, team: &mut Team) -> std::result::Result<(), Stop> {
        let steps = [Self::fill_slots, Self::cross_switch, Self::compare_sums];
        steps.into_iter().try_for_each(|step| {
            let outcome = (0..multicast.areas.len()).try_for_each(|unit| step(self, multicast, unit, team.caller));
            team.vote(outcome)
        })
    }

    /// The slots of the inputs come first, and zeros follow in those of the results.
    fn fill_slots(&mut self, multicast: &Multicast, unit: usize, caller: &mut dyn Caller) -> Result<()> {
        let (areas, context) = (&multicast.areas[unit], self.resources.units.all[unit].context);
        let mut numbers = Vec::from_iter((0..areas.ranks() * SLOT_BYTES / 4).map(|index| input(areas.me, index)));
        numbers.resize(2 * numbers.len(), 0.0);
        // SAFETY: the copy has room for the slots of the most ranks.
        caller.once(|| unsafe { context.upload(multicast.object.copy(unit), bytemuck::cast_slice(&numbers)) })
    }

    /// Launches the unit's move of the second stage, as if it had no peers.
    fn cross_switch(&mut self, multicast: &Multicast, unit: usize, caller: &mut dyn Caller) -> Result<()> {
        let (areas, context) = (&multicast.areas[unit], self.resources.units.all[unit].context);
        let sum = Reduction { dtype: DType::Float32, op: Op::Sum, scale: None };
        let mut job = Job::new(Collective::AllReduce, Placement::Usual, areas.ranks(), Some(sum));
        job.push(areas.ranks() * SLOT_BYTES, (0..areas.ranks()).map(|rank| Place::tensor(rank, rank)));
        let mut schedule = areas.schedule(&job, Protocol::Multicast)?;
        schedule.batches.iter_mut().for_each(|batch| batch.moves.retain(|step| step.stage == 1));

        let state = area::allocate(context, STATE_BYTES, caller)?;
        let mut alone = Areas { me: 0, addresses: vec![[0; 2]], mapped: vec![1] };
        alone.addresses[0][Memory::Gpu as usize] = state.address();
        let room = Room { blocks: 1, most_tile_bytes: SLOT_BYTES, ..multicast.room };
        let call = SlotJobs { jobs: &[job], tensors: 0, own_number: &|number| number };
        let lay_out = |_: &Job, parameter| Ok(multicast.lay_out(unit, &schedule, room, &call, parameter));
        let mut launches = self.prepare_layouts((unit, &alone), &call, &lay_out, caller)?;
        let held = Box::new((state, launches.held.clone()));
        // SAFETY: the launch has no tensors. The rest is held until it has run.
        self.run_aside(unit, held, caller, |stream| unsafe { launches.start([&[], &[]], stream, None) })
    }

    fn compare_sums(&mut self, multicast: &Multicast, unit: usize, caller: &mut dyn Caller) -> Result<()> {
        let (ranks, gpu) = (multicast.areas[unit].ranks(), self.resources.units.all[unit].context.device);
        let bytes = ranks * SLOT_BYTES;
        let (pinned, results) =
            (memory::allocate(Kind::Pinned(gpu), bytes, caller)?, multicast.object.copy(unit) + bytes as u64);
        // SAFETY: both ranges have that many bytes, and are read only once the copy is over.
        let sums = unsafe {
            self.run_aside(unit, Box::new(pinned.clone()), caller, |stream| {
                stream.copy(pinned.address(), results, bytes)
            })?;
            std::slice::from_raw_parts(pinned.address() as *const f32, bytes / 4)
        };
        for (index, &found) in sums.iter().enumerate() {
            let expected: f32 = (0..ranks).map(|rank| input(rank, index)).sum();
            if found != expected {
                bail!(Device, "in a test, the switch gave GPU {gpu} a sum of {found} in place of {expected}");
            }
        }
        Ok(())
    }

    /// Has `queue` put work on a new stream of the unit's GPU, and waits for it. If the wait is cut short, the work still keeps `held` and
    /// the multicast object.
    fn run_aside(
        &self,
        unit: usize,
        held: KeepAlive,
        caller: &mut dyn Caller,
        queue: impl FnOnce(Stream) -> Result<()> + Send,
    ) -> Result<()> {
        let units = &self.resources.units;
        let completion = caller.once(|| {
            let stream = OwnedStream::new(units.all[unit].context, false)?;
            queue(stream.get())?;
            Ok(Arc::new(Completion::new(smallvec![stream.get().record()?])))
        })?;
        in_flight::push(completion.clone(), Box::new((held, self.multicast.clone())));
        match caller.wait(units.status.timeout, || completion.is_done())? {
            true => Ok(()),
            false => Err(units.timed_out(units.status.timeout, |late| late == unit)),
        }
    }
}

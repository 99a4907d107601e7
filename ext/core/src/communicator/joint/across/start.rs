//! Prepares a call that spans hosts, and sets it going.

use super::{Hands, Passage, Terms, Workshop, cut, widening};
use crate::caller::Keepsake;
use crate::communicator::joint::prepare::{GPU_STAGING_BYTES, Planned, Scheduled};
use crate::communicator::joint::schedule::{self, BUFFERS, Division, Schedule};
use crate::communicator::joint::{Joint, on_gpu, turn};
use crate::communicator::request::Request;
use crate::group::board::STAGING_BYTES;
use crate::plan::Plan;
use crate::settings::Isolate;
use crate::{Caller, Device, Result, memory};
use rustc_hash::FxHashMap;
use std::sync::atomic::Ordering::Relaxed;

/// The tensors of an `all_reduce_many` that are shorter than this travel together.
const FUSED_BYTES: usize = 128 << 10;
/// The network is idle between two windows, so they are larger than within a host.
const SMALLEST_BUFFER: usize = 1 << 20;

impl Joint {
    /// With `on_gpus`, staging memory is the GPUs' own.
    pub(in crate::communicator::joint) fn schedule_across(&self, planned: &Planned, on_gpus: bool) -> Schedule {
        let (members, devices) = (&self.group.members, self.setup.planner.selector.devices());
        let mut is_alone = vec![false; members.count()];
        members.hosts().iter().for_each(|processes| is_alone[processes[0]] = processes.len() == 1);
        let (shares, largest) = (self.settings.isolate != Isolate::Contexts, self.settings.tile_bytes);
        let buffer_bytes = |whole: usize| {
            let room = match on_gpus {
                true => whole.min(GPU_STAGING_BYTES / BUFFERS),
                false => (whole / 4).max(SMALLEST_BUFFER).min(staging_share(members.each) / BUFFERS / 4096 * 4096),
            };
            room.min(largest.map_or(usize::MAX, |tile| tile.saturating_mul(16)))
        };
        // UCX would keep the registration of another library's memory, whose pages can change without its knowledge.
        let stages_foreign = members.network().is_some_and(|network| network.access.devices.uses_rdma);
        let terms = schedule::Terms {
            me: members.me,
            processes: members.count(),
            each: members.each,
            division: Division::Shared,
            maps_buffers: on_gpus || (shares && !members.has_gpus.load(Relaxed)),
            is_near: &|_| false,
            stays: &|rank| {
                !stages_foreign && is_alone[rank / members.each] && (on_gpus || devices[rank] == Device::Host)
            },
            fuses_below: FUSED_BYTES,
            stages_by_rank: true,
            refills_slots: false,
            buffer_bytes: &buffer_bytes,
            strands: &|_| None,
        };
        Schedule::new(planned, &terms)
    }

    /// Loads the kernels and finds the scratch for a call on GPU memory.
    pub(in crate::communicator::joint) fn equip(
        &mut self,
        schedule: &Schedule,
        caller: &mut dyn Caller,
    ) -> Result<Option<Workshop>> {
        let (Some(gpus), each) = (&mut self.setup.gpus, self.group.members.each) else { return Ok(None) };
        let (mut movers, mut bytes) = (FxHashMap::default(), 0);
        for (job, plan) in schedule.windows.iter().flat_map(|window| &window.work) {
            let dtype = job.reduction.map(|reduction| reduction.dtype);
            movers.insert(dtype, gpus.engine.mover(dtype, caller)?);
            let chunks =
                |plan: &Plan| widening(plan, job) * plan.scratch[self.ranks.first..][..each].iter().sum::<usize>();
            bytes = plan
                .iter()
                .map(|plan| chunks(plan) * cut(plan, job, &self.settings, each, None).0)
                .fold(bytes, usize::max);
        }
        let scratch = match &mut self.scratch {
            Some(known) if known.bytes() >= bytes => known,
            scratch => scratch.insert(memory::allocate(self.ranks.devices[0], bytes.next_power_of_two(), caller)?),
        };
        Ok(Some(Workshop { movers, scratch: scratch.clone() }))
    }

    /// `held` is what must last as long as the call's GPU work.
    pub(in crate::communicator::joint) fn execute_across(
        &mut self,
        index: usize,
        request: &Request,
        held: impl FnOnce(&mut dyn Caller) -> Keepsake,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let Some(Scheduled { schedule, workshop, .. }) = self.recent.get(index).scheduled() else { return Ok(()) };
        let is_staged = self.group.members.has_gpus.load(Relaxed) && workshop.is_none();
        let _turn = is_staged.then(|| turn::take(&mut self.group, caller)).transpose()?;
        let (round, first_mark) = (self.group.round(), self.group.take_marks(schedule.phases() + 1));
        // A stream may still be copying the last call's results out of its staging memory.
        let terms = Terms {
            settings: self.settings,
            rails: self.setup.rails,
            round,
            first_mark,
            meets_first: schedule.stages_in || is_staged,
        };
        let (members, last_mark) = (&self.group.members, first_mark + schedule.phases() as u64);
        members.commit(last_mark)?;
        let hands = match (&mut self.setup.gpus, workshop.as_ref(), &self.setup.courier) {
            (Some(gpus), Some(workshop), _) => Hands::Gpu(gpus.own_stream(), workshop),
            (Some(gpus), None, Some(courier)) => {
                courier.dispatch(schedule.clone(), terms);
                let run = on_gpu::Run {
                    schedule,
                    launches: &mut [],
                    first_mark,
                    meets: &|phase| terms.meets(schedule, phase),
                };
                return gpus.run_on_stream(run, &request.order, held(caller), caller);
            }
            _ => Hands::Host,
        };
        Passage { members, schedule, hands, terms }.run(caller)?;
        members.complete(last_mark)
    }
}

/// The part of a board's staging memory that is each rank's, between hosts.
pub fn staging_share(each: usize) -> usize {
    STAGING_BYTES / each / 4096 * 4096
}

//! Prepares a call that spans nodes, and sets it going.

use super::{Execution, GpuResources, Runner, Terms, cut, widening};
use crate::communicator::cache::Slot;
use crate::communicator::multi_process::offer::Call;
use crate::communicator::multi_process::prepare::{Agreed, GPU_STAGING_BYTES, Planned, Scheduled, Work};
use crate::communicator::multi_process::schedule::{self, BUFFERS, Division, Schedule};
use crate::communicator::multi_process::{MultiProcess, gpu_lock, on_gpu};
use crate::communicator::request::Request;
use crate::control::segment::STAGING_BYTES;
use crate::memory::{self, Device};
use crate::settings::Isolate;
use ignis_error::Result;
use ignis_plan::Plan;
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use rustc_hash::FxHashMap;
use std::sync::atomic::Ordering::Relaxed;

/// The tensors of an `all_reduce_many` that are shorter than this travel together.
const FUSED_BYTES: usize = 128 << 10;
/// The network is idle between two windows, so they are larger than within a node.
const SMALLEST_BUFFER: usize = 1 << 20;

impl MultiProcess {
    /// With `on_gpus`, staging memory is the GPUs' own.
    pub(in crate::communicator::multi_process) fn schedule_across(
        &self,
        call: &Call,
        planned: &Planned,
        on_gpus: bool,
    ) -> Schedule {
        let (members, devices) = (&self.group.members, self.setup.planner.selector.devices());
        let mut is_alone = vec![false; members.count()];
        members.nodes().iter().for_each(|processes| is_alone[processes[0]] = processes.len() == 1);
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
        let maps_buffers = on_gpus || (shares && !members.has_gpus.load(Relaxed));
        let terms = schedule::Terms {
            me: members.me,
            processes: members.count(),
            each: members.each,
            division: Division::Shared,
            is_mapped: &|place| maps_buffers && call.is_mappable(place),
            is_near: &|_| false,
            stays: &|rank| {
                !stages_foreign && is_alone[rank / members.each] && (on_gpus || devices[rank] == Device::Host)
            },
            fuses_below: FUSED_BYTES,
            stages_by_rank: true,
            refills_slots: false,
            buffer_bytes: &buffer_bytes,
            pipelines: &|_| None,
        };
        Schedule::new(planned, &terms)
    }

    /// Loads the kernels and finds the scratch for a call on GPU memory.
    pub(in crate::communicator::multi_process) fn load_gpu_resources(
        &mut self,
        schedule: &Schedule,
        caller: &mut dyn Caller,
    ) -> Result<Option<GpuResources>> {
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
        Ok(Some(GpuResources { movers, scratch: scratch.clone() }))
    }

    /// `held` is what must last as long as the call's GPU work.
    pub(in crate::communicator::multi_process) fn execute_across(
        &mut self,
        slot: Slot,
        request: &Request,
        held: impl FnOnce(&mut dyn Caller) -> KeepAlive,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let Some(Agreed { work: Work::Scheduled(work), addresses, .. }) = &self.cache.get(slot).agreed else {
            return Ok(());
        };
        let Scheduled { schedule, gpu_resources, .. } = work;
        // SAFETY: all have agreed on the call, and `execute` has bound the request.
        let bindings = unsafe { addresses.bindings() };
        let is_staged = self.group.members.has_gpus.load(Relaxed) && gpu_resources.is_none();
        let _gpu_lock = is_staged.then(|| gpu_lock::take(&mut self.group, caller)).transpose()?;
        let (round, first_seq) = (self.group.round(), self.group.take_seqs(schedule.phases() + 1));
        // A stream may still be copying the last call's results out of its staging memory.
        let terms = Terms {
            settings: self.settings,
            data_workers: self.setup.data_workers,
            round,
            first_seq,
            starts_with_barrier: schedule.stages_in || is_staged,
        };
        let (members, last_seq) = (&self.group.members, first_seq + schedule.phases() as u64);
        members.commit(last_seq)?;
        let runner = match (&mut self.setup.gpus, gpu_resources.as_ref(), &self.setup.proxy_thread) {
            (Some(gpus), Some(gpu_resources), _) => Runner::Gpu(gpus.own_stream(), gpu_resources),
            (Some(gpus), None, Some(proxy_thread)) => {
                proxy_thread.dispatch(schedule.clone(), bindings, terms);
                let stream_run = on_gpu::Run {
                    schedule,
                    bindings,
                    launches: &mut [],
                    first_seq,
                    has_barrier: &|phase| terms.has_barrier(schedule, phase),
                };
                return gpus.run_on_stream(stream_run, &request.order, held(caller), caller);
            }
            _ => Runner::Host,
        };
        Execution { members, schedule, bindings, runner, terms }.run(caller)?;
        members.complete(last_seq)
    }
}

/// The part of a control segment's staging memory that is each rank's, between nodes.
pub fn staging_share(each: usize) -> usize {
    STAGING_BYTES / each / 4096 * 4096
}

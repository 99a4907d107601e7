//! Prepares a call that spans nodes.

use crate::communicator::multi_process::MultiProcess;
use crate::communicator::multi_process::call::Call;
use crate::communicator::multi_process::on_threads::{Movers, Served};
use crate::communicator::multi_process::prepare::GPU_STAGING_BYTES;
use crate::communicator::multi_process::program::{Lanes, Program, WindowWork};
use crate::control::segment::STAGING_BYTES;
use crate::memory::{self, Allocation, Device};
use crate::settings::Settings;
use crate::topology::Cluster;
use ignis_error::Result;
use ignis_plan::job::{Job, Memory, Place, Tiling};
use ignis_plan::staging::{BUFFERS, Barrier, Barriers, Division, Planned, Schedule, Terms};
use ignis_plan::{KERNEL_RANKS, Plan, RankMap};
use ignis_sys::Caller;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The tensors of an `all_reduce_many` that are shorter than this travel together.
const FUSED_BYTES: usize = 128 << 10;
/// The network is idle between two windows, so they are larger than within a node.
const SMALLEST_BUFFER: usize = 1 << 20;

/// Which memory UCX is given in a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Host,
    /// The GPUs' own, tensors too. The caller's thread runs the call.
    Gpu,
    /// Only the GPUs' staging memory and scratch, as slots that the proxy thread and one kernel fill and drain.
    ServedGpu,
}

/// What a call between nodes needs to run on GPU memory.
pub enum GpuResources {
    Launched { movers: Movers, scratch: Arc<Allocation> },
    Served(Served),
}

impl MultiProcess {
    pub(in crate::communicator::multi_process) fn route_across(
        &mut self,
        call: &Call,
        planned: &[Planned],
        caller: &mut dyn Caller,
    ) -> Result<Route> {
        let route = match (self.setup.links.ucx_takes_gpu_memory, call.all_wait, &self.setup.command_ring) {
            (true, true, _) => Route::Gpu,
            (true, false, Some(_)) => Route::ServedGpu,
            _ => Route::Host,
        };
        if route == Route::Host || self.ranks.size <= KERNEL_RANKS {
            return Ok(route);
        }
        // Each process knows only its own moves.
        let suits_kernels = planned.iter().flat_map(|(_, plan)| plan).all(|plan| plan.widest_move() <= KERNEL_RANKS);
        let all = self.group.gather("a plan", &suits_kernels, caller)?;
        Ok(if all.contains(&false) { Route::Host } else { route })
    }

    pub(in crate::communicator::multi_process) fn schedule_across(
        &self,
        call: &Call,
        planned: &[Planned],
        route: Route,
        caller: &mut dyn Caller,
    ) -> Result<Schedule> {
        let on_gpus = route != Route::Host;
        let (members, devices) = (&self.group.members, self.setup.planner.selector.devices());
        let mut is_alone = vec![false; members.count()];
        members.nodes().iter().for_each(|processes| is_alone[processes[0]] = processes.len() == 1);
        let largest = self.settings().most_window_bytes();
        let buffer_bytes = |whole: usize| {
            let room = match on_gpus {
                true => whole.min(GPU_STAGING_BYTES / BUFFERS),
                false => (whole / 4).max(SMALLEST_BUFFER).min(staging_share(&members.ranks) / BUFFERS / 4096 * 4096),
            };
            room.min(largest)
        };
        // UCX would keep the registration of another library's memory, whose pages can change without its knowledge.
        let stages_foreign = members.network().is_some_and(|network| network.access.devices.uses_rdma);
        let has_streams = members.has_gpus.load(Relaxed) && route != Route::Gpu;
        let is_direct = |_, place: &Place| {
            let owner = members.ranks.process_of(place.rank);
            let stays =
                !stages_foreign && is_alone[owner] && (route == Route::Gpu || devices[place.rank] == Device::Host);
            stays || (!has_streams && self.setup.links.maps(owner, owner) && call.is_mappable(place))
        };
        let barriers = |stages_in: bool| Barriers {
            // A stream may still be copying the last call's results out of its staging memory.
            first: (stages_in || has_streams).then_some(Barrier::Always),
            middle: Barrier::Always,
            // The last phase only copies out of the process's own staging memory.
            last: None,
        };
        let terms = Terms {
            ranks: &members.ranks,
            division: Division::Shared,
            is_direct: &is_direct,
            memory: &|_, _| if on_gpus { Memory::Gpu } else { Memory::Host },
            fuses_below: FUSED_BYTES,
            stages_by_rank: true,
            refills_slots: false,
            sole_worker: None,
            buffer_bytes: &buffer_bytes,
            pipelines: &|_| None,
            barriers: &barriers,
        };
        self.proved_schedule(call, planned, &terms, (staging_share(&members.ranks), has_streams), caller)
    }

    /// Loads the kernels and finds the scratch for a call on GPU memory.
    pub(in crate::communicator::multi_process) fn load_gpu_resources(
        &mut self,
        schedule: &Schedule,
        route: Route,
        caller: &mut dyn Caller,
    ) -> Result<Option<GpuResources>> {
        let Some(gpus) = self.setup.gpus.as_mut().filter(|_| route != Route::Host) else { return Ok(None) };
        let (members, mut movers, mut bytes) = (&self.group.members, Movers::default(), 0);
        for (job, plan) in schedule.shares[0].work().flatten() {
            let dtype = job.reduction.map(|reduction| reduction.dtype);
            if route == Route::Gpu {
                movers.insert(dtype, gpus.engine.mover(dtype, caller)?);
            }
            let chunks = |plan: &Plan| plan.widening(job) * plan.scratch[members.own_ranks()].iter().sum::<usize>();
            bytes = plan
                .iter()
                .map(|plan| chunks(plan) * cut(plan, job, &self.setup.resources.settings, &members.ranks, None).0)
                .fold(bytes, usize::max);
        }
        let scratch = match &mut self.scratch {
            Some(known) if known.bytes() >= bytes => known,
            scratch => scratch.insert(memory::allocate(self.ranks.devices[0], bytes.next_power_of_two(), caller)?),
        };
        Ok(Some(match self.setup.command_ring.clone().filter(|_| route == Route::ServedGpu) {
            Some(ring) => GpuResources::Served(Served { ring, scratch: scratch.clone() }),
            None => GpuResources::Launched { movers, scratch: scratch.clone() },
        }))
    }

    pub(in crate::communicator::multi_process) fn program_across(&self, schedule: Schedule, route: Route) -> Program {
        let members = &self.group.members;
        let lanes = |plan: &Plan, job: &Job| {
            let most = (route == Route::Host).then_some(self.setup.resources.threads);
            let (tile_bytes, pipelines) = cut(plan, job, self.settings(), &members.ranks, most);
            Lanes::BetweenNodes { tile_bytes, pipelines }
        };
        Program::new(schedule, &WindowWork::Steps(&lanes))
    }
}

/// The bytes of a tile, and the number of pipelines. They are the same in every process. A call on GPU memory has no
/// `pipelines` to choose from.
fn cut(plan: &Plan, job: &Job, settings: &Settings, ranks: &RankMap, pipelines: Option<usize>) -> (usize, usize) {
    let (largest, widening) = (Cluster::TILE_BYTES[usize::from(pipelines.is_none())], plan.widening(job));
    let worthwhile =
        job.bytes() / settings.tile_bytes.map_or(Cluster::PIPELINE_BYTES, |tile| tile.min(Cluster::PIPELINE_BYTES));
    let pipelines = pipelines.unwrap_or(1).min(worthwhile).max(1);
    let wanted = (largest / widening).min(Tiling::longest_chunk(plan, job).div_ceil(pipelines).next_multiple_of(512));
    let wanted = wanted.min(Tiling::limit(plan, job));
    let (_, held) = plan.pack_scratch(ranks.processes(), |rank| ranks.process_of(rank));
    (settings.tile_bytes(wanted, pipelines * widening * held.into_iter().max().unwrap_or(0)), pipelines)
}

/// The part of a control segment's staging memory that is each rank's, between nodes.
pub fn staging_share(ranks: &RankMap) -> usize {
    STAGING_BYTES / ranks.most() / 4096 * 4096
}

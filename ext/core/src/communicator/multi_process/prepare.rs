//! Makes a call that all have agreed on ready to run. All processes do so together, or none does.

use super::across::{GpuResources, staging_share};
use super::offer::{self, Call, own_address};
use super::schedule::{BUFFERS, Division, STAGING, Schedule, Terms};
use super::setup::{Others, Route};
use super::{MultiProcess, on_host};
use crate::communicator::Method;
use crate::communicator::planner::Reach;
use crate::communicator::request::Request;
use crate::control::segment::{PIPELINES, STAGING_BYTES};
use crate::exec::gpu::{self, Peers};
use crate::job::Job;
use crate::memory::{self, Allocation, Home};
use crate::transport::Import;
use ignis_error::Result;
use ignis_plan::Plan;
use ignis_sys::Caller;
use ignis_sys::gpu::{Imported, Retired};
use rustc_hash::FxHashMap;
use std::sync::{Arc, Weak};

/// A rank's staging memory on a GPU. It is large, since each window costs processes that share a GPU a context switch.
pub const GPU_STAGING_BYTES: usize = 96 << 20;
/// Smaller windows stay in cache, but this one already takes far longer than the barrier after it.
const SMALLEST_HOST_BUFFER: usize = 192 << 10;

/// Below this much to stage, waking the threads costs more than pipelines gain.
const PIPELINED_BYTES: usize = 2 << 20;
/// Beyond this many, pipelines take larger windows, since each window is prepared and kept.
const MOST_WINDOWS: usize = 4096;

pub enum Work {
    /// The moves of an inline call, for even and for odd rounds.
    Inline([Vec<Job>; 2]),
    Scheduled(Scheduled),
}

pub struct Scheduled {
    pub schedule: Arc<Schedule>,
    /// Between nodes, if UCX is given GPU memory.
    pub gpu_resources: Option<GpuResources>,
    pub launches: Vec<gpu::Prepared>,
    pub staging: Vec<Arc<Allocation>>,
    /// A mapping goes when its process frees the memory, and the call must then be prepared anew.
    pub imports: Vec<Weak<Retired<Imported>>>,
}

pub type Planned = Vec<(Job, Option<Arc<Plan>>)>;

impl MultiProcess {
    /// Also returns the mappings that the work needs.
    pub(super) fn prepare(
        &mut self,
        call: &Call,
        request: &Request,
        caller: &mut dyn Caller,
    ) -> Result<(Work, Vec<Import>)> {
        let (jobs, members) = (call.jobs(request)?, self.group.members.clone());
        if call.is_inline {
            for job in &jobs {
                let note = "; it is small enough to travel with the processes' agreement";
                let (planner, asked) = (&mut self.setup.planner, request.algorithm.as_ref());
                let chosen = planner.choose(job.collective, asked, job.reduction, job.part_bytes())?;
                planner.log_choice(request.kind, job, asked, &chosen, note)?;
            }
            let payload = |parity: usize, rank: usize| self.group.payload(rank / members.each, parity);
            return Ok((
                Work::Inline(
                    [0, 1].map(|parity| offer::from_payloads(&jobs, &self.ranks, |rank| payload(parity, rank))),
                ),
                vec![],
            ));
        }
        let planned = jobs.iter().map(|job| self.plan(job, &jobs, request, caller)).collect::<Result<Planned>>()?;
        let (on_gpus, mut schedule) = match self.setup.route {
            Route::Nodes { gpu_direct } => {
                (gpu_direct && call.all_wait, self.schedule_across(&planned, gpu_direct && call.all_wait))
            }
            route => (matches!(route, Route::CudaIpc { .. }), self.schedule(&planned)),
        };
        let outcome = self.translate(&mut schedule, on_gpus, caller).and_then(|(staging, imports)| {
            let (mut gpu_resources, mut launches) = (None, vec![]);
            match self.setup.route {
                Route::Nodes { .. } if on_gpus => gpu_resources = self.load_gpu_resources(&schedule, caller)?,
                Route::Nodes { .. } => {}
                _ => launches = self.prepare_launches(&schedule, caller)?,
            }
            let weak = imports.iter().map(Arc::downgrade).collect();
            let work = Scheduled { schedule: schedule.into(), gpu_resources, launches, staging, imports: weak };
            // A process that has failed above refuses this round, so all go ahead or none does.
            self.group.gather(request.kind.name(), &(), caller).map(|_| (Work::Scheduled(work), imports))
        });
        if let (Err(_), Some(gpus)) = (&outcome, &mut self.setup.gpus) {
            gpus.engine.forget_programs();
        }
        outcome
    }

    fn plan(
        &mut self,
        job: &Job,
        all: &[Job],
        request: &Request,
        caller: &mut dyn Caller,
    ) -> Result<(Job, Option<Arc<Plan>>)> {
        let (planner, asked) = (&mut self.setup.planner, request.algorithm.as_ref());
        let mut method = planner.choose(job.collective, asked, job.reduction, job.part_bytes())?;
        let is_across = planner.selector.cluster().is_some();
        if let (None, Method::BuiltIn(own), true) = (asked, &mut method, planner.weighs_costs() && !is_across) {
            // The cost model reads the GPUs that its own process can see.
            *own = self.group.gather("an algorithm", &*own, caller)?[0];
        }
        let is_foreign = job.transfers().flat_map(|transfer| transfer.places).any(|place| place.home.is_none());
        let note = if is_foreign && !is_across {
            "; tensors other than Buffers are staged, since peers cannot map them"
        } else {
            ""
        };
        planner.log_choice(request.kind, job, asked, &method, note)?;
        let plan = planner.plan(job.collective, method, Reach::All, planner.partials(asked, job, all), caller)?;
        plan.iter()
            .filter(|_| self.setup.route == Route::SharedMemory)
            .try_for_each(|plan| on_host::check_fits(plan))?;
        Ok((if is_across { job.in_plan_order() } else { job.clone() }, plan))
    }

    fn schedule(&self, planned: &Planned) -> Schedule {
        let (members, selector, route) = (&self.group.members, &self.setup.planner.selector, self.setup.route);
        let on_gpus = matches!(route, Route::CudaIpc { .. });
        let has_gpus = members.has_gpus.load(std::sync::atomic::Ordering::Relaxed);
        let division = match (route, planned.iter().any(|(_, plan)| plan.is_some())) {
            (Route::SharedMemory | Route::Staged, false) => Division::Slices,
            (Route::Staged, true) => Division::First,
            (Route::CudaIpc { .. }, _) if selector.units() == 1 => Division::First,
            _ => Division::Shared,
        };
        let is_near = |rank: usize| selector.devices()[rank] == selector.devices()[rank / members.each * members.each];
        let buffer_bytes = |whole: usize| match on_gpus {
            true if whole <= GPU_STAGING_BYTES => whole,
            true => GPU_STAGING_BYTES / BUFFERS,
            false if has_gpus => STAGING_BYTES / BUFFERS,
            false => (whole / 8).clamp(SMALLEST_HOST_BUFFER, STAGING_BYTES / BUFFERS),
        };
        let most = self.settings.tile_bytes.map_or(usize::MAX, |tile| tile.saturating_mul(16));
        let pipelines = |whole: usize| {
            // Tiny windows stand in for a long call.
            let (count, least) = if most < SMALLEST_HOST_BUFFER { (2, 4 * most) } else { (1, PIPELINED_BYTES) };
            let count = self.setup.threads.clamp(count, PIPELINES);
            let wanted = SMALLEST_HOST_BUFFER.max(members.count() * (16 << 10)).max(whole / MOST_WINDOWS);
            let room = wanted.min(most).min(STAGING_BYTES / (BUFFERS * count) / 4096 * 4096);
            (route == Route::SharedMemory && division == Division::Slices && count > 1 && whole >= least)
                .then_some((room, count))
        };
        let (me, processes, each, maps_buffers) = (members.me, members.count(), members.each, route != Route::Staged);
        Schedule::new(
            planned,
            &Terms {
                me,
                processes,
                each,
                division,
                maps_buffers,
                is_near: &is_near,
                stays: &|_| false,
                fuses_below: 0,
                stages_by_rank: on_gpus,
                refills_slots: !has_gpus,
                buffer_bytes: &|whole| buffer_bytes(whole).min(most),
                pipelines: &pipelines,
            },
        )
    }

    /// Replaces the schedule's places by their addresses in this process. Returns the staging memory and the mappings
    /// that those lie in.
    fn translate(
        &mut self,
        schedule: &mut Schedule,
        on_gpus: bool,
        caller: &mut dyn Caller,
    ) -> Result<(Vec<Arc<Allocation>>, Vec<Import>)> {
        let (members, route) = (self.group.members.clone(), self.setup.route);
        let staging = if on_gpus && schedule.stages() { self.share_staging(schedule, caller)? } else { vec![] };
        let own_staging = self.staging.iter().flatten().filter(|_| !staging.is_empty()).cloned().collect();
        let mut imports = FxHashMap::default();
        for job in schedule.jobs_mut(!matches!(route, Route::CudaIpc { launches: false, .. })) {
            let lengths: Vec<usize> = job.transfers().map(|transfer| transfer.bytes).collect();
            let width = job.shape.width();
            for (index, place) in job.places_mut().iter_mut().enumerate() {
                let process = place.rank / members.each;
                if let (Some(STAGING), Some(&Some((home, start)))) = (place.home, staging.get(place.rank)) {
                    (place.home, place.address) = (Some(home), start + place.address);
                }
                place.address = match place.home {
                    _ if !members.is_near(process) => 0,
                    Some(STAGING) => {
                        let share = place.rank % members.each * staging_share(members.each);
                        members.segment(process).staging.0.address() + share as u64 + place.address
                    }
                    Some(home) if process != members.me && home.id == Home::ARENA => {
                        members.peer(process).view(home.offset_of(place.address), lengths[index / width])?
                    }
                    Some(home) if process != members.me => {
                        let import: &Import = match imports.entry((process, home.id)) {
                            std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
                            new => new.or_insert(members.import(process, home.id, &self.setup.distinct, caller)?),
                        };
                        import.address() + home.offset_of(place.address)
                    }
                    _ => own_address(place.address),
                };
            }
        }
        if let (Route::Staged, Some(gpus)) = (route, &self.setup.gpus) {
            // The kernels work in the control segments' staging memory. The copies keep the host's addresses for it.
            let context = gpus.own_stream().context;
            for (job, _) in schedule.windows.iter_mut().flat_map(|window| &mut window.work) {
                for place in job.places_mut().iter_mut().filter(|place| place.home == Some(STAGING)) {
                    place.address = context.address_of(place.address)?;
                }
            }
        }
        Ok((own_staging, imports.into_values().collect()))
    }

    /// Grows each local rank's staging memory to what the call needs. Returns where every rank's is.
    fn share_staging(&mut self, schedule: &Schedule, caller: &mut dyn Caller) -> Result<Vec<Option<(Home, u64)>>> {
        let needs = &schedule.staging_bytes[self.ranks.first..];
        for ((memory, &bytes), &device) in self.staging.iter_mut().zip(needs).zip(&self.ranks.devices) {
            if memory.as_ref().map_or(0, |memory| memory.bytes()) < bytes {
                *memory = Some(memory::allocate(
                    device,
                    bytes.next_power_of_two().min(GPU_STAGING_BYTES).max(bytes),
                    caller,
                )?);
            }
        }

        let own: Vec<_> = self
            .staging
            .iter()
            .map(|memory| memory.as_ref().and_then(|memory| Some((memory.home()?, memory.address()))))
            .collect();
        Ok(self.group.gather("staging memory", &own, caller)?.concat())
    }

    fn prepare_launches(&mut self, schedule: &Schedule, caller: &mut dyn Caller) -> Result<Vec<gpu::Prepared>> {
        let (Some(gpus), mut all) = (&mut self.setup.gpus, vec![]) else { return Ok(vec![]) };
        let (mut others, mut alone, launches);
        let peers: &mut dyn Peers = match self.setup.route {
            Route::CudaIpc { launches: own, .. } if self.setup.planner.selector.units() > 1 => {
                launches = own;
                others =
                    Others { group: &mut self.group, lasting: &gpus.lasting, devices: &self.setup.distinct, launches };
                &mut others
            }
            route => {
                (alone, launches) = (gpu::Alone, !matches!(route, Route::CudaIpc { launches: false, .. }));
                &mut alone
            }
        };
        for window in &schedule.windows {
            let mut prepared = gpu::Prepared::default();
            for (job, plan) in &window.work {
                gpus.engine.prepare(&mut prepared, job, plan.as_ref(), true, peers, caller)?;
            }
            all.extend(launches.then_some(prepared));
        }
        Ok(all)
    }
}

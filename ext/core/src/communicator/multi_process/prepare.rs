//! Makes a call that all have agreed on ready to run. All processes do so together, or none does.

use super::addresses::Addresses;
use super::gpu_lock::Need;
use super::offer::Call;
use super::on_threads::GpuResources;
use super::program::{self, Barrier, Barriers, Lanes, Program};
use super::schedule::{BUFFERS, Division, Schedule, Terms};
use super::setup::{Others, Route};
use super::{MultiProcess, on_threads};
use crate::communicator::Method;
use crate::communicator::planner::Reach;
use crate::communicator::request::Request;
use crate::control::segment::{PIPELINES, STAGING_BYTES};
use crate::exec::gpu::{self, Peers};
use crate::exec::host;
use crate::memory::Allocation;
use crate::transport::Import;
use ignis_error::Result;
use ignis_plan::job::Job;
use ignis_plan::{Collective, Plan};
use ignis_sys::Caller;
use ignis_sys::gpu::{Imported, Retired};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

/// A rank's staging memory on a GPU. It is large, since each window costs processes that share a GPU a context switch.
pub const GPU_STAGING_BYTES: usize = 96 << 20;
/// Smaller windows stay in cache, but this one already takes far longer than the barrier after it.
const SMALLEST_HOST_BUFFER: usize = 192 << 10;
/// In a broadcast the others are idle until the root has written its first window.
const SMALLEST_BROADCAST_BUFFER: usize = 16 << 10;

/// Below this much to stage, waking the threads costs more than pipelines gain.
const PIPELINED_BYTES: usize = 2 << 20;
/// Beyond this many, pipelines take larger windows, since each window is prepared and kept.
const MOST_WINDOWS: usize = 4096;

/// A call that all processes have prepared.
pub struct Agreed {
    /// The round in which they did, which stands for the call in later rounds.
    pub call_id: u64,
    pub work: Work,
    pub addresses: Addresses,
}

pub enum Work {
    /// The moves from the payloads to this process's tensors.
    Inline(Vec<Job>),
    Scheduled(Scheduled),
}

pub struct Scheduled {
    pub program: Arc<Program>,
    pub gpu_lock: Need,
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
    ) -> Result<(Agreed, Vec<Import>)> {
        let (jobs, members) = (call.jobs(request)?, self.group.members.clone());
        let call_id = self.group.round();
        if call.is_inline {
            for job in &jobs {
                let note = "; it is small enough to travel with the processes' agreement";
                let (planner, asked) = (&mut self.setup.planner, request.algorithm.as_ref());
                let chosen = planner.choose(job.collective, asked, job.reduction, job.part_bytes())?;
                planner.log_choice(request.kind, job, asked, &chosen, note)?;
            }
            let work = Work::Inline(call.inline_moves(&jobs, &self.ranks));
            return Ok((Agreed { call_id, work, addresses: Addresses::new(call, members.me, request) }, vec![]));
        }
        let planned =
            jobs.iter().map(|job| self.plan(call, job, &jobs, request, caller)).collect::<Result<Planned>>()?;
        let (on_gpus, schedule) = match self.setup.route {
            Route::Nodes { gpu_direct } => {
                (gpu_direct && call.all_wait, self.schedule_across(call, &planned, gpu_direct && call.all_wait))
            }
            route => (matches!(route, Route::CudaIpc { .. }), self.schedule(call, &planned)),
        };
        let outcome = self.map_schedule(call, request, &schedule, on_gpus, caller).and_then(|(addresses, imports)| {
            let staging =
                if on_gpus && schedule.stages() { self.staging.iter().flatten().cloned().collect() } else { vec![] };
            let (mut gpu_resources, mut launches) = (None, vec![]);
            match self.setup.route {
                Route::Nodes { .. } if on_gpus => gpu_resources = self.load_gpu_resources(&schedule, caller)?,
                Route::Nodes { .. } => {}
                _ => launches = self.prepare_launches(&schedule, &addresses, caller)?,
            }
            let weak = imports.iter().map(Arc::downgrade).collect();
            let gpu_lock = self.need_of_gpu_lock(&schedule, on_gpus);
            let program = match self.setup.route {
                Route::Nodes { .. } => self.program_across(schedule, on_gpus),
                _ => self.program(schedule),
            };
            let work = Scheduled { program: program.into(), gpu_lock, gpu_resources, launches, staging, imports: weak };
            // A process that has failed above refuses this round, so all go ahead or none does.
            self.group.gather(request.kind.name(), &(), caller)?;
            Ok((Agreed { call_id, work: Work::Scheduled(work), addresses }, imports))
        });
        if let (Err(_), Some(gpus)) = (&outcome, &mut self.setup.gpus) {
            gpus.engine.forget_programs();
        }
        outcome
    }

    fn plan(
        &mut self,
        call: &Call,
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
        let is_foreign = job.transfers().flat_map(|transfer| transfer.places).any(|place| !call.is_mappable(place));
        let note = if is_foreign && !is_across {
            "; tensors other than Buffers are staged, since peers cannot map them"
        } else {
            ""
        };
        planner.log_choice(request.kind, job, asked, &method, note)?;
        let plan = planner.plan(job, method, Reach::All, planner.partials(asked, job, all), caller)?;
        plan.iter()
            .filter(|_| self.setup.route == Route::SharedMemory)
            .try_for_each(|plan| on_threads::check_fits(plan))?;
        Ok((if is_across { job.in_plan_order() } else { job.clone() }, plan))
    }

    fn schedule(&self, call: &Call, planned: &Planned) -> Schedule {
        let (members, selector, route) = (&self.group.members, &self.setup.planner.selector, self.setup.route);
        let on_gpus = matches!(route, Route::CudaIpc { .. });
        let has_gpus = members.has_gpus.load(Relaxed);
        let division = match (route, planned.iter().any(|(_, plan)| plan.is_some())) {
            (Route::SharedMemory | Route::Staged, false) => Division::Slices,
            (Route::Staged, true) => Division::First,
            (Route::CudaIpc { .. }, _) if selector.units() == 1 => Division::First,
            _ => Division::Shared,
        };
        let is_near = |rank: usize| selector.devices()[rank] == selector.devices()[rank / members.each * members.each];
        let root = root_of_staged_broadcast(call, planned).filter(|_| route == Route::SharedMemory);
        let buffer_bytes = |whole: usize| match on_gpus {
            true if whole <= GPU_STAGING_BYTES => whole,
            true => GPU_STAGING_BYTES / BUFFERS,
            false if has_gpus => STAGING_BYTES / BUFFERS,
            false if root.is_some() => (whole / 16).clamp(SMALLEST_BROADCAST_BUFFER, STAGING_BYTES / BUFFERS),
            false => (whole / 8).clamp(SMALLEST_HOST_BUFFER, STAGING_BYTES / BUFFERS),
        };
        let most = self.settings.tile_bytes.map_or(usize::MAX, |tile| tile.saturating_mul(16));
        let pipelines = |whole: usize| {
            // Tiny windows stand in for a long call.
            let (count, least) = if most < SMALLEST_HOST_BUFFER { (2, 4 * most) } else { (1, PIPELINED_BYTES) };
            let count = self.setup.resources.threads.clamp(count, PIPELINES);
            let wanted = SMALLEST_HOST_BUFFER.max(members.count() * (16 << 10)).max(whole / MOST_WINDOWS);
            let room = wanted.min(most).min(STAGING_BYTES / (BUFFERS * count) / 4096 * 4096);
            (route == Route::SharedMemory && division == Division::Slices && count > 1 && whole >= least)
                .then_some((room, count))
        };
        Schedule::new(
            planned,
            &Terms {
                me: members.me,
                processes: members.count(),
                each: members.each,
                division,
                is_mapped: &|place| route != Route::Staged && call.is_mappable(place),
                is_near: &is_near,
                stays: &|_| false,
                fuses_below: 0,
                stages_by_rank: on_gpus,
                refills_slots: !has_gpus,
                sole_worker: root,
                buffer_bytes: &|whole| buffer_bytes(whole).min(most),
                pipelines: &pipelines,
            },
        )
    }

    fn need_of_gpu_lock(&self, schedule: &Schedule, on_gpus: bool) -> Need {
        match self.setup.route {
            Route::CudaIpc { .. } if self.setup.planner.selector.units() > 1 || schedule.stages() => Need::Always,
            Route::CudaIpc { .. } => Need::IfUnsettled,
            _ if self.group.members.has_gpus.load(Relaxed) && !on_gpus => Need::Always,
            _ => Need::Never,
        }
    }

    fn program(&self, schedule: Schedule) -> Program {
        let (members, route) = (&self.group.members, self.setup.route);
        // One job follows another with no barrier, so a chunk of scratch must stay where its channels guard it.
        let tile_bytes =
            schedule.windows.iter().flat_map(|window| &window.work).filter_map(|(job, plan)| {
                Some(host::plan_tile_bytes(plan.as_ref()?, job, &self.settings, members.each))
            });
        let lanes = match route {
            Route::SharedMemory => Lanes::OnNode { tile_bytes: tile_bytes.max().unwrap_or(0) },
            _ => Lanes::All,
        };
        let work = match route {
            _ if self.setup.gpus.is_none() => program::Work::Steps(&move |_, _| lanes),
            Route::CudaIpc { launches: false, .. } => program::Work::Nothing,
            _ => program::Work::Launches,
        };
        let barriers = match route {
            Route::CudaIpc { has_kernel_barriers: true, .. } => {
                Barriers { first: None, middle: Barrier::InKernels, last: None }
            }
            _ => Barriers {
                first: Some(if schedule.stages_in { Barrier::Always } else { Barrier::IfUnsettled }),
                middle: Barrier::Always,
                // A stream may still be reading a peer's staging memory when that peer starts its next call.
                last: (route == Route::Staged && members.has_gpus.load(Relaxed)).then_some(Barrier::Always),
            },
        };
        Program::new(schedule, &work, &barriers)
    }

    fn prepare_launches(
        &mut self,
        schedule: &Schedule,
        addresses: &Addresses,
        caller: &mut dyn Caller,
    ) -> Result<Vec<gpu::Prepared>> {
        let (Some(gpus), mut all) = (&mut self.setup.gpus, vec![]) else { return Ok(vec![]) };
        let mut staging = addresses.staging.clone();
        if self.setup.route == Route::Staged {
            // The kernels work in the control segments, which a GPU may have at other addresses than the host.
            for address in staging.iter_mut().filter(|address| **address != 0) {
                *address = gpus.own_stream().context.address_of(*address)?;
            }
        }
        // SAFETY: a launch is run only in a call on these very tensors, since their addresses are in its key.
        let bindings = unsafe { addresses.with_staging(&staging) };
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
                gpus.engine.prepare(&mut prepared, (job, bindings), plan.as_ref(), true, peers, caller)?;
            }
            all.extend(launches.then_some(prepared));
        }
        Ok(all)
    }
}

/// If no tensor of a direct broadcast can be mapped, it is fastest for the root to stage each window once, for all to read.
fn root_of_staged_broadcast(call: &Call, planned: &Planned) -> Option<usize> {
    let [(job, None)] = &planned[..] else { return None };
    let Collective::Broadcast { root } = job.collective else { return None };
    job.transfers().flat_map(|transfer| transfer.places).all(|place| !call.is_mappable(place)).then_some(root)
}

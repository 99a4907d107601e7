//! Makes a call that all have agreed on ready to run. All processes do so together, or none does.

use super::addresses::Addresses;
use super::call::Call;
use super::on_threads::GpuResources;
use super::program::Program;
use super::schedule::Schedule;
use super::setup::{Others, Route};
use super::{MultiProcess, on_threads};
use crate::communicator::Method;
use crate::communicator::planner::Reach;
use crate::communicator::request::Request;
use crate::exec::gpu::{self, Peers};
use crate::memory::Allocation;
use crate::transport::Import;
use ignis_error::Result;
use ignis_plan::Plan;
use ignis_plan::job::Job;
use ignis_sys::Caller;
use ignis_sys::gpu::{Imported, Retired};
use std::sync::{Arc, Weak};

/// A rank's staging memory on a GPU. It is large, since each window costs processes that share a GPU a context switch.
pub const GPU_STAGING_BYTES: usize = 96 << 20;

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
            route => (matches!(route, Route::CudaIpc { .. }), self.schedule_on_node(call, &planned)),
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
            let program = match self.setup.route {
                Route::Nodes { .. } => self.program_across(schedule, on_gpus),
                _ => self.program_on_node(schedule),
            };
            let work = Scheduled { program: program.into(), gpu_resources, launches, staging, imports: weak };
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

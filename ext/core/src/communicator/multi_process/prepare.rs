//! Makes a call that all have agreed on ready to run. All processes do so together, or none does.

use super::MultiProcess;
use super::across::GpuResources;
use super::addresses::Addresses;
use super::call::Call;
use super::program::Program;
use super::setup::Others;
use crate::communicator::Method;
use crate::communicator::planner::Reach;
use crate::communicator::request::Request;
use crate::exec::gpu::slots::SlotLaunches;
use crate::exec::gpu::{self, Peers};
use crate::ipc::Import;
use crate::memory::Allocation;
use crate::transport::shared_memory;
use ignis_error::Result;
use ignis_plan::Plan;
use ignis_plan::job::{Job, Memory};
use ignis_plan::staging::{Planned, Schedule};
use ignis_sys::Caller;
use ignis_sys::gpu::{Imported, Retired};
use std::ops::Range;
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
    Slots(SlotLaunches),
}

impl Work {
    /// Roughly the memory that it takes, if that can be much.
    pub fn footprint(&self) -> usize {
        match self {
            Self::Inline(_) => 0,
            Self::Scheduled(work) => work.program.footprint() + work.launches.len() * size_of::<gpu::Prepared>(),
            Self::Slots(launches) => launches.footprint(),
        }
    }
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
                let (planner, asked) = (&mut self.setup.planner, Method::without_switch(request.algorithm.as_ref()));
                let chosen = planner.choose(job.collective, asked, job.reduction, job.part_bytes())?;
                planner.log_choice(request.kind, job, asked, &chosen, note)?;
            }
            let work = Work::Inline(self.proved_inline_moves(call, &jobs)?);
            return Ok((Agreed { call_id, work, addresses: Addresses::new(call, members.me, request) }, vec![]));
        }
        if call.takes_slots {
            let work = Work::Slots(self.prepare_slots((call, &jobs), request, caller)?);
            return Ok((Agreed { call_id, work, addresses: Addresses::default() }, vec![]));
        }
        let plans = jobs.iter().map(|job| self.plan(call, job, &jobs, request, caller)).collect::<Result<Vec<_>>>()?;
        let jobs = jobs.into_iter().map(|job| if members.network().is_some() { job.in_plan_order() } else { job });
        let planned = Vec::from_iter(jobs.zip(plans));
        let outcome = self.schedule(call, request, planned, caller).and_then(|(work, addresses, imports)| {
            // A process that has failed above refuses this round, so all go ahead or none does.
            self.group.gather(request.kind.name(), &(), caller)?;
            Ok((Agreed { call_id, work: Work::Scheduled(work), addresses }, imports))
        });
        if let (Err(_), Some(gpus)) = (&outcome, &mut self.setup.gpus) {
            gpus.engine.forget_programs();
        }
        outcome
    }

    fn schedule(
        &mut self,
        call: &Call,
        request: &Request,
        planned: Vec<Planned>,
        caller: &mut dyn Caller,
    ) -> Result<(Scheduled, Addresses, Vec<Import>)> {
        let is_across = self.group.members.network().is_some();
        let route = self.route_across(call, &planned, caller)?;
        let schedule = match is_across {
            true => self.schedule_across(call, &planned, route, caller)?,
            false => self.schedule_on_node(call, &planned, caller)?,
        };
        // In a large world the jobs may take tens of megabytes, and the rounds below wait for every process.
        drop(planned);
        let (addresses, imports) = self.map_schedule(call, request, &schedule, caller)?;
        let staging =
            if schedule.uses(Memory::Gpu) { self.staging.iter().flatten().cloned().collect() } else { vec![] };
        let gpu_resources = self.load_gpu_resources(&schedule, route, caller)?;
        let (launches, program) = match is_across {
            true => (vec![], self.program_across(schedule, route)),
            false => (self.prepare_launches(&schedule, &addresses, caller)?, self.program_on_node(schedule)),
        };
        let weak = imports.iter().map(Arc::downgrade).collect();
        Ok((Scheduled { program: program.into(), gpu_resources, launches, staging, imports: weak }, addresses, imports))
    }

    fn plan(
        &mut self,
        call: &Call,
        job: &Job,
        all: &[Job],
        request: &Request,
        caller: &mut dyn Caller,
    ) -> Result<Option<Arc<Plan>>> {
        let share = self.stepped_ranks();
        let (planner, asked) = (&mut self.setup.planner, Method::without_switch(request.algorithm.as_ref()));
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
        let plan = planner.plan(job, method, (Reach::All, share), planner.partials(asked, job, all), caller)?;
        if let Some(plan) = &plan
            && self.setup.links.share_host_memory
        {
            shared_memory::check_fits(plan)?;
        }
        Ok(plan)
    }

    /// The ranks whose lanes this process steps through. Where the processes of a node cannot work together, the first has all.
    fn stepped_ranks(&self) -> Range<usize> {
        let members = &self.group.members;
        let runs_all = members.me == 0 && members.network().is_none() && !self.setup.links.share_host_memory;
        if runs_all { 0..self.ranks.size } else { members.own_ranks() }
    }

    fn prepare_launches(
        &mut self,
        schedule: &Schedule,
        addresses: &Addresses,
        caller: &mut dyn Caller,
    ) -> Result<Vec<gpu::Prepared>> {
        let (Some(gpus), mut all) = (&mut self.setup.gpus, vec![]) else { return Ok(vec![]) };
        let mut staging = addresses.staging.clone();
        // A GPU may have the control segments at other addresses than the host.
        for [on_host, _] in staging.iter_mut().filter(|[on_host, _]| *on_host != 0) {
            *on_host = gpus.own_stream().context.address_of(*on_host)?;
        }
        // SAFETY: a launch is run only in a call on these very tensors, since their addresses are in its key.
        let bindings = unsafe { addresses.with_staging(&staging) };
        let launches = self.setup.links.works();
        let peers: &mut dyn Peers = match self.setup.links.shared_launch {
            Some(_) if self.setup.planner.selector.units() > 1 => {
                &mut Others { group: &mut self.group, lasting: &gpus.lasting, devices: &self.setup.distinct, launches }
            }
            _ => &mut gpu::Alone,
        };
        for work in schedule.shares[0].work() {
            let mut prepared = gpu::Prepared::default();
            for (job, plan) in work {
                gpus.engine.prepare(&mut prepared, (job, bindings), plan.as_ref(), true, peers, caller)?;
            }
            all.extend(launches.then_some(prepared));
        }
        Ok(all)
    }
}

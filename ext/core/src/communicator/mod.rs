//! The communicator: checks a call, chooses how to run it, agrees on it, and hands it to an executor.

mod checks;
mod jobs;
mod mailbox;
mod planner;
mod recent;
mod request;

#[cfg(test)]
mod tests;

pub use planner::{Explanation, Planner};
pub use request::{Kind, Pair, Request, shard_range};

use crate::device::DeviceManager;
use crate::group::{Group, Signature};
use crate::plan::Algorithm;
use crate::settings::Settings;
use crate::topology::{Matrix, Selector};
use crate::{Caller, Device, Error, MAX_RANKS, Result, bail, gpu, host, transport};
use jobs::Jobs;
use mailbox::{Delivery, Mailbox};
use planner::Proved;
use recent::Recent;
use rustc_hash::FxHasher;
use smallvec::{SmallVec, smallvec};
use std::hash::Hasher;
use std::sync::Arc;
use std::time::Duration;

pub struct Options {
    /// One a rank: all GPUs, or all the host.
    pub devices: Vec<Device>,
    pub timeout: Duration,
    pub reproducible: bool,
    pub settings: Settings,
}

pub struct Communicator {
    settings: Settings,
    planner: Planner,
    group: Group,
    mailbox: Mailbox,
    recent: Recent<Box<Ready>>,
    /// `None` for host ranks.
    gpu: Option<gpu::Engine>,
    /// What left a call half done.
    failure: Option<Error>,
}

/// A call that has passed every check, and has what it needs.
struct Ready {
    signature: Signature,
    jobs: Jobs,
    plans: SmallVec<[Option<Proved>; 1]>,
    gpu: gpu::Prepared,
}

impl Communicator {
    pub fn new(Options { devices, timeout, reproducible, settings }: Options, caller: &mut dyn Caller) -> Result<Self> {
        let ids: Vec<usize> =
            devices.iter().filter_map(|device| if let Device::Gpu(id) = device { Some(*id) } else { None }).collect();
        if !(1..=MAX_RANKS).contains(&devices.len()) || ![0, devices.len()].contains(&ids.len()) {
            bail!(
                Argument,
                "A communicator takes 1 to {MAX_RANKS} local ranks, all on GPUs or all on the host, got {}",
                devices.len()
            );
        }
        let manager = DeviceManager::new(&ids);
        let discover = || transport::p2p::connect(&manager).and_then(|()| Matrix::discover(&manager));
        let selector = Selector::new(devices, caller.once(discover)?, settings.isolate);
        let gpu = (!ids.is_empty()).then(|| gpu::Engine::new(&selector, settings, timeout, caller)).transpose()?;
        Ok(Self {
            settings,
            planner: Planner::new(selector, reproducible),
            group: Group::default(),
            mailbox: Mailbox::default(),
            recent: Recent::new(),
            gpu,
            failure: None,
        })
    }

    pub fn planner(&mut self) -> &mut Planner {
        &mut self.planner
    }

    /// Where a call that has already returned reports a failure.
    pub fn status(&self) -> Option<&Arc<gpu::Status>> {
        self.gpu.as_ref().map(gpu::Engine::status)
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn run(&mut self, request: &Request, caller: &mut dyn Caller) -> Result<()> {
        self.check_usable()?;
        if self.mailbox.confirms(request) {
            return self.barrier(caller);
        }
        let mut delivery = Delivery::default();
        let found = self.find_or_prepare(request, &mut delivery, caller);
        self.group.agree(found.clone().map(|index| self.recent.get(index).signature))?;

        let ready = self.recent.get(found?);
        let outcome = match &mut self.gpu {
            Some(engine) => engine.run(&mut ready.gpu, &delivery.held, &request.order, caller),
            None => ready.jobs.iter().zip(&ready.plans).try_for_each(|(job, plan)| match plan {
                Some(proved) => host::run_plan(&proved.plan, job, &self.settings, caller),
                None => host::run_direct(job, caller),
            }),
        };
        self.note(outcome)?;
        self.mailbox.record(request, delivery);
        Ok(())
    }

    /// Returns the call's index among the recent ones.
    fn find_or_prepare(
        &mut self,
        request: &Request,
        delivery: &mut Delivery,
        caller: &mut dyn Caller,
    ) -> Result<usize> {
        let (selector, spans) = (&self.planner.selector, request.inputs.iter().chain(request.outputs));
        let reachable = self.gpu.as_ref().map_or(Ok(true), |engine| engine.peers_reach(spans, selector))?;
        if let Some(index) = self.recent.find(request, reachable) {
            return Ok(index);
        }
        let devices = selector.devices();
        let (inputs, outputs) = checks::identify(request, devices)?;
        let jobs = if let Kind::Exchange { .. } = request.kind {
            let job;
            (job, *delivery) = self.mailbox.match_up(request, devices, (&inputs, &outputs), caller)?;
            smallvec![job]
        } else {
            jobs::build(request, devices.len(), &inputs, &outputs)?
        };
        let signature = Signature { root: request.kind.root(), ..Signature::of(request.kind.name()) };
        let mut ready = Box::new(Ready { signature, jobs, plans: SmallVec::new(), gpu: gpu::Prepared::default() });
        self.prepare(&mut ready, request.algorithm, reachable, caller)?;
        Ok(self.recent.add(request, reachable, ready))
    }

    fn prepare(
        &mut self,
        ready: &mut Ready,
        asked: Option<Algorithm>,
        reachable: bool,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let (signature, mut sizes) = (&mut ready.signature, FxHasher::default());
        for job in &ready.jobs {
            let (bytes, idle) = (job.bytes(), job.is_idle());
            signature.algorithm =
                self.planner.choose(job.collective, asked, job.reduction, bytes / job.collective.parts(job.ranks))?;
            let plan =
                if idle { None } else { self.planner.plan(job.collective, signature.algorithm, reachable, caller)? };
            if let (Some(engine), false) = (&mut self.gpu, idle) {
                let mapped = self.planner.all_mapped && reachable;
                engine.prepare(&mut ready.gpu, job, plan.as_ref().map(|proved| &proved.plan), mapped, caller)?;
            }
            job.transfers().for_each(|transfer| sizes.write_usize(transfer.bytes));
            sizes.write_usize(job.reduction.map_or(0, |reduction| reduction.dtype as usize));
            signature.reduction = signature.reduction.or(job.reduction);
            signature.bytes += bytes;
            signature.plan = signature.plan.rotate_left(1) ^ plan.as_ref().map_or(0, |proved| proved.hash);
            ready.plans.push(plan);
        }
        signature.sizes = sizes.finish();
        Ok(())
    }

    /// Returns once every rank has arrived and the GPUs are idle.
    pub fn barrier(&mut self, caller: &mut dyn Caller) -> Result<()> {
        self.check_usable()?;
        self.group.agree(Ok(Signature::of("barrier")))?;
        let outcome = self.gpu.as_mut().map_or(Ok(()), |engine| engine.barrier(caller));
        self.note(outcome)
    }

    /// Lets the calls that are still queued end, unless the communicator has failed.
    pub fn finish(&mut self, caller: &mut dyn Caller) -> Result<()> {
        match &mut self.gpu {
            Some(engine) if self.failure.is_none() => engine.finish(caller),
            _ => Ok(()),
        }
    }

    fn check_usable(&mut self) -> Result<()> {
        if let Some(failure) = &self.failure {
            bail!(
                Communicator,
                "An earlier call did not finish, so this communicator is unusable. Call destroy!, or initialize! to start afresh. The cause: {failure}"
            );
        }
        let outcome = self.status().map_or(Ok(()), |status| status.check());
        self.note(outcome)
    }

    /// A failure after the agreement may have come in the middle of the writes.
    fn note(&mut self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|error| self.failure = Some(error.clone()))
    }
}

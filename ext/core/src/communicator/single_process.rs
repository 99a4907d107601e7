//! A communicator whose ranks are all in this process.

use super::cache::{CallCache, Slot};
use super::delivery::{Delivery, LocalQueue};
use super::jobs::{self, Jobs};
use super::planner::{Planner, Reach};
use super::request::{Kind, Ranks, Request};
use super::results::{self, Made};
use super::self_test::{Bounded, Candidate, Route, Routes, Started};
use super::{Method, Options, checks, multicast, ranks_of};
use crate::control::Group;
use crate::exec::{Bindings, gpu, host};
use crate::memory::{Allocation, Device};
use crate::observe::Log;
use crate::peer_access;
use crate::settings::{Isolate, Settings};
use crate::topology::{Matrix, Selector};
use crate::transport;
use ignis_error::{Error, Result, bail};
use ignis_plan::job::Job;
use ignis_plan::{Plan, is_large};
use ignis_sys::Caller;
use ignis_sys::gpu::{Capture, DeviceManager, Relaxed};
use smallvec::{SmallVec, smallvec};
use std::sync::Arc;
use std::time::Duration;

pub struct SingleProcess {
    ranks: Ranks,
    settings: Settings,
    pub planner: Planner,
    pub queue: LocalQueue,
    cache: CallCache<Box<Ready>>,
    /// `None` for host ranks.
    gpu: Option<gpu::Engine>,
    /// What left a call half done.
    pub failure: Option<Error>,
}

/// A call that has passed every check, and has what it needs.
struct Ready {
    jobs: Jobs,
    plans: SmallVec<[Option<Arc<Plan>>; 1]>,
    gpu: gpu::Prepared,
}

impl Ready {
    fn run_on_host(&self, bindings: Bindings, settings: &Settings, caller: &mut dyn Caller) -> Result<()> {
        self.jobs.iter().zip(&self.plans).try_for_each(|(job, plan)| match plan {
            Some(plan) => host::run_plan(plan, job, bindings, settings, caller),
            None => host::run_direct(job, bindings, caller),
        })
    }
}

/// In the order in which a job numbers its tensors.
#[inline(always)]
fn addresses_of(request: &Request, delivery: &Delivery) -> SmallVec<[u64; 16]> {
    let mut addresses = SmallVec::new();
    for spans in [request.inputs, request.outputs] {
        spans.iter().for_each(|span| addresses.push(span.address()));
    }
    delivery.held.iter().for_each(|memory| addresses.push(memory.address()));
    addresses
}

impl Candidate for SingleProcess {
    fn connect(_: Option<Group>, options: &Options, caller: &mut dyn Caller) -> Started<Self> {
        Self::new(options, ranks_of(None, options), caller).map_err(|error| (error, None))
    }

    fn group(&mut self) -> Option<&mut Group> {
        None
    }

    fn selector(&self) -> &Selector {
        &self.planner.selector
    }

    fn routes(&self) -> Routes {
        Routes { runs_plans: self.planner.weighs_costs(), ..Routes::default() }
    }

    fn all_reduce(&mut self, request: &Request, _: Route, caller: &mut Bounded) -> Result<()> {
        let log = std::mem::take(&mut self.planner.log);
        let outcome = self.run(request, caller);
        self.planner.log = log;
        caller.note_launch();
        outcome.and_then(|_| self.finish(caller))
    }

    fn forget_calls(&mut self) {
        self.cache = CallCache::new();
    }

    fn abandon(self, _: &Error, _: &mut dyn Caller) -> Option<Group> {
        self.status().into_iter().for_each(|status| status.abort());
        None
    }
}

impl SingleProcess {
    pub fn new(options: &Options, ranks: Ranks, caller: &mut dyn Caller) -> Result<Self> {
        let (&Options { ref devices, timeout, reproducible, settings, .. }, gpus) = (options, &options.gpus());
        checks::check_gpu_ranks(devices, &[Vec::from_iter(0..devices.len())])?;
        let advertised = caller.once(|| Matrix::discover(&DeviceManager::new(gpus), !settings.no_peer_access))?;
        let matrix = advertised.connected(|one, other| match peer_access::connect(one, other, timeout, caller) {
            Err(Error::Timeout { message, .. }) => {
                let ranks = (0..gpus.len()).filter(|&rank| [one, other].contains(&gpus[rank])).collect();
                Err(Error::Timeout { message, ranks })
            }
            outcome => outcome,
        })?;
        // Proxied links between all pairs of a large world would take gigabytes.
        let isolate = if is_large(devices.len()) { Isolate::Off } else { settings.isolate };
        let selector = Selector::new(devices.clone(), matrix, isolate, transport::connect);
        let layout = gpu::Layout {
            unit_of: selector.unit_of(),
            first_rank: 0,
            gpus,
            all_mapped: selector.all_mapped(),
            neighbours: 1,
        };
        let gpu = (!gpus.is_empty())
            .then(|| gpu::Engine::new(&layout, settings, timeout, &mut gpu::Alone, caller))
            .transpose()?;
        let mut planner = Planner::new(selector, reproducible, options.tuning.as_deref(), Log::new(settings.log, 0));
        planner.no_multicast = multicast::obstacle(&planner.selector, options, options.have_multicast());
        planner.log_start(1, None);
        Ok(Self { ranks, settings, planner, queue: LocalQueue::new(), cache: CallCache::new(), gpu, failure: None })
    }

    pub fn status(&self) -> Option<&Arc<gpu::Status>> {
        self.gpu.as_ref().map(gpu::Engine::status)
    }

    pub fn run(&mut self, request: &Request, caller: &mut dyn Caller) -> Result<Made> {
        self.check_usable()?;
        if let Some(capture) = request.order.capture {
            return self.record(request, capture, caller).map(|()| Made::default());
        }
        gpu::DefaultStreams::of(&request.order, &self.ranks.devices).around(|| self.run_now(request, caller))
    }

    fn run_now(&mut self, request: &Request, caller: &mut dyn Caller) -> Result<Made> {
        if !request.makes_outputs {
            return self.run_into(request, &[], caller).map(|()| Made::default());
        }
        let (inputs, _) = checks::identify(request, &self.ranks)?;
        let dtype = results::dtype(&inputs, request.dtype)?;
        let made = results::make(request.kind, dtype, (&inputs, &[]), &self.ranks, caller)?;
        self.run_into(
            &Request { outputs: &made.spans(), makes_outputs: false, ..request.clone() },
            &made.memory,
            caller,
        )?;
        Ok(made)
    }

    fn run_into(&mut self, request: &Request, made: &[Arc<Allocation>], caller: &mut dyn Caller) -> Result<()> {
        if self.queue.confirms(request) {
            return self.barrier(self.status().map_or(Duration::MAX, |status| status.timeout), caller);
        }
        let mut delivery = Delivery::default();
        let reachable = self.is_reachable(request)?;
        // What an exchange does depends on the messages that are pending, so it is never cached.
        let mut exchange;
        let ready = if let Some(kind) = request.kind.owned() {
            let slot = self.find_or_prepare(kind, request, reachable, caller)?;
            self.cache.get(slot)
        } else {
            exchange = self.build(request, reachable, &mut delivery, caller)?;
            &mut exchange
        };
        let outcome = match &mut self.gpu {
            Some(engine) => {
                engine.run(&mut ready.gpu, if made.is_empty() { &delivery.held } else { made }, &request.order, caller)
            }
            None => {
                let addresses = addresses_of(request, &delivery);
                // SAFETY: the jobs are for tensors of these sizes, which are valid for this call.
                ready.run_on_host(unsafe { Bindings::new(&addresses, &[]) }, &self.settings, caller)
            }
        };
        self.note(outcome)?;
        delivery.commit(&mut self.queue);
        self.queue.record(request);
        Ok(())
    }

    /// Adds a call to a graph. Nothing runs, so an error leaves the communicator usable.
    fn record(&mut self, request: &Request, capture: Capture, caller: &mut dyn Caller) -> Result<()> {
        if matches!(request.kind, Kind::Exchange { sends, recvs } if !Delivery::bypasses(&self.queue, sends, recvs)) {
            bail!(
                Capture,
                "This call cannot be captured: the host keeps each message until it is received. Use send_recv."
            );
        }
        let (_relaxed, reachable) = (Relaxed::enter(), self.is_reachable(request)?);
        self.gpu.iter_mut().for_each(|engine| engine.set_captured(true));
        let ready = self.build(request, reachable, &mut Delivery::default(), caller);
        let Some(engine) = &mut self.gpu else { return ready.map(drop) };
        engine.set_captured(false);
        engine.record(ready?.gpu, &request.order, capture, caller)
    }

    fn is_reachable(&mut self, request: &Request) -> Result<bool> {
        let spans = request.tensors();
        self.gpu.as_mut().map_or(Ok(true), |engine| engine.peers_reach(spans, &self.planner.selector))
    }

    fn find_or_prepare(
        &mut self,
        kind: Kind<'static>,
        request: &Request,
        reachable: bool,
        caller: &mut dyn Caller,
    ) -> Result<Slot> {
        self.cache.find(kind, request, reachable.into(), |span| span.device() != Device::Host).or_else(|miss| {
            let ready = self.build(request, reachable, &mut Delivery::default(), caller)?;
            let bytes = ready.jobs.iter().map(Job::footprint).sum();
            let slot = self.cache.insert(miss, ready);
            self.cache.charge(slot, bytes);
            Ok(slot)
        })
    }

    fn build(
        &mut self,
        request: &Request,
        reachable: bool,
        delivery: &mut Delivery,
        caller: &mut dyn Caller,
    ) -> Result<Box<Ready>> {
        request.check_method(self.ranks.size)?;
        let jobs = if let Kind::Exchange { .. } = request.kind {
            let (inputs, outputs) = checks::identify(request, &self.ranks)?;
            let job;
            (job, *delivery) =
                Delivery::match_up(&self.queue, request, &self.ranks.devices, (&inputs, &outputs), caller)?;
            smallvec![job]
        } else {
            jobs::build(request, &self.ranks)?
        };
        let mut ready = Box::new(Ready { jobs, plans: SmallVec::new(), gpu: gpu::Prepared::default() });
        ready.gpu.is_pooled = request.tensors().all(|span| span.home.is_some());
        let addresses = addresses_of(request, delivery);
        // SAFETY: a launch is run only for a call on these very tensors, since their addresses are in its key.
        let bindings = unsafe { Bindings::new(&addresses, &[]) };
        self.prepare(&mut ready, request, bindings, reachable, caller).map(|()| ready)
    }

    fn prepare(
        &mut self,
        ready: &mut Ready,
        request: &Request,
        bindings: Bindings,
        reachable: bool,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        if let Some(engine) = &mut self.gpu
            && let Some(multicast) =
                self.planner.multicast_for((request, &ready.jobs), (engine, None), &mut gpu::Alone, caller)?
        {
            let tensors = request.tensors().copied().collect();
            return engine.prepare_through_switch(&mut ready.gpu, (&ready.jobs, tensors), &multicast, caller);
        }
        let (reach, note) = if reachable {
            (Reach::Links, "")
        } else {
            (Reach::Unit, "; but it is staged through the host, since peer GPUs cannot address some tensor")
        };
        for job in &ready.jobs {
            let asked = Method::without_switch(request.algorithm.as_ref());
            let method = self.planner.choose(job.collective, asked, job.reduction, job.part_bytes())?;
            // A lone rank has no one to relay through, and may still have to scale.
            let method = if job.ranks == 1 { Method::DIRECT } else { method };
            self.planner.log_choice(request.kind, job, asked, &method, note)?;
            let partials = self.planner.partials(asked, job, &ready.jobs);
            let plan = if job.is_idle() {
                None
            } else {
                self.planner.plan(job, method, (reach, 0..job.ranks), partials, caller)?
            };
            if let (Some(engine), false) = (&mut self.gpu, job.is_idle()) {
                let mapped = self.planner.all_mapped && reachable;
                engine.prepare(&mut ready.gpu, (job, bindings), plan.as_ref(), mapped, &mut gpu::Alone, caller)?;
            }
            ready.plans.push(plan);
        }
        Ok(())
    }

    /// Returns once the GPUs are idle.
    pub fn barrier(&mut self, timeout: Duration, caller: &mut dyn Caller) -> Result<()> {
        self.check_usable()?;
        let outcome = self.gpu.as_mut().map_or(Ok(()), |engine| engine.barrier(timeout, caller));
        self.note(outcome)
    }

    /// Lets the calls that are still queued end, unless the communicator has failed. A stream may have raised that already.
    pub fn finish(&mut self, caller: &mut dyn Caller) -> Result<()> {
        match &mut self.gpu {
            Some(engine) if self.failure.is_none() && !engine.status().has_reported() => engine.finish(caller),
            _ => Ok(()),
        }
    }

    pub fn check_usable(&mut self) -> Result<()> {
        if let Some(failure) = &self.failure {
            bail!(
                Communicator,
                "An earlier call did not finish, so this communicator is unusable. Call destroy!, or initialize! to start afresh. The cause: {failure}"
            );
        }
        let outcome = self.status().map_or(Ok(()), |status| status.check());
        self.note(outcome)
    }

    /// A failure after the checks may have come in the middle of the writes.
    fn note(&mut self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|error| self.failure = Some(error.clone()))
    }
}

//! A communicator whose ranks are spread over several processes.
//!
//! A collective starts with an agreement round. The first time, the signatures describe every tensor, and each process
//! checks and prepares the whole call. The number of that round becomes the call's id, and a repeat exchanges only
//! that.

mod across;
mod addresses;
mod call;
mod candidate;
mod copies;
mod execute;
mod exposed;
mod gpu_lock;
mod gpus;
mod links;
mod messages;
mod offer;
mod on_node;
mod on_stream;
mod on_threads;
mod pairing;
mod prepare;
mod program;
mod proof;
mod rings;
mod setup;
mod sharing;
mod streaming;
mod through_slots;
mod watchdog;

pub use gpus::{Ending, GRACE, Gpus};
pub use setup::{Setup, could_have_slots};
pub use streaming::fits_one_launch;

#[cfg(test)]
mod contention;

use super::Options;
use super::cache::{CallCache, Slot};
use super::planner::Planner;
use super::request::{Ranks, Request};
use super::results::Made;
use crate::control::{self, Group, Members};
use crate::exec::gpu;
use crate::ipc::Import;
use crate::memory::{self, Allocation, Device, Span, deferred_free};
use crate::observe::Waits;
use crate::settings::Settings;
use call::Call;
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::Relaxed;
use ignis_sys::os::process::Process;
use offer::Offer;
use pairing::{Failed, Pairing};
use prepare::{Agreed, Work};
use rings::Rings;
use std::cell::LazyCell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

const BARRIER: u64 = u64::MAX;
static BARRIER_SIGNATURE: LazyLock<Vec<u8>> =
    LazyLock::new(|| control::signature("barrier", "", &()).unwrap_or_default());
/// The names of the waits in a trace.
const FOR_GPU: &str = "waiting for its own GPU";
const FOR_OTHERS: &str = "waiting for other processes";
/// How long a call that has failed waits for the others and its own GPU to let go of its tensors.
const LETTING_GO: Duration = Duration::from_millis(80);

pub struct MultiProcess {
    ranks: Ranks,
    setup: Setup,
    cache: CallCache<Box<Known>>,
    /// Each rank's inline payload as its staging memory, in even and in odd rounds.
    payloads: [Vec<[u64; 2]>; 2],
    rings: Rings,
    pairing: Pairing,
    /// Each local rank's staging memory on its GPU.
    staging: Vec<Option<Arc<Allocation>>>,
    /// Scratch on the process's GPU, for plans between nodes.
    scratch: Option<Arc<Allocation>>,
    pub waits: Waits,
    stage: Stage,
    process: Process,
    /// What ended the communicator.
    pub failure: Option<Error>,
    group: Group,
}

/// What an error of this process's own means at each point of a call.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The call is refused, and the other processes must be told.
    Agreeing,
    /// The call is refused, and no other process waits for it.
    Exchanging,
    /// As `Exchanging`, in a receive whose message had come before the group failed.
    Salvaging,
    /// The group fails, since tensors may have been written.
    Running,
}

/// A call that this process has checked.
struct Known {
    signature: Vec<u8>,
    is_inline: bool,
    agreed: Option<Agreed>,
}

impl Known {
    /// The id that stands for the call, and the mappings that it needs. The id is 0 if it must be prepared.
    fn revive(&self) -> (u64, Vec<Import>) {
        match &self.agreed {
            Some(Agreed { call_id, work: Work::Inline(_) | Work::Slots(_), .. }) => (*call_id, vec![]),
            Some(Agreed { call_id, work: Work::Scheduled(work), .. }) => {
                let imports: Option<Vec<Import>> = work.imports.iter().map(Weak::upgrade).collect();
                imports.map_or((0, vec![]), |imports| (*call_id, imports))
            }
            None => (0, vec![]),
        }
    }
}

/// Memory that other processes have been told of. After a failure, it stays until none can be touching it.
struct Exported(Arc<Members>, Option<KeepAlive>);

impl Drop for Exported {
    fn drop(&mut self) {
        if let Some(held) = self.1.take().filter(|_| self.0.first_error().is_some()) {
            let members = self.0.clone();
            deferred_free::hold_until(move || members.are_quiet(), held);
        }
    }
}

impl MultiProcess {
    /// After a failure, the group comes back with the error.
    pub fn new(
        mut group: Group,
        options: &Options,
        ranks: Ranks,
        caller: &mut dyn Caller,
    ) -> std::result::Result<Self, Box<(Error, Group)>> {
        let members = group.members.clone();
        let setup = match Setup::new(&mut group, options, caller) {
            Ok(setup) => setup,
            Err(error) => return Err((error, group).into()),
        };
        let payloads = [0, 1].map(|parity| group.payloads(parity).into_iter().map(|address| [address, 0]).collect());
        Ok(Self {
            ranks,
            setup,
            cache: CallCache::new(),
            payloads,
            rings: Rings::new(&members),
            pairing: Pairing::default(),
            staging: vec![None; members.own_ranks().len()],
            scratch: None,
            waits: Waits::new(options.trace.is_some()),
            stage: Stage::Agreeing,
            process: Process::current(),
            failure: None,
            group,
        })
    }

    pub fn members(&self) -> &Arc<Members> {
        &self.group.members
    }

    fn settings(&self) -> &Settings {
        &self.setup.resources.settings
    }

    pub fn add_claims(&mut self, claims: control::Claims) {
        self.group.claims.append(claims);
    }

    pub fn planner(&mut self) -> &mut Planner {
        &mut self.setup.planner
    }

    pub fn status(&self) -> Option<&Arc<gpu::Status>> {
        self.setup.gpus.as_ref().map(|gpus| gpus.engine.status())
    }

    pub fn run(&mut self, request: &Request, caller: &mut dyn Caller) -> Result<Made> {
        let _relaxed = request.order.capture.map(|_| Relaxed::enter());
        let defaults = gpu::DefaultStreams::of(&request.order, &self.ranks.devices);
        if request.kind.is_collective() {
            let was_usable = self.failure.is_none();
            let outcome = self.attempt(Stage::Agreeing, caller, |this, caller| {
                defaults.around(|| this.collective(request, &Made::default(), caller))
            });
            if was_usable && self.failure.is_some() {
                self.revoke_tensors(request);
            }
            return outcome;
        }
        let stage = self.stage_of_exchange(request);
        self.attempt(stage, caller, |this, caller| defaults.around(|| this.exchange(request, caller)))?;
        Ok(Made::default())
    }

    /// After the call has failed: keeps a process that is still in it from writing to its tensors.
    #[cold]
    fn revoke_tensors(&self, request: &Request) {
        let members = self.members();
        // A dead process's kernels may still run, but its threads do not.
        let may_write =
            |process| members.is_busy(process) && (self.setup.gpus.is_some() || !members.peer(process).is_dead());
        if (members.others_where(may_write) & self.setup.links.mappers_of(members.me)).any() {
            request.written(self.ranks.first).for_each(memory::revoke);
        }
    }

    /// Returns once every process has arrived with its GPUs idle.
    pub fn barrier(&mut self, timeout: Duration, caller: &mut dyn Caller) -> Result<()> {
        self.attempt(Stage::Agreeing, caller, |this, caller| {
            if let Some(gpus) = &mut this.setup.gpus {
                this.waits.during(FOR_GPU, || gpus.drain(timeout, caller))?;
            }
            let agree = || this.group.agree_within(timeout, BARRIER, true, &BARRIER_SIGNATURE, |_| 0, caller);
            let agreed = this.waits.during(FOR_OTHERS, agree);
            this.rings.reclaim_all();
            if agreed? { Ok(()) } else { this.group.contents::<()>().map(drop) }
        })
    }

    /// Refuses the next collective, in which this process has found a fault.
    pub fn refuse(&mut self, reason: &str, caller: &mut dyn Caller) -> Result<()> {
        let before = self.group.round();
        self.attempt(Stage::Running, caller, |this, caller| this.group.refuse(reason, caller))?;
        self.pairing.note_error(Failed::Collective(before), self.group.round());
        Ok(())
    }

    pub fn gather_bytes(&mut self, subject: &str, bytes: &[u8], caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>> {
        self.attempt(Stage::Agreeing, caller, |this, caller| {
            this.waits.during(FOR_OTHERS, || this.group.gather_bytes(subject, bytes, caller))
        })
    }

    pub fn split(&mut self, color: Option<i64>, key: i64, caller: &mut dyn Caller) -> Result<Option<Group>> {
        self.attempt(Stage::Agreeing, caller, |this, caller| this.group.split(color, key, caller))
    }

    /// Waits until a receive could run, or `gives_way`. Returns whether it could.
    pub fn await_receive(
        &mut self,
        request: &Request,
        gives_way: &(dyn Fn() -> bool + Sync),
        caller: &mut dyn Caller,
    ) -> Result<bool> {
        let stage = self.stage_of_exchange(request);
        self.attempt(stage, caller, |this, caller| this.await_copies(request, gives_way, caller))
    }

    /// Lets the calls that are still queued end. A failure that has been raised before is not raised again.
    pub fn finish(&mut self, caller: &mut dyn Caller) -> Result<()> {
        if self.failure.is_some() {
            return Ok(());
        }
        let outcome = self.setup.gpus.iter_mut().try_for_each(|gpus| gpus.finish_with_replays(caller));
        match outcome.map_err(|error| self.fail(error, caller)) {
            Err(error) if error != Error::Interrupted && self.status().is_some_and(|status| status.has_reported()) => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Lets go of all but the group. Peers may still be writing to the flags and the staging memory.
    pub fn dissolve(self) -> Group {
        let Self { setup, cache, staging, group, .. } = self;
        let members = group.members.clone();
        if setup.gpus.is_some() {
            deferred_free::hold_until(move || members.are_quiet(), Box::new((setup, cache, staging)));
        }
        group
    }

    /// Runs a call, and sees to it that no other process is left waiting if it goes wrong.
    fn attempt<T>(
        &mut self,
        stage: Stage,
        caller: &mut dyn Caller,
        call: impl FnOnce(&mut Self, &mut dyn Caller) -> Result<T>,
    ) -> Result<T> {
        match &self.failure {
            Some(failure @ (Error::PeerLost { .. } | Error::Timeout { .. })) => return Err(failure.clone()),
            Some(failure) => bail!(
                Communicator,
                "An earlier call did not finish, so only shrink and destroy! work. The cause: {failure}"
            ),
            None => self.stage = stage,
        }
        let first_error = self.group.members.first_error().filter(|_| stage != Stage::Salvaging);
        let (before, had_failed) = (self.group.round(), first_error.is_some());
        let run = || {
            if stage == Stage::Agreeing && self.rings.has_unwanted() {
                self.await_unwanted(caller)?;
            }
            call(self, caller)
        };
        let error = match first_error.map_or_else(run, Err) {
            Ok(value) => return Ok(value),
            // A trap handler has forked during the wait, and the child must not speak for its parent.
            Err(error) if !self.process.is_current() => return Err(error),
            Err(error) => error,
        };
        let is_fatal = matches!(error, Error::PeerLost { .. } | Error::Timeout { .. } | Error::Interrupted);
        if is_fatal || had_failed || self.stage == Stage::Running || self.group.members.has_called_abort() {
            return Err(self.fail(error, caller));
        }
        if self.stage == Stage::Agreeing {
            if !matches!(error, Error::Mismatch(_)) {
                _ = self.refuse(&error.to_string(), caller);
            }
            self.pairing.note_error(Failed::Collective(before), self.group.round());
        }
        Err(error)
    }

    /// Fails the group. Returns the error to raise.
    pub fn fail(&mut self, error: Error, caller: &mut dyn Caller) -> Error {
        let members = self.group.members.clone();
        let error = report(&members, &error);
        match &mut self.setup.gpus {
            Some(gpus) => gpus.abandon(),
            None => members.mine().committed.store(0, SeqCst),
        }
        members.network().into_iter().for_each(|network| network.close());
        // This wait does not go through the caller, which may have been interrupted already.
        let start = Instant::now();
        let is_writing = || self.setup.gpus.as_ref().is_some_and(|gpus| gpus.has_work());
        while (!members.are_quiet() || is_writing()) && start.elapsed() < LETTING_GO {
            std::thread::sleep(Duration::from_micros(200));
        }
        drop(Exported(members, Some(caller.keep_alive())));
        self.failure.insert(error).clone()
    }

    /// Finds a collective in the cache, or checks all that this process can tell of it and adds it.
    #[inline]
    fn find_or_check(&mut self, request: &Request) -> Result<Slot> {
        let Some(kind) = request.kind.owned() else { bail!(Argument, "An exchange is not a collective") };
        // This decides whether UCX is given GPU memory.
        let waits = request.order.waits() && self.setup.links.ucx_takes_gpu_memory;
        let is_small = LazyCell::new(|| self.setup.inlining.is_small(request, &self.ranks));
        let (asks_for_slots, is_captured) = (self.asks_for_slots(request), request.order.capture.is_some());
        let variant = u8::from(waits) | u8::from(asks_for_slots) << 1 | u8::from(is_captured) << 2;
        let keeps_address = |span: &Span| match span.device() {
            // Between nodes no launch is prepared, and peers map a Buffer only if UCX is given GPU memory.
            Device::Gpu(_) if self.group.members.network().is_some() => waits && span.home.is_some(),
            Device::Gpu(_) => !asks_for_slots,
            Device::Host => span.home.is_some() && !*is_small,
        };
        self.cache.find(kind, request, variant, keeps_address).or_else(|miss| {
            let offer = Offer::new(request, &self.ranks, self.setup.inlining, waits, asks_for_slots)?;
            let signature = offer.signature(request, self.ranks.devices.len())?;
            Ok(self.cache.insert(miss, Known { signature, is_inline: offer.is_inline, agreed: None }.into()))
        })
    }

    /// `made` are the outputs that an earlier round has made for this very call.
    fn collective(&mut self, request: &Request, made: &Made, caller: &mut dyn Caller) -> Result<Made> {
        let slot = self.find_or_check(request)?;
        let settled = request.order.waits();
        if let Some(gpus) = self.setup.gpus.as_mut().filter(|_| settled) {
            self.waits.during(FOR_GPU, || gpus.settle(&request.order, caller))?;
        }

        let known = self.cache.get(slot);
        let (call_id, mut imports) = known.revive();
        let write_payload = |payload| match known.is_inline {
            // SAFETY: the inputs fit inline, and the address is the next record's payload.
            true => unsafe { offer::write_payload(request, self.ranks.first, payload) },
            false => 0,
        };
        let is_repeat = self
            .waits
            .during(FOR_OTHERS, || self.group.agree(call_id, settled, &known.signature, write_payload, caller))?;
        let all_settled = self.setup.links.share_host_memory || self.group.all_settled();
        if !is_repeat {
            let call = Call::new(request, self.ranks.size, &self.group.contents()?);
            if call.lacks_outputs {
                let made = call.make_outputs(request, &self.ranks, caller)?;
                let outputs = if request.makes_outputs { &made.spans() } else { request.outputs };
                return self
                    .collective(
                        &Request { outputs, makes_outputs: false, labels: None, ..request.clone() },
                        &made,
                        caller,
                    )
                    .map(|_| made);
            }
            let agreed;
            (agreed, imports) = self.prepare(&call, request, caller)?;
            self.cache.charge(slot, agreed.work.footprint());
            self.cache.get(slot).agreed = Some(agreed);
        }

        self.stage = Stage::Running;
        let outcome = self.execute(slot, all_settled, request, (imports, made), caller);
        if let Err(error) = &outcome {
            report(&self.group.members, error);
            drop(Exported(self.group.members.clone(), Some(Box::new(made.clone()))));
        }
        self.rings.queue.record(request);
        outcome.map(|()| Made::default())
    }
}

/// Tells the other processes of an error that ends the group. Returns the error for this one to raise.
pub fn report(members: &Members, error: &Error) -> Error {
    match error {
        Error::PeerLost { .. } | Error::Timeout { .. } if !members.has_called_abort() => {
            return members.fail(error.clone());
        }
        Error::Interrupted => members.give_up("was interrupted in a call"),
        _ => members.give_up(&format!("has failed: {error}")),
    };
    if members.has_called_abort() { Error::aborted() } else { error.clone() }
}

//! The communicator: checks a call, chooses how to run it, agrees on it, and hands it to an executor.

mod body;
mod cache;
mod cancellation;
mod checks;
mod delivery;
mod ending;
mod group;
mod growth;
mod jobs;
mod message_queue;
mod method;
mod multi_process;
mod multicast;
mod observer;
mod options;
mod planner;
mod queue;
mod ranges;
mod reasons;
mod request;
mod results;
mod self_test;
mod single_process;
pub mod stream_rank;
mod work;

#[cfg(test)]
mod tests;

pub use crate::control::Claim;
pub use group::CallGroup;
pub use growth::{Briefing, Vacancy};
pub use method::Method;
pub use options::Options;
pub use planner::{Explanation, Planner, UcxReport};
pub use request::{Kind, Pair, Pairs, Ranks, Request, shard_range};
pub use results::Made;
pub use work::Work;

use crate::bootstrap::{Bootstrap, BootstrapSettings};
use crate::control::network::Network;
use crate::control::{Claims, Group, Members, PendingClaims, SHRINK_ADVICE, Survivors};
use crate::exec::gpu;
use crate::memory::{Device, Span, deferred_free};
use crate::observe::Stats;
use body::Body;
use ignis_error::{Error, Result, bail};
use ignis_plan::RankMap;
use ignis_sys::Caller;
use ignis_sys::caller::{Abortable, KeepAlive};
use ignis_sys::gpu::{Context, Stream, has_seen_capture};
use ignis_sys::os::process::{Process, lock};
use message_queue::Heading;
use multi_process::MultiProcess;
use observer::{Observer, Seen};
use queue::{Errors, Queue, Stored, Task};
use self_test::Started;
use single_process::SingleProcess;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// One caller at a time may make calls. Any thread may abort.
pub struct Communicator {
    shared: Arc<Shared>,
    pub ranks: Ranks,
    options: Options,
    /// The processes of this node.
    pub neighbours: Vec<usize>,
    /// The address of each node, if there are several.
    pub hosts: Vec<IpAddr>,
    /// A sentence for each failed test because of which it does without a faster link.
    pub fallbacks: Vec<String>,
    /// If calls between its processes can run wholly in their kernels, the blocks that those may take.
    slot_blocks: Option<usize>,
    /// What a shrink has formed but not returned, for want of a quorum.
    minority: Mutex<Option<Survivors>>,
    process: Process,
}

/// What the callers share with the queue's thread.
struct Shared {
    body: Mutex<Body>,
    queue: Queue,
    errors: Errors,
    observer: Observer,
    claims: PendingClaims,
    rank_map: RankMap,
    members: Weak<Members>,
    status: Option<Arc<gpu::Status>>,
    aborted: AtomicBool,
    failed: AtomicBool,
}

const NO_TENSORS: Option<[&[Span]; 2]> = Some([&[], &[]]);

fn rank_map_of(group: Option<&Group>, options: &Options) -> RankMap {
    group.map_or_else(|| RankMap::new([options.devices.len()]), |group| group.members.ranks.clone())
}

fn ranks_of(group: Option<&Group>, options: &Options) -> Ranks {
    let (map, process) = (rank_map_of(group, options), group.map_or(0, |group| group.members.me));
    let (first, size, processes) = (map.first_of(process), map.size(), map.processes());
    Ranks { devices: options.devices.clone(), first, size, process, processes }
}

impl Communicator {
    /// Without `bootstrap` settings, this process is the only one.
    pub fn new(options: Options, bootstrap: Option<&BootstrapSettings>, caller: &mut dyn Caller) -> Result<Self> {
        options.check(bootstrap.map_or(0, |settings| settings.world_size.saturating_sub(1)))?;
        deferred_free::sweep();
        let start = |settings: &BootstrapSettings| {
            let settings = BootstrapSettings { choices: options.choices(), ..settings.clone() };
            let Some(mut bootstrap) = Bootstrap::open(&settings, options.devices.len(), options.timeout, caller)?
            else {
                bail!(
                    Communicator,
                    "The launchers of a running job listen at {}. Choose another port.",
                    settings.master
                )
            };
            Group::join(&mut bootstrap, &options.terms(), caller)
        };
        let group = bootstrap.map(start).transpose()?;
        // There is no communicator to shrink.
        Self::of(group, &options, caller).map_err(|(error, _)| error.reworded(|text| text.replace(SHRINK_ADVICE, "")))
    }

    /// After a failure, the group comes back with the error.
    fn of(group: Option<Group>, options: &Options, caller: &mut dyn Caller) -> Started<Self> {
        let group = group.filter(|group| group.members.count() > 1);
        let (rank_map, ranks) = (rank_map_of(group.as_ref(), options), ranks_of(group.as_ref(), options));
        let is_near = |other: &usize| group.as_ref().is_none_or(|group| group.members.is_near(*other));
        let neighbours = (0..ranks.processes).filter(is_near).collect();
        let hosts = group.as_ref().and_then(|group| group.members.network()).map_or(vec![], Network::hosts);
        let (body, members, status, fallbacks) = if group.is_some() {
            let (multi, fallbacks) = self_test::start::<MultiProcess>(group, options, caller)?;
            let (members, status) = (Arc::downgrade(multi.members()), multi.status().cloned());
            (Body::MultiProcess(multi.into()), members, status, fallbacks)
        } else {
            let (single, fallbacks) = self_test::start::<SingleProcess>(None, options, caller)?;
            let status = single.status().cloned();
            (Body::SingleProcess(single.into()), Weak::new(), status, fallbacks)
        };
        let slot_blocks = if let Body::MultiProcess(multi) = &body { multi.slot_blocks() } else { None };
        let shared = Arc::new(Shared {
            body: body.into(),
            queue: Queue::default(),
            errors: Errors::default(),
            observer: Observer::new(options, &ranks),
            claims: PendingClaims::default(),
            rank_map,
            members,
            status,
            aborted: false.into(),
            failed: false.into(),
        });
        if let Some(status) = &shared.status {
            let shared = Arc::downgrade(&shared);
            _ = status
                .turn
                .set(Box::new(move |caller| shared.upgrade().map_or(Ok(()), |shared| shared.queue.await_turn(caller))));
        }
        Ok(Self {
            shared,
            ranks,
            options: options.clone(),
            neighbours,
            hosts,
            fallbacks,
            slot_blocks,
            minority: None.into(),
            process: Process::current(),
        })
    }

    /// Where a call that has already returned reports a failure.
    pub fn status(&self) -> Option<&Arc<gpu::Status>> {
        self.shared.status.as_ref()
    }

    pub fn rank_map(&self) -> &RankMap {
        &self.shared.rank_map
    }

    pub fn stats(&self) -> &Arc<Stats> {
        &self.shared.observer.stats
    }

    /// Refuses a call that would spoil a capture. `obstacle` says why it could not be part of a graph, if so.
    pub fn check_capture(&self, order: &gpu::Order, obstacle: Option<&str>) -> Result<()> {
        if order.capture.is_some() {
            if let Some(obstacle) = obstacle {
                bail!(Capture, "This call cannot be captured: {obstacle}");
            }
        } else if has_seen_capture() && order.waits() {
            for id in self.options.gpus() {
                Stream::default_of(Context::primary(id)?).check_not_captured()?;
            }
        }
        Ok(())
    }

    /// Why a call between processes could not be part of the graph that its stream is capturing. A replay meets no host.
    #[inline]
    pub fn obstacle_to_graph(&self, request: &Request) -> Option<&'static str> {
        let order = &request.order;
        if order.capture.is_none() || self.ranks.are_all() {
            return None;
        }
        let Some(blocks) = self.slot_blocks else {
            return Some(
                "its processes must meet on the host. Graphs need one node, and one rank a process on a GPU of its own or under MPS.",
            );
        };
        if !request.kind.is_collective() && !request.is_rendezvous() {
            Some("a lone send or recv does not wait for its other end. Use exchange, send_recv or a group.")
        } else if !request.kind.is_collective() && !multi_process::fits_one_launch(request, self.ranks.first, blocks) {
            Some(
                "a graph takes up to 24 messages a call, none of them from a rank to itself, and a block for each peer in each direction.",
            )
        } else if !request.may_be_direct() {
            Some("between processes, only algorithm: :auto, :direct and :multicast can.")
        } else if Device::Gpu(order.streams[0].context.device) != self.ranks.devices[0] {
            Some("between processes, the stream must be on the rank's own GPU.")
        } else {
            None
        }
    }

    pub fn has_failed(&self) -> bool {
        self.shared.has_failed()
    }

    pub fn is_busy(&self) -> bool {
        !self.shared.queue.is_empty()
    }

    /// Fails the group, for a call that the other processes are going to wait for in vain. The exception that ends
    /// that call tells the program.
    pub fn give_up(&self) {
        self.give_up_because("was interrupted in a call");
    }

    /// `reason` completes "Lost rank 2, whose process ...".
    pub fn give_up_because(&self, reason: &str) {
        if let Some(members) = self.shared.members.upgrade() {
            members.give_up(reason);
            self.acknowledge_failure();
        }
    }

    /// Waits for every queued call.
    pub fn await_queue(&self, caller: &mut dyn Caller) -> Result<()> {
        self.shared.pass(None, caller).map(drop).inspect_err(|_| self.give_up())
    }

    /// Acts after the queued calls, or ahead of receives that write none of the `tensors`, if any are given.
    fn after_queue<T>(
        &self,
        tensors: Option<[&[Span]; 2]>,
        caller: &mut dyn Caller,
        act: impl FnOnce(&mut Body, &mut dyn Caller) -> Result<T>,
    ) -> Result<T> {
        let _pass = self.shared.pass(tensors, caller).inspect_err(|_| self.give_up())?;
        self.shared.with_body(caller, act)
    }

    /// The caller is about to raise the error, so a failure of the group needs no other report.
    fn acknowledging<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() && self.has_failed() {
            self.acknowledge_failure();
        }
        outcome
    }

    /// A blocking call, which is refused if an asynchronous one has failed unseen. Without a `request`, it is a collective
    /// on no tensors.
    fn call<T>(
        &self,
        request: Option<&Request>,
        caller: &mut dyn Caller,
        act: impl FnOnce(&mut Body, &mut dyn Caller) -> Result<T>,
    ) -> Result<T> {
        let tensors =
            request.map_or(NO_TENSORS, |request| (!request.receives()).then_some([request.inputs, request.outputs]));
        let outcome = self.after_queue(tensors, caller, |body, caller| match self.shared.errors.take() {
            Some(error) if !self.has_failed() => {
                body.refuse_for(&error, request, caller);
                Err(error)
            }
            _ => act(body, caller),
        });
        self.acknowledging(outcome)
    }

    pub fn run(&self, request: &Request, caller: &mut dyn Caller) -> Result<Made> {
        self.call(Some(request), caller, |body, caller| self.shared.run(body, request, caller))
    }

    /// Says what the next receive of that pair will get, once its message has come.
    pub fn probe(&self, pair: Pair, caller: &mut dyn Caller) -> Result<Heading> {
        if !self.ranks.holds(pair.to) || pair.from >= self.ranks.size {
            bail!(Argument, "Rank {} is not in this process, so it cannot receive here", pair.to);
        }
        let outcome = self.after_queue(None, caller, |body, caller| match body {
            Body::MultiProcess(multi) => multi.probe(pair, caller),
            _ => body.single_process()?.queue.heading(pair),
        });
        self.acknowledging(outcome)
    }

    /// A mismatch of the collectives changes nothing, and leaves no message behind.
    pub fn run_group(&self, group: &CallGroup, caller: &mut dyn Caller) -> Result<()> {
        match (group.collectives(), group.exchange()) {
            (None, None) => Ok(()),
            (Some(only), None) | (None, Some(only)) => self.run(&only, caller).map(drop),
            (Some(collectives), Some(exchange)) if self.ranks.are_all() => {
                jobs::build(&collectives, &self.ranks)?;
                self.run(&exchange, caller).and_then(|_| self.run(&collectives, caller)).map(drop)
            }
            (Some(collectives), Some(exchange)) => {
                self.run(&collectives, caller)?;
                self.run(&exchange, caller).map(drop).map_err(|error| self.fail_half_done_group(error))
            }
        }
    }

    /// The other processes have their collectives' results, so this one's group must not be made again.
    fn fail_half_done_group(&self, error: Error) -> Error {
        self.give_up_because(&format!("has failed: {error}"));
        match error {
            Error::Argument(fault) | Error::Mismatch(fault) => {
                Error::Communicator(format!("A group's collectives have run, but its messages have failed. {fault}"))
            }
            other => other,
        }
    }

    /// Queues a call, unless this process can already tell that it is wrong. The tensors must stay where they are
    /// until the work is done.
    pub fn start(&self, mut request: Request, tensors: KeepAlive, work: Work) -> Result<Arc<Work>> {
        jobs::check_own(&request, &self.ranks)?;
        if !self.ranks.are_all() {
            let gpus = self.options.gpus().into_iter().map(Context::primary).collect::<Result<Vec<_>>>()?;
            request.order.ends = Some(request.order.mark_ends(gpus.into_iter())?.into());
        }
        self.shared.submit(Task::Call(Stored::new(request, tensors).into()), work)
    }

    /// The calls before it keep the communicator's timeout.
    pub fn barrier(&self, timeout: Duration, caller: &mut dyn Caller) -> Result<()> {
        self.call(None, caller, |body, caller| self.shared.barrier(body, timeout, caller))
    }

    pub fn start_barrier(&self, timeout: Duration, work: Work) -> Result<Arc<Work>> {
        self.shared.submit(Task::Barrier(timeout), work)
    }

    /// Tells the other processes of a call that never got here: a collective, or else one with `pairs`.
    pub fn refuse(&self, reason: &str, pairs: Option<Pairs>, caller: &mut dyn Caller) -> Result<()> {
        if self.is_busy() {
            return self.shared.submit(Task::Refusal(reason.into(), pairs), Work::default()).map(drop);
        }
        self.shared.with_body(caller, |body, caller| body.refuse(reason, pairs.as_ref(), caller))
    }

    /// Has the next collective fail with a mismatch if another rank claims something else instead. Waits for nothing.
    pub fn claim(&self, claim: Claim) -> Result<()> {
        if self.is_busy() {
            return self.shared.submit(Task::Claim(claim), Work::default()).map(drop);
        }
        self.shared.claims.add(claim);
        Ok(())
    }

    /// Every process's bytes. `subject` names the call.
    pub fn gather_bytes(&self, subject: &str, bytes: &[u8], caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>> {
        self.call(None, caller, |body, caller| {
            self.shared.pick_up_claims(body)?;
            self.shared.observer.watch(Seen::Values { bytes: bytes.len() }, body, |body| match body {
                Body::MultiProcess(multi) => multi.gather_bytes(subject, bytes, caller),
                _ => body.single_process().map(|_| vec![bytes.to_vec()]),
            })
        })
    }

    pub fn with_planner<T>(&self, caller: &mut dyn Caller, ask: impl FnOnce(&mut Planner) -> Result<T>) -> Result<T> {
        let _pass = self.shared.pass(NO_TENSORS, caller)?;
        self.shared.with_body(caller, |body, _| match body {
            Body::MultiProcess(multi) => ask(multi.planner()),
            Body::SingleProcess(single) => ask(&mut single.planner),
            Body::Ended(how) => Body::ended(how),
        })
    }

    /// `None` without a `color`.
    pub fn split(&self, color: Option<i64>, key: i64, caller: &mut dyn Caller) -> Result<Option<Self>> {
        let group = self.call(None, caller, |body, caller| {
            self.shared.pick_up_claims(body)?;
            match body {
                Body::MultiProcess(multi) => multi.split(color, key, caller),
                _ => body.single_process().map(|_| None),
            }
        })?;
        let blame = |(error, part): (Error, Option<Box<Group>>)| match self.shared.members.upgrade().zip(part) {
            Some((whole, part)) => whole.adopt_failure(&part.members, error),
            None => error,
        };
        color.map(|_| Self::of(group, &self.options, caller).map_err(blame)).transpose()
    }
}

impl Shared {
    fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire)
            || self.aborted.load(Ordering::Acquire)
            || self.members.upgrade().is_some_and(|members| members.first_error().is_some())
    }

    fn run(&self, body: &mut Body, request: &Request, caller: &mut dyn Caller) -> Result<Made> {
        if request.kind.is_collective() {
            self.pick_up_claims(body)?;
        }
        self.observer.watch(Seen::Request(request), body, |body| body.run(request, caller))
    }

    fn barrier(&self, body: &mut Body, timeout: Duration, caller: &mut dyn Caller) -> Result<()> {
        self.pick_up_claims(body)?;
        self.observer.watch(Seen::Barrier, body, |body| body.barrier(timeout, caller))
    }

    /// Comes before each collective. Processes compare their claims as they record, and one alone does so at once.
    #[inline]
    fn pick_up_claims(&self, body: &mut Body) -> Result<()> {
        let Some(claims) = self.claims.take() else { return Ok(()) };
        let Body::MultiProcess(multi) = body else { return Claims::compare([claims], &self.rank_map) };
        multi.add_claims(claims);
        Ok(())
    }

    fn with_body<T>(
        &self,
        caller: &mut dyn Caller,
        act: impl FnOnce(&mut Body, &mut dyn Caller) -> Result<T>,
    ) -> Result<T> {
        if self.aborted.load(Ordering::Acquire) {
            return Err(Error::aborted());
        }
        let mut body = lock(&self.body);
        let outcome = act(&mut body, &mut Abortable::new(caller, &self.aborted));
        if body.has_failed() {
            self.failed.store(true, Ordering::Release);
        }
        outcome
    }
}

//! Streams messages through slots, if their two ends are in their calls at the same time.
//!
//! A streamed message needs its receiver's kernel, and a program may put its receive off for as long as it likes. So a sender only
//! proposes, for about as long as a copy would take, and a receiver accepts only what it would have taken without an error. All
//! else goes as a copy. Both ends hold their GPU locks from then until they have launched, so no two launches can come to wait for
//! each other. In a graph every message is streamed.

use super::gpu_lock::{self, GpuLock};
use super::gpus::Ending;
use super::pairing::{Oldest, Pairing};
use super::rings::Rings;
use super::through_slots::no_slots;
use super::{MultiProcess, Stage};
use crate::communicator::message_queue::numbered;
use crate::communicator::request::{Pair, Request};
use crate::control::{Group, Pace, Proposal};
use crate::exec::gpu::slots::{Leg, MOST_LEGS};
use crate::memory::Span;
use crate::set::{Set, SharedSet};
use ignis_error::{Result, bail};
use ignis_plan::MAX_RANKS;
use ignis_sys::Caller;
use smallvec::SmallVec;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

/// How long a proposal stays open. The least is within the time for which a wait keeps Ruby's lock.
const LEAST_WAIT: Duration = Duration::from_micros(80);
const MOST_WAIT: Duration = Duration::from_millis(20);
/// Roughly what a sender copies in a microsecond: on its GPU, and to the host.
const COPIED_ON_GPU: usize = 400_000;
const COPIED_TO_HOST: usize = 10_000;

/// The ranks whose messages in a call have been streamed. With slots, a rank is a process.
#[derive(Clone, Copy, Default)]
pub struct Streamed {
    pub to: Set,
    pub from: Set,
}

/// Whether one launch of that many blocks could stream all the messages of a call of `rank`.
pub fn fits_one_launch(request: &Request, rank: usize, blocks: usize) -> bool {
    let Streamed { to, from } = ends_of(request);
    request.tensors().count() <= MOST_LEGS && to.len() + from.len() <= blocks && !(to | from).has(rank)
}

fn ends_of(request: &Request) -> Streamed {
    let (sends, recvs) = request.pairs();
    let is_rank = |rank: &usize| *rank < MAX_RANKS;
    Streamed {
        to: sends.iter().map(|pair| pair.to).filter(is_rank).collect(),
        from: recvs.iter().map(|pair| pair.from).filter(is_rank).collect(),
    }
}

/// The call's tensors for the messages of one pair.
fn tensors_of<'a>(request: &'a Request, pair: Pair) -> impl Iterator<Item = &'a Span> {
    let (sends, recvs) = request.pairs();
    sends.iter().chain(recvs).zip(request.tensors()).filter_map(move |(own, tensor)| (*own == pair).then_some(tensor))
}

/// `copies` is the number of the pair's earlier messages that have gone as copies.
fn digest(request: &Request, pair: Pair, copies: u64, round: u64) -> u64 {
    let mut hasher = DefaultHasher::new();
    (copies, round, request.order.capture.is_some()).hash(&mut hasher);
    tensors_of(request, pair).for_each(|tensor| (tensor.bytes(), tensor.dtype.or(request.dtype)).hash(&mut hasher));
    hasher.finish()
}

/// The messages of a call whose two ends have accepted to stream them, until their launch.
#[derive(Default)]
pub struct Accepted {
    legs: SmallVec<[Leg; 2]>,
    streamed: Streamed,
    lock: Option<GpuLock>,
}

impl Accepted {
    /// For a call that has already streamed the messages from those ranks.
    pub fn after(from: Set) -> Self {
        Self { streamed: Streamed { to: Set::NONE, from }, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.legs.is_empty()
    }

    fn add(&mut self, request: &Request, pair: Pair, sends: bool, number: u64) {
        let peer = if sends { pair.to } else { pair.from };
        let peers = if sends { &mut self.streamed.to } else { &mut self.streamed.from };
        peers.insert(peer);
        let leg = |tensor: &Span| Leg {
            peer,
            sends,
            address: tensor.address(),
            bytes: tensor.bytes(),
            signature: number as u32,
        };
        self.legs.extend(tensors_of(request, pair).map(leg));
    }

    /// Accepts the proposals of all senders whose messages have not come, if all have made one and the call cannot be refused
    /// any more. Returns the senders that are still awaited.
    fn accept(&mut self, request: &Request, group: &Group, rings: &mut Rings, pairing: &Pairing) -> Result<Set> {
        let (members, round, recvs) = (&group.members, group.round(), request.pairs().1);
        let awaited = rings.awaited(recvs) & !self.streamed.from;
        let rendezvous = |from: usize| &members.segment(from).rendezvous[members.me];
        let mut proposals = SmallVec::<[(Pair, Proposal); 2]>::new();
        for pair in awaited.iter().map(|from| Pair { from, to: members.me }) {
            let Some(proposal) = rendezvous(pair.from).open() else { continue };
            // A copy that was posted before the proposal comes first.
            if rings.collect_for(pair, 1) {
                continue;
            }
            let is_expected = rings
                .count_seen(pair.from)
                .is_some_and(|copies| proposal.digest == digest(request, pair, copies, round))
                && !(pairing.watches(pair)
                    && pairing.may_have_skipped(Oldest { round, newest_round: round, is_refusal: false }, round));
            if is_expected {
                proposals.push((pair, proposal));
            } else if proposal.is_for_graph() {
                return differs_in_graph(pair);
            }
        }
        let mut copied = numbered(recvs)
            .zip(request.outputs)
            .filter(|((pair, _), _)| !(awaited | self.streamed.from).has(pair.from));
        let is_sound = |((pair, nth), output): ((Pair, usize), &Span)| {
            rings.queue.peek(pair, nth).is_some_and(|message| {
                message.content.content.is_ok()
                    && !pairing.watches(pair)
                    && message.misfit(pair, output.bytes(), output.dtype.or(request.dtype)).is_none()
            })
        };
        if awaited.is_empty() || proposals.len() < awaited.len() || !copied.all(is_sound) {
            return Ok(awaited);
        }
        if request.order.capture.is_none() && self.lock.is_none() {
            let Some(lock) = gpu_lock::try_alone() else { return Ok(awaited) };
            self.lock = Some(lock);
        }
        for (pair, proposal) in proposals.into_iter().filter(|(pair, proposal)| rendezvous(pair.from).settle(*proposal))
        {
            self.add(request, pair, false, proposal.number());
        }
        members.wake(awaited);
        Ok(awaited & !self.streamed.from)
    }

    /// [`Self::accept`], for a call that has no proposal of its own out. It awaits no one once it has something to launch.
    pub fn accept_alone(
        &mut self,
        request: &Request,
        group: &Group,
        rings: &mut Rings,
        pairing: &Pairing,
    ) -> Result<Set> {
        let awaited = self.accept(request, group, rings, pairing)?;
        if self.is_empty() {
            self.lock = None;
            return Ok(awaited);
        }
        Ok(Set::NONE)
    }
}

impl MultiProcess {
    pub(super) fn may_stream(&self, request: &Request) -> bool {
        self.slot_blocks().is_some_and(|blocks| fits_one_launch(request, self.ranks.first, blocks))
    }

    /// Streams those of the call's messages whose other ends are ready, or soon will be.
    pub(super) fn propose_streaming(&mut self, request: &Request, caller: &mut dyn Caller) -> Result<Streamed> {
        let may_propose = request.is_rendezvous() && self.may_stream(request);
        let Some(lock) = may_propose.then(gpu_lock::try_alone).flatten() else { return Ok(Streamed::default()) };
        let (deadline, stage) = (Instant::now() + self.time_to_copy(request), self.stage);
        let accepted = Accepted { lock: Some(lock), ..Accepted::default() };
        let accepted = self.negotiate(accepted, request, |_| Ok(Instant::now() > deadline), caller)?;
        self.stage = stage;
        self.launch_messages(accepted, request, caller)
    }

    /// Adds a call's messages to a graph. Their other ends must be capturing too.
    pub(super) fn capture_messages(&mut self, request: &Request, caller: &mut dyn Caller) -> Result<()> {
        let (senders, me) = (ends_of(request).from, self.ranks.first);
        let check = |waiting: Waiting| {
            if let Some(from) = (senders & !waiting.streamed_from & !waiting.senders).first() {
                return differs_in_graph(Pair { from, to: me });
            }
            match (waiting.in_collective & (waiting.senders | waiting.receivers)).first() {
                Some(peer) => {
                    bail!(Mismatch, "Rank {me} captures a message with rank {peer}, which makes a collective instead")
                }
                None => Ok(false),
            }
        };
        let accepted = self.negotiate(Accepted::default(), request, check, caller)?;
        self.launch_messages(accepted, request, caller).map(drop)
    }

    fn time_to_copy(&self, request: &Request) -> Duration {
        let microseconds = |(pair, input): (&Pair, &Span)| {
            input.bytes()
                / if self.setup.links.keeps_messages_on_gpus(pair.to) { COPIED_ON_GPU } else { COPIED_TO_HOST }
        };
        let all: usize = request.pairs().0.iter().zip(request.inputs).map(microseconds).sum();
        Duration::from_micros(all as u64).clamp(LEAST_WAIT, MOST_WAIT)
    }

    /// Proposes to all of the call's receivers and accepts from its senders, until none is left or it `is_over`. An error leaves
    /// the other ends in doubt, so it fails the group.
    fn negotiate(
        &mut self,
        mut accepted: Accepted,
        request: &Request,
        is_over: impl Fn(Waiting) -> Result<bool> + Sync,
        caller: &mut dyn Caller,
    ) -> Result<Accepted> {
        self.stage = Stage::Running;
        let Self { group, rings, pairing, .. } = self;
        let (members, receivers, is_for_graph) =
            (&*group.members, ends_of(request).to, request.order.capture.is_some());
        let rendezvous = |to: usize| &members.mine().rendezvous[to];
        let propose = |to: usize| {
            let pair = Pair { from: members.me, to };
            (pair, rendezvous(to).propose(digest(request, pair, rings.count_posted(to), group.round()), is_for_graph))
        };
        let proposals = SmallVec::<[_; 2]>::from_iter(receivers.iter().map(propose));
        members.wake(receivers);

        let needed = SharedSet::default();
        let step = || {
            // The records are read first, so that what a peer did before its collective is seen.
            let in_collective = if is_for_graph { group.waiting_ahead() } else { Set::NONE };
            let senders = accepted.accept(request, group, rings, pairing)?;
            let receivers = members.others_where(|to| receivers.has(to) && rendezvous(to).open().is_some());
            let waiting = Waiting { senders, receivers, streamed_from: accepted.streamed.from, in_collective };
            needed.store(senders | receivers);
            Ok(if is_over(waiting)? { Pace::Done } else { Pace::until_none_of(senders | receivers) })
        };
        let outcome = members.drive_until(|| needed.load(), true, caller, step);
        for (pair, number) in proposals {
            let is_withdrawn = rendezvous(pair.to).open().is_some_and(|own| rendezvous(pair.to).settle(own));
            if !is_withdrawn {
                accepted.add(request, pair, true, number);
            }
        }
        outcome.map(|()| accepted)
    }

    /// The other ends are launching too, so an error fails the group.
    pub(super) fn launch_messages(
        &mut self,
        accepted: Accepted,
        request: &Request,
        caller: &mut dyn Caller,
    ) -> Result<Streamed> {
        if accepted.is_empty() {
            return Ok(accepted.streamed);
        }
        let stage = std::mem::replace(&mut self.stage, Stage::Running);
        let (Some(gpus), Some(slots)) = (&mut self.setup.gpus, &self.setup.slots) else { return no_slots() };
        let (launches, held) = (&mut gpus.engine.lay_out_messages(slots, &accepted.legs), caller.keep_alive());
        gpus.watchdog.is_receiving.fetch_or(accepted.streamed.from.any(), Release);
        // SAFETY: the launch has the addresses of the request's tensors, which `held` keeps.
        unsafe {
            match request.order.capture {
                Some(capture) => gpus.record_slots(launches, request, capture, held)?,
                None => gpus.run_slots(launches, request, Ending::OfMessages, held, caller)?,
            }
        }
        self.stage = stage;
        Ok(accepted.streamed)
    }
}

/// Whom a negotiation waits for.
#[derive(Clone, Copy)]
struct Waiting {
    senders: Set,
    receivers: Set,
    streamed_from: Set,
    /// In a capture, the processes that wait in a later collective.
    in_collective: Set,
}

/// As [`Rings::drop_unwanted`]. A sender that is capturing the message would wait for an answer for ever.
pub fn drop_unwanted(group: &Group, rings: &mut Rings) -> Result<Set> {
    let members = &group.members;
    let capturing = members
        .others_where(|from| members.segment(from).rendezvous[members.me].open().is_some_and(Proposal::is_for_graph));
    let owing = rings.drop_unwanted();
    (capturing & owing).first().map_or(Ok(owing), |from| differs_in_graph(Pair { from, to: members.me }))
}

fn differs_in_graph<T>(Pair { from, to }: Pair) -> Result<T> {
    bail!(
        Mismatch,
        "Ranks {from} and {to} disagree on a message in a graph. Both must capture it, with the same sizes and dtypes, and with no \
         earlier message pending between them. Call shrink to go on."
    )
}

//! The processes of a group, whether they are alive, and the first error, with which the whole group fails.

use super::network::{Exit, Network, Running};
use super::roster::{Member, Roster};
use super::segment::{ControlSegment, Lifecycle, MessageRing, OwnSegment};
use crate::ipc::descriptor_server::{DescriptorRequest, Handle, Reply};
use crate::ipc::{Import, Peer};
use crate::memory::Allocation;
use crate::observe::{Call, Latest};
use crate::set::{Set, SharedSet};
use ignis_error::{Error, Result, name_ranks};
use ignis_plan::RankMap;
use ignis_sys::Caller;
use ignis_sys::os::mapping::Mapping;
use ignis_sys::os::process::lock;
use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::time::Duration;

/// Ends the message of a loss.
pub const SHRINK_ADVICE: &str = " Call shrink to go on with the rest.";

/// A process on this node.
struct Neighbour {
    peer: Arc<Peer>,
    segment: Mapping,
    /// Among the processes of the node.
    index: usize,
}

pub struct Members {
    pub me: usize,
    pub ranks: RankMap,
    pub timeout: Duration,
    /// Whether the processes outnumber their cores, so that a spin only keeps the awaited one from running.
    pub crowded: AtomicBool,
    /// Whether a stream may make the store that a wait is for. A stream cannot ring a doorbell, so sleeps are short.
    pub has_gpus: AtomicBool,
    /// Whether a thread waits for another's blocking call, in order to destroy the communicator.
    pub is_destroy_waiting: AtomicBool,
    /// The processes that a wait needs, if one is asleep or has been interrupted.
    pub(super) needed_by_wait: SharedSet,
    /// `None` for a process on another node.
    near: Vec<Option<Neighbour>>,
    /// The processes on this node, in order and as a set.
    neighbours: Vec<usize>,
    here: Set,
    nodes: Vec<usize>,
    pub(super) origins: Vec<usize>,
    network: Option<Running>,
    has_reported: AtomicBool,
    has_called_abort: AtomicBool,
    pub(super) own_segment: OwnSegment,
}

impl Members {
    pub(super) fn new(roster: Roster, mut own_segment: OwnSegment, network: Option<Running>) -> Result<Self> {
        let on_node = |(process, member): (usize, &Member)| Some((process, member.peer.clone()?));
        let users = own_segment.users.insert(roster.members.iter().enumerate().filter_map(on_node).collect());
        let mut near = Vec::from_iter(roster.members.iter().map(|_| None));
        for (index, (process, peer)) in users.iter().cloned().enumerate() {
            let segment = peer.map(roster.members[process].seat.segment_offset, ControlSegment::bytes(users.len()))?;
            near[process] = Some(Neighbour { peer, segment, index });
        }
        let neighbours = Vec::from_iter(users.iter().map(|(process, _)| *process));
        let (crowded, (has_gpus, has_reported, has_called_abort)) = (true.into(), Default::default());
        Ok(Self {
            me: roster.me,
            ranks: roster.ranks(),
            timeout: roster.timeout,
            crowded,
            has_gpus,
            is_destroy_waiting: false.into(),
            needed_by_wait: SharedSet::default(),
            near,
            here: Set::from_iter(neighbours.iter().copied()),
            neighbours,
            nodes: roster.nodes(),
            origins: roster.members.iter().map(|member| member.origin).collect(),
            network,
            has_reported,
            has_called_abort,
            own_segment,
        })
    }

    /// The number of processes on all nodes.
    pub fn count(&self) -> usize {
        self.near.len()
    }

    /// `None` if all the processes are on one node.
    pub fn network(&self) -> Option<&Network> {
        self.network.as_deref()
    }

    pub fn is_near(&self, process: usize) -> bool {
        self.here.has(process)
    }

    pub(super) fn node_of(&self, process: usize) -> usize {
        self.nodes[process]
    }

    pub fn share_a_node(&self, one: usize, other: usize) -> bool {
        self.nodes[one] == self.nodes[other]
    }

    /// The processes of each node.
    pub fn nodes(&self) -> Vec<Vec<usize>> {
        let mut nodes = BTreeMap::<usize, Vec<usize>>::new();
        self.nodes.iter().enumerate().for_each(|(process, &node)| nodes.entry(node).or_default().push(process));
        let mut nodes = Vec::from_iter(nodes.into_values());
        nodes.sort_unstable();
        nodes
    }

    /// The node leader: the first process of this node.
    pub fn leader(&self) -> usize {
        self.neighbours[0]
    }

    fn neighbour(&self, process: usize) -> &Neighbour {
        self.near[process].as_ref().expect("the process is on this node")
    }

    /// The process must be on this node.
    pub fn peer(&self, process: usize) -> &Arc<Peer> {
        &self.neighbour(process).peer
    }

    pub fn peers(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.here.iter().map(|process| self.peer(process))
    }

    /// The process must be on this node.
    pub fn segment(&self, process: usize) -> &ControlSegment {
        // SAFETY: the mapping is of a control segment, whose fields may all be shared and hold any bytes.
        unsafe { &*(self.neighbour(process).segment.address() as *const ControlSegment) }
    }

    /// Both processes must be on this node.
    pub fn ring(&self, from: usize, to: usize) -> &MessageRing {
        let offset = ControlSegment::ring_offset(self.neighbour(to).index) as u64;
        // SAFETY: the mapping has a ring for each process of the node, which may be shared and hold any bytes.
        unsafe { &*((self.neighbour(from).segment.address() + offset) as *const MessageRing) }
    }

    pub fn mine(&self) -> &ControlSegment {
        self.segment(self.me)
    }

    pub(super) fn common(&self) -> &Lifecycle {
        &self.segment(self.leader()).lifecycle
    }

    /// The other processes on this node for which `test` holds.
    pub fn others_where(&self, mut test: impl FnMut(usize) -> bool) -> Set {
        self.neighbours.iter().copied().filter(|&process| process != self.me && test(process)).collect()
    }

    /// The other processes on any node for which `test` holds.
    pub fn any_where(&self, mut test: impl FnMut(usize) -> bool) -> Set {
        self.all_where(|process| process != self.me && test(process))
    }

    /// The processes for which `test` holds, this one included.
    pub fn all_where(&self, mut test: impl FnMut(usize) -> bool) -> Set {
        (0..self.count()).filter(|&process| test(process)).collect()
    }

    /// The processes on this node, this one included.
    pub fn near(&self) -> Set {
        self.here
    }

    /// The other processes on this node.
    pub fn others(&self) -> Set {
        self.here & !Set::of(self.me)
    }

    /// The processes of `set` that are on other nodes.
    pub fn far(&self, set: Set) -> Set {
        set & !self.here
    }

    /// The processes without which the call that was agreed on in `round` cannot end.
    pub fn needed_in(&self, round: u64) -> Set {
        !self.network().map_or(Set::NONE, |network| network.finished(round))
    }

    pub fn own_ranks(&self) -> Range<usize> {
        self.ranks.ranks_of(self.me)
    }

    pub(super) fn ranks_in(&self, set: Set) -> Vec<usize> {
        set.iter().flat_map(|process| self.ranks.ranks_of(process)).collect()
    }

    /// The processes that have died or left.
    pub fn gone(&self) -> Set {
        self.others_where(|process| self.segment(process).lifecycle.left.load(Acquire) || self.peer(process).is_dead())
            | self.network().map_or(Set::NONE, |network| self.far(network.gone()))
    }

    /// The processes that have gone without leaving.
    fn died(&self) -> Set {
        let far = |network: &Network| self.far(network.state().exited(|exit| !matches!(exit, Exit::Left(_))));
        self.others_where(|process| self.peer(process).is_dead() && !self.segment(process).lifecycle.left.load(Acquire))
            | self.network().map_or(Set::NONE, far)
    }

    /// Wakes the processes of `set` that sleep, after a store that they may be waiting for.
    pub fn wake(&self, set: Set) {
        fence(SeqCst);
        (set & self.here).iter().for_each(|process| self.segment(process).doorbell.wake());
    }

    pub fn leave(&self) {
        if self.network.is_some() && self.is_busy(self.me) {
            self.give_up("has left in the middle of a call");
        }
        self.mine().lifecycle.left.store(true, SeqCst);
        self.wake(Set::ALL);
        if let Some(network) = self.network() {
            network.leave(network.activity.round.load(Acquire));
        }
    }

    pub fn abort(&self) {
        self.has_called_abort.store(true, SeqCst);
        self.give_up("has called abort!");
        self.leave();
    }

    pub fn has_called_abort(&self) -> bool {
        self.has_called_abort.load(SeqCst)
    }

    /// Why the group has failed, if it has.
    pub fn first_error(&self) -> Option<Error> {
        let Some(reporter) = self.common().reporter.load(SeqCst).checked_sub(1) else {
            return self.network()?.first_error();
        };
        // SAFETY: a report is written once, before its process is named.
        let report = postcard::from_bytes(unsafe { self.segment(reporter as usize).lifecycle.report.get() });
        Some(report.unwrap_or_else(|_| Error::Communicator("Another process has failed".into())))
    }

    /// Fails the group, and with it every call that this process has not finished. Returns the first failure
    /// that any process has reported, so that all name the same cause rather than each other.
    pub fn fail(&self, error: Error) -> Error {
        let error = self.network().and_then(Network::first_error).unwrap_or(error);
        if !self.has_reported.swap(true, SeqCst) {
            // SAFETY: no one reads the report before the exchange below.
            unsafe { self.mine().lifecycle.report.set(&postcard::to_stdvec(&error).unwrap_or_default()) };
            _ = self.common().reporter.compare_exchange(0, self.me as u64 + 1, SeqCst, SeqCst);
        }
        self.common().aborted_from.fetch_max(!(self.mine().progress.load(Acquire) + 1), SeqCst);
        self.wake(Set::ALL);
        let first_error = self.first_error().unwrap_or(error);
        self.network().into_iter().for_each(|network| network.fail(first_error.clone()));
        first_error
    }

    /// After [`Self::fail`], for a process whose progress includes a launch that has given up.
    pub fn abort_every_call(&self) {
        self.common().aborted_from.fetch_max(!1, SeqCst);
    }

    /// Keeps memory from being reused until every process has let go of the group.
    pub fn keep_for_peers(&self, memory: Arc<Allocation>) {
        *lock(&self.own_segment.exposed) = Some(memory);
    }

    /// Whether this process has failed the group, or has heard that it has failed and acted on that.
    pub(super) fn has_given_up(&self) -> bool {
        self.has_reported.load(SeqCst)
    }

    /// Fails the group for a fault of this process's own. `reason` completes "Lost rank 2, whose process ...".
    ///
    /// An earlier loss is named instead: a launcher stops this process for that very loss, before it has noticed it.
    pub fn give_up(&self, reason: &str) -> Error {
        let lost = self.died() | (self.gone() & self.needed_by_wait.load());
        if lost.any() {
            return self.lose(lost);
        }
        let (ranks, reason) = (self.ranks_in(Set::of(self.me)), reason.chars().take(400).collect::<String>());
        self.fail(Error::PeerLost { message: format!("Lost {}, whose process {reason}", name_ranks(&ranks)), ranks })
    }

    /// Fails the group for the loss of `gone`.
    pub fn lose(&self, gone: Set) -> Error {
        self.fail(self.loss_of(gone))
    }

    pub fn loss_of(&self, gone: Set) -> Error {
        // Processes that left may have done so only because others died, so the dead ones are named.
        let died = gone & self.died();
        let how = self.network().map(Network::state).and_then(|state| {
            self.far(died).iter().find_map(|process| match &state.exits[&process] {
                Exit::Unreachable(how) => Some(how.clone()),
                _ => None,
            })
        });
        let (lost, how) = if died.is_empty() {
            (gone, "has left the communicator")
        } else {
            (died, how.as_deref().unwrap_or("has ended"))
        };
        let ranks = self.ranks_in(lost);
        let whose = if lost.len() > 1 { "each of whose processes" } else { "whose process" };
        let message = format!("Lost {}, {whose} {how}.{SHRINK_ADVICE}", name_ranks(&ranks));
        Error::PeerLost { message, ranks }
    }

    /// Notes the call that this process begins, for timeouts to name. `None` is a collective that it has refused.
    pub fn begin(&self, call: Option<Call>) {
        let latest = Latest(self.mine().latest.load(Relaxed)).followed_by(call).0;
        self.mine().latest.store(latest, Relaxed);
        self.network().into_iter().for_each(|network| network.activity.latest.store(latest, Relaxed));
    }

    /// Lists every rank's last call. For a process on another node, only a recent answer counts.
    pub fn whereabouts(&self) -> String {
        let latest = |process: usize| match self.network().filter(|_| !self.is_near(process)) {
            None => Some(Latest(self.segment(process).latest.load(Relaxed))),
            Some(network) => {
                let answer = network.state().answers.get(&process).copied();
                answer.filter(|(_, at)| at.elapsed() < Duration::from_secs(1)).map(|(status, _)| status.latest)
            }
        };
        Latest::list((0..self.ranks.size()).map(|rank| latest(self.ranks.process_of(rank))))
    }

    pub fn time_out(&self, late: Set) -> Error {
        self.time_out_after(self.timeout, late)
    }

    pub fn time_out_after(&self, timeout: Duration, late: Set) -> Error {
        let (ranks, seconds) = (self.ranks_in(late), timeout.as_secs_f64());
        let message = format!(
            "Timed out after {seconds} s: {} never arrived. Raise timeout: if that is only slowness. {}",
            name_ranks(&ranks),
            self.whereabouts()
        );
        self.fail(Error::Timeout { message, ranks })
    }

    /// Fails if a process has aborted the call that ends at `seq`: it may have changed its tensors while others were
    /// still reading them.
    pub fn check_not_aborted(&self, seq: u64) -> Result<()> {
        // Those reads must come before this one. Without the fence, an Arm processor may make them afterwards.
        fence(Acquire);
        if !self.common().aborted_from.load(SeqCst) > seq {
            return Ok(());
        }
        Err(self.first_error().unwrap_or_else(|| Error::Communicator("The call was abandoned".into())))
    }

    /// Must come before touching a peer's memory in the call that ends at `seq`. Either a failing process
    /// sees the commitment, or this one sees the failure.
    pub fn commit(&self, seq: u64) -> Result<()> {
        self.mine().committed.store(seq, SeqCst);
        self.check_not_aborted(seq)
    }

    /// Ends the call that [`Self::commit`] began, unless another process has aborted it.
    pub fn complete(&self, seq: u64) -> Result<()> {
        self.check_not_aborted(seq).map(|()| self.mine().progress.store(seq, Release))
    }

    pub fn is_busy(&self, process: usize) -> bool {
        self.near[process].as_ref().is_some_and(|Neighbour { peer, .. }| {
            let segment = self.segment(process);
            segment.committed.load(SeqCst) > segment.progress.load(Acquire) && !peer.is_torn_down()
        })
    }

    /// Whether no process can be touching another's memory.
    pub fn are_quiet(&self) -> bool {
        !self.neighbours.iter().any(|&process| self.is_busy(process))
    }

    /// Arrives at the barrier `seq` without waiting. With `on_streams`, it also sets the flags that the peers' streams
    /// wait on.
    pub fn arrive(&self, seq: u64, on_streams: bool) {
        self.mine().progress.store(seq, Release);
        if on_streams {
            self.others().iter().for_each(|process| self.segment(process).flags[self.me].store(seq, Release));
        }
        fence(SeqCst);
        if self.behind(seq).is_empty() {
            self.wake(self.others());
        }
    }

    pub fn behind(&self, seq: u64) -> Set {
        self.others_where(|process| self.segment(process).progress.load(Acquire) < seq)
    }

    /// Waits for another process's descriptor server.
    pub fn await_reply(
        &self,
        process: usize,
        mut request: DescriptorRequest,
        caller: &mut dyn Caller,
    ) -> Result<Option<Handle>> {
        let mut answer = None;
        self.drive_until(
            || Set::of(process),
            false,
            caller,
            || match request.poll()? {
                Reply::Done(handle) => {
                    answer = handle;
                    Ok(super::Pace::Done)
                }
                Reply::NotYet | Reply::Closed => Ok(super::Pace::Waiting(Set::of(process))),
            },
        )?;
        Ok(answer)
    }

    /// Another process's GPU slab, mapped for `devices`.
    pub fn import(&self, process: usize, id: NonZeroU64, devices: &[usize], caller: &mut dyn Caller) -> Result<Import> {
        let peer = self.peer(process);
        if let Some(import) = peer.imported(id, devices) {
            return Ok(import);
        }
        let mut handle = peer.take_pushed(id);
        if handle.is_none() && peer.is_dead() {
            // The last slab that it pushed may still be in our descriptor server's socket.
            caller.wait(Duration::from_millis(100), || {
                handle = peer.take_pushed(id);
                Ok(handle.is_some())
            })?;
        }
        if handle.is_none() {
            handle = self.await_reply(process, DescriptorRequest::ask(&peer.contact, id)?, caller)?;
        }
        let handle = handle.ok_or_else(|| self.lose(Set::of(process)))?;
        caller.once(|| peer.import(id, handle, devices))
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        self.leave();
        self.here.iter().for_each(|process| self.segment(process).lifecycle.released.insert(self.me));
    }
}

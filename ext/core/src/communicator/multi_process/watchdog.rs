//! The watchdog of a communicator on GPUs. A stream or a kernel that waits for another process cannot tell
//! that it has died, so this thread does, and ends the wait. It never calls the driver, which may be blocked.

use super::exposed::Exposed;
use crate::control::Members;
use crate::exec::gpu::Status;
use crate::set::Set;
use ignis_error::{Error, Result};
use ignis_sys::os::clock::Instant;
use ignis_sys::os::process::{lock, spawn};
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(20);
/// A thread or a kernel that waits should time out first, since it knows better who is late.
const HEAD_START: Duration = Duration::from_millis(300);
/// A value that ends any wait on a flag. Streams compare by signed difference.
const OPEN: u64 = 1 << 62;

/// A message that a stream waits to be filled.
struct Awaited {
    sender: usize,
    number: u64,
    since: Instant,
}

pub struct Watchdog {
    members: Arc<Members>,
    status: Arc<Status>,
    messages: Mutex<Vec<Awaited>>,
    /// While this is set, any failure of the group counts: a sender's stream whose flags are forced sends whatever it
    /// has.
    pub is_receiving: Arc<AtomicBool>,
    pub exposed: Arc<Exposed>,
    /// Once this is set, a kernel may be waiting at any time, since the host sees no replay.
    pub has_graphs: Arc<AtomicBool>,
    /// How many launches of streamed messages have been queued.
    pub message_launches: AtomicU64,
}

impl Watchdog {
    pub fn start(members: &Arc<Members>, status: &Arc<Status>) -> Result<Arc<Self>> {
        let (group, is_receiving) = (Arc::downgrade(members), Arc::new(AtomicBool::new(false)));
        let (exposed, has_graphs) = (Arc::<Exposed>::default(), Arc::new(AtomicBool::new(false)));
        let (receiving, buffers, replaying) = (is_receiving.clone(), exposed.clone(), has_graphs.clone());
        let judge = move |outcome: Result<()>| {
            let Some(members) = group.upgrade() else { return outcome };
            let judgement = match outcome {
                Ok(()) if receiving.load(Acquire) || replaying.load(Acquire) => {
                    members.first_error().map_or(Ok(()), Err)
                }
                Ok(()) => members.check_not_aborted(members.mine().committed.load(Acquire)),
                Err(error) => Err(fail_for_kernel(&members, error)),
            };
            judgement.inspect_err(|_| buffers.revoke(&members))
        };
        _ = status.judge.set(Box::new(judge));
        let group = Arc::downgrade(members);
        _ = status.whereabouts.set(Box::new(move || group.upgrade().map_or(String::new(), |all| all.whereabouts())));

        let watchdog = Arc::new(Self {
            members: members.clone(),
            status: status.clone(),
            messages: Mutex::default(),
            is_receiving,
            exposed,
            has_graphs,
            message_launches: 0.into(),
        });
        status.tell_time();
        let own = watchdog.clone();
        members.peers().for_each(|peer| peer.start_using());
        spawn("watchdog", move || {
            let mut last_move = (0, Instant::now());
            while own.look(&mut last_move) || Arc::strong_count(&own) > 1 {
                own.members.peers().for_each(|peer| peer.forget_released());
                std::thread::sleep(TICK);
                own.status.tell_time();
            }
            own.members.peers().for_each(|peer| peer.stop_using());
        })?;
        Ok(watchdog)
    }

    pub fn expect_message(&self, sender: usize, number: u64) {
        lock(&self.messages).push(Awaited { sender, number, since: Instant::now() });
    }

    /// Returns whether a stream may be waiting.
    fn look(&self, last_move: &mut (u64, Instant)) -> bool {
        let (members, mine) = (&*self.members, self.members.mine());
        let (gone, mut messages) = (members.gone(), lock(&self.messages));
        let is_streaming = self.watch_slots(gone);
        let filled = |message: &Awaited| &members.ring(message.sender, members.me).message(message.number).filled;
        messages.retain(|message| filled(message).load(Acquire) < message.number);
        let (committed, progress) = (mine.committed.load(SeqCst), mine.progress.load(Acquire));
        let is_busy = committed > progress;
        if !is_busy || progress != last_move.0 {
            *last_move = (progress, Instant::now());
        }
        if !is_busy && messages.is_empty() {
            return is_streaming;
        }

        let deadline = members.timeout.saturating_add(HEAD_START);
        let senders = |test: &dyn Fn(&Awaited) -> bool| {
            Set::from_iter(messages.iter().filter(|message| test(message)).map(|message| message.sender))
        };
        let lost = gone & (senders(&|_| true) | if is_busy { members.behind(committed) } else { Set::NONE });
        let late = senders(&|message| message.since.elapsed() > deadline)
            | if last_move.1.elapsed() > deadline { self.slowest() } else { Set::NONE };
        match self.status.check().err().or_else(|| members.first_error().filter(|_| !messages.is_empty())) {
            Some(failure) => members.fail(failure),
            None if lost.any() => members.lose(lost),
            None if late.any() => members.time_out(late),
            None => return true,
        };
        self.force_flags();
        messages.drain(..).for_each(|message| filled(&message).store(message.number, SeqCst));
        true
    }

    /// A launch through slots that gives up still counts as progress, and one of messages or in a graph is never committed to.
    /// Returns whether one of messages may be waiting.
    fn watch_slots(&self, gone: Set) -> bool {
        let is_streaming = self.message_launches.load(SeqCst) > self.members.mine().message_launches.load(Acquire);
        let is_uncommitted = is_streaming || self.has_graphs.load(Acquire);
        if self.status.has_fault() {
            _ = self.status.check();
        } else if !is_uncommitted {
            return false;
        }
        // With slots, each process has one rank.
        self.status.tell_gone(gone.first_word());
        let has_failed = self.members.first_error().is_some();
        if has_failed {
            self.status.abort();
        }
        is_streaming && !has_failed
    }

    fn slowest(&self) -> Set {
        let (members, progress) = (&self.members, |process| self.members.segment(process).progress.load(Acquire));
        let near = || members.near().iter();
        let least = near().map(progress).min().unwrap_or(0);
        near().filter(|&process| progress(process) <= least).collect()
    }

    /// Ends every wait of this process's streams and kernels, after the group has failed. A late store by a peer may
    /// lower a flag again, until the next tick.
    pub fn force_flags(&self) {
        self.exposed.revoke(&self.members);
        self.status.abort();
        self.members.mine().flags[..self.members.count()].iter().for_each(|flag| flag.store(OPEN, SeqCst));
    }
}

/// The error to raise for the one in the status words. If a kernel has found it, the group fails.
fn fail_for_kernel(members: &Members, error: Error) -> Error {
    let first_error = match error {
        Error::PeerLost { ranks, .. } => members.lose(Set::of(members.ranks.process_of(ranks[0]))),
        Error::Timeout { .. } | Error::Mismatch(_) => members.fail(error),
        _ => return members.first_error().unwrap_or(error),
    };
    members.abort_every_call();
    first_error
}

//! The watchdog of a communicator on GPUs. A stream or a kernel that waits for another process cannot tell
//! that it has died, so this thread does, and ends the wait. It never calls the driver, which may be blocked.

use super::exposed::Exposed;
use crate::clock::Instant;
use crate::gpu::Status;
use crate::group::{Members, Set, each_of};
use crate::process::{lock, spawn};
use crate::{Error, Result};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(20);
/// A thread or a kernel that waits has the same patience, and knows better who is late.
const HEAD_START: Duration = Duration::from_millis(300);
/// Streams compare by signed difference.
const OPEN: u64 = 1 << 62;

/// A letter that a stream waits to be filled.
struct Awaited {
    sender: usize,
    number: u64,
    since: Instant,
}

pub struct Watch {
    members: Arc<Members>,
    status: Arc<Status>,
    letters: Mutex<Vec<Awaited>>,
    /// While this is set, any failure counts: a sender's stream that is forced open sends whatever it has.
    pub is_receiving: Arc<AtomicBool>,
    pub exposed: Arc<Exposed>,
}

impl Watch {
    pub fn start(members: &Arc<Members>, status: &Arc<Status>) -> Result<Arc<Self>> {
        let (group, is_receiving) = (Arc::downgrade(members), Arc::new(AtomicBool::new(false)));
        let exposed = Arc::<Exposed>::default();
        let (receiving, buffers) = (is_receiving.clone(), exposed.clone());
        let judge = move |outcome: Result<()>| {
            let Some(members) = group.upgrade() else { return outcome };
            let judgement = match outcome {
                Ok(()) if receiving.load(Acquire) => members.verdict().map_or(Ok(()), Err),
                Ok(()) => members.check_unspoiled(members.mine().committed.load(Acquire)),
                Err(error @ Error::Timeout { .. }) => Err(members.fail(error)),
                Err(error) => Err(members.verdict().unwrap_or(error)),
            };
            judgement.inspect_err(|_| buffers.revoke(&members))
        };
        _ = status.judge.set(Box::new(judge));
        let group = Arc::downgrade(members);
        _ = status.whereabouts.set(Box::new(move || group.upgrade().map_or(String::new(), |all| all.whereabouts())));

        let watch = Arc::new(Self {
            members: members.clone(),
            status: status.clone(),
            letters: Mutex::default(),
            is_receiving,
            exposed,
        });
        status.tell_time();
        let own = watch.clone();
        members.peers().for_each(|peer| peer.start_using());
        spawn("watch", move || {
            let mut last_move = (0, Instant::now());
            while own.look(&mut last_move) || Arc::strong_count(&own) > 1 {
                own.members.peers().for_each(|peer| peer.forget_released());
                std::thread::sleep(TICK);
                own.status.tell_time();
            }
            own.members.peers().for_each(|peer| peer.stop_using());
        })?;
        Ok(watch)
    }

    pub fn expect_letter(&self, sender: usize, number: u64) {
        lock(&self.letters).push(Awaited { sender, number, since: Instant::now() });
    }

    /// Returns whether a stream may be waiting.
    fn look(&self, last_move: &mut (u64, Instant)) -> bool {
        let (members, mine) = (&*self.members, self.members.mine());
        let (gone, mut letters) = (members.gone(), lock(&self.letters));
        let filled = |letter: &Awaited| &members.board(letter.sender).trays[members.me].letter(letter.number).filled;
        letters.retain(|letter| filled(letter).load(Acquire) < letter.number);
        let (committed, progress) = (mine.committed.load(SeqCst), mine.progress.load(Acquire));
        let is_busy = committed > progress;
        if !is_busy || progress != last_move.0 {
            *last_move = (progress, Instant::now());
        }
        if !is_busy && letters.is_empty() {
            return false;
        }

        let patience = members.timeout.saturating_add(HEAD_START);
        let senders = |test: &dyn Fn(&Awaited) -> bool| {
            letters.iter().filter(|letter| test(letter)).fold(0, |set: Set, letter| set | 1 << letter.sender)
        };
        let lost = gone & (senders(&|_| true) | if is_busy { members.behind(committed) } else { 0 });
        let late = senders(&|letter| letter.since.elapsed() > patience)
            | if last_move.1.elapsed() > patience { self.hindmost() } else { 0 };
        match self.status.check().err().or_else(|| members.verdict().filter(|_| !letters.is_empty())) {
            Some(failure) => members.fail(failure),
            None if lost != 0 => members.lose(lost),
            None if late != 0 => members.time_out(late),
            None => return true,
        };
        self.open_gates();
        letters.drain(..).for_each(|letter| filled(&letter).store(letter.number, SeqCst));
        true
    }

    fn hindmost(&self) -> Set {
        let (members, progress) = (&self.members, |process| self.members.board(process).progress.load(Acquire));
        let near = || each_of(members.others() | 1 << members.me);
        let least = near().map(progress).min().unwrap_or(0);
        near().filter(|&process| progress(process) <= least).fold(0, |set, process| set | 1 << process)
    }

    /// Only after the group has failed. A late store by a peer may close a gate again, until the next tick.
    pub fn open_gates(&self) {
        self.exposed.revoke(&self.members);
        self.status.abort();
        self.members.mine().gates.iter().for_each(|gate| gate.store(OPEN, SeqCst));
    }
}

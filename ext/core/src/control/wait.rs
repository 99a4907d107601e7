//! Every wait for another process: it spins, then yields, then sleeps, and checks for deaths and the deadline
//! throughout.

use super::Members;
use super::stall_detector::StallDetector;
use super::trickle::Trickle;
use crate::set::Set;
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::os::clock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

/// A yield is a system call, which would double the time of a small collective.
const SPIN: Duration = Duration::from_micros(20);
/// Ruby's lock is kept this long, for the reason given at [`ignis_sys::caller::briefly`].
const BRIEF: Duration = Duration::from_micros(100);
/// Waking takes some tens of microseconds, which is noise only in a wait longer than this.
const AWAKE: Duration = Duration::from_millis(3);
const AWAKE_IF_CROWDED: Duration = Duration::from_micros(200);
/// A waiter that has been silent for this long has been stopped.
const HEARTBEAT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    Done,
    Moved,
    Waiting(Set),
}

impl Pace {
    pub fn after_step(is_done: bool) -> Self {
        if is_done { Self::Done } else { Self::Moved }
    }

    pub fn until_none_of(late: Set) -> Self {
        if late.is_empty() { Self::Done } else { Self::Waiting(late) }
    }
}

impl Members {
    /// Calls `step` until it is done. It fails if it has to wait while one of `needed` is gone, or waits too
    /// long. Unless its steps are `brief`, other threads run from the start.
    pub fn drive_until(
        &self,
        needed: impl Fn() -> Set + Sync,
        brief: bool,
        caller: &mut dyn Caller,
        step: impl FnMut() -> Result<Pace> + Send,
    ) -> Result<()> {
        self.drive_within(self.timeout, needed, brief, caller, step)
    }

    /// As [`Self::drive_until`], with another timeout than the group's.
    pub(super) fn drive_within(
        &self,
        timeout: Duration,
        needed: impl Fn() -> Set + Sync,
        brief: bool,
        caller: &mut dyn Caller,
        mut step: impl FnMut() -> Result<Pace> + Send,
    ) -> Result<()> {
        let crowded = self.crowded.load(Relaxed);
        let spin = match self.network() {
            _ if crowded => Duration::ZERO,
            Some(_) => BRIEF,
            None => SPIN,
        };
        if brief && self.briefly(spin, &mut step)? {
            return Ok(());
        }
        let (mut since, (awaited, said_at)) = (None, &*self.mine().awaits);
        let (network, mut stall_detector) = (self.network(), StallDetector::default());
        let longest_nap = caller.longest_nap();
        let spares_core = !brief && caller.is_in_background();
        let mut trickle = (spares_core && network.is_some()).then(Trickle::default);
        let outcome = caller.drive(&mut || {
            // Read before the step, which then sees whatever a process did before it left.
            let (first_error, gone) = (self.first_error(), self.gone());
            let has_traffic = self.drive_network();
            let late = match step()? {
                Pace::Done => return Ok(true),
                Pace::Moved => {
                    since = None;
                    return Ok(false);
                }
                Pace::Waiting(late) => late,
            };
            let waited = since.get_or_insert_with(clock::Instant::now).elapsed();
            let lost = if gone.is_empty() { gone } else { gone & needed() };
            if (first_error.is_some() || lost.any())
                && (network.is_none() || self.has_given_up() || stall_detector.has_lagged())
            {
                return Err(first_error.map_or_else(|| self.lose(lost), |first_error| self.fail(first_error)));
            }
            if let Some(network) = network {
                network.activity.awaits.store(late);
                stall_detector.enquire(network, self.far(late), waited);
            }
            if waited > timeout && first_error.is_none() && lost.is_empty() {
                let culprits = network.map_or_else(
                    || Some(self.holding_up(late, timeout)),
                    |network| stall_detector.culprits(self, network, late),
                );
                if let Some(culprits) = culprits {
                    return Err(self.time_out_after(timeout, culprits));
                }
            }
            if has_traffic {
                return Ok(false);
            }
            let short_nap = trickle.as_mut().and_then(|trickle| trickle.nap(waited));
            if short_nap.is_some() || waited > if crowded || spares_core { AWAKE_IF_CROWDED } else { AWAKE } {
                self.needed_by_wait.store(needed());
                awaited.store(late);
                said_at.store(clock::system_time().as_micros() as u64, Release);
                let nap = if self.has_gpus.load(Relaxed) { (waited / 16).min(longest_nap) } else { longest_nap };
                if let (Some(network), None) = (network, short_nap) {
                    network.rest();
                }
                let mut last = Ok(Pace::Waiting(late));
                self.mine().doorbell.sleep(short_nap.unwrap_or(nap), || {
                    last = step();
                    !matches!(last, Ok(Pace::Waiting(_)))
                });
                since = since.filter(|_| last != Ok(Pace::Moved));
                return Ok(last? == Pace::Done);
            }
            if waited >= spin {
                std::thread::yield_now();
            }
            Ok(false)
        });
        said_at.store(0, Release);
        if !matches!(outcome, Err(Error::Interrupted)) {
            self.needed_by_wait.store(Set::NONE);
        }
        network.into_iter().for_each(|network| network.activity.awaits.store(Set::NONE));
        outcome
    }

    /// Returns whether anything has happened. Another thread of this process may be asleep, waiting for just that.
    fn drive_network(&self) -> bool {
        let has_traffic = self.network().is_some_and(|network| network.drive(0));
        if has_traffic {
            self.wake(Set::of(self.me));
        }
        has_traffic
    }

    fn holding_up(&self, late: Set, timeout: Duration) -> Set {
        let fresh_since = clock::system_time().saturating_sub(HEARTBEAT.min(timeout / 2)).as_micros() as u64;
        self.follow(late, |process| {
            let (awaited, said_at) = &*self.segment(process).awaits;
            if said_at.load(Acquire) > fresh_since { awaited.load() } else { Set::NONE }
        })
    }

    /// Follows `late` to the processes that do not themselves wait. If all do, it is a deadlock among them.
    pub(super) fn follow(&self, late: Set, awaited_by: impl Fn(usize) -> Set) -> Set {
        let (mut reached, mut newest) = (late, late);
        while newest.any() {
            newest = newest.iter().fold(Set::NONE, |set, process| set | awaited_by(process)) & !reached;
            reached |= newest;
        }
        let causes =
            Set::from_iter(reached.iter().filter(|&process| process != self.me && awaited_by(process).is_empty()));
        if causes.is_empty() { late } else { causes }
    }

    fn briefly(&self, spin: Duration, step: &mut impl FnMut() -> Result<Pace>) -> Result<bool> {
        let (mut start, mut yields) = (None, spin.is_zero());
        for polls in 1u32.. {
            match step()? {
                Pace::Done => return Ok(true),
                Pace::Waiting(_) if yields => std::thread::yield_now(),
                Pace::Waiting(_) => std::hint::spin_loop(),
                Pace::Moved => {}
            }
            self.drive_network();
            if yields || polls % 32 == 0 || self.network().is_some() {
                let waited = start.get_or_insert_with(Instant::now).elapsed();
                if waited > BRIEF {
                    break;
                }
                yields = waited >= spin;
            }
        }
        Ok(false)
    }

    /// Arrives at the barrier `seq`, and waits for all the others.
    pub fn barrier(&self, seq: u64, on_streams: bool, caller: &mut dyn Caller) -> Result<()> {
        self.arrive(seq, on_streams);
        self.drive_until(|| Set::ALL, true, caller, || Ok(Pace::until_none_of(self.behind(seq))))
    }
}

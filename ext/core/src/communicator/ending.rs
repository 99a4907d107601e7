//! The ways in which a communicator ends.

use super::Communicator;
use super::body::Body;
use crate::control::{Group, Survivors, network};
use crate::memory::deferred_free;
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::caller::Abortable;
use ignis_sys::os::process::lock;
use std::io::Write;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// How long the queue's thread may take to let go of its tensors after an abort.
const ABORTING: Duration = Duration::from_secs(5);

impl Communicator {
    /// Ends this communicator, and returns one of the processes that are left. If they need a quorum and have none, it may be
    /// called again without that need.
    pub fn shrink(&self, needs_quorum: bool, caller: &mut dyn Caller) -> Result<Self> {
        let minority = lock(&self.minority).take();
        let group = if minority.is_none() {
            self.dissolve("has ended in a shrink. Use the one that it returned, if it did", caller)?
        } else {
            None
        };
        let caller = &mut Abortable::new(caller, &self.shared.aborted);
        let mut survivors = group.map(|group| group.shrink(caller)).transpose()?.or(minority);
        loop {
            if let Some(Survivors { lack_of_quorum: Some(error), .. }) = &survivors
                && needs_quorum
            {
                let error = error.clone();
                *lock(&self.minority) = survivors;
                return Err(error);
            }
            match Self::of(survivors.map(|survivors| survivors.group), &self.options, caller) {
                Err((Error::PeerLost { .. } | Error::Timeout { .. }, Some(failed))) => {
                    survivors = Some(failed.shrink(caller)?);
                }
                Err((error, _)) => return Err(error),
                Ok(rest) => {
                    deferred_free::sweep();
                    // Raised here, it would leave this process out of the others' shrink.
                    rest.shared.errors.adopt_from(&self.shared.errors);
                    return Ok(rest);
                }
            }
        }
    }

    /// Ends this communicator for the one that has grown from it.
    pub(super) fn hand_over_to(&self, grown: &Self, caller: &mut dyn Caller) -> Result<()> {
        if let Some(group) = self.dissolve("has ended in a grow. Use the one that it returned", caller)? {
            group.supersede();
        }
        deferred_free::sweep();
        grown.shared.errors.adopt_from(&self.shared.errors);
        Ok(())
    }

    /// Ends all but the group, if there is one. `how` completes "This communicator ...".
    fn dissolve(&self, how: &'static str, caller: &mut dyn Caller) -> Result<Option<Group>> {
        self.shared.queue.close();
        let group = self.after_queue(None, caller, |body, caller| {
            if let Body::Ended(earlier) = body {
                return Body::ended(earlier);
            }
            self.dismiss_raised_failure();
            self.acknowledge_failure();
            let finished = body.finish(caller);
            let group = body.end(how);
            if finished == Err(Error::Interrupted) { Err(Error::Interrupted) } else { Ok(group) }
        });
        self.shared.queue.join();
        group
    }

    /// For when the program knows that the communicator has failed: a call has told it, or it starts afresh.
    pub fn acknowledge_failure(&self) {
        self.shared.errors.fatal_raised.mark();
    }

    /// Whether a call or a stream has told the program that the communicator has failed.
    fn is_failure_known(&self) -> bool {
        self.shared.errors.fatal_raised.is_marked() || self.status().is_some_and(|status| status.has_reported())
    }

    /// The program's streams outlive the communicator, and must not raise what it has already handled.
    fn dismiss_raised_failure(&self) {
        if let Some(status) = self.status()
            && self.is_failure_known()
        {
            status.dismiss();
        }
    }

    /// While `wait` runs, another thread's blocking receive is cancelled unless its message comes soon.
    pub fn cancelling_receives<T>(&self, wait: impl FnOnce() -> T) -> T {
        let set = |is_waiting| {
            if let Some(members) = self.shared.members.upgrade() {
                members.is_destroy_waiting.store(is_waiting, Ordering::Release);
            }
        };
        set(true);
        let result = wait();
        set(false);
        result
    }

    /// Ends every call and leaves the group, at once and from any thread.
    pub fn abort(&self) {
        self.shared.aborted.store(true, Ordering::SeqCst);
        self.acknowledge_failure();
        if let Some(members) = self.shared.members.upgrade() {
            members.abort();
        }
        if let Some(status) = self.status() {
            status.abort();
        }
    }

    /// For the process's exit. Returns once the queue's thread has let go of all tensors. Queued messages are sent however
    /// long that takes, but any other call that is still under way after `grace` is aborted.
    pub fn halt(&self, grace: Duration) {
        let queue = &self.shared.queue;
        queue.close();
        while !queue.await_empty(grace) {
            if !queue.is_at_message() && !self.is_delivering() {
                return self.abort_queue();
            }
        }
    }

    /// Whether a message is still on its way to another node.
    fn is_delivering(&self) -> bool {
        let Some(members) = self.shared.members.upgrade().filter(|_| !self.has_failed()) else { return false };
        members.network().is_some_and(|network| {
            let gone = network.gone();
            network.traffic().receivers(gone).any()
        })
    }

    /// The other processes are told that this one has ended, since the program never called `abort!`.
    fn abort_queue(&self) {
        if let Some(members) = self.shared.members.upgrade() {
            members.give_up("has ended with a call unfinished");
        }
        self.abort();
        self.shared.queue.await_empty(ABORTING);
    }

    /// Lets the calls that are still queued end, but for receives whose messages do not come, and leaves the group.
    pub fn destroy(&self, caller: &mut dyn Caller) -> Result<()> {
        self.dismiss_raised_failure();
        self.shared.queue.close();
        let waited = self.await_queue(caller);
        if self.is_busy() {
            self.abort_queue();
        }
        self.shared.queue.join();
        let (mut body, was_aborted) = (lock(&self.shared.body), self.shared.aborted.load(Ordering::Acquire));
        let outcome = waited.and_then(|()| if was_aborted { Ok(()) } else { body.finish(caller) });
        drop(body.end("has been destroyed"));
        drop(lock(&self.minority).take());
        self.shared.observer.flush();
        deferred_free::sweep();
        let unseen = self.take_unseen_error();
        outcome?;
        network::await_departures(caller)?;
        ignis_sys::gpu::await_retired(caller)?;
        unseen.map_or(Ok(()), Err)
    }

    fn take_unseen_error(&self) -> Option<Error> {
        if self.is_failure_known() {
            self.acknowledge_failure();
        }
        self.shared.errors.take_last()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // A forked child must not leave the group in its parent's name.
        if !self.process.is_current() {
            std::mem::forget((self.shared.clone(), lock(&self.minority).take()));
            return;
        }
        self.shared.queue.close();
        if !self.is_busy() {
            drop(lock(&self.shared.body).end("has been destroyed"));
        }
        // No call is left that could raise it.
        if let Some(error) = self.take_unseen_error() {
            _ = writeln!(std::io::stderr(), "ignis-collective: {error}");
        }
    }
}

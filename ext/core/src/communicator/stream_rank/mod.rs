//! A rank with NCCL's rules: a call only puts work on a stream, and returns before any other rank has made it.
//!
//! A [`super::Communicator`] agrees on each call first, so that a mismatch changes nothing. Here one is found only when the streams
//! get there, and it fails the communicator. Each rank counts as a process of its group, even if several are in one.

mod address;
mod call;
mod call_log;
mod checks;
mod gate;
mod health;
mod ordering;
mod queue;
mod route;
mod start;
mod steps;
mod through_host;
mod through_slots;

pub use address::Address;
pub use call::{Action, Call, Shape};
pub use queue::queue_group;
pub use start::Config;

use crate::exec::gpu::Status;
use crate::memory::{deferred_free, in_flight};
use crate::set::Set;
use address::Reservation;
use health::Health;
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::caller::{Abortable, Uninterruptible};
use ignis_sys::gpu::{Context, Relaxed, await_retired};
use ignis_sys::os::process::lock;
use queue::Queue;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// If another rank is late, the watchdog or a kernel should time out first and name it.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Place {
    pub rank: usize,
    pub size: usize,
}

pub struct StreamRank {
    pub place: Place,
    pub context: &'static Context,
    pub config: Config,
    timeout: Duration,
    health: Arc<Health>,
    /// Where its kernels are told to give up, if any wait for other ranks.
    status: Option<Arc<Status>>,
    /// `None` once it has ended.
    queue: Mutex<Option<Queue>>,
    /// Each rank's, for a split or a shrink. A rank that is alone has none.
    addresses: Vec<Address>,
    _reservation: Option<Reservation>,
}

impl StreamRank {
    /// Why the communicator has failed, if it has. It never waits.
    pub fn check_health(&self) -> Result<()> {
        self.health.check()
    }

    /// Waits for all calls so far. It fails if any of them has been left unfinished.
    pub fn finish(&self) -> Result<()> {
        let _relaxed = Relaxed::enter();
        let last = lock(&self.queue).as_ref().map_or(Ok(None), |queue| queue.ordering.last())?;
        let Some(last) = last else { return Ok(()) };
        let mut caller = Uninterruptible;
        let caller: &mut dyn Caller = &mut Abortable::new(&mut caller, &self.health.has_stopped);
        if !caller.wait(self.timeout.saturating_add(GRACE), || last.is_done())? {
            let own = Set::of(self.place.rank);
            let message = format!(
                "Timed out after {} s: earlier work on the stream has not finished",
                self.timeout.as_secs_f64()
            );
            return Err(self
                .health
                .members
                .as_ref()
                .map_or(Error::Timeout { message, ranks: vec![0] }, |members| members.time_out(own)));
        }
        self.health.check_own_calls()
    }

    /// Lets the calls end, and leaves. It leaves after an error too.
    pub fn destroy(&self) -> Result<()> {
        let outcome = if self.health.has_stopped.load(SeqCst) { Ok(()) } else { self.finish() };
        if outcome.is_ok() && self.health.check().is_ok() {
            let mut queue = lock(&self.queue);
            _ = queue
                .iter_mut()
                .flat_map(|queue| &mut queue.route)
                .try_for_each(|route| route.flush(&mut Uninterruptible));
        }
        self.abort();
        await_retired(&mut Uninterruptible).and(outcome)
    }

    /// Ends every call, lets their streams go on, and leaves. Other ranks fail only if they have needed this one, or come to.
    pub fn abort(&self) {
        self.stop();
        self.health.members.iter().for_each(|members| members.leave());
        let _relaxed = Relaxed::enter();
        let Some(queue) = lock(&self.queue).take() else { return };
        if let Ok(Some(last)) = queue.ordering.last() {
            in_flight::push(last, Box::new(queue));
        }
        in_flight::reap_all();
        deferred_free::sweep();
    }

    /// Ends every call. It needs no lock and makes no call to the driver, since another thread may be waiting in either.
    fn stop(&self) {
        self.health.has_stopped.store(true, SeqCst);
        // A launch that gives up counts as finished, so those who wait for it must be told.
        if let Some(members) = &self.health.members
            && (self.queue.try_lock().is_err() || members.is_busy(members.me) || self.health.is_in_call.load(SeqCst))
        {
            members.give_up("has aborted the communicator");
        }
        self.status.iter().for_each(|status| status.abort());
    }
}

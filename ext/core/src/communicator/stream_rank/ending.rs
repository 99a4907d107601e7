//! The ways in which a rank's calls, and the rank itself, end.

use super::StreamRank;
use crate::communicator::multi_process::GRACE;
use crate::memory::{Kind, Pool, in_flight};
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::caller::Uninterruptible;
use ignis_sys::gpu::{Relaxed, await_retired};
use ignis_sys::os::process::lock;
use std::sync::atomic::Ordering::SeqCst;

impl StreamRank {
    /// Waits for all calls so far. It fails if any of them has been left unfinished.
    pub fn finish(&self) -> Result<()> {
        let _relaxed = Relaxed::enter();
        let last = lock(&self.queue).as_ref().map_or(Ok(None), |queue| queue.ordering.last())?;
        let Some(last) = last else { return Ok(()) };
        let caller: &mut dyn Caller = &mut self.health.caller();
        if caller.wait(self.timeout.saturating_add(GRACE), || last.is_done())? {
            return self.health.check_own_calls();
        }
        let (seconds, rank) = (self.timeout.as_secs_f64(), self.place.rank);
        let message = format!("Timed out after {seconds} s: the work on rank {rank}'s streams has not finished");
        Err(Error::Timeout { message, ranks: vec![rank] })
    }

    /// Lets the calls end, and leaves. It leaves after an error too.
    pub fn destroy(&self) -> Result<()> {
        let outcome = if self.health.has_stopped.load(SeqCst) { Ok(()) } else { self.finish() };
        if outcome.is_err() {
            self.stop();
        } else if self.health.check().is_ok()
            && let Some(route) = lock(&self.queue).as_mut().and_then(|queue| queue.route.as_mut())
        {
            route.flush(&mut Uninterruptible);
        }
        self.leave();
        // Giving memory back may wait for the GPU, so an abort leaves that to a later destroy.
        let gpu = self.context.device;
        [Kind::Gpu(gpu), Kind::Pinned(gpu)].into_iter().filter_map(Pool::existing).for_each(|pool| pool.release(0));
        await_retired(&mut Uninterruptible).and(outcome)
    }

    /// Ends every call, lets their streams go on, and leaves. Other ranks fail only if they have needed this one, or come to.
    pub fn abort(&self) {
        self.stop();
        self.leave();
    }

    /// Ends every call. It takes no lock and makes no call to the driver, since another thread may be waiting in either.
    pub(super) fn stop(&self) {
        self.health.has_stopped.store(true, SeqCst);
        // A launch that gives up counts as finished, so those who wait for it must be told.
        if let Some(members) = &self.health.members
            && (self.queue.try_lock().is_err() || members.is_busy(members.me) || self.health.is_in_call.load(SeqCst))
        {
            members.give_up("has aborted the communicator");
        }
        self.status.iter().for_each(|status| status.abort());
    }

    fn leave(&self) {
        self.health.members.iter().for_each(|members| members.leave());
        let _relaxed = Relaxed::enter();
        let Some(queue) = lock(&self.queue).take() else { return };
        // A kernel that has been told to give up reports nothing, so a replay would fail unseen.
        if self.health.has_stopped.load(SeqCst) && queue.route.is_some() && queue.ordering.has_graphs() {
            let error =
                Error::Communicator("It has been aborted while graphs hold its calls. Do not replay those.".into());
            (self.config.alarm)(self.place.rank, &error);
        }
        if let Ok(Some(last)) = queue.ordering.last() {
            in_flight::push(last, Box::new(queue));
        }
        in_flight::reap_all();
    }
}

//! A call that its caller does not wait for.

use super::queue::Raised;
use super::results::Made;
use crate::exec::gpu::{Order, Status};
use ignis_error::Result;
use ignis_sys::Caller;
use ignis_sys::gpu::Event;
use ignis_sys::os::process::lock;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Duration;

#[derive(Default)]
pub struct Work {
    outcome: Mutex<Option<Result<Made>>>,
    ended: Condvar,
    on_end: Option<Box<dyn Fn() + Send + Sync>>,
    /// To be told when the call's error is raised.
    raised: OnceLock<Raised>,
    /// For a call that is queued on streams already: their ends, and where it reports a failure.
    streams: Option<(Vec<Event>, Arc<Status>)>,
}

impl Work {
    /// For the queue, whose thread calls `on_end` before anyone can see that the call has ended.
    pub fn notifying(on_end: impl Fn() + Send + Sync + 'static) -> Self {
        Self { on_end: Some(Box::new(on_end)), ..Self::default() }
    }

    pub fn on_streams(made: Made, order: &Order, status: Option<&Arc<Status>>) -> Result<Self> {
        let events = order.streams.iter().map(|stream| stream.record()).collect::<Result<_>>()?;
        let streams = status.map(|status| (events, status.clone()));
        Ok(Self { outcome: Some(Ok(made)).into(), streams, ..Self::default() })
    }

    /// Whoever sees the outcome sees what `leave_queue` has done, and the other way round.
    pub(super) fn end(&self, outcome: Result<Made>, raised: Option<Raised>, leave_queue: impl FnOnce()) {
        let mut slot = lock(&self.outcome);
        *slot = Some(outcome);
        if let Some(raised) = raised {
            _ = self.raised.set(raised);
        }
        if let Some(on_end) = &self.on_end {
            on_end();
        }
        leave_queue();
        self.ended.notify_all();
    }

    pub fn has_succeeded(&self) -> bool {
        matches!(*lock(&self.outcome), Some(Ok(_)))
    }

    /// A call that has failed is done too.
    pub fn is_done(&self) -> bool {
        let has_passed = |(events, status): &(Vec<Event>, Arc<Status>)| {
            status.check().is_err() || events.iter().all(|event| event.is_done() != Ok(false))
        };
        lock(&self.outcome).is_some() && self.streams.as_ref().is_none_or(has_passed)
    }

    /// The call has a deadline of its own, and goes on if this wait is interrupted.
    pub fn wait(&self, caller: &mut dyn Caller) -> Result<Made> {
        if let Some((events, status)) = &self.streams {
            caller.wait(Duration::MAX, || Ok(self.is_done()))?;
            events.iter().try_for_each(|event| event.is_done().map(drop))?;
            status.report()?;
        }
        if lock(&self.outcome).is_none() {
            let nap = caller.longest_nap();
            caller.drive(&mut || Ok(self.await_end(nap)))?;
        }
        let outcome = lock(&self.outcome).clone().unwrap_or(Err(ignis_error::Error::Interrupted));
        if let Some(raised) = self.raised.get() {
            raised.mark();
        }
        outcome
    }

    /// Lets go of what the call has made.
    pub fn forget_results(&self) {
        lock(&self.outcome).iter_mut().flatten().for_each(|made| made.memory.clear());
    }

    fn await_end(&self, timeout: Duration) -> bool {
        self.ended
            .wait_timeout_while(lock(&self.outcome), timeout, |outcome| outcome.is_none())
            .is_ok_and(|(outcome, _)| outcome.is_some())
    }
}

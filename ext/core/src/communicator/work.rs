//! A call that its caller does not wait for.

use super::results::Made;
use crate::device::Event;
use crate::gpu::{Order, Status};
use crate::process::lock;
use crate::{Caller, Result};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

#[derive(Default)]
pub struct Work {
    outcome: Mutex<Option<Result<Made>>>,
    ended: Condvar,
    /// For a call that is queued on streams already: their ends, and where it reports a failure.
    streams: Option<(Vec<Event>, Arc<Status>)>,
}

impl Work {
    pub fn on_streams(made: Made, order: &Order, status: Option<&Arc<Status>>) -> Result<Self> {
        let events = order.streams.iter().map(|stream| stream.record()).collect::<Result<_>>()?;
        Ok(Self {
            outcome: Some(Ok(made)).into(),
            ended: Condvar::new(),
            streams: status.map(|status| (events, status.clone())),
        })
    }

    pub(super) fn end(&self, outcome: Result<Made>) {
        *lock(&self.outcome) = Some(outcome);
        self.ended.notify_all();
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
            caller.drive(&mut || Ok(self.await_end(Duration::from_millis(10))))?;
        }
        lock(&self.outcome).clone().unwrap_or(Err(crate::Error::Interrupted))
    }

    /// Lets go of what the call has made.
    pub fn forget_results(&self) {
        lock(&self.outcome).iter_mut().flatten().for_each(|made| made.memory.clear());
    }

    fn await_end(&self, patience: Duration) -> bool {
        self.ended
            .wait_timeout_while(lock(&self.outcome), patience, |outcome| outcome.is_none())
            .is_ok_and(|(outcome, _)| outcome.is_some())
    }
}

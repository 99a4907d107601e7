//! Whether a rank has failed. Any thread may ask, and none waits for a call or for the driver.

use crate::communicator::multi_process::report;
use crate::control::Members;
use ignis_error::{Error, Result};
use ignis_sys::caller::{Abortable, Uninterruptible};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

/// Is told, with the rank, why calls that have returned are left unfinished. Their streams go on only afterwards.
pub type Alarm = fn(usize, &Error);

pub struct Health {
    /// `None` for a rank that is alone.
    pub members: Option<Arc<Members>>,
    /// Whether the program has ended the rank's calls.
    pub has_stopped: AtomicBool,
    /// Whether a thread is in a call on the host, which other ranks may count on from its start.
    pub is_in_call: AtomicBool,
    has_unfinished: AtomicBool,
    alarm: Alarm,
}

impl Health {
    pub fn new(members: Option<Arc<Members>>, alarm: Alarm) -> Self {
        Self { members, has_stopped: false.into(), is_in_call: false.into(), has_unfinished: false.into(), alarm }
    }

    pub fn check(&self) -> Result<()> {
        if self.has_stopped.load(SeqCst) {
            return Err(Error::aborted());
        }
        self.members.as_ref().and_then(|members| members.first_error()).map_or(Ok(()), Err)
    }

    /// Its waits end once the rank is stopped.
    pub fn caller(&self) -> Abortable<'_> {
        // The value has no size, so nothing leaks.
        Abortable::new(Box::leak(Box::new(Uninterruptible)), &self.has_stopped)
    }

    /// Fails only if the failure has cost this rank a call.
    pub fn check_own_calls(&self) -> Result<()> {
        if self.has_unfinished.load(SeqCst) { self.check() } else { Ok(()) }
    }

    /// Fails the group, for a call that other ranks may have begun.
    pub fn fail(&self, error: &Error) {
        let Some(members) = self.members.as_ref().filter(|_| !self.has_stopped.load(SeqCst)) else { return };
        match error {
            Error::Mismatch(_) => members.fail(error.clone()),
            _ => report(members, error),
        };
    }

    /// For when the group's failure ends a call that has returned.
    pub fn announce(&self) {
        if let (Some(members), Err(error)) = (&self.members, self.check())
            && !self.has_stopped.load(SeqCst)
            && !self.has_unfinished.swap(true, SeqCst)
        {
            (self.alarm)(members.me, &error);
        }
    }
}

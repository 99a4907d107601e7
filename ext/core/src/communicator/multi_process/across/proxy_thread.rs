//! The proxy thread, which does the host's share of staged GPU calls, in order, while their callers go on.
//!
//! A call's copies are all queued on its stream at once, each behind a flag that this thread sets. The thread never
//! calls the driver, so a blocked stream cannot hold it up.

use super::{Execution, Runner, Terms};
use crate::communicator::multi_process::report;
use crate::communicator::multi_process::schedule::Schedule;
use crate::communicator::multi_process::watchdog::Watchdog;
use crate::control::Members;
use crate::exec::{Bindings, OwnedBindings};
use ignis_error::Result;
use ignis_sys::caller::Uninterruptible;
use ignis_sys::os::process::spawn;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

pub struct ProxyThread(Sender<(Arc<Schedule>, OwnedBindings, Terms)>);

impl ProxyThread {
    pub fn start(members: &Arc<Members>, watchdog: &Arc<Watchdog>) -> Result<Self> {
        let ((sender, calls), members, watchdog) =
            (channel::<(Arc<Schedule>, OwnedBindings, Terms)>(), members.clone(), watchdog.clone());
        spawn("proxy", move || {
            for (schedule, bindings, terms) in calls {
                let execution = Execution {
                    members: &members,
                    schedule: &schedule,
                    bindings: bindings.get(),
                    runner: Runner::BehindStream,
                    terms,
                };
                if let Err(error) = execution.run(&mut Uninterruptible) {
                    // In this order: once the flags are set, the stream overwrites what UCX might be sending.
                    report(&members, &error);
                    watchdog.force_flags();
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn dispatch(&self, schedule: Arc<Schedule>, bindings: Bindings, terms: Terms) {
        _ = self.0.send((schedule, bindings.to_owned(), terms));
    }
}

//! The proxy thread, which does the host's share of staged GPU calls, in order, while their callers go on.
//!
//! A call's copies are all queued on its stream at once, each behind a flag that this thread sets. The thread never
//! calls the driver, so a blocked stream cannot hold it up.

use super::{Compute, Resources, ThreadRunner};
use crate::communicator::multi_process::program::{Program, Run};
use crate::communicator::multi_process::report;
use crate::communicator::multi_process::watchdog::Watchdog;
use crate::control::Members;
use crate::exec::{Bindings, OwnedBindings};
use ignis_error::Result;
use ignis_sys::caller::Uninterruptible;
use ignis_sys::os::process::spawn;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

pub struct ProxyThread(Sender<(Arc<Program>, OwnedBindings, Run)>);

impl ProxyThread {
    pub fn start(members: &Arc<Members>, resources: Resources, watchdog: &Arc<Watchdog>) -> Result<Self> {
        let (sender, calls) = channel::<(Arc<Program>, OwnedBindings, Run)>();
        let (members, watchdog) = (members.clone(), watchdog.clone());
        spawn("proxy", move || {
            for (program, bindings, run) in calls {
                let (compute, bindings) = (Compute::BehindStream, bindings.get());
                let runner = ThreadRunner { members: &members, resources: &resources, compute, bindings, run };
                if let Err(error) = runner.run(&program, &mut Uninterruptible) {
                    // In this order: once the flags are set, the stream overwrites what UCX might be sending.
                    report(&members, &error);
                    watchdog.force_flags();
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn dispatch(&self, program: Arc<Program>, bindings: Bindings, run: Run) {
        _ = self.0.send((program, bindings.to_owned(), run));
    }
}

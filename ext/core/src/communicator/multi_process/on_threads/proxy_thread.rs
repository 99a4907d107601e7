//! The proxy thread, which does the host's share of GPU calls between nodes, in order, while their callers go on.
//!
//! It never calls the driver, which another thread may hold while it waits for the call's stream. So either a call's copies are all
//! queued at once, each behind a flag that this thread sets, or one kernel stays for the whole call and takes its commands.

use super::gpu_queue::GpuQueue;
use super::{Compute, Resources, ThreadRunner};
use crate::communicator::multi_process::program::{Program, Run};
use crate::communicator::multi_process::report;
use crate::communicator::multi_process::watchdog::Watchdog;
use crate::control::{Members, Pace};
use crate::exec::gpu::CommandRing;
use crate::exec::{Bindings, OwnedBindings};
use crate::memory::Allocation;
use crate::set::Set;
use ignis_error::Result;
use ignis_sys::caller::Uninterruptible;
use ignis_sys::os::process::spawn;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

/// What a call needs if its slots are on the GPU.
#[derive(Clone)]
pub struct Served {
    pub ring: Arc<CommandRing>,
    pub scratch: Arc<Allocation>,
}

struct Call {
    program: Arc<Program>,
    bindings: OwnedBindings,
    run: Run,
    served: Option<Served>,
}

pub struct ProxyThread(Sender<Call>);

impl ProxyThread {
    pub fn start(members: &Arc<Members>, resources: Resources, watchdog: &Arc<Watchdog>) -> Result<Self> {
        let (sender, calls) = channel::<Call>();
        let (members, watchdog) = (members.clone(), watchdog.clone());
        spawn("proxy", move || {
            for call in calls {
                if let Err(error) = call.run(&members, &resources) {
                    // In this order: once the flags are set, the stream overwrites what UCX might be sending.
                    report(&members, &error);
                    watchdog.force_flags();
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn dispatch(&self, program: Arc<Program>, bindings: Bindings, run: Run, served: Option<Served>) {
        _ = self.0.send(Call { program, bindings: bindings.to_owned(), run, served });
    }
}

impl Call {
    fn run(&self, members: &Members, resources: &Resources) -> Result<()> {
        let (bindings, run) = (self.bindings.get(), self.run);
        let step_through = |compute| {
            ThreadRunner { members, resources, compute, bindings, run, is_in_background: false }
                .run(&self.program, &mut Uninterruptible)
        };
        let Some(Served { ring, scratch }) = &self.served else { return step_through(Compute::BehindStream) };

        ring.begin_call()?;
        let has_begun =
            || Ok(if ring.has_done(ring.count_posted()) { Pace::Done } else { Pace::Waiting(Set::of(members.me)) });
        members.drive_until(|| members.needed_in(run.round), true, &mut Uninterruptible, has_begun)?;
        step_through(Compute::Gpu { queue: GpuQueue::Kernel(ring), scratch: scratch.address() })?;
        ring.end_call()
    }
}

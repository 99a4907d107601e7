//! Ends a call of the test whose flag never arrives, long before the communicator's timeout would.

use crate::control::Members;
use crate::memory::Allocation;
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::os::clock::Instant;
use std::sync::Arc;
use std::time::Duration;

/// On one node, a call takes microseconds, or some time slices if processes take turns on a GPU.
const FOR_EIGHT_RANKS: Duration = Duration::from_secs(2);

/// How long a call may take.
#[derive(Clone, Copy)]
pub struct Bound {
    time: Duration,
    /// Whether the communicator's timeout leaves so little that a call which runs out of it may only be slow.
    pub is_cut_short: bool,
}

impl Bound {
    /// `timeout` is the communicator's, which must not run out first.
    pub fn new(members: Option<&Members>, ranks: usize, timeout: Duration) -> Self {
        let enough = match members.and_then(Members::network) {
            // The first call also makes the connections.
            Some(network) => network.access.link_timeout,
            None => FOR_EIGHT_RANKS * ranks.div_ceil(8) as u32,
        };
        let most = timeout / 4 * 3;
        Self { time: enough.min(most), is_cut_short: most < enough }
    }
}

/// A caller whose waits are bounded while a call runs. Those before it are not, since a peer may be loading kernels.
pub struct Bounded<'a> {
    caller: &'a mut dyn Caller,
    members: Option<Arc<Members>>,
    tensors: Vec<Arc<Allocation>>,
    bound: Duration,
    has_launched: bool,
}

/// What the group fails with, so that its other processes can tell a failed test from any other fault.
pub fn test_failed() -> Error {
    Error::Transport("The communicator has failed its self-test".into())
}

/// Returns the error to go on with. A peer may be stuck in a call that this process has finished, so all calls are aborted.
pub fn fail_test(members: Option<&Members>) -> Error {
    let Some(members) = members else { return test_failed() };
    let first_error = members.fail(test_failed());
    members.abort_every_call();
    first_error
}

impl<'a> Bounded<'a> {
    pub fn new(
        caller: &'a mut dyn Caller,
        members: Option<Arc<Members>>,
        tensors: Vec<Arc<Allocation>>,
        bound: Bound,
    ) -> Self {
        Self { caller, members, tensors, bound: bound.time, has_launched: false }
    }

    /// Bounds all later waits. Between processes, they are bounded anyway while any on the node is in a call.
    pub fn note_launch(&mut self) {
        self.has_launched = true;
    }
}

impl Caller for Bounded<'_> {
    fn drive(&mut self, step: &mut (dyn FnMut() -> Result<bool> + Send)) -> Result<()> {
        let (members, bound, has_launched) = (self.members.as_deref(), self.bound, self.has_launched);
        let mut since = None::<Instant>;
        self.caller.drive(&mut || {
            let is_done = step()?;
            // A neighbour whose call is stuck may be held up in the driver, and unable to say so.
            let is_running = has_launched || members.is_some_and(|members| !members.are_quiet());
            since = is_running.then(|| since.unwrap_or_else(Instant::now));
            if !is_done && since.is_some_and(|since| since.elapsed() > bound) {
                return Err(fail_test(members));
            }
            Ok(is_done)
        })
    }

    fn longest_nap(&self) -> Duration {
        self.caller.longest_nap()
    }

    fn let_fibers_run(&mut self) -> Result<bool> {
        self.caller.let_fibers_run()
    }

    fn keep_alive(&mut self) -> KeepAlive {
        Box::new(self.tensors.clone())
    }
}

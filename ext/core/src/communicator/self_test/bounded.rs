//! Ends a call of the test whose flag never arrives, long before the communicator's timeout would.

use crate::control::Members;
use crate::memory::Allocation;
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::os::clock::Instant;
use std::sync::Arc;
use std::time::Duration;

/// A call takes microseconds, or some time slices if processes take turns on a GPU.
const ON_ONE_NODE: Duration = Duration::from_secs(2);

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
    /// `timeout` is the communicator's, which must not run out first.
    pub fn new(
        caller: &'a mut dyn Caller,
        members: Option<Arc<Members>>,
        tensors: Vec<Arc<Allocation>>,
        timeout: Duration,
    ) -> Self {
        // Between nodes, the first call also makes the connections.
        let network = members.as_deref().and_then(Members::network);
        let bound = network.map_or(ON_ONE_NODE, |network| network.access.link_timeout).min(timeout / 4 * 3);
        Self { caller, members, tensors, bound, has_launched: false }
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

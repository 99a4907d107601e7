//! A receive whose message does not come must not hold up the end of its communicator. It is cancelled after a last wait.

use ignis_error::Error;
use ignis_sys::os::clock::Instant;
use std::sync::OnceLock;
use std::time::Duration;

/// Short, since the other processes must hear of the end within a second.
const LAST_WAIT: Duration = Duration::from_millis(250);

/// One receive's last wait.
#[derive(Default)]
pub struct LastWait(OnceLock<Instant>);

impl LastWait {
    /// The wait begins with the first call, so call it only once the communicator is ending.
    pub fn is_over(&self) -> bool {
        self.0.get_or_init(Instant::now).elapsed() > LAST_WAIT
    }
}

pub fn cancelled() -> Error {
    Error::Communicator("The call was cancelled: its communicator ended while a receive had no message".into())
}

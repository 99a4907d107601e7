//! The errors of asynchronous calls that the program has not seen. It may never wait for such a call, and must not go on as
//! if that had succeeded. So every call that it makes before the error has been raised fails too, and so does `destroy!`.
//!
//! That depends only on the order of the program's own steps, and not on how soon the call fails.

use ignis_error::Error;
use ignis_sys::os::process::lock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

const EARLIER: &str = "An earlier asynchronous call has failed, and nothing has waited for it.";

/// Numbers the program's calls, and the moments at which errors are raised, in one sequence.
pub fn next_number() -> u64 {
    static NUMBERS: AtomicU64 = AtomicU64::new(0);
    NUMBERS.fetch_add(1, Relaxed)
}

/// When an error was first raised.
#[derive(Clone)]
pub struct Raised(Arc<AtomicU64>);

impl Default for Raised {
    fn default() -> Self {
        Self(Arc::new(u64::MAX.into()))
    }
}

impl Raised {
    pub fn mark(&self) {
        self.0.fetch_min(next_number(), Relaxed);
    }

    pub fn is_marked(&self) -> bool {
        self.is_before(u64::MAX)
    }

    fn is_before(&self, number: u64) -> bool {
        self.0.load(Relaxed) < number
    }
}

struct Failure {
    error: Error,
    call: u64,
    raised: Raised,
}

#[derive(Default)]
pub struct Errors {
    /// The failures that have left the communicator usable.
    failures: Mutex<Vec<Failure>>,
    has_failures: AtomicBool,
    /// The one that has ended it. Later calls fail by themselves then, and it is enough that one of them raises.
    fatal: Mutex<Option<Error>>,
    pub fatal_raised: Raised,
}

impl Errors {
    pub fn record(&self, error: &Error, call: u64, is_fatal: bool) -> Raised {
        if is_fatal {
            lock(&self.fatal).get_or_insert_with(|| error.clone());
            return self.fatal_raised.clone();
        }
        if let Some(heir) = lock(&self.failures).iter().find(|failure| failure.call == call) {
            return heir.raised.clone();
        }
        let raised = Raised::default();
        self.add(Failure { error: error.clone(), call, raised: raised.clone() });
        raised
    }

    fn add(&self, failure: Failure) {
        lock(&self.failures).push(failure);
        self.has_failures.store(true, Release);
    }

    /// The error for a blocking call that is made now, if it must fail.
    #[inline]
    pub fn take(&self) -> Option<Error> {
        if self.has_failures.load(Acquire) {
            self.take_before(next_number()).map(|failure| failure.error)
        } else {
            None
        }
    }

    /// The error for the asynchronous call with that number, if it must fail. It is raised once either call's Work has raised it.
    pub fn inherit(&self, call: u64) -> Option<Error> {
        let Failure { error, raised, .. } = self.take_before(call)?;
        self.add(Failure { error: error.clone(), call, raised });
        Some(error)
    }

    /// Has the next call raise an error that an earlier communicator's program has not seen.
    pub fn adopt_from(&self, earlier: &Self) {
        if let Some(error) = earlier.take() {
            self.record(&error, next_number(), false);
        }
    }

    #[cold]
    fn take_before(&self, call: u64) -> Option<Failure> {
        let mut failures = lock(&self.failures);
        let earlier: Vec<Failure> = failures.extract_if(.., |failure| failure.call < call).collect();
        self.has_failures.store(!failures.is_empty(), Release);
        let failure = earlier.into_iter().find(|failure| !failure.raised.is_before(call))?;
        Some(Failure { error: as_earlier(failure.error), ..failure })
    }

    /// Any error that has not been raised, at the communicator's end.
    pub fn take_last(&self) -> Option<Error> {
        let fatal = lock(&self.fatal).take().filter(|_| !self.fatal_raised.is_marked());
        self.take().or(fatal)
    }
}

fn as_earlier(error: Error) -> Error {
    match error {
        _ if error.to_string().starts_with(EARLIER) => error,
        Error::Mismatch(cause) => Error::Mismatch(format!("{EARLIER} {cause}")),
        other => Error::Communicator(format!("{EARLIER} {other}")),
    }
}

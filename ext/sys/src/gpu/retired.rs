//! Driver objects whose release may wait for the GPU. A thread of their own drops them, so that no
//! finalizer and no watchdog ever does.

use crate::Caller;
use crate::os::process::{PerProcess, Process, lock, spawn};
use ignis_error::Result;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A GPU that is stuck must not hold up a `destroy!` or an exit.
const TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Backlog {
    objects: VecDeque<Box<dyn Send>>,
    has_thread: bool,
    exiting: bool,
}

static BACKLOG: PerProcess<Mutex<Backlog>> = PerProcess::new();

pub struct Retired<T: Send + 'static>(ManuallyDrop<T>, Process);

impl<T: Send> Retired<T> {
    pub fn new(object: T) -> Self {
        Self(ManuallyDrop::new(object), Process::current())
    }
}

impl<T: Send> std::ops::Deref for Retired<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> std::ops::DerefMut for Retired<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: Send> Drop for Retired<T> {
    fn drop(&mut self) {
        if !self.1.is_current() {
            return;
        }
        let mut backlog = lock(BACKLOG.get());
        // SAFETY: the object is not used again.
        backlog.objects.push_back(Box::new(unsafe { ManuallyDrop::take(&mut self.0) }));
        if !backlog.has_thread && !backlog.exiting {
            backlog.has_thread = spawn("retire", || std::iter::from_fn(next).for_each(drop)).is_ok();
        }
    }
}

fn next() -> Option<Box<dyn Send>> {
    let mut backlog = lock(BACKLOG.get());
    let object = if backlog.exiting { None } else { backlog.objects.pop_front() };
    backlog.has_thread = object.is_some();
    object
}

pub fn await_retired(caller: &mut dyn Caller) -> Result<()> {
    caller.wait(TIMEOUT, || Ok(!lock(BACKLOG.get()).has_thread)).map(drop)
}

/// For the process's exit, when the driver takes itself apart.
pub fn stop_retiring() {
    lock(BACKLOG.get()).exiting = true;
    let start = Instant::now();
    while lock(BACKLOG.get()).has_thread && start.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(1));
    }
}

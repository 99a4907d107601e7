//! The lock that lets threads share a communicator.

use crate::errors::Result;
use ignis_error::bail;
use magnus::value::{Opaque, ReprValue};
use magnus::{Mutex, Ruby, gc};

pub const CANNOT_WAIT: &str = "The communicator is in the middle of a call, and a trap handler or a tensor's own method cannot wait for that. Use a new Thread.";

pub struct CallLock {
    /// Ruby's own, so that waiting for it can be interrupted and lets other fibers run.
    lock: Opaque<Mutex>,
    /// Held by the next thread while it waits. Ruby's locks are not fair: without this, a thread that calls in a loop
    /// would starve the others.
    queue: Opaque<Mutex>,
}

pub struct CallGuard(Mutex);

impl CallLock {
    /// Until `build` has put the locks where they are marked, only the stack keeps them alive.
    pub fn make<T>(ruby: &Ruby, build: impl FnOnce(Self) -> T) -> T {
        let (lock, queue) = (ruby.mutex_new(), ruby.mutex_new());
        let built = build(Self { lock: lock.into(), queue: queue.into() });
        std::hint::black_box((lock, queue));
        built
    }

    pub fn mark(&self, marker: &gc::Marker) {
        marker.mark(self.lock);
        marker.mark(self.queue);
    }

    /// `None` if another thread holds the lock or waits for it.
    pub fn try_take(&self, ruby: &Ruby) -> Option<CallGuard> {
        let mutex = ruby.get_inner(self.lock);
        (!ruby.get_inner(self.queue).is_locked() && mutex.trylock()).then(|| CallGuard(mutex))
    }

    /// Whether [`Self::take`] would fail now, because it would have to wait and may not.
    pub fn is_out_of_reach(&self, ruby: &Ruby) -> Result<bool> {
        let (mutex, queue) = (ruby.get_inner(self.lock), ruby.get_inner(self.queue));
        if !mutex.is_locked() && !queue.is_locked() {
            return Ok(false);
        }
        Ok(is_in_trap_handler(ruby)? || mutex.funcall("owned?", ())?)
    }

    pub fn take(&self, ruby: &Ruby) -> Result<CallGuard> {
        if let Some(lock) = self.try_take(ruby) {
            return Ok(lock);
        }
        let (mutex, queue) = (ruby.get_inner(self.lock), ruby.get_inner(self.queue));
        acquire(ruby, queue)?;
        let taken = acquire(ruby, mutex);
        _ = queue.unlock();
        taken.map(|()| CallGuard(mutex))
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

/// Ruby refuses a trap handler even a lock that is free.
pub fn is_in_trap_handler(ruby: &Ruby) -> Result<bool> {
    let mutex = ruby.mutex_new();
    match mutex.lock().and_then(|()| mutex.unlock()) {
        Err(error) if error.is_kind_of(ruby.exception_thread_error()) => Ok(true),
        outcome => Ok(outcome.map(|()| false)?),
    }
}

/// A trap handler may try a lock, but not wait for one.
fn acquire(ruby: &Ruby, mutex: Mutex) -> Result<()> {
    match if mutex.trylock() { Ok(()) } else { mutex.lock() } {
        Err(error) if error.is_kind_of(ruby.exception_thread_error()) => bail!(Communicator, "{CANNOT_WAIT}"),
        outcome => Ok(outcome?),
    }
}

//! The lock that lets threads and fibers share a communicator.

use crate::errors::Result;
use crate::gvl;
use ignis_error::bail;
use magnus::value::{Opaque, ReprValue};
use magnus::{Mutex, Ruby, gc};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, ThreadId};

const CANNOT_WAIT: &str = "The communicator is in the middle of a call, and a trap handler or a tensor's own method cannot wait for that. Use a new Thread.";
const WOULD_BLOCK: &str = "Another fiber of this thread is in the middle of a call, and could never end it while this one waits. Make this call in Fiber.schedule too.";

/// The calls under way in this process, of all communicators. It changes only with the GVL.
static CALLS: AtomicUsize = AtomicUsize::new(0);

pub fn is_any_held() -> bool {
    CALLS.load(Relaxed) > 0
}

pub struct CallLock {
    /// Ruby's own, so that waiting for it can be interrupted and lets other fibers run.
    lock: Opaque<Mutex>,
    /// Held by the next thread while it waits. Ruby's locks are not fair: without this, a thread that calls in a loop
    /// would starve the others.
    queue: Opaque<Mutex>,
    /// The thread whose call may let other fibers run. It stays set if that thread ends during the call, since Ruby then
    /// unlocks, and never resumes the fiber.
    scheduling_thread: Cell<Option<ThreadId>>,
}

pub struct CallGuard<'a> {
    mutex: Mutex,
    scheduling_thread: &'a Cell<Option<ThreadId>>,
    /// Whether the call before was left unfinished for good.
    pub follows_abandoned_call: bool,
}

impl CallLock {
    /// Until `build` has put the locks where they are marked, only the stack keeps them alive.
    pub fn make<T>(ruby: &Ruby, build: impl FnOnce(Self) -> T) -> T {
        let (lock, queue) = (ruby.mutex_new(), ruby.mutex_new());
        let built = build(Self { lock: lock.into(), queue: queue.into(), scheduling_thread: None.into() });
        std::hint::black_box((lock, queue));
        built
    }

    pub fn mark(&self, marker: &gc::Marker) {
        marker.mark(self.lock);
        marker.mark(self.queue);
    }

    /// `None` if another thread holds the lock or waits for it, or if fibers are involved.
    pub fn try_take(&self, ruby: &Ruby) -> Option<CallGuard<'_>> {
        let mutex = ruby.get_inner(self.lock);
        let is_plain = self.scheduling_thread.get().is_none() && !gvl::has_fiber_scheduler(ruby);
        (is_plain && !ruby.get_inner(self.queue).is_locked() && mutex.trylock()).then(|| self.guard(mutex, None))
    }

    /// Why [`Self::take`] would fail now, if it would have to wait and may not.
    pub fn obstacle(&self, ruby: &Ruby) -> Result<Option<&'static str>> {
        let (mutex, queue) = (ruby.get_inner(self.lock), ruby.get_inner(self.queue));
        if !mutex.is_locked() && !queue.is_locked() {
            return Ok(None);
        }
        if is_in_trap_handler(ruby)? || mutex.funcall("owned?", ())? {
            return Ok(Some(CANNOT_WAIT));
        }
        Ok(self.would_block_holder(ruby).then_some(WOULD_BLOCK))
    }

    pub fn take(&self, ruby: &Ruby) -> Result<CallGuard<'_>> {
        if let Some(lock) = self.try_take(ruby) {
            return Ok(lock);
        }
        if self.would_block_holder(ruby) {
            bail!(Communicator, "{WOULD_BLOCK}");
        }
        let (mutex, queue) = (ruby.get_inner(self.lock), ruby.get_inner(self.queue));
        acquire(ruby, queue)?;
        let taken = acquire(ruby, mutex);
        _ = queue.unlock();
        taken.map(|()| self.guard(mutex, gvl::fiber_scheduler(ruby).map(|_| thread::current().id())))
    }

    fn would_block_holder(&self, ruby: &Ruby) -> bool {
        self.scheduling_thread.get() == Some(thread::current().id())
            && ruby.get_inner(self.lock).is_locked()
            && gvl::fiber_scheduler(ruby).is_none()
    }

    fn guard(&self, mutex: Mutex, thread: Option<ThreadId>) -> CallGuard<'_> {
        let follows_abandoned_call = self.scheduling_thread.replace(thread).is_some();
        CALLS.store(CALLS.load(Relaxed) + 1, Relaxed);
        CallGuard { mutex, scheduling_thread: &self.scheduling_thread, follows_abandoned_call }
    }
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        CALLS.store(CALLS.load(Relaxed) - 1, Relaxed);
        self.scheduling_thread.set(None);
        _ = self.mutex.unlock();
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

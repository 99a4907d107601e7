//! Has a stream wait while a thread does a task on the host. The stream stores the task's ticket in pinned memory, and waits for
//! the word beside it. Both words are then cleared, so a graph can replay that.
//!
//! The thread never calls the driver, which another thread may hold while it waits for that very stream.

use super::ordering::OnStream;
use crate::memory::{Allocation, Kind, Pool, in_flight};
use ignis_error::Result;
use ignis_sys::Caller;
use ignis_sys::caller::Uninterruptible;
use ignis_sys::os::process::{lock, spawn};
use rustc_hash::FxHashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

const TICKET: usize = 0;
/// On a cache line of its own.
const DONE: usize = 16;

type Task = Arc<dyn Fn() + Send + Sync>;

#[derive(Default)]
struct Tasks {
    /// By ticket, with whether a graph has it.
    waiting: FxHashMap<u64, (Task, bool)>,
    issued: u64,
    is_closed: bool,
}

struct Shared {
    words: Arc<Allocation>,
    tasks: Mutex<Tasks>,
    changed: Condvar,
}

/// Its thread goes on for as long as a stream or a graph has a task.
pub struct Gate(Arc<Shared>);

/// Withdraws a task.
struct Ticket(Arc<Shared>, u64);

impl Gate {
    pub fn new(gpu: usize) -> Result<Self> {
        let words = Pool::of(Kind::Pinned(gpu))?.allocate(8 * (DONE + 1))?;
        let shared = Arc::new(Shared { words, tasks: Mutex::default(), changed: Condvar::new() });
        [TICKET, DONE].into_iter().for_each(|index| shared.word(index).store(0, Release));
        let own = shared.clone();
        spawn("gate", move || own.serve()).map(|()| Self(shared))
    }

    /// Tasks must not overlap, on whichever streams they are.
    pub fn queue(&self, on: &mut OnStream, task: impl Fn() + Send + Sync + 'static) -> Result<()> {
        let (shared, mut tasks) = (&self.0, lock(&self.0.tasks));
        tasks.issued += 1;
        let ticket = tasks.issued;
        tasks.waiting.insert(ticket, (Arc::new(task), on.capture.is_some()));
        drop(tasks);
        shared.changed.notify_one();
        on.held.push(Box::new(Ticket(shared.clone(), ticket)));
        // SAFETY: the ticket holds the words.
        unsafe {
            on.stream.write(shared.word(TICKET), ticket)?;
            on.stream.wait_until(shared.word(DONE), 1)?;
            on.stream.write(shared.word(DONE), 0)
        }
    }
}

impl Shared {
    fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned host memory that lives as long as `self`, and is only used atomically.
        unsafe { AtomicU64::from_ptr((self.words.address() as *mut u64).add(index)) }
    }

    fn serve(&self) {
        in_flight::never_reap_here();
        while self.await_task() {
            let is_due = || {
                std::thread::yield_now();
                Ok(self.word(TICKET).load(Acquire) != 0 || lock(&self.tasks).waiting.is_empty())
            };
            _ = <dyn Caller>::wait(&mut Uninterruptible, Duration::MAX, is_due);
            let ticket = self.word(TICKET).load(Acquire);
            if ticket != 0 {
                self.word(TICKET).store(0, Release);
                self.take(ticket).into_iter().for_each(|task| task());
                self.word(DONE).store(1, Release);
            }
        }
    }

    /// Returns false if none will ever come.
    fn await_task(&self) -> bool {
        let tasks = self.changed.wait_while(lock(&self.tasks), |tasks| tasks.waiting.is_empty() && !tasks.is_closed);
        !tasks.unwrap_or_else(PoisonError::into_inner).waiting.is_empty()
    }

    fn take(&self, ticket: u64) -> Option<Task> {
        let waiting = &mut lock(&self.tasks).waiting;
        match waiting.get(&ticket)? {
            (task, true) => Some(task.clone()),
            _ => waiting.remove(&ticket).map(|(task, _)| task),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let _task = lock(&self.0.tasks).waiting.remove(&self.1);
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        lock(&self.0.tasks).is_closed = true;
        self.0.changed.notify_one();
    }
}

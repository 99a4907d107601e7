//! Calls that have returned while their GPU work goes on. Each keeps its tensors and whatever else it
//! touches alive here, even if its communicator is gone.

use ignis_error::Result;
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::{Event, Stream};
use ignis_sys::os::process::{PerProcess, lock};
use smallvec::{SmallVec, smallvec};
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

/// A word of registered host memory in which launches count their ends. That costs the host far less than an event.
pub trait Counter: Send + Sync {
    fn word(&self) -> &AtomicU64;

    /// Fails if the GPU has faulted, since nothing counts after that.
    fn check_gpu(&self) -> Result<()>;
}

/// The polls of a counter for each question to the driver.
const POLLS_A_CHECK: usize = 64;

/// The end of a call: an event for each launch unit, or a count.
pub struct Completion {
    pub events: SmallVec<[Event; 1]>,
    /// How many of the events, from the first, are known to be done.
    done: AtomicUsize,
    count: Option<Count>,
    /// The id of the one stream that the call is on, if that is known.
    pub stream: Option<u64>,
}

struct Count {
    counter: Arc<dyn Counter>,
    target: u64,
    polls: AtomicUsize,
}

impl Count {
    fn is_reached(&self) -> bool {
        self.counter.word().load(Ordering::Acquire) >= self.target
    }

    fn poll(&self) -> Result<bool> {
        let is_reached = self.is_reached();
        if !is_reached && self.polls.fetch_add(1, Ordering::Relaxed) % POLLS_A_CHECK == POLLS_A_CHECK - 1 {
            self.counter.check_gpu()?;
        }
        Ok(is_reached)
    }
}

impl Completion {
    pub fn new(events: SmallVec<[Event; 1]>) -> Self {
        Self { events, done: AtomicUsize::new(0), count: None, stream: None }
    }

    /// For a call on the stream with that id, which is over once the counter has reached `target`.
    pub fn counted(counter: Arc<dyn Counter>, target: u64, stream: u64) -> Self {
        Self { count: Some(Count { counter, target, polls: 0.into() }), stream: Some(stream), ..Self::new(smallvec![]) }
    }

    pub fn is_known_done(&self) -> bool {
        self.done.load(Ordering::Acquire) == self.events.len() && self.count.as_ref().is_none_or(Count::is_reached)
    }

    pub fn is_done(&self) -> Result<bool> {
        for index in self.done.load(Ordering::Acquire)..self.events.len() {
            if !self.events[index].is_done()? {
                return Ok(false);
            }
            self.done.fetch_max(index + 1, Ordering::Release);
        }
        self.count.as_ref().map_or(Ok(true), Count::poll)
    }

    /// Orders a stream's later work after the call.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        if self.is_known_done() {
            return Ok(());
        }
        if let Some(Count { counter, target, .. }) = &self.count {
            // SAFETY: the counter is held until the stream has passed the wait.
            unsafe { stream.wait_until(counter.word(), *target)? };
            push(Self::new(smallvec![stream.record()?]).into(), Box::new(counter.clone()));
        }
        self.events.iter().try_for_each(|event| stream.wait_for(event))
    }
}

struct Entry {
    completion: Arc<Completion>,
    calls: usize,
    held: SmallVec<[KeepAlive; 1]>,
}

impl Entry {
    /// After a fault the context runs nothing more, so the call counts as over.
    fn is_over(&self) -> bool {
        self.completion.is_done().unwrap_or(true)
    }
}

#[derive(Default)]
struct Calls {
    entries: Mutex<VecDeque<Entry>>,
    /// The sum of the entries' calls. It changes only under their lock.
    count: AtomicUsize,
}

impl Calls {
    fn recount(&self, change: impl FnOnce(usize) -> usize) {
        self.count.store(change(self.count.load(Ordering::Relaxed)), Ordering::Relaxed);
    }

    /// What they hold is dropped outside the lock.
    fn remove(&self, take: impl FnOnce(&mut VecDeque<Entry>) -> VecDeque<Entry>) {
        let mut entries = lock(&self.entries);
        let over = take(&mut entries);
        self.recount(|count| count - over.iter().map(|entry| entry.calls).sum::<usize>());
        drop(entries);
    }
}

static CALLS: PerProcess<Calls> = PerProcess::new();
thread_local!(static MAY_REAP: Cell<bool> = const { Cell::new(true) });
/// The calls that share one entry.
const MOST_MERGED: usize = 16;

pub fn push(completion: Arc<Completion>, held: KeepAlive) {
    let calls = CALLS.get();
    let mut entries = lock(&calls.entries);
    entries.push_back(Entry { completion, calls: 1, held: smallvec![held] });
    calls.recount(|count| count + 1);
}

/// Adds a call that comes after `earlier` to that one's entry, which spares asking the driver about each. `held` is what
/// that entry may lack, and comes back if there is no such entry with room.
pub fn merge(
    earlier: &Arc<Completion>,
    completion: &Arc<Completion>,
    held: Option<KeepAlive>,
) -> std::result::Result<(), Option<KeepAlive>> {
    let calls = CALLS.get();
    let mut entries = lock(&calls.entries);
    let has_room = |last: &&mut Entry| Arc::ptr_eq(earlier, &last.completion) && last.calls < MOST_MERGED;
    let Some(last) = entries.back_mut().filter(has_room) else { return Err(held) };
    (last.completion, last.calls) = (completion.clone(), last.calls + 1);
    last.held.extend(held);
    calls.recount(|count| count + 1);
    Ok(())
}

/// The calls that are not known to be over.
pub fn count() -> usize {
    CALLS.get().count.load(Ordering::Relaxed)
}

/// For a thread that a stream waits for. Asking whether a call is over may wait for the driver, which may wait for that stream.
pub fn never_reap_here() {
    MAY_REAP.set(false);
}

/// Lets go of the oldest calls that are over.
pub fn reap() {
    if count() > 0 && MAY_REAP.get() {
        CALLS.get().remove(|entries| {
            let over = entries.iter().take_while(|entry| entry.is_over()).count();
            entries.drain(..over).collect()
        });
    }
}

/// Also looks behind a call that is stuck.
pub fn reap_all() {
    if MAY_REAP.get() {
        CALLS.get().remove(|entries| {
            let over;
            (over, *entries) = entries.drain(..).partition(Entry::is_over);
            over
        });
    }
    crate::memory::deferred_free::sweep();
}

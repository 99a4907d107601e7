//! Calls that have returned while their GPU work goes on. Each keeps its tensors and whatever else it
//! touches alive here, even if its communicator is gone.

use crate::Result;
use crate::caller::Keepsake;
use crate::device::Event;
use crate::process::{PerProcess, lock};
use smallvec::{SmallVec, smallvec};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

/// The end of a call: an event for each node.
pub struct Completion {
    pub events: SmallVec<[Event; 1]>,
    /// How many of the events, from the first, are known to be done.
    done: AtomicUsize,
    /// The id of the one stream that the call is on, if that is known.
    pub(super) stream: Option<u64>,
}

impl Completion {
    pub fn new(events: SmallVec<[Event; 1]>) -> Self {
        Self { events, done: AtomicUsize::new(0), stream: None }
    }

    pub(super) fn is_known_done(&self) -> bool {
        self.done.load(Ordering::Relaxed) == self.events.len()
    }

    pub fn is_done(&self) -> Result<bool> {
        for index in self.done.load(Ordering::Relaxed)..self.events.len() {
            if !self.events[index].is_done()? {
                return Ok(false);
            }
            self.done.fetch_max(index + 1, Ordering::Relaxed);
        }
        Ok(true)
    }
}

struct Entry {
    completion: Arc<Completion>,
    /// One for each call.
    held: SmallVec<[Keepsake; 1]>,
}

impl Entry {
    /// After a fault the context runs nothing more, so the call counts as over.
    fn is_over(&self) -> bool {
        self.completion.is_done().unwrap_or(true)
    }
}

static CALLS: PerProcess<Mutex<VecDeque<Entry>>> = PerProcess::new();
/// The calls that share one entry.
const MOST_MERGED: usize = 16;

pub fn push(completion: Arc<Completion>, held: Keepsake) {
    lock(CALLS.get()).push_back(Entry { completion, held: smallvec![held] });
}

/// Adds a call that comes after `earlier` and holds the same memory to that one's entry, which spares asking the driver
/// about each. Returns whether it could, and otherwise gives it an entry of its own.
pub(super) fn merge(earlier: Option<&Arc<Completion>>, completion: Arc<Completion>, held: Keepsake) -> bool {
    let mut calls = lock(CALLS.get());
    let is_earlier = |last: &&mut Entry| earlier.is_some_and(|earlier| Arc::ptr_eq(earlier, &last.completion));
    let Some(last) = calls.back_mut().filter(is_earlier).filter(|last| last.held.len() < MOST_MERGED) else {
        calls.push_back(Entry { completion, held: smallvec![held] });
        return false;
    };
    last.completion = completion;
    last.held.push(held);
    true
}

/// The calls that are not known to be over, or at most `enough`.
pub(super) fn count(enough: usize) -> usize {
    let calls = lock(CALLS.get());
    if calls.len() >= enough { enough } else { calls.iter().map(|entry| entry.held.len()).sum() }
}

/// Lets go of the oldest calls that are over.
pub fn reap() {
    let mut calls = lock(CALLS.get());
    let over = calls.iter().take_while(|entry| entry.is_over()).count();
    let over: Vec<Entry> = calls.drain(..over).collect();
    drop(calls);
    drop(over);
}

/// Also looks behind a call that is stuck.
pub fn reap_all() {
    let mut calls = lock(CALLS.get());
    let over: VecDeque<Entry>;
    (over, *calls) = calls.drain(..).partition(Entry::is_over);
    drop(calls);
    drop(over);
    crate::memory::lingering::sweep();
}

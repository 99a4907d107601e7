//! The order of the queued calls. No operation looks at all of them, since there may be very many.
//!
//! A receive whose message has not come lets later calls overtake, unless they receive too or touch its buffer.
//! Otherwise a rank that starts a receive early would hold up the very calls that its sender waits for.

use super::task::Task;
use crate::communicator::work::Work;
use crate::memory::Span;
use iset::IntervalMap;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

pub struct Entry {
    pub task: Task,
    pub work: Arc<Work>,
    /// From [`super::errors::next_number`].
    pub number: u64,
}

/// Ranges of addresses, each with how often it has been added.
#[derive(Default)]
pub struct Ranges(IntervalMap<u64, usize>);

fn ranges_of(spans: &[Span]) -> impl Iterator<Item = Range<u64>> {
    spans.iter().filter(|span| span.bytes() > 0).map(|span| span.address()..span.address() + span.bytes() as u64)
}

impl Ranges {
    pub fn add(&mut self, spans: &[Span]) {
        ranges_of(spans).for_each(|range| *self.0.entry(range).or_insert(0) += 1);
    }

    fn remove(&mut self, spans: &[Span]) {
        for range in ranges_of(spans) {
            match self.0.get_mut(range.clone()) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.0.remove(range),
            }
        }
    }

    pub fn overlap(&self, tensors: [&[Span]; 2]) -> bool {
        tensors.into_iter().flat_map(ranges_of).any(|range| self.0.has_overlap(range))
    }
}

#[derive(Default)]
pub struct Backlog {
    /// The receives at the head of the queue.
    receives: VecDeque<Entry>,
    /// The first call that is no receive, and all after it.
    rest: VecDeque<Entry>,
    /// The buffers of `receives`, and of the receive that is under way.
    awaited: Ranges,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.receives.is_empty() && self.rest.is_empty()
    }

    pub fn push(&mut self, entry: Entry) {
        self.rest.push_back(entry);
        self.advance_receives();
    }

    /// The caller passes it to [`Self::finish`] once it has ended.
    pub fn pop(&mut self) -> Option<Entry> {
        self.receives.pop_front().or_else(|| self.pop_rest())
    }

    pub fn finish(&mut self, task: &Task) {
        self.awaited.remove(task.receive_buffers().unwrap_or_default());
    }

    /// Whether only receives are left, and a call on these tensors may overtake them.
    pub fn lets_pass(&self, tensors: [&[Span]; 2]) -> bool {
        self.rest.is_empty() && !self.awaited.overlap(tensors)
    }

    pub fn has_overtaker(&self) -> bool {
        self.rest.front().is_some_and(|Entry { task, .. }| !task.receives() && !self.awaited.overlap(task.tensors()))
    }

    pub fn pop_overtaker(&mut self) -> Option<Entry> {
        if self.has_overtaker() { self.pop_rest() } else { None }
    }

    fn pop_rest(&mut self) -> Option<Entry> {
        self.rest.pop_front().inspect(|_| self.advance_receives())
    }

    fn advance_receives(&mut self) {
        while let Some(buffers) = self.rest.front().and_then(|entry| entry.task.receive_buffers()) {
            self.awaited.add(buffers);
            self.receives.extend(self.rest.pop_front());
        }
    }
}

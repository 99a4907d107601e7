//! The order of the queued calls. No operation looks at all of them, since there may be very many.
//!
//! A receive whose message has not come lets later calls overtake, unless they receive too or touch its buffer.
//! Otherwise a rank that starts a receive early would hold up the very calls that its sender waits for.

use super::task::Task;
use crate::communicator::ranges::Ranges;
use crate::communicator::work::Work;
use crate::memory::Span;
use std::collections::VecDeque;
use std::sync::Arc;

pub struct Entry {
    pub task: Task,
    pub work: Arc<Work>,
    /// From [`super::errors::next_number`].
    pub number: u64,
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
        self.rest.is_empty() && !self.awaited.overlap(tensors.into_iter().flatten())
    }

    pub fn has_overtaker(&self) -> bool {
        self.rest.front().is_some_and(|Entry { task, .. }| {
            !task.receives() && !self.awaited.overlap(task.tensors().into_iter().flatten())
        })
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

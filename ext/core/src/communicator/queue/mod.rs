//! The calls that a thread of the communicator's own runs, in order, while their callers go on.

mod backlog;
mod errors;
mod task;

pub use errors::{Errors, Raised};
pub use task::{Stored, Task};

use super::cancellation::{LastWait, cancelled};
use super::ranges::Ranges;
use super::request::Request;
use super::results::Made;
use super::work::Work;
use super::{Body, Shared};
use crate::memory::Span;
use crate::set::Set;
use backlog::{Backlog, Entry};
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::caller::{KeepAlive, Uninterruptible};
use ignis_sys::os::process::{lock, spawn_joinable};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

/// The thread ends once it has had nothing to do for this long.
const IDLE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct State {
    backlog: Backlog,
    /// `None` once the thread has decided to end.
    thread: Option<JoinHandle<()>>,
    /// Whether the thread waits in a receive.
    is_parked: bool,
    /// Whether a blocking call is passing that receive.
    is_passed: bool,
    /// Whether the last task that the thread has begun is a `send` or a `recv`.
    is_one_way: bool,
    is_closing: bool,
    /// Whether a sender that leaves does so for a communicator that has grown from this one.
    is_growing: bool,
    /// The outputs of the calls that have been cancelled, if any have.
    unwritten: Option<Ranges>,
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    /// The tasks that have not ended.
    pending: AtomicUsize,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.pending.load(Acquire) == 0
    }

    pub fn await_empty(&self, timeout: Duration) -> bool {
        drop(self.changed.wait_timeout_while(lock(&self.state), timeout, |_| !self.is_empty()));
        self.is_empty()
    }

    /// Waits until it is empty, or holds only receives that wait for their messages.
    pub fn await_turn(&self, caller: &mut dyn Caller) -> Result<()> {
        let has_turn = || {
            self.is_empty() || {
                let state = lock(&self.state);
                state.is_parked && state.backlog.lets_pass([&[], &[]])
            }
        };
        caller.wait(Duration::MAX, || Ok(has_turn())).map(drop)
    }

    pub fn is_at_message(&self) -> bool {
        lock(&self.state).is_one_way
    }

    /// Has the thread cancel the receives whose messages do not come, and end once it has nothing to do.
    pub fn close(&self) {
        self.update(|state| state.is_closing = true);
    }

    /// While `grow` runs, a receive whose sender leaves is cancelled, as it is when this process leaves first.
    pub fn growing<T>(&self, grow: impl FnOnce() -> T) -> T {
        self.update(|state| state.is_growing = true);
        let result = grow();
        self.update(|state| state.is_growing = false);
        result
    }

    /// Closes the queue, and if it is empty, returns once the thread has ended.
    pub fn join(&self) {
        let thread = self.update(|state| {
            state.is_closing = true;
            state.thread.take_if(|_| self.is_empty())
        });
        if let Some(thread) = thread {
            _ = thread.join();
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut lock(&self.state));
        self.changed.notify_all();
        result
    }
}

/// Keeps the queue's thread out of the way.
pub struct Pass<'a>(&'a Queue);

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.update(|state| state.is_passed = false);
    }
}

impl Shared {
    /// Waits until the queue is empty, or holds only receives that a call on `tensors` may pass.
    pub(super) fn pass(&self, tensors: Option<[&[Span]; 2]>, caller: &mut dyn Caller) -> Result<Option<Pass<'_>>> {
        let (queue, mut pass) = (&self.queue, None);
        if queue.is_empty() {
            return Ok(None);
        }
        let may_pass =
            |state: &State| state.is_parked && tensors.is_some_and(|tensors| state.backlog.lets_pass(tensors));
        let nap = caller.longest_nap();
        caller.drive(&mut || {
            let waited = queue
                .changed
                .wait_timeout_while(lock(&queue.state), nap, |state| !queue.is_empty() && !may_pass(state));
            let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.is_passed = may_pass(&state);
            pass = state.is_passed.then(|| Pass(queue));
            Ok(pass.is_some() || queue.is_empty())
        })?;
        self.wake();
        Ok(pass)
    }

    fn wake(&self) {
        if let Some(members) = self.members.upgrade() {
            members.wake(Set::of(members.me));
        }
    }

    pub(super) fn submit(self: &Arc<Self>, task: Task, work: Work) -> Result<Arc<Work>> {
        let work = Arc::new(work);
        let mut state = lock(&self.queue.state);
        if state.thread.is_none() {
            let shared = self.clone();
            state.thread = Some(spawn_joinable("calls", move || shared.serve())?);
        }
        state.backlog.push(Entry { task, work: work.clone(), number: errors::next_number() });
        self.queue.pending.fetch_add(1, AcqRel);
        drop(state);
        self.queue.changed.notify_all();
        self.wake();
        Ok(work)
    }

    fn serve(&self) {
        loop {
            let is_idle = |state: &mut State| state.backlog.is_empty() && !state.is_closing;
            let waited = self.queue.changed.wait_timeout_while(lock(&self.queue.state), IDLE, is_idle);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
            let Some(entry) = state.backlog.pop() else {
                state.thread = None;
                return;
            };
            drop(state);
            self.carry_out(entry);
        }
    }

    fn carry_out(&self, Entry { task, work, number }: Entry) {
        let attempt = std::panic::AssertUnwindSafe(|| self.perform(&task, number));
        let outcome = std::panic::catch_unwind(attempt).unwrap_or_else(|_| {
            Err(Error::Communicator("Internal error in ignis-collective; please report it".into()))
        });
        let raised = match &outcome {
            Err(error) if *error == cancelled() => {
                lock(&self.queue.state).unwritten.get_or_insert_default().add(task.tensors()[1]);
                None
            }
            // Later calls fail by themselves, and `destroy!` would have cancelled the receive anyway.
            Err(Error::PeerLost { .. }) if task.receive_buffers().is_some() => None,
            Err(error) if task.is_call() && !self.aborted.load(Acquire) => {
                // A peer may have failed the group since, which does not make this call's error the cause.
                Some(self.errors.record(error, number, self.failed.load(Acquire)))
            }
            _ => None,
        };
        lock(&self.queue.state).backlog.finish(&task);
        drop(task);
        self.queue.update(|_| work.end(outcome, raised, || _ = self.queue.pending.fetch_sub(1, AcqRel)));
    }

    fn perform(&self, task: &Task, number: u64) -> Result<Made> {
        let obstacle = self.begin(task, number);
        match (task, obstacle) {
            (Task::Refusal(reason, pairs), _) => self
                .with_body(&mut Uninterruptible, |body, caller| body.refuse(reason, pairs.as_ref(), caller))
                .map(|()| Made::default()),
            (Task::Claim(claim), _) => {
                self.claims.add(claim.clone());
                Ok(Made::default())
            }
            (_, Some(error)) => {
                _ = self.with_body(&mut Uninterruptible, |body, caller| {
                    body.refuse_for(&error, task.request().as_ref(), caller);
                    Ok(())
                });
                Err(error)
            }
            (Task::Barrier(timeout), None) => self
                .with_body(&mut Uninterruptible, |body, caller| self.barrier(body, *timeout, caller))
                .map(|()| Made::default()),
            (Task::Call(call), None) => {
                let request = call.request();
                if task.receive_buffers().is_some() {
                    self.await_message(&request)?;
                }
                self.with_body(&mut Unattended(call.tensors.clone()), |body, caller| self.run(body, &request, caller))
            }
        }
    }

    /// Returns the reason if the task must not run.
    fn begin(&self, task: &Task, number: u64) -> Option<Error> {
        let mut state = lock(&self.queue.state);
        state.is_one_way = task.is_one_way();
        // A later receive would get the message that was meant for the cancelled one.
        if state
            .unwritten
            .as_ref()
            .is_some_and(|unwritten| task.receives() || unwritten.overlap(task.tensors().into_iter().flatten()))
        {
            return Some(cancelled());
        }
        if task.is_call() && !self.has_failed() { self.errors.inherit(number) } else { None }
    }

    /// Runs the calls that may overtake the receive meanwhile.
    fn await_message(&self, request: &Request) -> Result<()> {
        let last_wait = LastWait::default();
        let is_overdue = |state: &State| state.is_closing && last_wait.is_over();
        let gives_way = || {
            let mut state = lock(&self.queue.state);
            if !state.is_parked {
                state.is_parked = true;
                self.queue.changed.notify_all();
            }
            state.is_passed || state.backlog.has_overtaker() || is_overdue(&state)
        };
        loop {
            let has_come = self.with_body(&mut Uninterruptible, |body, caller| match body {
                Body::MultiProcess(multi) => multi.await_receive(request, &gives_way, caller),
                _ => Ok(true),
            });
            let waited = self.queue.changed.wait_while(lock(&self.queue.state), |state| state.is_passed);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            state.is_parked = false;
            if state.is_growing && matches!(has_come, Err(Error::PeerLost { .. })) {
                return Err(cancelled());
            }
            if has_come? {
                return Ok(());
            }
            if let Some(overtaker) = state.backlog.pop_overtaker() {
                drop(state);
                self.carry_out(overtaker);
                lock(&self.queue.state).is_one_way = true;
            } else if is_overdue(&state) {
                return Err(cancelled());
            }
        }
    }
}

struct Unattended(Arc<Mutex<KeepAlive>>);

impl Caller for Unattended {
    fn drive(&mut self, step: &mut (dyn FnMut() -> Result<bool> + Send)) -> Result<()> {
        Uninterruptible.drive(step)
    }

    fn is_in_background(&self) -> bool {
        true
    }

    fn keep_alive(&mut self) -> KeepAlive {
        Box::new(self.0.clone())
    }
}

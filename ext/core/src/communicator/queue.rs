//! The calls that a thread of the communicator's own runs, in order, while their callers go on.
//!
//! A receive whose message has not come lets later calls pass, unless they receive too or touch its buffer.
//! Otherwise a rank that starts a receive early would hold up the very calls that its sender waits for.

use super::request::{Kind, Pairs, Request};
use super::results::Made;
use super::work::Work;
use super::{Body, Shared};
use crate::caller::{Keepsake, Patient};
use crate::process::{lock, spawn};
use crate::{Caller, Error, Result, Span};
use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

/// The thread ends once it has had nothing to do for this long.
const IDLE: Duration = Duration::from_secs(2);

pub enum Task {
    Call(Box<Stored>),
    Barrier,
    /// Tells the others of a call that was refused: of a collective, or else of one with these pairs.
    Refusal(String, Option<Pairs>),
}

/// A request that owns its lists.
pub struct Stored {
    request: Request<'static>,
    pairs: Option<Pairs>,
    inputs: Vec<Span>,
    outputs: Vec<Span>,
    tensors: Arc<Mutex<Keepsake>>,
}

impl Stored {
    pub fn new(request: &Request, tensors: Keepsake) -> Self {
        let pairs = if let Kind::Exchange { sends, recvs } = request.kind {
            Some([sends.to_vec(), recvs.to_vec()])
        } else {
            None
        };
        let Request { makes_outputs, labels, op, scale, dtype, algorithm, order, .. } = request.clone();
        let kind = request.kind.owned().unwrap_or(Kind::AllToAll);
        let bare =
            Request { kind, inputs: &[], outputs: &[], makes_outputs, labels, op, scale, dtype, algorithm, order };
        Self {
            request: bare,
            pairs,
            inputs: request.inputs.to_vec(),
            outputs: request.outputs.to_vec(),
            tensors: Arc::new(tensors.into()),
        }
    }

    fn request(&self) -> Request<'_> {
        let kind = self.pairs.as_ref().map_or(self.request.kind, |[sends, recvs]| Kind::Exchange { sends, recvs });
        Request { kind, inputs: &self.inputs, outputs: &self.outputs, ..self.request.clone() }
    }

    fn only_receives(&self) -> bool {
        self.request().receives() && self.inputs.is_empty()
    }
}

#[derive(Default)]
struct Waiting {
    tasks: VecDeque<(Task, Arc<Work>)>,
    has_thread: bool,
    /// The buffers of the receive that the thread waits in.
    parked: Option<Vec<Span>>,
    /// Whether a caller is passing it.
    is_passed: bool,
}

#[derive(Default)]
pub struct Queue {
    waiting: Mutex<Waiting>,
    changed: Condvar,
    /// The tasks that have not ended.
    pending: AtomicUsize,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.pending.load(Acquire) == 0
    }

    pub fn await_empty(&self, patience: Duration) -> bool {
        drop(self.changed.wait_timeout_while(lock(&self.waiting), patience, |_| !self.is_empty()));
        self.is_empty()
    }

    fn update<T>(&self, change: impl FnOnce(&mut Waiting) -> T) -> T {
        let result = change(&mut lock(&self.waiting));
        self.changed.notify_all();
        result
    }
}

impl Waiting {
    /// The receives at the head of the queue, and whether these tensors may pass them.
    fn receives(&self, tensors: [&[Span]; 2]) -> (usize, bool) {
        let receives = self.tasks.iter().map_while(|(task, _)| match task {
            Task::Call(call) if call.only_receives() => Some(&call.outputs),
            _ => None,
        });
        let mut written = receives.clone().chain(&self.parked).flatten();
        let clashes = written.any(|output| tensors.into_iter().flatten().any(|tensor| tensor.overlaps(output)));
        (receives.count(), self.parked.is_some() && !clashes)
    }

    /// The place of a task that may pass the receives before it.
    fn overtaker(&self) -> Option<usize> {
        let (index, _) = self.receives([&[], &[]]);
        match &self.tasks.get(index)?.0 {
            Task::Call(call) => !call.request().receives() && self.receives([&call.inputs, &call.outputs]).1,
            Task::Barrier | Task::Refusal(_, None) => true,
            Task::Refusal(_, Some([_, recvs])) => recvs.is_empty(),
        }
        .then_some(index)
    }
}

/// Keeps the queue's thread out of the way.
pub struct Pass<'a>(&'a Queue);

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.update(|waiting| waiting.is_passed = false);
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
            |waiting: &Waiting| tensors.is_some_and(|tensors| waiting.receives(tensors) == (waiting.tasks.len(), true));
        caller.drive(&mut || {
            let waited = queue.changed.wait_timeout_while(lock(&queue.waiting), Duration::from_millis(10), |waiting| {
                !queue.is_empty() && !may_pass(waiting)
            });
            let mut waiting = waited.unwrap_or_else(PoisonError::into_inner).0;
            waiting.is_passed = may_pass(&waiting);
            pass = waiting.is_passed.then(|| Pass(queue));
            Ok(pass.is_some() || queue.is_empty())
        })?;
        self.ring();
        Ok(pass)
    }

    fn ring(&self) {
        self.members.upgrade().into_iter().for_each(|members| members.ring(1 << members.me));
    }

    pub(super) fn submit(self: &Arc<Self>, task: Task) -> Result<Arc<Work>> {
        let (mut waiting, work, shared) = (lock(&self.queue.waiting), Arc::new(Work::default()), self.clone());
        if !waiting.has_thread {
            spawn("calls", move || shared.serve())?;
            waiting.has_thread = true;
        }
        waiting.tasks.push_back((task, work.clone()));
        self.queue.pending.fetch_add(1, AcqRel);
        drop(waiting);
        self.queue.changed.notify_all();
        self.ring();
        Ok(work)
    }

    fn serve(&self) {
        loop {
            let waited = self
                .queue
                .changed
                .wait_timeout_while(lock(&self.queue.waiting), IDLE, |waiting| waiting.tasks.is_empty());
            let mut waiting = waited.unwrap_or_else(PoisonError::into_inner).0;
            let Some((task, work)) = waiting.tasks.pop_front() else { return waiting.has_thread = false };
            drop(waiting);
            self.carry_out(task, &work);
        }
    }

    fn carry_out(&self, task: Task, work: &Work) {
        let attempt = std::panic::AssertUnwindSafe(|| self.perform(&task));
        let outcome = std::panic::catch_unwind(attempt).unwrap_or_else(|_| {
            Err(Error::Communicator("Internal error in ignis-collective; please report it".into()))
        });
        drop(task);
        let waiting = lock(&self.queue.waiting);
        self.queue.pending.fetch_sub(1, AcqRel);
        work.end(outcome);
        drop(waiting);
        self.queue.changed.notify_all();
    }

    fn perform(&self, task: &Task) -> Result<Made> {
        let call = match task {
            Task::Call(call) => call,
            Task::Barrier => {
                return self
                    .with_body(&mut Patient, |body, caller| self.barrier(body, caller))
                    .map(|()| Made::default());
            }
            Task::Refusal(reason, pairs) => {
                return self
                    .with_body(&mut Patient, |body, caller| body.refuse(reason, pairs.as_ref(), caller))
                    .map(|()| Made::default());
            }
        };
        let (request, caller) = (call.request(), &mut Unattended(call.tensors.clone()));
        while call.only_receives() && !self.await_message(call)? {
            let next = self.queue.update(|waiting| {
                waiting.overtaker().and_then(|index| waiting.tasks.remove(index)).inspect(|_| waiting.parked = None)
            });
            next.into_iter().for_each(|(task, work)| self.carry_out(task, &work));
        }
        self.with_body(caller, |body, caller| self.run(body, &request, caller))
    }

    /// Returns false if it has given way instead, and stays parked then.
    fn await_message(&self, call: &Stored) -> Result<bool> {
        let gives_way = || {
            let mut waiting = lock(&self.queue.waiting);
            if waiting.parked.is_none() {
                waiting.parked = Some(call.outputs.clone());
                self.queue.changed.notify_all();
            }
            waiting.is_passed || waiting.overtaker().is_some()
        };
        let is_in = self.with_body(&mut Patient, |body, caller| match body {
            Body::Joint(joint) => joint.await_receive(&call.request(), &gives_way, caller),
            _ => Ok(true),
        });
        let waited = self.queue.changed.wait_while(lock(&self.queue.waiting), |waiting| waiting.is_passed);
        let mut waiting = waited.unwrap_or_else(PoisonError::into_inner);
        waiting.parked.take_if(|_| is_in != Ok(false));
        is_in
    }
}

struct Unattended(Arc<Mutex<Keepsake>>);

impl Caller for Unattended {
    fn drive(&mut self, step: &mut (dyn FnMut() -> Result<bool> + Send)) -> Result<()> {
        Patient.drive(step)
    }

    fn keepsake(&mut self) -> Keepsake {
        Box::new(self.0.clone())
    }
}

//! The calls that a thread of the communicator's own runs, in order, while their callers go on.

use super::request::{Kind, Pair, Request};
use super::results::Made;
use super::work::Work;
use super::{Body, Shared};
use crate::caller::{Keepsake, Patient};
use crate::process::{lock, spawn};
use crate::{Caller, Error, Result, Span};
use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

/// The thread ends once it has had nothing to do for this long.
const IDLE: Duration = Duration::from_secs(2);

pub enum Task {
    Call(Box<Stored>),
    Barrier,
    /// Tells the others of a call that was refused: of a collective, or else of these sends.
    Refusal(String, Option<Vec<Pair>>),
}

/// A request that owns its lists.
pub struct Stored {
    request: Request<'static>,
    pairs: Option<[Vec<Pair>; 2]>,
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
        let Request { makes_outputs, op, dtype, algorithm, .. } = *request;
        let (kind, order) = (request.kind.owned().unwrap_or(Kind::AllToAll), request.order.clone());
        let bare = Request { kind, inputs: &[], outputs: &[], makes_outputs, op, dtype, algorithm, order };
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
        !self.request().kind.is_collective() && self.inputs.is_empty()
    }
}

#[derive(Default)]
struct Waiting {
    tasks: VecDeque<(Task, Arc<Work>)>,
    has_thread: bool,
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

    /// The place of a send that may go ahead of the receives before it. Otherwise two ranks that each start a
    /// receive and then send would wait for each other.
    fn overtaker(&self, receive: &Stored) -> Option<usize> {
        let (waiting, mut written) = (lock(&self.waiting), receive.outputs.clone());
        for (index, (task, _)) in waiting.tasks.iter().enumerate() {
            let Task::Call(call) = task else { return None };
            if !call.only_receives() {
                let is_free = !call.inputs.iter().any(|input| written.iter().any(|output| output.overlaps(input)));
                return (!call.request().kind.is_collective() && call.outputs.is_empty() && is_free).then_some(index);
            }
            written.extend(&call.outputs);
        }
        None
    }
}

impl Shared {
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
        self.members.upgrade().into_iter().for_each(|members| members.ring(1 << members.me));
        Ok(work)
    }

    fn serve(&self) {
        loop {
            let waited = self
                .queue
                .changed
                .wait_timeout_while(lock(&self.queue.waiting), IDLE, |waiting| waiting.tasks.is_empty());
            let mut waiting = waited.unwrap_or_else(std::sync::PoisonError::into_inner).0;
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
            Task::Barrier => return self.with_body(&mut Patient, Body::barrier).map(|()| Made::default()),
            Task::Refusal(reason, sends) => {
                return self
                    .with_body(&mut Patient, |body, caller| body.refuse(reason, sends.as_deref(), caller))
                    .map(|()| Made::default());
            }
        };
        let (request, caller) = (call.request(), &mut Unattended(call.tensors.clone()));
        let is_in = |body: &mut Body, caller: &mut dyn Caller| match body {
            Body::Joint(joint) => joint.await_receive(&request, &|| self.queue.overtaker(call).is_some(), caller),
            _ => Ok(true),
        };
        while call.only_receives() && !self.with_body(caller, is_in)? {
            let next = self.queue.overtaker(call).and_then(|index| lock(&self.queue.waiting).tasks.remove(index));
            next.into_iter().for_each(|(task, work)| self.carry_out(task, &work));
        }
        self.with_body(caller, |body, caller| body.run(&request, caller))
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

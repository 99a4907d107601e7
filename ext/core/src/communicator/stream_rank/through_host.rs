//! The route of ranks whose kernels cannot wait for each other: those that take turns on a GPU, and those on several nodes. The
//! stream copies a step's inputs to pinned memory, waits while a thread makes the call there as a rank on the host, and copies the
//! outputs back.

use super::call::{Action, Shape};
use super::call_log::describe;
use super::gate::Gate;
use super::health::{Alarm, Health};
use super::ordering::OnStream;
use super::route::{Route, WorkingMemory};
use super::steps::{Collective, MessageLimits, Step};
use crate::communicator::{Communicator, Kind, Options, Pair, Pairs, Request};
use crate::control::Group;
use crate::control::segment::RING_ENTRIES;
use crate::exec::gpu::slots::Leg;
use crate::memory::{self, Device, Span};
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

const ALIGNMENT: usize = 64;

pub struct ThroughHost {
    communicator: Arc<Communicator>,
    pub health: Arc<Health>,
    staging: WorkingMemory,
    gate: Gate,
}

/// A tensor on the GPU, and what becomes of its copy on the host.
#[derive(Clone, Copy)]
struct Staged {
    bytes: usize,
    from: Option<u64>,
    to: Option<u64>,
}

impl ThroughHost {
    pub fn new(group: Group, options: &Options, gpu: usize, alarm: Alarm, caller: &mut dyn Caller) -> Result<Self> {
        let options =
            Options { devices: vec![Device::Host], reproducible: group.members.network().is_none(), ..options.clone() };
        let communicator = Arc::new(Communicator::of(Some(group), &options, caller).map_err(|(error, _)| error)?);
        let health = Arc::new(Health::new(communicator.shared.members.upgrade(), alarm));
        Ok(Self { communicator, health, staging: WorkingMemory::new(memory::Kind::Pinned(gpu)), gate: Gate::new(gpu)? })
    }

    /// The input and the output. Where the host's call works in place, it is one tensor.
    fn tensors_of(&self, step: &Collective) -> Vec<Staged> {
        let ranks = &self.communicator.ranks;
        let [input_bytes, output_bytes] = step.folded.sizes(ranks.first, ranks.size);
        let (from, to) = ((input_bytes > 0).then_some(step.input), (output_bytes > 0).then_some(step.output));
        match step.folded.action {
            Action::AllReduce(_) | Action::Reduce { .. } | Action::Broadcast { .. } => {
                vec![Staged { bytes: step.folded.bytes(), from, to }]
            }
            _ => vec![Staged { bytes: input_bytes, from, to: None }, Staged { bytes: output_bytes, from: None, to }],
        }
    }

    /// Queues `call` on copies of the tensors.
    ///
    /// # Safety
    /// As for [`Route::collective`].
    unsafe fn stage(
        &mut self,
        tensors: &[Staged],
        on: &mut OnStream,
        call: impl Fn(&Communicator, &[Span], &mut dyn Caller) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        let memory = self.staging.at_least(room(tensors))?;
        on.held.push(Box::new(memory.clone()));
        let mut copies = vec![];
        let mut address = memory.address();
        for tensor in tensors {
            // SAFETY: the task holds the memory.
            copies.push(unsafe { Span::new(address, tensor.bytes, Device::Host) });
            address += room(&[*tensor]) as u64;
        }
        let (communicator, health, spans) = (self.communicator.clone(), self.health.clone(), copies.clone());
        let task = move || {
            let _held = &memory;
            let run = || health.check().and_then(|()| call(&communicator, &spans, &mut health.caller()));
            let panicked = |_| Err(Error::Communicator("Internal error: a call has panicked; please report it".into()));
            health.is_in_call.store(true, SeqCst);
            match catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(panicked) {
                Ok(()) => health.is_in_call.store(false, SeqCst),
                Err(error) => {
                    health.fail(&error);
                    health.announce();
                }
            }
        };

        let pairs = || tensors.iter().zip(&copies).filter(|(tensor, _)| tensor.bytes > 0);
        for (tensor, copy) in pairs() {
            // SAFETY: the caller's promise, and the memory is held.
            tensor.from.iter().try_for_each(|&from| unsafe { on.stream.copy(copy.address(), from, tensor.bytes) })?;
        }
        self.gate.queue(on, task)?;
        for (tensor, copy) in pairs() {
            // SAFETY: as above.
            tensor.to.iter().try_for_each(|&to| unsafe { on.stream.copy(to, copy.address(), tensor.bytes) })?;
        }
        Ok(())
    }
}

impl Route for ThroughHost {
    fn message_limits(&self) -> MessageLimits {
        MessageLimits { legs: RING_ENTRIES / 4, channels: usize::MAX }
    }

    fn prepare(&mut self, step: &Step, _: &mut dyn Caller) -> Result<()> {
        let tensors = match step {
            Step::Pass(_) => return Ok(()),
            Step::Collective(step) => self.tensors_of(step),
            Step::Messages(legs) => legs.iter().map(Staged::of).collect(),
        };
        self.staging.at_least(room(&tensors)).map(drop)
    }

    unsafe fn collective(
        &mut self,
        step: &Collective,
        number: u64,
        on: &mut OnStream,
        _: &mut dyn Caller,
    ) -> Result<()> {
        let (subject, shape) = (describe((number, step.agreed)), step.folded);
        let call = move |communicator: &Communicator, tensors: &[Span], caller: &mut dyn Caller| {
            // Calls that differ may be folded alike, so the ranks first compare them as they were made.
            communicator.gather_bytes(&subject, &[], caller)?;
            run_collective(communicator, shape, tensors, caller)
        };
        // SAFETY: the caller's promise.
        unsafe { self.stage(&self.tensors_of(step), on, call) }
    }

    unsafe fn messages(&mut self, legs: &[Leg], on: &mut OnStream) -> Result<()> {
        let (me, [mut sends, mut recvs]) = (self.communicator.ranks.first, Pairs::default());
        let mut legs = legs.to_vec();
        legs.sort_by_key(|leg| !leg.sends);
        for &Leg { peer, sends: is_sent, .. } in &legs {
            if is_sent { sends.push(Pair { from: me, to: peer }) } else { recvs.push(Pair { from: peer, to: me }) }
        }
        let call = move |communicator: &Communicator, tensors: &[Span], caller: &mut dyn Caller| {
            let (inputs, outputs) = tensors.split_at(sends.len());
            let request = Request::new(Kind::Exchange { sends: &sends, recvs: &recvs }, inputs);
            communicator.run(&Request { outputs, is_of_group: true, ..request }, caller).map(drop)
        };
        // SAFETY: the caller's promise.
        unsafe { self.stage(&Vec::from_iter(legs.iter().map(Staged::of)), on, call) }
    }

    fn flush(&mut self, caller: &mut dyn Caller) {
        // It has no queued calls whose errors it could report.
        _ = self.communicator.destroy(caller);
    }
}

impl Staged {
    fn of(leg: &Leg) -> Self {
        Self { bytes: leg.bytes, from: leg.sends.then_some(leg.address), to: (!leg.sends).then_some(leg.address) }
    }
}

fn room(tensors: &[Staged]) -> usize {
    tensors.iter().map(|tensor| tensor.bytes.next_multiple_of(ALIGNMENT)).sum()
}

/// `tensors` are as [`ThroughHost::tensors_of`] lists them.
fn run_collective(communicator: &Communicator, shape: Shape, tensors: &[Span], caller: &mut dyn Caller) -> Result<()> {
    if shape.count == 0 {
        return Ok(());
    }
    let parts = |whole: &Span| Vec::from_iter((0..).map_while(|part| whole.slice(part * shape.bytes(), shape.bytes())));
    let (input, output) = tensors.split_at(1);
    let kind = shape.action.kind().expect("a message is no collective");
    let (inputs, outputs) = match kind {
        Kind::AllToAll => (&parts(&input[0])[..], &parts(&output[0])[..]),
        Kind::Gather { .. } => (input, &parts(&output[0])[..]),
        Kind::Scatter { .. } => (&parts(&input[0])[..], output),
        _ => (input, output),
    };
    let request = Request { outputs, dtype: Some(shape.dtype), ..Request::new(kind, inputs) };
    communicator.run(&Request { op: shape.action.op().unwrap_or(request.op), ..request }, caller).map(drop)
}

//! The route of ranks whose kernels can wait for each other. A step is one launch through slots, which each rank lays out for
//! itself. The kernels compare the calls' signatures, so the hosts need no agreement.

use super::call::{Action, Shape};
use super::call_log::{self, CallLog};
use super::ordering::OnStream;
use super::route::Route;
use super::steps::{Collective, MessageLimits, Step};
use crate::communicator::multi_process::{Ending, Gpus, Setup, report};
use crate::communicator::self_test::{self, Bounded, Candidate, Routes, Started};
use crate::communicator::{Options, Request};
use crate::control::{Group, Members};
use crate::exec::gpu::slots::{Leg, MOST_LEGS, SlotJobs, SlotLaunches, Slots, Tensors};
use crate::exec::gpu::{Module, Status};
use crate::lru::Lru;
use crate::memory::{Device, Span, in_flight};
use crate::topology::Selector;
use ignis_error::{Error, Result, bail};
use ignis_plan::job::{Job, Place};
use ignis_plan::{DType, Placement, Reduction};
use ignis_sys::Caller;
use ignis_sys::os::process::lock;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const KEPT_SHAPES: usize = 256;

pub struct ThroughSlots {
    gpus: Gpus,
    slots: Slots,
    selector: Selector,
    prepared: Lru<Shape, Arc<Mutex<SlotLaunches>>>,
    log: CallLog,
    /// By peer: the messages that have been received, and those that have been sent.
    messages: Vec<[u64; 2]>,
    group: Group,
}

impl Candidate for ThroughSlots {
    fn connect(group: Option<Group>, options: &Options, caller: &mut dyn Caller) -> Started<Self> {
        Self::new(group.expect("several ranks have a group"), options, caller).map_err(|error| (error, None))
    }

    fn group(&mut self) -> Option<&mut Group> {
        Some(&mut self.group)
    }

    fn selector(&self) -> &Selector {
        &self.selector
    }

    fn routes(&self) -> Routes {
        Routes { has_slots: true, ..Routes::default() }
    }

    fn all_reduce(&mut self, request: &Request, _: self_test::Route, caller: &mut Bounded) -> Result<()> {
        let (tensor, stream) = (request.inputs[0], request.order.streams[0]);
        let shape = Shape { action: Action::AllReduce(request.op), dtype: DType::Float32, count: tensor.bytes() / 4 };
        let launches = self.launches(shape, caller)?;
        // The bound on the wait below is not for a rank that is late.
        self.group.gather("initialize!", &(), caller)?;

        let (status, seq, mut launches) = (self.status().clone(), self.group.take_seqs(1), lock(&launches));
        launches.sign(seq);
        self.group.members.commit(seq)?;
        let (tensors, on) = ([request.inputs; 2], (stream, stream.id()?));
        // SAFETY: the tensor has that shape. It and all else that the launch uses are held until that is over.
        let end = Arc::new(unsafe { self.gpus.launch_slots(&mut launches, tensors, Ending::At(seq), on)? });
        let held = (caller.keep_alive(), launches.held.clone(), self.gpus.lasting.clone(), status.clone());
        in_flight::push(end.clone(), Box::new(held));
        caller.note_launch();
        (caller as &mut dyn Caller).wait(Duration::MAX, || status.check().and_then(|()| end.is_done()))?;
        status.check()
    }

    fn forget_calls(&mut self) {
        self.prepared.clear();
        in_flight::reap_all();
    }

    fn abandon(mut self, error: &Error, _: &mut dyn Caller) -> Option<Group> {
        report(&self.group.members, error);
        self.gpus.abandon();
        Some(self.group)
    }
}

impl ThroughSlots {
    fn new(mut group: Group, options: &Options, caller: &mut dyn Caller) -> Result<Self> {
        let Setup { gpus: Some(mut gpus), slots: Some(slots @ Slots { blocks: 2.., .. }), planner, .. } =
            Setup::new(&mut group, options, caller)?
        else {
            bail!(
                Device,
                "Each rank needs two of its GPU's multiprocessors. Raise CUDA_MPS_ACTIVE_THREAD_PERCENTAGE, or unset IGNIS_ISOLATE."
            )
        };
        // Loading a kernel waits for the GPU, and so for the peers of the calls that are queued there.
        for dtype in DType::ALL.iter().copied().map(Some) {
            gpus.engine.slot_kernel(Module::Eager(dtype), caller)?;
            gpus.engine.slot_kernel(Module::Slots(dtype), caller)?;
        }
        let members = Arc::downgrade(&group.members);
        _ = gpus.engine.status().difference.set(Box::new(move |peer| call_log::difference(&*members.upgrade()?, peer)));
        let messages = vec![[0; 2]; group.members.count()];
        let (prepared, log) = (Lru::new(KEPT_SHAPES), CallLog::default());
        Ok(Self { gpus, slots, selector: planner.selector, prepared, log, messages, group })
    }

    pub fn members(&self) -> &Arc<Members> {
        &self.group.members
    }

    pub fn status(&self) -> &Arc<Status> {
        self.gpus.engine.status()
    }

    fn launches(&mut self, shape: Shape, caller: &mut dyn Caller) -> Result<Arc<Mutex<SlotLaunches>>> {
        self.prepared.get_or_make(&shape, || {
            let jobs = &[job_of(shape, self.slots.areas.ranks())?];
            let jobs = SlotJobs { jobs, tensors: 2, own_number: &|number| number % 2 };
            self.gpus.engine.prepare_slots(&self.slots, &jobs, caller).map(|launches| Mutex::new(launches).into())
        })
    }

    /// # Safety
    /// As for [`Route::collective`].
    unsafe fn launch(
        &mut self,
        launches: &mut SlotLaunches,
        tensors: Tensors,
        is_collective: bool,
        on: &mut OnStream,
    ) -> Result<()> {
        let Self { gpus, group, .. } = self;
        if !launches.held.is_empty() {
            on.held.push(Box::new(launches.held.clone()));
        }
        if on.capture.is_some() {
            on.held.push(gpus.watch_graph());
            // SAFETY: the caller's promise, and the graph holds the areas.
            return unsafe { launches.start(tensors, on.stream, None) };
        }
        let seq = is_collective.then(|| group.take_seqs(1));
        let ending = seq.map_or(Ending::OfMessages, Ending::At);
        // SAFETY: the caller's promise, and the route is held until its last step is over.
        on.counted = Some(unsafe { gpus.launch_slots(launches, tensors, ending, (on.stream, on.id))? });
        // This has the watchdog watch the launch. The peers' areas outlast any failure, so it need not come first.
        seq.into_iter().for_each(|seq| group.members.mine().committed.store(seq, SeqCst));
        Ok(())
    }
}

impl Route for ThroughSlots {
    fn message_limits(&self) -> MessageLimits {
        MessageLimits { legs: MOST_LEGS, channels: self.slots.blocks }
    }

    fn prepare(&mut self, step: &Step, caller: &mut dyn Caller) -> Result<()> {
        match step {
            Step::Collective(step) => self.launches(step.folded, caller).map(drop),
            _ => Ok(()),
        }
    }

    unsafe fn collective(
        &mut self,
        step: &Collective,
        number: u64,
        on: &mut OnStream,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        self.log.add(&self.group.members, (number, step.agreed));
        let launches = self.launches(step.folded, caller)?;
        let mut launches = lock(&launches);
        if launches.is_empty() {
            return Ok(());
        }
        // Kernels compare 32 bits. The count is added last, so that two sizes are never taken for one by chance.
        let Shape { action, dtype, count } = step.agreed;
        launches.sign(FxBuildHasher.hash_one((number, action, dtype, count >> 32)).wrapping_add(count as u64));
        // SAFETY: the caller's promise. A launch takes only the addresses.
        unsafe {
            let tensors =
                [step.input, step.output].map(|address| Span::new(address, 0, Device::Gpu(on.stream.context.device)));
            self.launch(&mut launches, [&tensors, &[]], true, on)
        }
    }

    unsafe fn messages(&mut self, legs: &[Leg], on: &mut OnStream) -> Result<()> {
        for &Leg { peer, sends, bytes, .. } in legs {
            let number = &mut self.messages[peer][usize::from(sends)];
            *number += 1;
            let action = if sends { Action::Send { to: peer } } else { Action::Recv { from: peer } };
            self.log.add(&self.group.members, (*number, Shape { action, dtype: DType::UInt8, count: bytes }));
        }
        let mut launches = self.gpus.engine.lay_out_messages(&self.slots, legs);
        // SAFETY: the caller's promise.
        unsafe { self.launch(&mut launches, [&[], &[]], false, on) }
    }
}

/// The same in every rank. A rank's input has twice its number, and its output the next.
fn job_of(shape: Shape, ranks: usize) -> Result<Job> {
    let reduction = shape.action.op().map(|op| Reduction::new(shape.dtype, op, None)).transpose()?;
    let collective = shape.action.kind().expect("a message is no job").collective();
    let placement = if collective.in_place() { Placement::OutOfPlace } else { Placement::Usual };
    let (mut job, bytes) = (Job::new(collective, placement, ranks, reduction), shape.bytes());
    let input = |rank: usize, part: usize| Place::tensor(rank, 2 * rank).plus(part * bytes);
    let output = |rank: usize, part: usize| Place::tensor(rank, 2 * rank + 1).plus(part * bytes);
    let inputs = |part: usize| (0..ranks).map(move |rank| input(rank, part));
    let outputs = |part: usize| (0..ranks).map(move |rank| output(rank, part));
    match shape.action {
        Action::AllReduce(_) => job.push(bytes, inputs(0).chain(outputs(0))),
        Action::Reduce { root, .. } => job.push(bytes, inputs(0).chain([output(root, 0)])),
        Action::Broadcast { root } => job.push(bytes, [input(root, 0)].into_iter().chain(outputs(0))),
        Action::ReduceScatter(_) => (0..ranks).for_each(|to| job.push(bytes, inputs(to).chain([output(to, 0)]))),
        Action::AllGather => {
            (0..ranks).for_each(|from| job.push(bytes, [input(from, 0)].into_iter().chain(outputs(from))))
        }
        Action::Gather { root } => (0..ranks).for_each(|from| job.push(bytes, [input(from, 0), output(root, from)])),
        Action::Scatter { root } => (0..ranks).for_each(|to| job.push(bytes, [input(root, to), output(to, 0)])),
        Action::AllToAll => {
            for from in 0..ranks {
                (0..ranks).for_each(|to| job.push(bytes, [input(from, to), output(to, from)]));
            }
        }
        Action::Send { .. } | Action::Recv { .. } => unreachable!("a message is no job"),
    }
    Ok(job)
}

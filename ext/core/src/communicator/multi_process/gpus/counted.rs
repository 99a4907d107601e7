//! Calls whose own launch tells the host of its end, by a count in the control segment. The launch is all that they queue.

use super::{Gpus, Lasting};
use crate::communicator::request::Request;
use crate::control::segment::ControlSegment;
use crate::exec::gpu::abi::Messages;
use crate::exec::gpu::message::MessageKernel;
use crate::exec::gpu::slots::SlotLaunches;
use crate::exec::gpu::{self, Order};
use crate::memory::in_flight::{self, Completion, Counter};
use ignis_error::Result;
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::{Capture, Stream, launch_lock_is_free};
use smallvec::smallvec;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::Duration;

struct SegmentCounter {
    lasting: Arc<Lasting>,
    field: fn(&ControlSegment) -> &AtomicU64,
}

impl Counter for SegmentCounter {
    fn word(&self) -> &AtomicU64 {
        (self.field)(self.lasting.own_segment())
    }

    fn check_gpu(&self) -> Result<()> {
        self.lasting.check_gpu()
    }
}

pub struct Counters {
    /// A call through slots stores its sequence number as the process's progress.
    progress: Arc<dyn Counter>,
    messages: Arc<dyn Counter>,
    message_launches: u64,
}

impl Counters {
    pub fn new(lasting: &Arc<Lasting>) -> Self {
        let counter = |field| Arc::new(SegmentCounter { lasting: lasting.clone(), field });
        Self {
            progress: counter(|segment| &segment.progress),
            messages: counter(|segment| &segment.message_launches),
            message_launches: 0,
        }
    }
}

/// What a launch is given: its stream, the GPU's address of the counter with the count to store, and the call's end.
type Queue<'a> = dyn FnMut(&gpu::Engine, Stream, (u64, u64), &Arc<Completion>) -> Result<()> + Send + 'a;

impl Gpus {
    /// Queues a call through slots, which ends at `seq`.
    ///
    /// # Safety
    /// The request must be of the prepared call's shape. `held` must keep its tensors, the launches' memory and the slots.
    pub unsafe fn run_slots(
        &mut self,
        launches: &mut SlotLaunches,
        request: &Request,
        seq: u64,
        held: KeepAlive,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and `held` is kept until the completion.
        let queue: &mut Queue = &mut |engine, stream, receipt, completion| unsafe {
            engine.run_slots(launches, [request.inputs, request.outputs], stream, receipt, completion)
        };
        self.run_counted((self.counters.progress.clone(), seq), &request.order, held, caller, queue)
    }

    /// # Safety
    /// `held` must keep the messages' tensors and copies.
    pub unsafe fn run_messages(
        &mut self,
        kernel: MessageKernel,
        messages: Messages,
        order: &Order,
        held: KeepAlive,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        self.counters.message_launches += 1;
        // SAFETY: the caller's promise, and the counter keeps the control segments.
        let queue: &mut Queue = &mut |_, stream, (receipt, sequence), _| unsafe {
            kernel.launch(stream, &Messages { receipt, sequence, ..messages })
        };
        self.run_counted((self.counters.messages.clone(), self.counters.message_launches), order, held, caller, queue)
    }

    /// A call that waits must have been settled.
    fn run_counted(
        &mut self,
        (counter, count): (Arc<dyn Counter>, u64),
        order: &Order,
        held: KeepAlive,
        caller: &mut dyn Caller,
        queue: &mut Queue,
    ) -> Result<()> {
        // The driver's wait for room in its queues could not be interrupted.
        let has_room = || count <= counter.word().load(Acquire) + gpu::CROWDED as u64;
        if !has_room() {
            caller.wait(Duration::MAX, || self.engine.status().check().map(|()| has_room()))?;
        }
        let (own, user) = (self.own_stream(), order.streams.first().filter(|_| !order.waits()).copied());
        let stream = user.filter(|user| user.context == own.context).unwrap_or(own);
        let on_other_gpu = user.filter(|&user| user != stream);
        let (entered, id) = (stream.context.enter()?, stream.id()?);
        on_other_gpu.iter().try_for_each(|user| stream.wait_for(&user.record()?))?;
        self.previous.iter().filter(|it| it.stream != Some(id)).try_for_each(|previous| previous.precede(stream))?;

        let receipt = (stream.context.address_of(counter.word().as_ptr() as u64)?, count);
        let mut completion = Arc::new(Completion::counted(counter, count, id));
        let mut launch = || queue(&self.engine, stream, receipt, &completion);
        let outcome = launch_lock_is_free().then(&mut launch);
        drop(entered);
        let outcome = outcome.unwrap_or_else(|| caller.once(launch));
        if outcome.is_err() {
            // Some launches may have been queued, but perhaps not the one that counts.
            completion = Completion::new(smallvec![stream.record()?]).into();
        }
        in_flight::push(completion.clone(), Box::new((held, self.lasting.clone())));
        self.previous = Some(completion);
        outcome?;
        on_other_gpu.iter().try_for_each(|user| user.wait_for(&stream.record()?))?;
        in_flight::reap();
        if order.waits() { self.finish(caller) } else { Ok(()) }
    }

    /// Adds a call through slots to a graph. Its replays count nothing.
    ///
    /// # Safety
    /// As for [`Self::run_slots`].
    pub unsafe fn record_slots(
        &mut self,
        launches: &mut SlotLaunches,
        request: &Request,
        capture: Capture,
        held: KeepAlive,
    ) -> Result<()> {
        self.watchdog.has_graphs.store(true, SeqCst);
        let held = Box::new((held, self.lasting.clone(), self.watchdog.clone()));
        // SAFETY: the caller's promise.
        unsafe {
            self.engine.record_slots(
                launches,
                [request.inputs, request.outputs],
                (request.order.streams[0], capture),
                held,
            )
        }
    }
}

//! Calls whose own launch tells the host of its end, by a count in the control segment. The launch is all that they queue.

use super::{Gpus, Lasting};
use crate::communicator::request::Request;
use crate::control::segment::ControlSegment;
use crate::exec::gpu;
use crate::exec::gpu::slots::{SlotLaunches, Tensors};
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
    progress: Arc<dyn Counter>,
    messages: Arc<dyn Counter>,
}

impl Counters {
    pub fn new(lasting: &Arc<Lasting>) -> Self {
        let counter = |field| Arc::new(SegmentCounter { lasting: lasting.clone(), field });
        Self { progress: counter(|segment| &segment.progress), messages: counter(|segment| &segment.message_launches) }
    }
}

/// How a call's last launch counts its end.
pub enum Ending {
    /// A collective stores its sequence number as the process's progress.
    At(u64),
    OfMessages,
}

impl Gpus {
    fn count(&self, ending: Ending) -> (Arc<dyn Counter>, u64) {
        match ending {
            Ending::At(seq) => (self.counters.progress.clone(), seq),
            Ending::OfMessages => {
                (self.counters.messages.clone(), self.watchdog.message_launches.fetch_add(1, SeqCst) + 1)
            }
        }
    }

    /// Queues a call through slots on the stream with that id, and orders it after nothing else.
    ///
    /// # Safety
    /// As for [`SlotLaunches::start`].
    pub unsafe fn launch_slots(
        &self,
        launches: &mut SlotLaunches,
        tensors: Tensors,
        ending: Ending,
        (stream, id): (Stream, u64),
    ) -> Result<Completion> {
        let (counter, count) = self.count(ending);
        let receipt = (stream.context.address_of(counter.word().as_ptr() as u64)?, count);
        // SAFETY: the caller's promise.
        unsafe { launches.start(tensors, stream, Some(receipt)) }.map(|()| Completion::counted(counter, count, id))
    }

    /// Queues a call through slots. One that waits must have been settled.
    ///
    /// # Safety
    /// The request must be of the prepared call's shape. `held` must keep its tensors and the launches' memory.
    pub unsafe fn run_slots(
        &mut self,
        launches: &mut SlotLaunches,
        request: &Request,
        ending: Ending,
        held: KeepAlive,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let (order, tensors) = (&request.order, [request.inputs, request.outputs]);
        let (counter, count) = self.count(ending);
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
        // SAFETY: the caller's promise. `held` is kept until the completion, and so is `lasting`, which has the areas.
        let mut launch = || unsafe { self.engine.run_slots(launches, tensors, stream, receipt, &completion) };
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

    /// Has the watchdog expect replays. Returns what a graph with a launch through slots must keep.
    pub fn watch_graph(&self) -> KeepAlive {
        self.watchdog.has_graphs.store(true, SeqCst);
        Box::new((self.lasting.clone(), self.watchdog.clone()))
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
        let held = Box::new((held, self.watch_graph()));
        // SAFETY: the caller's promise.
        unsafe {
            self.engine.record_slots(launches, [request.inputs, request.outputs], (&request.order, capture), held)
        }
    }
}

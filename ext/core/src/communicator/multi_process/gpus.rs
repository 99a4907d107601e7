//! This process's GPUs in a communicator of several processes: their streams, and the order of the calls on them.

use super::links::Links;
use super::watchdog::Watchdog;
use crate::communicator::request::Request;
use crate::exec::gpu::slots::SlotLaunches;
use ignis_sys::os::process::lock;
use std::sync::atomic::AtomicU64;
use crate::control::segment::ControlSegment;
use crate::control::{Members, each_of};
use crate::exec::gpu::{self, Order};
use crate::ipc::Import;
use crate::memory::in_flight::{self, Completion, Counter};
use crate::transport::pinned;
use ignis_error::Result;
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::{Capture, Context, Event, OwnedStream, Registered, Retired, Stream, launch_lock_is_free};
use smallvec::{SmallVec, smallvec};
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// The mappings and registrations that queued GPU work may use at any time.
pub struct Lasting {
    imports: Mutex<Vec<Import>>,
    /// In this order: the control segments are unregistered while they are still mapped.
    segments: Retired<(Vec<Registered>, Arc<Members>)>,
    /// It has no work, so asking about it only shows whether the GPU has faulted.
    idle_stream: OwnedStream,
}

impl Lasting {
    /// Lets the GPUs address the control segments' counters, and their other memory if any link goes through the host.
    pub fn new(members: &Arc<Members>, gpu: usize, links: &Links) -> Result<Self> {
        let (context, head_bytes) = (Context::primary(gpu)?, ControlSegment::head_bytes(members.count()));
        let heads = each_of(members.near()).map(|process| std::ptr::from_ref(members.segment(process)) as u64);
        // SAFETY: `members` keeps the control segments mapped, and is dropped last.
        let mut registered =
            heads.map(|head| unsafe { Registered::new(context, head, head_bytes) }).collect::<Result<Vec<_>>>()?;
        if links.shared_launch.is_none() {
            // SAFETY: as above.
            registered.extend(unsafe { pinned::pin_staging(members, context)? });
            if links.has_slots {
                // SAFETY: as above.
                registered.extend(unsafe { pinned::pin_slots(members, context)? });
            }
        }
        let segments = Retired::new((registered, members.clone()));
        Ok(Self { imports: Mutex::default(), segments, idle_stream: OwnedStream::new(context, false)? })
    }

    /// Returns the mapping's address.
    pub fn keep(&self, import: Import) -> u64 {
        let (mut kept, address) = (lock(&self.imports), import.address());
        if !kept.iter().any(|known| Arc::ptr_eq(known, &import)) {
            kept.push(import);
        }
        address
    }
}

/// A call through slots ends by storing its sequence number as the process's progress.
impl Counter for Lasting {
    fn word(&self) -> &AtomicU64 {
        &self.segments.1.mine().progress
    }

    fn check_gpu(&self) -> Result<()> {
        self.idle_stream.get().is_idle().map(drop)
    }
}

pub struct Gpus {
    pub engine: gpu::Engine,
    pub lasting: Arc<Lasting>,
    pub watchdog: Arc<Watchdog>,
    members: Arc<Members>,
    /// The GPU of each local rank.
    ids: Vec<usize>,
    /// One for each GPU.
    streams: Vec<OwnedStream>,
    /// The last call on a stream, unless it is known to be over.
    previous: Option<Arc<Completion>>,
}

impl Gpus {
    pub fn new(
        engine: gpu::Engine,
        lasting: Arc<Lasting>,
        members: &Arc<Members>,
        ids: &[usize],
        distinct: &[usize],
    ) -> Result<Self> {
        let streams =
            distinct.iter().map(|&id| OwnedStream::new(Context::primary(id)?, false)).collect::<Result<_>>()?;
        let watchdog = Watchdog::start(members, engine.status())?;
        Ok(Self { engine, lasting, watchdog, members: members.clone(), ids: ids.to_vec(), streams, previous: None })
    }

    pub fn own_stream(&self) -> Stream {
        self.streams[0].get()
    }

    /// Waits until the call's tensors are ready. It asks before it queues anything: even an event would make
    /// the GPU switch to this process.
    pub fn settle(&mut self, order: &Order, caller: &mut dyn Caller) -> Result<()> {
        self.finish(caller)?;
        let defaults = self.streams.iter().map(|stream| Stream::default_of(stream.get().context));
        for stream in defaults.filter(|_| order.streams.is_empty()).chain(order.streams.iter().copied()) {
            if !stream.is_idle()? {
                let event = stream.record()?;
                self.await_own(caller, || event.is_done())?;
            }
        }
        Ok(())
    }

    fn await_own(&self, caller: &mut dyn Caller, mut is_done: impl FnMut() -> Result<bool> + Send) -> Result<()> {
        let (members, status) = (&self.members, self.engine.status());
        // If another process is late, the watchdog should time out first and name it.
        let deadline = members.timeout.saturating_add(Duration::from_millis(400));
        match caller.wait(deadline, || status.check().and_then(|()| is_done()))? {
            true => status.check(),
            false => Err(members.time_out(1 << members.me)),
        }
    }

    /// Waits for every call so far.
    pub fn finish(&mut self, caller: &mut dyn Caller) -> Result<()> {
        if let Some(previous) = &self.previous {
            self.await_own(caller, || previous.is_done())?;
            self.previous = None;
            self.watchdog.is_receiving.store(false, SeqCst);
            in_flight::reap();
        }
        Ok(())
    }

    /// Waits until the GPUs are idle.
    pub fn drain(&mut self, timeout: Duration, caller: &mut dyn Caller) -> Result<()> {
        self.finish(caller)?;
        for stream in &self.streams {
            if !stream.get().context.synchronize(timeout, caller)? {
                return Err(self.members.time_out_after(timeout, 1 << self.members.me));
            }
        }
        Ok(())
    }

    /// Copies in the hub's order, on the GPU of a local rank.
    ///
    /// # Safety
    /// Both ranges must be valid until the hub has run the copy.
    pub unsafe fn copy(&self, hub: Stream, rank: usize, target: u64, source: u64, bytes: usize) -> Result<()> {
        let id = self.ids[rank - self.members.own_ranks().start];
        let side = self
            .streams
            .iter()
            .map(OwnedStream::get)
            .find(|side| side.context.device == id && hub.context.device != id);
        side.into_iter().try_for_each(|side| side.wait_for(&hub.record()?))?;
        if bytes > 0 {
            // SAFETY: the caller's promise.
            unsafe { side.unwrap_or(hub).copy(target, source, bytes)? };
        }
        side.into_iter().try_for_each(|side| hub.wait_for(&side.record()?))
    }

    /// Has `queue` put a call on one stream, the hub, between the user's streams. A call that waits must have
    /// been settled.
    pub fn on_stream(
        &mut self,
        order: &Order,
        held: KeepAlive,
        caller: &mut dyn Caller,
        queue: impl FnOnce(&mut Self, Stream, &mut dyn Caller) -> Result<()>,
    ) -> Result<()> {
        let hub = if order.waits() { self.streams[0].get() } else { order.streams[0] };
        let others = || order.streams.iter().filter(|&&stream| stream != hub && !order.waits());
        others().try_for_each(|stream| hub.wait_for(&stream.record()?))?;
        self.previous.iter().try_for_each(|previous| previous.precede(hub))?;

        let outcome = queue(self, hub, caller);
        let events: SmallVec<[Event; 1]> = smallvec![hub.record()?];
        let completion = Arc::new(Completion::new(events));
        in_flight::push(completion.clone(), Box::new((held, self.lasting.clone())));
        self.previous = Some(completion.clone());
        outcome?;
        others().try_for_each(|stream| stream.wait_for(&completion.events[0]))?;
        in_flight::reap();
        if order.waits() { self.finish(caller) } else { Ok(()) }
    }

    /// Queues a call through slots, which ends at `seq`. A call that waits must have been settled.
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
        // The driver's wait for room in its queues could not be interrupted.
        let has_room = || Ok(seq <= self.lasting.word().load(Acquire) + gpu::CROWDED as u64);
        if !has_room()? {
            caller.wait(Duration::MAX, || self.engine.status().check().and_then(|()| has_room()))?;
        }
        let (own, user) = (self.own_stream(), request.order.streams.first().filter(|_| !request.order.waits()).copied());
        let stream = user.filter(|user| user.context == own.context).unwrap_or(own);
        let on_other_gpu = user.filter(|&user| user != stream);
        let (entered, id) = (stream.context.enter()?, stream.id()?);
        on_other_gpu.iter().try_for_each(|user| stream.wait_for(&user.record()?))?;
        self.previous.iter().filter(|it| it.stream != Some(id)).try_for_each(|previous| previous.precede(stream))?;

        let receipt = (stream.context.address_of(self.lasting.word().as_ptr() as u64)?, seq);
        let mut completion = Arc::new(Completion::counted(self.lasting.clone(), seq, id));
        // SAFETY: the caller's promise, and `held` is kept until the completion.
        let mut launch = || unsafe { self.engine.run_slots(launches, request.tensors(), stream, receipt, &completion) };
        let outcome = if launch_lock_is_free() {
            (launch(), drop(entered)).0
        } else {
            drop(entered);
            caller.once(launch)
        };
        if outcome.is_err() {
            // Some launches may have been queued, but perhaps not the one that counts.
            completion = Completion::new(smallvec![stream.record()?]).into();
        }
        in_flight::push(completion.clone(), Box::new((held, self.lasting.clone())));
        self.previous = Some(completion);
        outcome?;
        on_other_gpu.iter().try_for_each(|user| user.wait_for(&stream.record()?))?;
        in_flight::reap();
        if request.order.waits() { self.finish(caller) } else { Ok(()) }
    }

    /// Adds a call through slots to a graph.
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
        unsafe { self.engine.record_slots(launches, request.tensors(), (request.order.streams[0], capture), held) }
    }

    /// After the group has failed: ends this process's waits, and clears its `committed` word behind all that it has
    /// queued.
    pub fn abandon(&mut self) {
        self.watchdog.force_flags();
        let (stream, committed) = (self.streams[0].get(), &self.members.mine().committed);
        let withdraw = || {
            self.engine.precede(stream)?;
            self.previous.iter().try_for_each(|previous| previous.precede(stream))?;
            // SAFETY: `lasting` keeps the control segments registered, and is held until the stream has passed.
            unsafe { stream.write(committed, 0)? };
            stream
                .record()
                .map(|event| in_flight::push(Completion::new(smallvec![event]).into(), Box::new(self.lasting.clone())))
        };
        // A context that has faulted runs nothing more.
        if self.members.is_busy(self.members.me) && withdraw().is_err() {
            committed.store(0, SeqCst);
        }
    }
}

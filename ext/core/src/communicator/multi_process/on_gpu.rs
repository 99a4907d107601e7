//! Runs this process's part of a call on its GPUs.
//!
//! Processes that share a GPU are time-sliced, so none may spin there. Their barriers are on the host or in a stream's
//! own waits, and the first process launches for all. Processes with a GPU each have their barriers inside the kernels.

use super::schedule::Schedule;
use super::watchdog::Watchdog;
use crate::control::segment::{ControlSegment, STAGING_BYTES};
use crate::control::{Members, each_of};
use crate::exec::Bindings;
use crate::exec::gpu::{self, Order};
use crate::memory::in_flight::{self, Completion};
use crate::transport::Import;
use ignis_error::Result;
use ignis_plan::job::Job;
use ignis_sys::Caller;
use ignis_sys::caller::{KeepAlive, Uninterruptible};
use ignis_sys::gpu::{Context, Event, OwnedStream, Registered, Retired, Stream};
use smallvec::{SmallVec, smallvec};
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// With more sequence numbers than this queued, the driver's queues may be full, and its wait cannot be interrupted.
const MOST_AHEAD: u64 = 128;

/// The mappings and registrations that queued GPU work may use at any time.
pub struct Lasting {
    pub imports: Mutex<Vec<Import>>,
    /// In this order: the control segments are unregistered while they are still mapped.
    _segments: Retired<(Vec<Registered>, Arc<Members>)>,
}

impl Lasting {
    /// Lets the GPUs address the control segments' counters, and if `staging` their staging memory too.
    pub fn new(members: &Arc<Members>, gpu: usize, staging: bool) -> Result<Self> {
        let (context, mut registered) = (Context::primary(gpu)?, vec![]);
        for segment in each_of(members.others() | 1 << members.me).map(|process| members.segment(process)) {
            let head = (std::ptr::from_ref(segment) as u64, ControlSegment::head_bytes(members.count()));
            for (address, bytes) in
                [Some(head), staging.then(|| (segment.staging.0.address(), STAGING_BYTES))].into_iter().flatten()
            {
                // SAFETY: `members` keeps the control segments mapped, and is dropped last.
                registered.push(unsafe { Registered::new(context, address, bytes)? });
            }
        }
        Ok(Self { imports: Mutex::default(), _segments: Retired::new((registered, members.clone())) })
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

/// One call's work, with a sequence number for each phase and one for the end.
pub struct Run<'a> {
    pub schedule: &'a Schedule,
    pub bindings: Bindings<'a>,
    /// One a window, or none if this process launches nothing.
    pub launches: &'a mut [gpu::Prepared],
    pub first_seq: u64,
    pub has_barrier: &'a (dyn Fn(usize) -> bool + Sync),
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

    /// For a settled call that stages nothing. Only the process that launches queues anything.
    pub fn run_from_host(&mut self, run: Run, all_settled: bool, caller: &mut dyn Caller) -> Result<()> {
        for phase in 0..run.schedule.phases() {
            if let Some(launch) = run.schedule.phase(phase)[2].and_then(|window| run.launches.get_mut(window)) {
                self.members.check_not_aborted(run.first_seq + run.schedule.phases() as u64)?;
                self.engine.run(launch, &[], &Order::default(), caller)?;
            }
            if (run.has_barrier)(phase) {
                self.members.barrier(run.first_seq + phase as u64, !all_settled, caller)?;
            }
        }
        Ok(())
    }

    /// Queues the whole call at once, so that nothing in this process ever waits behind a stream that is held.
    pub fn run_on_stream(
        &mut self,
        mut run: Run,
        order: &Order,
        held: KeepAlive,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let (members, phases) = (self.members.clone(), run.schedule.phases());
        let is_crowded = |seq: u64| seq > members.mine().progress.load(Acquire) + MOST_AHEAD;
        let is_brief = run.schedule.windows.len() == 1 && !is_crowded(run.first_seq + phases as u64);
        self.on_stream(order, held, caller, |this, hub, caller| {
            let mut phase = 0;
            let mut step = || {
                let seq = run.first_seq + phase as u64;
                if is_crowded(seq) {
                    std::thread::sleep(Duration::from_micros(100));
                    return this.engine.status().check().map(|()| false);
                }
                this.queue_phase(&mut run, phase, hub)?;
                phase += 1;
                if phase == phases || (phase % 32 == 0 && !(run.has_barrier)(phase - 1)) {
                    // SAFETY: `lasting` keeps the control segments registered, and is held until the call is over.
                    unsafe { hub.write(&members.mine().progress, seq + u64::from(phase == phases))? };
                }
                Ok(phase == phases)
            };
            if is_brief { Uninterruptible.drive(&mut step) } else { caller.drive(&mut step) }
        })
    }

    fn queue_phase(&mut self, run: &mut Run, phase: usize, hub: Stream) -> Result<()> {
        let ([out, into, work], windows) = (run.schedule.phase(phase), &run.schedule.windows);
        out.into_iter().try_for_each(|window| self.copy_all(hub, run.bindings, &windows[window].copies_out, 1))?;
        into.into_iter().try_for_each(|window| self.copy_all(hub, run.bindings, &windows[window].copies_in, 0))?;
        if let Some(launch) = work.and_then(|window| run.launches.get_mut(window)) {
            self.engine.run(launch, &[], &Order { streams: smallvec![hub], capture: None }, &mut Uninterruptible)?;
        }
        if (run.has_barrier)(phase) {
            let (members, seq) = (&self.members, run.first_seq + phase as u64);
            // SAFETY: `lasting` keeps the control segments registered, and is held until the call is over.
            unsafe {
                if members.network().is_some() {
                    // The proxy thread joins the barrier in the stream's place.
                    hub.write(&members.mine().copied, seq)?;
                    return hub.wait_until(&members.mine().flags[members.me], seq);
                }
                hub.write(&members.mine().progress, seq)?;
                each_of(members.others())
                    .try_for_each(|peer| hub.write(&members.segment(peer).flags[members.me], seq))?;
                each_of(members.others()).try_for_each(|peer| hub.wait_until(&members.mine().flags[peer], seq))?;
            }
        }
        Ok(())
    }

    /// `own` is the column of the places that are this process's tensors.
    fn copy_all(&self, hub: Stream, bindings: Bindings, copies: &Job, own: usize) -> Result<()> {
        copies.transfers().try_for_each(|copy| {
            let [source, target] = [0, 1].map(|column| bindings.address(copy.places[column]));
            // SAFETY: the tensors and the staging memory are held until the call is over.
            unsafe { self.copy(hub, copy.places[own].rank, target, source, copy.bytes) }
        })
    }

    /// Copies in the hub's order, on the GPU of a local rank.
    ///
    /// # Safety
    /// Both ranges must be valid until the hub has run the copy.
    pub unsafe fn copy(&self, hub: Stream, rank: usize, target: u64, source: u64, bytes: usize) -> Result<()> {
        let id = self.ids[rank % self.ids.len()];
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
        self.previous.iter().flat_map(|previous| &previous.events).try_for_each(|event| hub.wait_for(event))?;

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

    /// After the group has failed: ends this process's waits, and clears its `committed` word behind all that it has
    /// queued.
    pub fn abandon(&mut self) {
        self.watchdog.force_flags();
        let (stream, committed) = (self.streams[0].get(), &self.members.mine().committed);
        let withdraw = || {
            self.engine.precede(stream)?;
            self.previous.iter().flat_map(|previous| &previous.events).try_for_each(|event| stream.wait_for(event))?;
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

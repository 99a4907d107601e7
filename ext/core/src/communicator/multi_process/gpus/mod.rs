//! This process's GPUs in a communicator of several processes: their streams, and the order of the calls on them.

mod counted;
mod lasting;

pub use counted::Ending;
pub use lasting::Lasting;

use super::watchdog::Watchdog;
use crate::control::Members;
use crate::exec::gpu::{self, Order};
use crate::memory::in_flight::{self, Completion};
use crate::set::Set;
use counted::Counters;
use ignis_error::Result;
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::{Context, Event, OwnedStream, Stream};
use smallvec::{SmallVec, smallvec};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// If another process is late, the watchdog or a kernel should time out first and name it.
pub const GRACE: Duration = Duration::from_millis(400);

pub struct Gpus {
    pub engine: gpu::Engine,
    pub lasting: Arc<Lasting>,
    pub watchdog: Arc<Watchdog>,
    counters: Counters,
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
        let counters = Counters::new(&lasting);
        Ok(Self {
            engine,
            lasting,
            watchdog,
            counters,
            members: members.clone(),
            ids: ids.to_vec(),
            streams,
            previous: None,
        })
    }

    pub fn own_stream(&self) -> Stream {
        self.streams[0].get()
    }

    /// Waits until the call's tensors are ready.
    pub fn settle(&mut self, order: &Order, caller: &mut dyn Caller) -> Result<()> {
        self.finish(caller)?;
        let ends = match &order.ends {
            Some(ends) => &ends[..],
            None => &order.mark_ends(self.streams.iter().map(|stream| stream.get().context))?,
        };
        ends.iter().try_for_each(|event| self.await_own(caller, || event.is_done()))
    }

    fn await_own(&self, caller: &mut dyn Caller, mut is_done: impl FnMut() -> Result<bool> + Send) -> Result<()> {
        let (members, status) = (&self.members, self.engine.status());
        let deadline = members.timeout.saturating_add(GRACE);
        match caller.wait(deadline, || status.check().and_then(|()| is_done()))? {
            true => status.check(),
            false => Err(members.time_out(Set::of(members.me))),
        }
    }

    /// Whether a call is still queued or running. A GPU that has faulted runs nothing.
    pub fn has_work(&self) -> bool {
        self.previous.as_ref().is_some_and(|previous| previous.is_done() == Ok(false))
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

    /// Also waits for the replays that are queued, which the other processes may be waiting for.
    pub fn finish_with_replays(&mut self, caller: &mut dyn Caller) -> Result<()> {
        self.finish(caller)?;
        if !self.watchdog.has_graphs.load(SeqCst) {
            return Ok(());
        }
        gpu::fences::follow(self.own_stream())?;
        let event = self.own_stream().record()?;
        // A replay ends by itself, by the timeout at the latest, and its stream reports any failure.
        caller.wait(self.members.timeout.saturating_add(GRACE), || event.is_done()).map(drop)
    }

    /// Waits until the GPUs are idle.
    pub fn drain(&mut self, timeout: Duration, caller: &mut dyn Caller) -> Result<()> {
        self.finish(caller)?;
        for stream in &self.streams {
            if !stream.get().context.synchronize(timeout, caller)? {
                return Err(self.members.time_out_after(timeout, Set::of(self.members.me)));
            }
        }
        Ok(())
    }

    /// Copies in the hub's order, on the GPU of a local rank.
    ///
    /// # Safety
    /// Both ranges must be valid until the hub has run the copy.
    pub unsafe fn copy(&self, hub: Stream, rank: usize, target: u64, source: u64, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        self.on_gpu_of(rank, hub, |stream| unsafe { stream.copy(target, source, bytes) })
    }

    pub fn id_of(&self, rank: usize) -> usize {
        self.ids[rank - self.members.own_ranks().start]
    }

    /// Has `queue` put work on a stream of a local rank's GPU, in the hub's order.
    pub fn on_gpu_of(&self, rank: usize, hub: Stream, queue: impl FnOnce(Stream) -> Result<()>) -> Result<()> {
        let id = self.id_of(rank);
        let own = self.streams.iter().map(OwnedStream::get).find(|own| own.context.device == id);
        joining(hub, own.unwrap_or(hub), queue)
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
        self.order_with_replays(hub)?;

        let outcome = queue(self, hub, caller).and_then(|()| self.order_with_replays(hub));
        let events: SmallVec<[Event; 1]> = smallvec![hub.record()?];
        let completion = Arc::new(Completion::new(events));
        in_flight::push(completion.clone(), Box::new((held, self.lasting.clone())));
        self.previous = Some(completion.clone());
        outcome?;
        others().try_for_each(|stream| stream.wait_for(&completion.events[0]))?;
        in_flight::reap();
        if order.waits() { self.finish(caller) } else { Ok(()) }
    }

    /// Puts this point of a stream after the replays so far, and before later ones.
    fn order_with_replays(&self, stream: Stream) -> Result<()> {
        if !self.watchdog.has_graphs.load(SeqCst) {
            return Ok(());
        }
        joining(stream, self.own_stream(), |stream| gpu::fences::between(&[stream], false, || Ok(())))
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

/// Has `queue` put work on the GPU of `own`, in the order of `stream`.
pub fn joining(stream: Stream, own: Stream, queue: impl FnOnce(Stream) -> Result<()>) -> Result<()> {
    if stream.context == own.context {
        return queue(stream);
    }
    own.wait_for(&stream.record()?)?;
    queue(own)?;
    stream.wait_for(&own.record()?)
}

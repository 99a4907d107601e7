//! Puts the calls of a group on their streams. One thread may make a group's calls for several ranks, whose launches wait for each
//! other. So nothing is launched before all is prepared, and the ranks then take turns.

use super::ordering::{OnStream, Ordering};
use super::route::{Route, WorkingMemory};
use super::steps::{Lowering, MessageLimits, Pass, Step, Steps};
use super::{Call, StreamRank};
use crate::exec::gpu::Order;
use crate::lru::Lru;
use crate::memory::{Kind, in_flight};
use ignis_error::{Error, Result, bail};
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::{Context, Kernel, OwnedStream, Relaxed, Stream, launch_lock};
use ignis_sys::os::process::lock;
use smallvec::SmallVec;
use std::sync::MutexGuard;

const KEPT_STREAMS: usize = 8;

/// What a rank needs for its calls.
pub struct Queue {
    context: &'static Context,
    /// `None` for a rank that is alone.
    pub route: Option<Box<dyn Route>>,
    pub ordering: Ordering,
    transform: Kernel,
    scratch: WorkingMemory,
    /// By their handles. Checking one takes a system call.
    streams: Lru<usize, Stream>,
    collectives: u64,
}

/// One rank's calls in a group.
struct Batch<'a> {
    rank: &'a StreamRank,
    queue: &'a mut Queue,
    /// The program's streams.
    order: Order,
    steps: Steps,
    held: Vec<KeepAlive>,
}

impl Queue {
    pub fn new(context: &'static Context, transform: Kernel, route: Option<Box<dyn Route>>) -> Result<Self> {
        let (ordering, scratch) = (Ordering::new(context)?, WorkingMemory::new(Kind::Gpu(context.device)));
        Ok(Self { context, route, ordering, transform, scratch, streams: Lru::new(KEPT_STREAMS), collectives: 0 })
    }

    fn order_of(&mut self, calls: &[Call]) -> Result<Order> {
        let (gpu, mut streams) = (self.context.device, SmallVec::new());
        for &Call { stream: handle, .. } in calls {
            // SAFETY: a call's maker has promised that.
            let stream = self.streams.get_or_make(&handle, || match unsafe { Stream::from_handle(handle, gpu)? } {
                stream if stream.context.device == gpu => Ok(stream),
                stream => {
                    bail!(Argument, "The stream is on GPU {}, but the rank is on GPU {gpu}", stream.context.device)
                }
            })?;
            if !streams.contains(&stream) {
                streams.push(stream);
            }
        }
        Order::on(streams)
    }
}

/// Queues each rank's calls. After an error in a call itself nothing has been queued, and any other fails the ranks' communicators.
///
/// # Safety
/// No rank may come twice, and each must have calls, which have passed its [`StreamRank::check`]. Their tensors must be valid until
/// they have run, and a stream's handle that points to readable memory must be a `CUstream`.
pub unsafe fn queue_group(group: &mut [(&StreamRank, &[Call])]) -> Result<()> {
    // Other threads lock the ranks in the same order.
    group.sort_by_key(|&(rank, _)| std::ptr::from_ref(rank));
    let mut queues: SmallVec<[MutexGuard<Option<Queue>>; 1]> =
        group.iter().map(|(rank, _)| lock(&rank.queue)).collect();
    let _entered = group.first().map(|(rank, _)| rank.context.enter()).transpose()?;
    let mut batches = SmallVec::<[Batch; 1]>::new();
    for (&(rank, calls), queue) in group.iter().zip(&mut queues) {
        rank.health.check()?;
        let Some(queue) = queue.as_mut() else { bail!(Communicator, "The communicator has been destroyed") };
        batches.push(Batch { rank, order: queue.order_of(calls)?, queue, steps: Steps::new(), held: vec![] });
    }
    let _relaxed = Relaxed::enter();
    batches.iter_mut().zip(&*group).try_for_each(|(batch, (_, calls))| batch.prepare(calls))?;
    let launching = (batches.len() > 1).then(launch_lock);
    // SAFETY: the caller's promise.
    let outcome = unsafe { launch(&mut batches) };
    drop(launching);
    in_flight::reap();
    outcome.inspect_err(|error| group.iter().for_each(|(rank, _)| rank.health.fail(error)))
}

/// # Safety
/// As for [`queue_group`].
unsafe fn launch(batches: &mut [Batch]) -> Result<()> {
    let mut streams = SmallVec::<[OnStream; 1]>::new();
    for index in 0..batches.len() {
        let first = batches[index].order.streams[0];
        let sharers = batches.iter().filter(|batch| batch.order.streams.contains(&first)).count();
        streams.push(batches[index].begin(sharers > 1)?);
    }
    for turn in 0..batches.iter().map(|batch| batch.steps.len()).max().unwrap_or(0) {
        for (batch, on) in batches.iter_mut().zip(&mut streams) {
            // SAFETY: the caller's promise.
            unsafe { batch.launch(turn, on)? };
        }
    }
    batches.iter_mut().zip(streams).try_for_each(|(batch, on)| batch.end(on))
}

impl Batch<'_> {
    fn prepare(&mut self, calls: &[Call]) -> Result<()> {
        let Self { rank, queue: Queue { route, scratch, .. }, held, .. } = self;
        let scratch = &mut |bytes| {
            let memory = scratch.at_least(bytes)?;
            held.push(Box::new(memory.clone()));
            Ok(memory.address())
        };
        let limits = route.as_ref().map_or(MessageLimits { legs: 0, channels: 0 }, |route| route.message_limits());
        self.steps = Lowering { place: rank.place, limits, scratch, steps: Steps::new() }.lower(calls)?;
        let Some(route) = route else { return Ok(()) };
        self.steps.iter().try_for_each(|step| route.prepare(step, &mut rank.health.caller()))
    }

    /// The steps go on a stream of ours if the calls are on several, or if their stream `is_shared` with another rank's.
    fn begin(&mut self, is_shared: bool) -> Result<OnStream> {
        let Order { streams: users, capture, .. } = &self.order;
        let stream = match (&users[..], capture) {
            (&[user], _) if !is_shared => user,
            (_, None) => self.queue.ordering.own_stream.get(),
            // A stream that has joined a capture is of no other use until that ends.
            (_, Some(_)) => {
                let branch = OwnedStream::new(self.queue.context, false)?;
                let stream = branch.get();
                self.held.push(Box::new(branch));
                stream
            }
        };
        users.iter().filter(|&&user| user != stream).try_for_each(|user| stream.wait_for(&user.record()?))?;
        self.queue.ordering.begin(stream, *capture, std::mem::take(&mut self.held))
    }

    /// # Safety
    /// As for [`queue_group`].
    unsafe fn launch(&mut self, turn: usize, on: &mut OnStream) -> Result<()> {
        let Queue { route, transform: kernel, collectives, .. } = &mut *self.queue;
        // SAFETY: the caller's promise, and `on` holds the scratch.
        unsafe {
            match (self.steps.get(turn), route) {
                (None, _) => Ok(()),
                (Some(&Step::Pass(Pass { transform, target, source, bytes })), _) => {
                    on.counted = None;
                    match transform {
                        Some((transform, dtype)) => transform.queue(*kernel, dtype, (target, source, bytes), on.stream),
                        None => on.stream.copy(target, source, bytes),
                    }
                }
                (Some(Step::Collective(step)), Some(route)) => {
                    *collectives += 1;
                    route.collective(step, *collectives, on, &mut self.rank.health.caller())
                }
                (Some(Step::Messages(legs)), Some(route)) => route.messages(legs, on),
                (_, None) => {
                    Err(Error::Communicator("Internal error: a rank that is alone has a peer; please report it".into()))
                }
            }
        }
    }

    fn end(&mut self, on: OnStream) -> Result<()> {
        let stream = on.stream;
        self.queue.ordering.end(on)?;
        self.order.streams.iter().filter(|&&user| user != stream).try_for_each(|user| user.wait_for(&stream.record()?))
    }
}

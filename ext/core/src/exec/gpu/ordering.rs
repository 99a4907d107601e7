//! Orders a call after the user's streams and earlier calls, and the user's streams after it.

use super::units::Units;
use crate::memory::in_flight::Completion;
use ignis_error::{Result, bail};
use ignis_sys::gpu::{Capture, Context, Event, Stream};
use ignis_sys::os::process::{PerProcess, lock};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use std::sync::{Arc, Mutex, OnceLock, Weak};

/// The streams that a call is ordered on: one for all ranks, or one each. Without any, it comes after the
/// default streams.
#[derive(Clone, Default)]
pub struct Order {
    pub streams: SmallVec<[Stream; 1]>,
    /// The graph that the streams are capturing.
    pub capture: Option<Capture>,
    /// For a call that runs later: [`Self::mark_ends`] from when it was made. What has been queued since is no reason to wait.
    pub ends: Option<Arc<[Event]>>,
}

impl Order {
    pub fn on(streams: SmallVec<[Stream; 1]>) -> Result<Self> {
        let capture = streams.first().map_or(Ok(None), |stream| stream.capture())?;
        for stream in streams.iter().skip(1) {
            if stream.capture()?.map(|other| other.id) != capture.map(|capture| capture.id) {
                bail!(Capture, "A call's streams must all capture one graph, or none. Pass one stream for all ranks.");
            }
        }
        Ok(Self { streams, capture, ends: None })
    }

    /// An event for each of the call's streams that has work queued.
    pub fn mark_ends(&self, gpus: impl Iterator<Item = &'static Context>) -> Result<Vec<Event>> {
        let defaults = gpus.map(Stream::default_of).filter(|_| self.streams.is_empty());
        defaults.chain(self.streams.iter().copied()).filter_map(|stream| stream.record_if_busy().transpose()).collect()
    }

    /// Whether the result must be ready when the call returns.
    pub fn waits(&self) -> bool {
        self.streams.is_empty() || self.streams.iter().any(|stream| stream.handle() == 0)
    }
}

/// The streams of one call.
pub struct Lineup<'a> {
    units: &'a Units,
    /// The stream that each unit launches on.
    pub streams: SmallVec<[Stream; 8]>,
    /// Each of the user's streams, with the units that it orders as a bit set.
    users: SmallVec<[(Stream, u64); 8]>,
    /// See [`Self::id`].
    id: OnceLock<Option<u64>>,
}

impl<'a> Lineup<'a> {
    /// One unit launches straight on the user's stream, unless it is `stepped`.
    pub fn new(units: &'a Units, order: &Order, stepped: bool) -> Self {
        let mut users: SmallVec<[(Stream, u64); 8]> = SmallVec::new();
        let ranks = units.of_rank.iter().enumerate().filter_map(|(rank, &unit)| Some((rank, units.local(unit)?)));
        let are_alike = units.all.len() == 1 && order.streams.len() <= 1;
        for (rank, unit) in ranks.take(if are_alike { 1 } else { usize::MAX }) {
            let stream = order.streams.get(rank).or(order.streams.first()).copied().unwrap_or(units.all[unit].home);
            match users.iter_mut().find(|(known, _)| *known == stream) {
                Some((_, ordered)) => *ordered |= 1 << unit,
                None => users.push((stream, 1 << unit)),
            }
        }
        let streams: SmallVec<[Stream; 8]> = match &units.all[..] {
            [unit] if !stepped && users[0].0.context == unit.context => smallvec![users[0].0],
            all => all.iter().map(|unit| unit.streams[0].get()).collect(),
        };
        let id = if streams.len() == 1 && !order.waits() { OnceLock::new() } else { None.into() };
        Self { units, streams, users, id }
    }

    /// That of the only stream, for a call that does not wait. It is asked for late, when the context is current anyway.
    fn id(&self) -> Option<u64> {
        *self.id.get_or_init(|| self.streams[0].id().ok())
    }

    fn pairs(&self, user: Stream, ordered: u64) -> impl Iterator<Item = (usize, Stream)> {
        self.streams
            .iter()
            .copied()
            .enumerate()
            .filter(move |&(unit, stream)| ordered >> unit & 1 == 1 && stream != user)
    }

    pub fn begin(&self, previous: Option<&Completion>) -> Result<()> {
        for &(user, ordered) in &self.users {
            // Asking is cheaper than an event and a wait on each unit.
            if self.pairs(user, ordered).next().is_none() || (user.handle() == 0 && user.is_idle()?) {
                continue;
            }
            let event = user.record()?;
            self.pairs(user, ordered).try_for_each(|(_, stream)| stream.wait_for(&event))?;
        }
        // A unit's part of a call ends only once its peers are done with its memory.
        let is_ahead =
            |previous: &&Completion| !previous.is_known_done() && (self.id().is_none() || previous.stream != self.id());
        let events = previous.filter(is_ahead).map_or(&[][..], |previous| &previous.events);
        self.streams.iter().zip(events).try_for_each(|(stream, event)| stream.wait_for(event))
    }

    /// A barrier of events among all the units' own streams, for calls whose kernels have none.
    pub fn join(&self) -> Result<()> {
        let others = || self.units.all.iter().flat_map(|unit| &unit.streams).skip(1).map(|stream| stream.get());
        let hub = self.streams[0];
        others().try_for_each(|stream| hub.wait_for(&stream.record()?))?;
        let joined = hub.record()?;
        others().try_for_each(|stream| stream.wait_for(&joined))
    }

    pub fn end(&self, order: &Order) -> Result<Arc<Completion>> {
        let events: SmallVec<[Event; 1]> = self.streams.iter().map(|stream| stream.record()).collect::<Result<_>>()?;
        for &(user, ordered) in self.users.iter().filter(|_| !order.waits()) {
            self.pairs(user, ordered).try_for_each(|(unit, _)| user.wait_for(&events[unit]))?;
        }
        let mut completion = Completion::new(events);
        completion.stream = self.id();
        Ok(completion.into())
    }
}

/// Two communicators' spinning launches could each fill a GPU that the other waits for. So they run one after another, in the
/// order in which they held the launch lock. `streams` are those of the units.
pub fn wait_for_other_spinners(units: &Units, streams: &[Stream]) -> Result<()> {
    let mut spinners = lock(SPINNERS.get());
    for unit in &units.all {
        let Some((owner, completion)) = spinners.remove(&unit.context.device) else { continue };
        if owner != std::ptr::from_ref(units) as usize
            && let Some(completion) = completion.upgrade()
        {
            streams.iter().try_for_each(|&stream| completion.precede(stream))?;
        }
    }
    Ok(())
}

pub fn register_spinner(units: &Units, completion: &Arc<Completion>) {
    let entry = (std::ptr::from_ref(units) as usize, Arc::downgrade(completion));
    lock(SPINNERS.get()).extend(units.all.iter().map(|unit| (unit.context.device, entry.clone())));
}

pub fn last_spinner(device: usize) -> Option<Arc<Completion>> {
    lock(SPINNERS.get()).get(&device)?.1.upgrade()
}

/// For each GPU, the last call that spins there, and whose it is.
type Spinners = FxHashMap<usize, (usize, Weak<Completion>)>;
static SPINNERS: PerProcess<Mutex<Spinners>> = PerProcess::new();

//! Launch units, and what a communicator keeps on each for its whole life. A unit is the ranks that one launch serves.

use super::Status;
use super::abi::Barrier;
use crate::memory::{Allocation, Kind, Pool};
use crate::settings::Isolate;
use bytemuck::Zeroable;
use ignis_error::{Error, Result};
use ignis_sys::gpu::{Context, OwnedStream, Stream};
use std::sync::Arc;
use std::time::Duration;

/// What one launch covers: a GPU, or the ranks that `IGNIS_ISOLATE` treats as one.
pub struct Unit {
    pub context: &'static Context,
    /// The default stream that the unit's tensors are produced on.
    pub home: Stream,
    /// Our own. Only a stepped plan needs more than the first.
    pub streams: Vec<OwnedStream>,
    pub barrier: Arc<Allocation>,
}

/// Where a communicator's ranks are.
pub struct Layout<'a> {
    /// Units are numbered in the order of their first ranks. That rank's process launches for the unit.
    pub unit_of: &'a [usize],
    pub first_rank: usize,
    /// The GPU of each of this process's ranks.
    pub gpus: &'a [usize],
    pub all_mapped: bool,
    /// The processes whose kernels run side by side on the multiprocessors that this one sees, itself included.
    pub neighbours: usize,
}

pub struct Units {
    /// The units that this process launches for. There may be none.
    pub all: Vec<Unit>,
    /// The number that the first of them has among the `count` of all processes.
    pub first: usize,
    pub count: usize,
    pub of_rank: Vec<usize>,
    /// As in [`Layout`].
    pub neighbours: usize,
    pub status: Arc<Status>,
}

impl Units {
    pub fn new(layout: &Layout, isolate: Isolate, timeout: Duration) -> Result<Self> {
        let units_before = |rank: usize| layout.unit_of[..rank].iter().max().map_or(0, |last| last + 1);
        let (first, mut all) = (units_before(layout.first_rank), Vec::<Unit>::new());
        for (&unit, &id) in layout.unit_of[layout.first_rank..].iter().zip(layout.gpus) {
            if unit != first + all.len() {
                continue;
            }
            let primary = Context::primary(id)?;
            let sharers = all.iter().filter(|other| other.context.device == id).count();
            let context = if isolate == Isolate::Contexts { Context::isolated(id, sharers)? } else { primary };
            let streams = (0..if layout.all_mapped { 1 } else { super::stepped::INSTANCES })
                .map(|_| OwnedStream::new(context, false));
            let barrier = Pool::of(Kind::for_flags(context))?.allocate(size_of::<Barrier>())?;
            all.push(Unit {
                context,
                home: Stream::default_of(primary),
                streams: streams.collect::<Result<_>>()?,
                barrier,
            });
        }
        let status = Arc::new(Status::new(layout.gpus[0], layout.unit_of, timeout)?);
        Ok(Self {
            all,
            first,
            count: units_before(layout.unit_of.len()),
            of_rank: layout.unit_of.to_vec(),
            neighbours: layout.neighbours,
            status,
        })
    }

    /// Tells each unit here where the `barriers` of all units are.
    pub fn introduce(&self, barriers: &[u64]) -> Result<()> {
        for (unit, me) in self.all.iter().zip(self.first..) {
            let mut barrier = Barrier { me: me as u64, units: self.count as u64, ..Barrier::zeroed() };
            for (peer, theirs) in barriers.iter().enumerate() {
                barrier.outbox[peer] = theirs + (std::mem::offset_of!(Barrier, inbox) + 8 * me) as u64;
            }
            unit.barrier.upload(unit.context, bytemuck::bytes_of(&barrier))?;
        }
        Ok(())
    }

    /// A unit's index in `all`, if it is there.
    pub fn local(&self, unit: usize) -> Option<usize> {
        unit.checked_sub(self.first).filter(|&index| index < self.all.len())
    }

    /// How many ranks the unit with that index in `all` has.
    pub fn ranks_of(&self, unit: usize) -> usize {
        self.of_rank.iter().filter(|&&other| other == self.first + unit).count()
    }

    /// `is_late` is asked about indices in `all`.
    pub fn timed_out(&self, timeout: Duration, is_late: impl Fn(usize) -> bool) -> Error {
        self.status.timed_out(timeout, |unit| self.local(unit).is_some_and(&is_late))
    }

    /// The indices in `all` of the units that share a GPU with the one at `unit`, itself included.
    pub fn sharing(&self, unit: usize) -> impl Iterator<Item = usize> {
        (0..self.all.len()).filter(move |&other| self.all[other].context.device == self.all[unit].context.device)
    }
}

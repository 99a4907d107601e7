//! Ranks on GPUs. A call is first prepared, which may load and allocate but writes no tensor, and then run.

pub mod abi;
mod capture;
mod checksum;
mod convert;
mod default_streams;
mod direct;
mod executor;
pub mod fences;
mod host_staged;
mod kernels;
mod launch;
mod mover;
mod ordering;
mod packets;
mod peers;
mod program;
mod reach;
mod resources;
mod served;
pub mod slots;
mod status;
mod stepped;
mod table;
mod transform;
mod units;

pub use checksum::hash_pieces;
pub use convert::convert;
pub use default_streams::DefaultStreams;
pub use kernels::Module;
pub use mover::Mover;
pub use ordering::Order;
pub use peers::{Alone, Peers};
pub use served::CommandRing;
pub use status::Status;
pub use transform::{Factor, Transform};
pub use units::Layout;

use crate::exec::Bindings;
use crate::memory::in_flight::{self, Completion};
use crate::memory::{Allocation, Span};
use crate::settings::Settings;
use ignis_error::{Result, bail};
use ignis_plan::job::Job;
use ignis_plan::{DType, Plan};
use ignis_sys::Caller;
use ignis_sys::caller::{KeepAlive, briefly};
use ignis_sys::gpu::{Stream, launch_lock, launch_lock_is_free};
use launch::Launch;
use ordering::Lineup;
use resources::Resources;
use rustc_hash::FxHashSet;
use slots::{Multicast, SlotJobs, SlotLaunches};
use smallvec::SmallVec;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use stepped::Stepped;
use units::Units;

/// With this many calls in flight the driver's queues may be full, and then a launch blocks.
pub const CROWDED: usize = 128;

/// A small launch reports its own end in host memory, some microseconds before the driver would notice. It
/// pays a fence and an atomic a block for that, which a larger grid does not earn back.
const RECEIPT_BLOCKS: usize = 512;

/// For each job, a launch a unit.
type Launches = SmallVec<[SmallVec<[Launch; 1]>; 1]>;

/// One call, ready to run any number of times.
#[derive(Default)]
pub struct Prepared {
    launches: Launches,
    stepped: Vec<Stepped>,
    /// For a call through the switch, in place of the others: each unit's launches, and all the call's tensors.
    through_switch: Option<(Vec<SlotLaunches>, Vec<Span>)>,
    spins: bool,
    /// Memory of ours that the call touches.
    held: Vec<Arc<Allocation>>,
    /// Its tensors are in our pools, so whatever holds them for one run holds them for the next.
    pub is_pooled: bool,
}

impl Prepared {
    fn is_repeated(&self) -> bool {
        self.launches.iter().flatten().any(Launch::is_repeated)
    }

    /// # Safety
    /// The call's tensors and working memory must be held until the units' `streams` have run it.
    unsafe fn start(&mut self, streams: &[Stream]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some((of_units, tensors)) = &mut self.through_switch {
                for (launches, &stream) in of_units.iter_mut().zip(streams) {
                    launches.start([tensors, &[]], stream, None)?;
                }
            }
            self.launches.iter_mut().try_for_each(|launches| {
                launches.iter_mut().zip(streams).try_for_each(|(launch, &stream)| launch.write_table(stream))?;
                launches.iter().zip(streams).try_for_each(|(launch, &stream)| launch.start(stream))
            })
        }
    }
}

pub struct Engine {
    resources: Resources,
    /// The last call, unless it is known to be over.
    previous: Option<Arc<Completion>>,
    /// Where the last call's [`Prepared`] was.
    last_call: usize,
    recording: Option<capture::Recording>,
    /// The driver's ids of other libraries' allocations that all peers have been found to reach.
    reachable: FxHashSet<NonZeroU64>,
    /// From the first call that asks for it.
    pub multicast: Option<Arc<Multicast>>,
}

impl Engine {
    pub fn new(
        layout: &Layout,
        settings: Settings,
        timeout: Duration,
        peers: &mut dyn Peers,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let units = caller.once(|| Units::new(layout, settings.isolate, timeout))?;
        let barriers =
            peers.addresses(&Vec::from_iter(units.all.iter().map(|unit| Some(unit.barrier.clone()))), caller)?;
        caller.once(|| units.introduce(&barriers))?;
        let mut resources = Resources::new(units, settings);
        // Loading waits for the GPU, so what no dtype decides is loaded before any call is queued.
        for module in [Module::Direct(None), Module::DirectAligned(None), Module::Spill] {
            resources.kernels(module, caller)?;
        }
        Ok(Self {
            resources,
            previous: None,
            last_call: 0,
            recording: None,
            reachable: FxHashSet::default(),
            multicast: None,
        })
    }

    pub fn status(&self) -> &Arc<Status> {
        &self.resources.units.status
    }

    /// The blocks that a launch of the first unit may have, if it waits for another process.
    fn spinning_blocks(&self) -> usize {
        let units = &self.resources.units;
        (units.all[0].context.gpu.multiprocessors / units.neighbours).clamp(1, self.resources.settings.blocks_a_rank())
    }

    /// For when a call could not be prepared: other processes may then lack a program that this one has.
    pub fn forget_programs(&mut self) {
        self.resources.forget_programs();
    }

    /// For the first unit.
    pub fn mover(&mut self, dtype: Option<DType>, caller: &mut dyn Caller) -> Result<Mover> {
        let mut kernel = |module| self.resources.kernels(module, caller).map(|loaded| loaded[0].kernel);
        let mixes =
            dtype.filter(|dtype| dtype.is_narrow_float()).map(|dtype| kernel(Module::Mixed(dtype))).transpose()?;
        Ok(Mover { folds: kernel(Module::Direct(dtype))?, copies: kernel(Module::Direct(None))?, mixes })
    }

    /// Orders a stream's later work after every call so far.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        self.previous.iter().try_for_each(|previous| previous.precede(stream))
    }

    /// Without a plan the job runs as `:direct`, which takes every link to be `mapped`. The launches keep the addresses.
    pub fn prepare(
        &mut self,
        call: &mut Prepared,
        (job, bindings): (&Job, Bindings),
        plan: Option<&Arc<Plan>>,
        mapped: bool,
        peers: &mut dyn Peers,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let resources = &mut self.resources;
        let launches = match plan {
            None => Some(direct::prepare(job, bindings, resources, caller)?),
            Some(plan) if mapped => executor::prepare(plan, job, bindings, resources, peers, caller)?,
            Some(_) => None,
        };
        match (launches, plan) {
            (None, Some(_)) if resources.units.count > resources.units.all.len() => {
                bail!(Plan, "The plan has more lanes than a GPU can run at once. Use algorithm: :direct.")
            }
            (None, Some(plan)) => call.stepped.push(Stepped::prepare(plan, job, bindings, resources, caller)?),
            (launches, _) => {
                call.launches.extend(launches);
                call.spins |= plan.is_some() || resources.units.count > 1;
            }
        }
        call.held.append(&mut resources.held);
        Ok(())
    }

    /// Has the whole call go through the switch. The launches keep the addresses of its `tensors`.
    pub fn prepare_through_switch(
        &mut self,
        call: &mut Prepared,
        (jobs, tensors): (&[Job], Vec<Span>),
        multicast: &Multicast,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let jobs = SlotJobs { jobs, tensors: tensors.len(), own_number: &|number| number };
        let units = 0..self.resources.units.all.len();
        let of_units: Vec<_> =
            units.map(|unit| self.prepare_multicast((multicast, unit), &jobs, caller)).collect::<Result<_>>()?;
        call.held.extend(of_units.iter().flat_map(|launches| launches.held.iter().cloned()));
        (call.through_switch, call.spins) = (Some((of_units, tensors)), true);
        Ok(())
    }

    /// `borrowed` is more memory of ours that this run touches. After an error, the engine must not be
    /// used again.
    pub fn run(
        &mut self,
        call: &mut Prepared,
        borrowed: &[Arc<Allocation>],
        order: &Order,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let units = self.resources.units.clone();
        let lineup = Lineup::new(&units, order, !call.stepped.is_empty());
        let is_same = std::mem::replace(&mut self.last_call, std::ptr::from_ref(call) as usize) == self.last_call;
        let earlier = self.previous.clone().filter(|_| is_same && borrowed.is_empty() && call.is_repeated());
        let mut outcome = self.enqueue(call, &lineup, order, caller);
        if outcome.is_ok() && order.waits() {
            outcome = self.finish(caller);
        }
        if outcome.is_err() {
            // Whatever was queued still runs, if only to give up.
            units.status.abort();
            if !call.stepped.is_empty() {
                _ = lineup.join();
            }
            self.previous = lineup.end(&Order::default()).ok();
        }
        let mut keep_alive = || {
            Box::new((caller.keep_alive(), [&call.held, borrowed].concat(), units.clone(), self.multicast.clone()))
                as KeepAlive
        };
        if let Some(completion) = &self.previous {
            let merge = |earlier| in_flight::merge(&earlier, completion, (!call.is_pooled).then(&mut keep_alive));
            match earlier.map_or(Err(None), merge) {
                Ok(()) => return outcome,
                Err(held) => in_flight::push(completion.clone(), held.unwrap_or_else(keep_alive)),
            }
        }
        in_flight::reap();
        outcome
    }

    fn enqueue(&mut self, call: &mut Prepared, lineup: &Lineup, order: &Order, caller: &mut dyn Caller) -> Result<()> {
        let may_block = in_flight::count() >= CROWDED || (call.spins && !launch_lock_is_free());
        self.previous = if may_block {
            caller.once(|| self.launch(call, lineup, order))?
        } else {
            self.launch(call, lineup, order)?
        };
        if !call.stepped.is_empty() {
            for stepped in &call.stepped {
                lineup.join()?;
                // SAFETY: `run` holds the tensors and the working memory until the call's completion.
                unsafe { stepped.enqueue(&self.resources.units, caller)? };
            }
            lineup.join()?;
            self.previous = Some(lineup.end(order)?);
        }
        Ok(())
    }

    /// Returns `None` if the launches are over already.
    fn launch(&mut self, call: &mut Prepared, lineup: &Lineup, order: &Order) -> Result<Option<Arc<Completion>>> {
        let _launching = call.spins.then(launch_lock);
        let mut entered = lineup.streams[0].context.enter()?;
        lineup.begin(self.previous.as_deref())?;
        if call.spins {
            ordering::wait_for_other_spinners(&self.resources.units, &lineup.streams)?;
        }
        let receipts = self.ask_for_receipts(call, order);
        if self.resources.units.count == 1 {
            call.launches.iter_mut().flatten().for_each(|launch| launch.practise(|| in_flight::count() > 0));
        }
        let spins = call.spins;
        // SAFETY: `run` holds the tensors and the working memory until the call's completion.
        let mut launch = || unsafe { call.start(&lineup.streams) };
        if spins {
            fences::between(&lineup.streams, false, launch)?
        } else {
            launch()?
        }
        // A kernel that faults, or is stuck behind other work, writes no receipt: events take over then.
        if let Some(receipts) = receipts {
            // Leaving the context is free while the GPU works.
            drop(entered);
            let arrived = |index| self.status().receipt(index).load(Ordering::Acquire) != 0;
            if briefly(|| Ok((0..receipts).all(arrived)))? {
                return Ok(None);
            }
            entered = lineup.streams[0].context.enter()?;
        }
        let (_entered, completion) = (entered, lineup.end(order)?);
        // While the context is still current, which spares each poll a push and a pop.
        if order.waits() && call.stepped.is_empty() && briefly(|| completion.is_done())? {
            return Ok(None);
        }
        if call.spins {
            ordering::register_spinner(&self.resources.units, &completion);
        }
        Ok(Some(completion))
    }

    /// Returns how many there will be. The last call that asked has ended, so nothing else writes one.
    fn ask_for_receipts(&self, call: &mut Prepared, order: &Order) -> Option<usize> {
        let last = call.launches.last_mut()?;
        let wanted = order.waits() && call.stepped.is_empty() && last[0].blocks <= RECEIPT_BLOCKS;
        for (unit, launch) in last.iter_mut().enumerate() {
            launch.call.receipt = if wanted { self.status().receipt(unit).as_ptr() as u64 } else { 0 };
        }
        let receipts = match &last[..] {
            [launch] if launch.call.units == 1 && launch.blocks <= abi::RECEIPTS => launch.blocks,
            launches => launches.len(),
        };
        (0..receipts).filter(|_| wanted).for_each(|index| self.status().receipt(index).store(0, Ordering::Release));
        wanted.then_some(receipts)
    }

    /// Waits for every call so far.
    pub fn finish(&mut self, caller: &mut dyn Caller) -> Result<()> {
        let status = self.status();
        if let Some(completion) = &self.previous {
            // Kernels that spin have the same timeout, and know who is late: they get a moment to say so.
            let timeout = status.timeout.saturating_add(Duration::from_millis(100));
            if !caller.wait(timeout, || status.check().and_then(|()| completion.is_done()))? {
                return Err(self
                    .resources
                    .units
                    .timed_out(status.timeout, |unit| completion.events[unit].is_done() != Ok(true)));
            }
        }
        status.check()?;
        self.previous = None;
        Ok(())
    }

    /// Waits until the GPUs are idle.
    pub fn barrier(&mut self, timeout: Duration, caller: &mut dyn Caller) -> Result<()> {
        self.finish(caller)?;
        let units = &self.resources.units;
        for (index, unit) in units.all.iter().enumerate() {
            let is_first = units.sharing(index).next() == Some(index);
            if is_first && !unit.home.context.synchronize(timeout, caller)? {
                return Err(units.timed_out(timeout, |late| units.all[late].context.device == unit.context.device));
            }
        }
        in_flight::reap_all();
        Ok(())
    }
}

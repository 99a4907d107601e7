//! `Native::Engine`: the communicator behind `Communicator`, from its start to its end.

mod calls;
mod fast_path;
mod group;
mod growth;
mod outcome;

use crate::bootstrap::{self, Place};
use crate::call_lock::{CallGuard, CallLock};
use crate::errors::{Error, Result};
use crate::{gvl, names, work, wrapper};
use ignis_core::communicator::{Claim, Communicator, Options};
use ignis_core::memory::Device;
use ignis_core::observe::{Call, Stats, TraceFile};
use ignis_core::settings::Settings;
use ignis_core::topology::Tuning;
use ignis_error::bail;
use ignis_sys::Caller;
use ignis_sys::caller::Abortable;
use ignis_sys::os::process::Process;
use magnus::typed_data::Obj;
use magnus::{DataTypeFunctions, Module, Object, RArray, RModule, Ruby, Symbol, TypedData, function, gc, method};
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

#[derive(TypedData)]
#[magnus(class = "Ignis::Collective::Native::Engine", mark, free_immediately)]
pub struct Engine {
    devices: Vec<Device>,
    timeout: Duration,
    reproducible: bool,
    call_lock: CallLock,
    /// Ends a start, during which there is no communicator to abort.
    aborted: AtomicBool,
    has_peers: Cell<bool>,
    /// The `group` blocks that are running. Meanwhile all calls go through lib/.
    open_groups: RefCell<Vec<group::Open>>,
    /// Kept, so that its address is the same in every call.
    string_copy: Cell<Vec<u8>>,
    /// The counts since the last start, which outlast its communicator.
    stats: RefCell<Arc<Stats>>,
    /// With the process that started it.
    communicator: RefCell<Option<(Arc<Communicator>, Process)>>,
}

impl DataTypeFunctions for Engine {
    fn mark(&self, marker: &gc::Marker) {
        self.call_lock.mark(marker);
        self.open_groups.borrow().iter().for_each(|group| group.mark(marker));
    }
}

/// An engine that has been started, its process's rank, and the world size.
type Derived = (Obj<Engine>, usize, usize);

impl Engine {
    fn new(ruby: &Ruby, devices: RArray, timeout: f64, reproducible: bool) -> Result<Obj<Self>> {
        let devices = devices.into_iter().map(|device| names::device(ruby, device)).collect::<Result<_>>()?;
        Ok(Self::unstarted(ruby, devices, duration(timeout), reproducible))
    }

    fn unstarted(ruby: &Ruby, devices: Vec<Device>, timeout: Duration, reproducible: bool) -> Obj<Self> {
        CallLock::make(ruby, |call_lock| {
            ruby.obj_wrap(Self {
                devices,
                timeout,
                reproducible,
                call_lock,
                aborted: false.into(),
                has_peers: false.into(),
                open_groups: RefCell::default(),
                string_copy: Cell::default(),
                stats: RefCell::default(),
                communicator: None.into(),
            })
        })
    }

    fn install(&self, communicator: Communicator) {
        self.has_peers.set(!communicator.ranks.are_all());
        self.stats.replace(communicator.stats().clone());
        self.communicator.replace(Some((communicator.into(), Process::current())));
    }

    /// Each kind of call that has been made, with its count, bytes and seconds.
    fn stats(ruby: &Ruby, this: &Self) -> RArray {
        let stats = this.stats.borrow().clone();
        let row = |&call: &Call| -> Option<(Symbol, u64, u64, f64)> {
            let totals = stats.totals(call);
            (totals.calls > 0).then(|| (ruby.to_symbol(call.name()), totals.calls, totals.bytes, totals.seconds))
        };
        ruby.ary_from_iter(Call::ALL.iter().filter_map(row))
    }

    fn started(&self) -> Result<Arc<Communicator>> {
        let Some((communicator, process)) = &*self.communicator.borrow() else {
            bail!(Communicator, "Communicator not initialized. Call initialize! first.")
        };
        process.check("communicator")?;
        Ok(communicator.clone())
    }

    /// An abandoned call keeps the inside of its communicator locked, so that one is aborted and let go.
    fn take_turn(&self, ruby: &Ruby) -> Result<CallGuard<'_>> {
        let guard = self.call_lock.take(ruby)?;
        if guard.follows_abandoned_call && self.started().is_ok() {
            self.abort();
            self.communicator.take();
            bail!(
                Communicator,
                "A thread has ended while one of its fibers waited in a call. Call initialize! to start afresh."
            );
        }
        Ok(guard)
    }

    fn take_lock(&self, ruby: &Ruby) -> Result<(CallGuard<'_>, Arc<Communicator>)> {
        Ok((self.take_turn(ruby)?, self.started()?))
    }

    /// For the fast path. `None` if the call would have to wait for its turn, may belong to a group, or is under a fiber scheduler.
    #[inline(always)]
    fn try_lock(&self, ruby: &Ruby) -> Option<(CallGuard<'_>, Arc<Communicator>)> {
        self.open_groups.borrow().is_empty().then_some(())?;
        Some((self.call_lock.try_take(ruby)?, self.started().ok()?))
    }

    /// For a call that the other processes are going to wait for, even if this wait is interrupted.
    fn lock_for_call(&self, ruby: &Ruby) -> Result<(CallGuard<'_>, Arc<Communicator>)> {
        self.take_lock(ruby).inspect_err(|error| {
            if let Error::Ruby(_) = error {
                self.give_up()
            }
        })
    }

    /// Each process's number of ranks, once they have met.
    fn rank_counts(&self) -> Option<Vec<usize>> {
        Some(self.started().ok()?.rank_map().counts().collect())
    }

    fn neighbours(&self) -> Result<Vec<usize>> {
        Ok(self.started()?.neighbours.clone())
    }

    /// A communicator that cannot make calls has no collective to compare claims in.
    fn claim(&self, rank: usize, share: usize, topic: String, text: String, replaces: bool) -> Result<()> {
        match self.started() {
            Ok(communicator) if !communicator.has_failed() => {
                Ok(communicator.claim(Claim { rank, share, topic, text, replaces })?)
            }
            _ => Ok(()),
        }
    }

    fn is_ready(&self) -> bool {
        self.started().is_ok_and(|communicator| !communicator.has_failed())
    }

    fn start(ruby: &Ruby, this: &Self, place: Place) -> Result<()> {
        let _guard = this.take_turn(ruby)?;
        if this.communicator.borrow().is_some() && !this.started()?.has_failed() {
            return Ok(());
        }
        let (world_size, bootstrap) = (place.1, bootstrap::settings(place)?.filter(|settings| settings.world_size > 1));
        if world_size > 1 && bootstrap.is_none() {
            bail!(Communicator, "A communicator that split, shrink, grow or join has made cannot be initialized again");
        }
        if let Ok(failed) = this.started() {
            failed.acknowledge_failure();
        }
        this.end(ruby)?;
        let options = this.options(ruby)?;
        this.aborted.store(false, Ordering::Relaxed);
        let start = |caller: &mut dyn Caller| {
            Communicator::new(options, bootstrap.as_ref(), &mut Abortable::new(caller, &this.aborted))
        };
        this.install(gvl::call_among_fibers(ruby, None, start)?);
        Ok(())
    }

    /// Reads the variables. That comes before the bootstrap, so that no process takes the others' trace for an old one.
    fn options(&self, ruby: &Ruby) -> Result<Options> {
        Ok(Options {
            devices: self.devices.clone(),
            timeout: self.timeout,
            reproducible: self.reproducible,
            settings: Settings::from_env()?,
            trace: gvl::once(ruby, TraceFile::from_env)?,
            tuning: gvl::once(ruby, Tuning::from_env)?,
        })
    }

    fn stop(ruby: &Ruby, this: &Self) -> Result<()> {
        let _guard = match this.started() {
            Ok(communicator) => communicator.cancelling_receives(|| this.take_turn(ruby))?,
            Err(_) => this.take_turn(ruby)?,
        };
        this.end(ruby)
    }

    fn end(&self, ruby: &Ruby) -> Result<()> {
        // It stays in place meanwhile, so that another thread can abort it.
        let outcome = self
            .started()
            .map_or(Ok(()), |communicator| gvl::call_among_fibers(ruby, None, |caller| communicator.destroy(caller)));
        self.communicator.take();
        work::unpin_done(ruby);
        outcome
    }

    fn give_up(&self) {
        self.started().into_iter().for_each(|communicator| communicator.give_up());
    }

    fn give_up_because(&self, reason: String) {
        self.started().into_iter().for_each(|communicator| communicator.give_up_because(&reason));
    }

    fn abort(&self) {
        self.aborted.store(true, Ordering::Relaxed);
        self.started().into_iter().for_each(|communicator| communicator.abort());
    }

    fn derive(&self, ruby: &Ruby, communicator: Communicator) -> Derived {
        let (rank, world_size) = (communicator.ranks.process, communicator.ranks.processes);
        let engine = Self::unstarted(ruby, self.devices.clone(), self.timeout, self.reproducible);
        engine.install(communicator);
        (engine, rank, world_size)
    }

    fn split(ruby: &Ruby, this: &Self, color: Option<i64>, key: i64) -> Result<Option<Derived>> {
        let (_guard, communicator) = this.lock_for_call(ruby)?;
        let part =
            this.note(ruby, gvl::call_among_fibers(ruby, None, |caller| communicator.split(color, key, caller)))?;
        Ok(part.map(|part| this.derive(ruby, part)))
    }

    fn shrink(ruby: &Ruby, this: &Self, needs_quorum: bool) -> Result<Derived> {
        let (_guard, communicator) = this.take_lock(ruby)?;
        let rest = gvl::call_among_fibers(ruby, None, |caller| communicator.shrink(needs_quorum, caller));
        work::unpin_done(ruby);
        Ok(this.derive(ruby, rest?))
    }
}

/// Of a positive number of seconds, which may be infinite.
fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

pub fn init(ruby: &Ruby, native: RModule) -> std::result::Result<(), magnus::Error> {
    let class = wrapper::define::<Engine>(ruby, native, "Engine")?;
    class.define_singleton_method("new", function!(Engine::new, 3))?;
    class.define_method("start", method!(Engine::start, 1))?;
    class.define_method("stop", method!(Engine::stop, 0))?;
    class.define_method("give_up", method!(Engine::give_up, 0))?;
    class.define_method("give_up_because", method!(Engine::give_up_because, 1))?;
    class.define_method("abort", method!(Engine::abort, 0))?;
    class.define_method("split", method!(Engine::split, 2))?;
    class.define_method("shrink", method!(Engine::shrink, 1))?;
    class.define_method("claim", method!(Engine::claim, 5))?;
    class.define_method("rank_counts", method!(Engine::rank_counts, 0))?;
    class.define_method("ready?", method!(Engine::is_ready, 0))?;
    class.define_method("neighbours", method!(Engine::neighbours, 0))?;
    class.define_method("reproducible?", method!(|this: &Engine| this.reproducible, 0))?;
    class.define_method("stats", method!(Engine::stats, 0))?;
    class.define_method("reset_stats", method!(|this: &Engine| this.stats.borrow().reset(), 0))?;
    calls::init(class, native)?;
    fast_path::init(class, native)?;
    group::init(class)?;
    growth::init(ruby, class, native)?;
    outcome::init(class)?;
    Ok(())
}

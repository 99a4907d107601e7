//! `Native::Work`, and the tensors of the calls that are under way. Those stay pinned whatever becomes of the
//! handle, since only a thread with the GVL can unlock them.

use crate::buffer::Buffer;
use crate::errors::Result;
use crate::gvl;
use crate::tensor::{Pins, Written};
use crate::wrapper;
use ignis_core::communicator::{self, Communicator};
use ignis_sys::os::process::{PerProcess, Process, lock};
use magnus::{Module, Object, RArray, RModule, Ruby, function, method};
use rustc_hash::FxHashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// At exit, collectives that are still queued get this long. Their peers must hear of the exit within a second.
const LAST_CHANCE: Duration = Duration::from_millis(500);

struct Pending {
    work: Arc<communicator::Work>,
    communicator: Arc<Communicator>,
    pins: Pins<'static>,
    _written: Arc<Written>,
}

// SAFETY: entries are made and dropped only under the GVL.
unsafe impl Send for Pending {}

static PENDING: PerProcess<Mutex<FxHashMap<u64, Pending>>> = PerProcess::new();
/// The keys of the calls that have ended. The queues' threads add to it.
static ENDED: PerProcess<Mutex<Vec<u64>>> = PerProcess::new();
static HAS_ENDED: AtomicBool = AtomicBool::new(false);

/// A handle that outlives the call, for its [`Pins`].
pub fn lasting(_: &Ruby) -> &'static Ruby {
    // SAFETY: the handle has no size, and pins are only ever used under the GVL.
    Box::leak(Box::new(unsafe { Ruby::get_unchecked() }))
}

/// The work for a call that is about to be queued, and the key under which it reports its end.
pub fn prepare() -> (u64, communicator::Work) {
    static KEYS: AtomicU64 = AtomicU64::new(0);
    let key = KEYS.fetch_add(1, Ordering::Relaxed);
    let on_end = move || {
        let mut ended = lock(ENDED.get());
        ended.push(key);
        HAS_ENDED.store(true, Ordering::Release);
    };
    (key, communicator::Work::notifying(on_end))
}

/// Gives the tensors of the calls that have ended their results, and unlocks them.
#[inline]
pub fn unpin_done(_: &Ruby) {
    if !HAS_ENDED.load(Ordering::Acquire) {
        return;
    }
    let keys = {
        let mut ended = lock(ENDED.get());
        HAS_ENDED.store(false, Ordering::Relaxed);
        std::mem::take(&mut *ended)
    };
    for key in keys {
        let ended = lock(PENDING.get()).remove(&key);
        if let Some(Pending { pins, .. }) = ended.filter(|call| call.work.has_succeeded()) {
            // It fails only for a String that has been frozen by force.
            _ = pins.write_back();
        }
    }
}

/// Ruby frees every object at exit, so no thread of ours may go on using one.
fn halt_all(ruby: &Ruby) {
    let mut communicators: Vec<_> = lock(PENDING.get()).values().map(|entry| entry.communicator.clone()).collect();
    communicators.sort_by_key(Arc::as_ptr);
    communicators.dedup_by_key(|communicator| Arc::as_ptr(communicator));
    communicators.iter().for_each(|communicator| communicator.halt(LAST_CHANCE));
    ignis_core::observe::flush_traces();
    ignis_core::control::network::leave_all();
    ignis_sys::gpu::stop_retiring();
    unpin_done(ruby);
}

#[magnus::wrap(class = "Ignis::Collective::Native::Work", free_immediately)]
pub struct Work(Arc<communicator::Work>, Process, Weak<Written>);

impl Work {
    pub fn new(work: impl Into<Arc<communicator::Work>>) -> Self {
        Self(work.into(), Process::current(), Weak::new())
    }

    /// Keeps the pins until the work has ended. It and the key are from [`prepare`].
    pub fn pinning(
        key: u64,
        work: Arc<communicator::Work>,
        communicator: Arc<Communicator>,
        pins: Pins<'static>,
    ) -> Self {
        let written = Arc::new(pins.written.clone());
        let handle = Self(work.clone(), Process::current(), Arc::downgrade(&written));
        lock(PENDING.get()).insert(key, Pending { work, communicator, pins, _written: written });
        handle
    }

    /// The call reported its writes when it was queued. The program may have used the tensors since, so the handle
    /// reports them again if it is the first to find the call done.
    fn report_if_done(&self, ruby: &Ruby) -> Result<()> {
        match self.2.upgrade() {
            Some(written) if self.0.is_done() => written.report(ruby),
            _ => Ok(()),
        }
    }

    fn is_done(ruby: &Ruby, this: &Self) -> Result<bool> {
        this.1.check("Work")?;
        let done = this.0.is_done();
        this.report_if_done(ruby)?;
        unpin_done(ruby);
        Ok(done)
    }

    fn wait(ruby: &Ruby, this: &Self) -> Result<()> {
        this.1.check("Work")?;
        let outcome = gvl::call_among_fibers(ruby, None, |caller| this.0.wait(caller).map(drop));
        let outcome = outcome.and_then(|()| this.report_if_done(ruby));
        unpin_done(ruby);
        outcome
    }

    /// The Buffers that the call has made, if any. Only the first to ask gets them.
    fn take(ruby: &Ruby, this: &Self) -> Result<Option<RArray>> {
        let made = gvl::call(ruby, |caller| this.0.wait(caller))?;
        this.0.forget_results();
        Ok(Buffer::all_of(ruby, made))
    }
}

pub fn init(ruby: &Ruby, native: RModule) -> std::result::Result<(), magnus::Error> {
    native.define_singleton_method("halt", function!(halt_all, 0))?;
    let class = wrapper::define::<Work>(ruby, native, "Work")?;
    class.define_method("done?", method!(Work::is_done, 0))?;
    class.define_method("wait", method!(Work::wait, 0))?;
    class.define_method("take", method!(Work::take, 0))?;
    Ok(())
}

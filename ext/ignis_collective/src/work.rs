//! `Native::Work`, and the tensors of the calls that are under way. Those stay pinned whatever becomes of the
//! handle, since only a thread with the GVL can unlock them.

use crate::buffer::Buffer;
use crate::errors::Result;
use crate::gvl;
use crate::tensor::Pins;
use ignis_core::communicator::{self, Communicator};
use ignis_core::process::{PerProcess, Process, lock};
use magnus::{Module, Object, RArray, RModule, Ruby, TypedData, function, method};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// At exit, calls that are still queued get this long. Their peers must hear of the exit within a second.
const LAST_CHANCE: Duration = Duration::from_millis(500);

struct Pending {
    work: Arc<communicator::Work>,
    communicator: Arc<Communicator>,
    _pins: Pins<'static>,
}

// SAFETY: entries are made and dropped only under the GVL.
unsafe impl Send for Pending {}

static PENDING: PerProcess<Mutex<Vec<Pending>>> = PerProcess::new();
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// A handle that outlives the call, for its [`Pins`].
pub fn lasting(_: &Ruby) -> &'static Ruby {
    // SAFETY: the handle has no size, and pins are only ever used under the GVL.
    Box::leak(Box::new(unsafe { Ruby::get_unchecked() }))
}

/// Unlocks the tensors of the calls that are done.
pub fn unpin_done(_: &Ruby) {
    if COUNT.load(Ordering::Relaxed) > 0 {
        let mut pending = lock(PENDING.get());
        let done: Vec<Pending> = pending.extract_if(.., |entry| entry.work.is_done()).collect();
        COUNT.store(pending.len(), Ordering::Relaxed);
        drop(pending);
        drop(done);
    }
}

/// Ruby frees every object at exit, so no thread of ours may go on using one.
fn halt_all() {
    let communicators: Vec<_> = lock(PENDING.get()).iter().map(|entry| entry.communicator.clone()).collect();
    communicators.iter().for_each(|communicator| communicator.halt(LAST_CHANCE));
    ignis_core::observe::flush_traces();
    ignis_core::group::network::leave_all();
    ignis_core::device::stop_retiring();
}

#[magnus::wrap(class = "Ignis::Collective::Native::Work", free_immediately)]
pub struct Work(Arc<communicator::Work>, Process);

impl Work {
    pub fn new(work: impl Into<Arc<communicator::Work>>) -> Self {
        Self(work.into(), Process::current())
    }

    pub fn pinning(work: Arc<communicator::Work>, communicator: Arc<Communicator>, pins: Pins<'static>) -> Self {
        lock(PENDING.get()).push(Pending { work: work.clone(), communicator, _pins: pins });
        COUNT.fetch_add(1, Ordering::Relaxed);
        Self::new(work)
    }

    fn is_done(ruby: &Ruby, this: &Self) -> Result<bool> {
        this.1.check("Work")?;
        let done = this.0.is_done();
        unpin_done(ruby);
        Ok(done)
    }

    fn wait(ruby: &Ruby, this: &Self) -> Result<()> {
        this.1.check("Work")?;
        let outcome = gvl::call(ruby, |caller| this.0.wait(caller).map(drop));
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
    let class = native.define_class("Work", ruby.class_object())?;
    class.define_method("done?", method!(Work::is_done, 0))?;
    class.define_method("wait", method!(Work::wait, 0))?;
    class.define_method("take", method!(Work::take, 0))?;
    // Finds the class by name while `Native` is still public.
    _ = <Work as TypedData>::class(ruby);
    Ok(())
}

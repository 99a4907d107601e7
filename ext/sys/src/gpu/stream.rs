//! Streams and events. Both go back to their context when dropped, so a finalizer calls no driver function.

use super::api::{self, Status, gpu};
use super::driver::{cuda, is_amd};
use super::hip::hip;
use super::{Context, Relaxed};
use crate::Caller;
use crate::os::process::{Process, lock};
use cudarc::driver::sys;
use ignis_error::{Result, bail};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

#[derive(Default)]
pub(super) struct Spares {
    events: Vec<usize>,
    /// Non-blocking ones, then those that are ordered with the default stream.
    streams: [Vec<usize>; 2],
}

/// A stream that someone else keeps alive.
#[derive(Clone, Copy, PartialEq)]
pub struct Stream {
    pub context: &'static Context,
    handle: usize,
}

impl Stream {
    /// The legacy default stream, which waits for all blocking streams, and they for it.
    pub fn default_of(context: &'static Context) -> Self {
        Self { context, handle: 0 }
    }

    /// Another library's stream. The handles 1 and 2 name the default streams of `device`.
    ///
    /// # Safety
    /// If `handle` points to readable memory, it must be a `CUstream` that outlives the result.
    pub unsafe fn from_handle(handle: usize, device: usize) -> Result<Self> {
        let likeliest = Context::primary(device)?;
        if handle <= 2 {
            // Not every function of HIP knows the legacy stream by its second name.
            let handle = if handle == 1 && is_amd() { 0 } else { handle };
            return Ok(Self { context: likeliest, handle });
        }
        // The driver follows the handle without checking it.
        if !handle.is_multiple_of(8) || !crate::os::memory::is_readable(handle as u64, 8) {
            bail!(Argument, "{handle:#x} is not the handle of a CUDA stream");
        }
        let (mut owner, mut ordinal) = (std::ptr::null_mut(), 0);
        // SAFETY: the handle is the caller's promise, and the pointers are to locals.
        unsafe {
            if is_amd() {
                if !hip!(hipStreamGetDevice(handle as sys::CUstream, &mut ordinal)).is_ok() {
                    bail!(Argument, "{handle:#x} is not the handle of a HIP stream");
                }
                return Ok(Self { context: Context::primary(ordinal as usize)?, handle });
            }
            let _entered = likeliest.enter()?;
            cuda!(cuStreamGetCtx(handle as sys::CUstream, &mut owner))?;
            if owner == likeliest.raw() {
                return Ok(Self { context: likeliest, handle });
            }
            cuda!(cuCtxPushCurrent_v2(owner))?;
            let found = cuda!(cuCtxGetDevice(&mut ordinal));
            cuda!(cuCtxPopCurrent_v2(&mut owner))?;
            found?;
        }
        let context = Context::primary(ordinal as usize)?;
        if context.raw() != owner {
            bail!(Argument, "The stream {handle:#x} belongs to a context other than the primary one of GPU {ordinal}");
        }
        Ok(Self { context, handle })
    }

    pub fn handle(self) -> usize {
        self.handle
    }

    /// Unlike a handle, it never comes back for another stream while work on this one is unfinished.
    pub fn id(self) -> Result<u64> {
        if is_amd() {
            return Ok(self.id_on_hip());
        }
        let (_entered, mut id) = (self.context.enter()?, 0);
        // SAFETY: the stream is alive, and the pointer is to a local.
        unsafe { cuda!(cuStreamGetId(self.raw(), &mut id)) }.map(|()| id)
    }

    /// HIP 6 has no ids, but it destroys a stream only once that is idle. A thread's own default stream gets a new one each time.
    fn id_on_hip(self) -> u64 {
        static UNUSED: AtomicU64 = AtomicU64::new(1 << 63);
        match self.handle {
            0 => self.context.device as u64 + 1,
            2 => UNUSED.fetch_add(1, Ordering::Relaxed),
            handle => handle as u64,
        }
    }

    pub(super) fn raw(self) -> sys::CUstream {
        self.handle as sys::CUstream
    }

    pub fn is_idle(self) -> Result<bool> {
        let (_entered, _relaxed) = (self.context.enter()?, Relaxed::enter());
        self.check_not_captured()?;
        // SAFETY: the stream is alive, and its context is current.
        readiness(unsafe { api::cuStreamQuery(self.raw()) })
    }

    /// The driver's own wait, which nothing interrupts: only for work that depends on no one.
    pub fn block(self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is alive, and its context is current.
        unsafe { gpu!(cuStreamSynchronize(self.raw())) }
    }

    /// Waits for what is queued now.
    pub fn synchronize(self, caller: &mut dyn Caller) -> Result<()> {
        self.check_not_captured()?;
        let event = self.record()?;
        caller.wait(Duration::MAX, || event.is_done()).map(drop)
    }

    /// [`Self::record`], unless nothing is queued. Asking is cheaper than an event, which also makes a shared GPU switch to
    /// this process.
    pub fn record_if_busy(self) -> Result<Option<Event>> {
        if self.is_idle()? { Ok(None) } else { self.record().map(Some) }
    }

    /// An event for all that is queued now.
    pub fn record(self) -> Result<Event> {
        let _entered = self.context.enter()?;
        let spare = lock(&self.context.spares).events.pop();
        let mut raw = spare.unwrap_or(0) as sys::CUevent;
        if spare.is_none() {
            // SAFETY: the pointer is to a local.
            unsafe { gpu!(cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))? };
        }
        let event = Event { context: self.context, handle: raw as usize, process: Process::current() };
        // SAFETY: the event and the stream are of the current context.
        unsafe { gpu!(cuEventRecord(raw, self.raw()))? };
        Ok(event)
    }

    /// Stores to a word of registered host memory, once all that is queued now is done and visible.
    ///
    /// # Safety
    /// The word must stay registered until the stream has run the store.
    pub unsafe fn write(self, word: &AtomicU64, value: u64) -> Result<()> {
        let _entered = self.context.enter()?;
        let address = self.context.address_of(word.as_ptr() as u64)?;
        // SAFETY: the caller's promise.
        unsafe { gpu!(cuStreamWriteValue64_v2(self.raw(), address, value, 0)) }
    }

    /// Holds later work until a word of registered host memory is at least `value`. No kernel runs meanwhile,
    /// so other processes have the GPU. Only a store to the word ends the wait.
    ///
    /// # Safety
    /// The word must stay registered until the stream has passed the wait.
    pub unsafe fn wait_until(self, word: &AtomicU64, value: u64) -> Result<()> {
        let _entered = self.context.enter()?;
        let address = self.context.address_of(word.as_ptr() as u64)?;
        // SAFETY: the caller's promise. The flag is CU_STREAM_WAIT_VALUE_GEQ.
        unsafe { gpu!(cuStreamWaitValue64_v2(self.raw(), address, value, 0)) }
    }

    /// Orders later work after an event, of any context. The event may be dropped straight away.
    pub fn wait_for(self, event: &Event) -> Result<()> {
        self.wait_at_run_time(event, false)
    }

    /// If the stream is `captured`, each replay waits for the event as it is then.
    pub fn wait_at_run_time(self, event: &Event, captured: bool) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: both are alive, and the stream's context is current. The flag is CU_EVENT_WAIT_EXTERNAL.
        unsafe { gpu!(cuStreamWaitEvent(self.raw(), event.handle as sys::CUevent, captured.into())) }
    }

    /// Moves an event of this context to the stream's end. If the stream is `captured`, each replay does.
    pub fn record_at_run_time(self, event: &Event, captured: bool) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: both are alive, and the stream's context is current. The flag is CU_EVENT_RECORD_EXTERNAL.
        unsafe { cuda!(cuEventRecordWithFlags(event.handle as sys::CUevent, self.raw(), captured.into())) }
    }
}

pub struct OwnedStream {
    stream: Stream,
    blocking: bool,
    process: Process,
}

impl OwnedStream {
    /// A `blocking` stream is ordered with the default stream.
    pub fn new(context: &'static Context, blocking: bool) -> Result<Self> {
        let _entered = context.enter()?;
        let mut spares = lock(&context.spares);
        let spares = &mut spares.streams[usize::from(blocking)];
        // A spare may still be stuck behind its last owner's work.
        let idle = spares.iter().rposition(|&handle| Stream { context, handle }.is_idle() == Ok(true));
        let mut raw = idle.map_or(0, |index| spares.swap_remove(index)) as sys::CUstream;
        if idle.is_none() {
            // SAFETY: the pointer is to a local. The flag is CU_STREAM_NON_BLOCKING.
            unsafe { gpu!(cuStreamCreate(&mut raw, u32::from(!blocking)))? };
        }
        Ok(Self { stream: Stream { context, handle: raw as usize }, blocking, process: Process::current() })
    }

    pub fn get(&self) -> Stream {
        self.stream
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        if self.process.is_current() {
            lock(&self.stream.context.spares).streams[usize::from(self.blocking)].push(self.stream.handle);
        }
    }
}

pub struct Event {
    context: &'static Context,
    handle: usize,
    process: Process,
}

impl Event {
    pub fn is_done(&self) -> Result<bool> {
        let (_entered, _relaxed) = (self.context.enter()?, Relaxed::enter());
        // SAFETY: the event is alive.
        readiness(unsafe { api::cuEventQuery(self.handle as sys::CUevent) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.process.is_current() {
            lock(&self.context.spares).events.push(self.handle);
        }
    }
}

fn readiness(status: Status) -> Result<bool> {
    if status.code == Status::NOT_READY { Ok(false) } else { status.check().map(|()| true) }
}

//! Stream capture: a stream that records its work into a graph instead of running it.
//!
//! One forbidden driver call spoils a whole capture, whoever began it. So once a capture has been seen, whatever
//! would wait for a stream asks first.
//!
//! Nothing is captured on AMD. HIP 6.3 cannot record an event at each replay, and a query of any older event of a stream spoils its capture.

use super::driver::{check, cuda, is_amd};
use super::hip::hip;
use super::{Context, Retired, Stream};
use crate::caller::KeepAlive;
use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode as Mode, CUstreamCaptureStatus as State};
use ignis_error::{Result, bail};
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

const NOT_ON_AMD: &str = "Collectives cannot be captured in a graph on AMD GPUs. Make the call outside the capture.";

static SEEN: AtomicBool = AtomicBool::new(false);

pub fn has_seen_capture() -> bool {
    SEEN.load(Ordering::Relaxed)
}

/// A capture that is under way.
#[derive(Clone, Copy, PartialEq)]
pub struct Capture {
    context: &'static Context,
    pub id: u64,
    graph: usize,
}

impl Capture {
    /// Keeps something alive until the graph, every copy of it and every launch of those are gone.
    pub fn retain(self, held: KeepAlive) -> Result<()> {
        // The driver calls this on a thread of its own, which must not call the driver.
        unsafe extern "C" fn release(held: *mut c_void) {
            // SAFETY: it is the box from below, and the driver releases it once.
            drop(unsafe { Box::from_raw(held.cast::<Retired<KeepAlive>>()) });
        }
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        let (_entered, mut object) = (self.context.enter()?, null_mut());
        let held = Box::into_raw(Box::new(Retired::new(held)));
        // SAFETY: the graph lives while its capture does. It takes a reference of its own, and ours is given up.
        unsafe {
            cuda!(cuUserObjectCreate(&mut object, held.cast(), Some(release), 1, NO_DESTRUCTOR_SYNC))
                .inspect_err(|_| release(held.cast()))?;
            let retained = cuda!(cuGraphRetainUserObject(self.graph as sys::CUgraph, object, 1, 0));
            retained.and(cuda!(cuUserObjectRelease(object, 1)))
        }
    }
}

impl Stream {
    pub fn capture(self) -> Result<Option<Capture>> {
        // The legacy default stream cannot capture.
        if self.handle() <= 1 {
            return Ok(None);
        }
        let _entered = self.context.enter()?;
        if is_amd() {
            return self.refuse_capture().map(|()| None);
        }
        let (mut state, mut id, mut graph) = (State::CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
        // SAFETY: the stream is alive, and the pointers are to locals or may be null.
        unsafe {
            cuda!(cuStreamGetCaptureInfo_v2(self.raw(), &mut state, &mut id, &mut graph, null_mut(), null_mut()))?
        };
        match state {
            State::CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
            State::CU_STREAM_CAPTURE_STATUS_ACTIVE => {
                SEEN.store(true, Ordering::Relaxed);
                Ok(Some(Capture { context: self.context, id, graph: graph as usize }))
            }
            _ => bail!(Capture, "The stream's capture has been spoiled by an earlier error. End it, and capture anew."),
        }
    }

    fn refuse_capture(self) -> Result<()> {
        let mut state = 0;
        // SAFETY: the stream is alive, and the pointer is to a local.
        unsafe { hip!(hipStreamIsCapturing(self.raw(), &mut state)) }.check()?;
        if state != 0 {
            bail!(Capture, "{NOT_ON_AMD}");
        }
        Ok(())
    }

    /// Refuses if waiting for this stream would spoil a capture: its own, or that of a stream which it is ordered with.
    pub fn check_not_captured(self) -> Result<()> {
        if !has_seen_capture() {
            return Ok(());
        }
        let (_entered, mut state) = (self.context.enter()?, State::CU_STREAM_CAPTURE_STATUS_NONE);
        // SAFETY: the stream is alive, and the pointer is to a local.
        let status = unsafe { sys::cuStreamIsCapturing(self.raw(), &mut state) };
        if status == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || state != State::CU_STREAM_CAPTURE_STATUS_NONE {
            bail!(
                Capture,
                "This needs the host to wait for GPU {}, where a graph is being captured. Do it outside the capture, or pass the capturing stream as stream: to a collective.",
                self.context.device
            );
        }
        check(status, "cuStreamIsCapturing")
    }

    /// Any thread may end the capture.
    pub fn begin_capture(self) -> Result<()> {
        if is_amd() {
            bail!(Capture, "{NOT_ON_AMD}");
        }
        let _entered = self.context.enter()?;
        SEEN.store(true, Ordering::Relaxed);
        // SAFETY: the stream is alive.
        unsafe { cuda!(cuStreamBeginCapture_v2(self.raw(), Mode::CU_STREAM_CAPTURE_MODE_RELAXED)) }
    }

    /// Ends the capture, even after an error.
    pub fn end_capture(self) -> Result<Graph> {
        let (_entered, mut graph) = (self.context.enter()?, null_mut());
        // SAFETY: the pointer is to a local, and the graph is ours.
        unsafe {
            if let Err(error) = cuda!(cuStreamEndCapture(self.raw(), &mut graph)) {
                bail!(Capture, "The capture failed, probably because another library used the default stream: {error}");
            }
            Graph::instantiate(self.context, graph)
        }
    }
}

/// Captured work, ready to launch. Dropping it calls the driver, so it is held as [`Retired`].
pub struct Graph {
    context: &'static Context,
    executable: usize,
}

impl Graph {
    /// Destroys `graph`, which the result does not need.
    ///
    /// # Safety
    /// The graph must be the caller's own, and the context current.
    pub(super) unsafe fn instantiate(context: &'static Context, graph: sys::CUgraph) -> Result<Self> {
        let mut executable = null_mut();
        // SAFETY: the caller's promise, and the pointer is to a local.
        unsafe { cuda!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)).and(cuda!(cuGraphDestroy(graph)))? };
        Ok(Self { context, executable: executable as usize })
    }

    pub fn launch(&self, stream: Stream) -> Result<()> {
        stream.check_not_captured()?;
        // A replay may hold launches that spin on each other. The lock also keeps two threads off one executable.
        let _launching = super::launch_lock();
        self.launch_alone(stream)
    }

    /// For a graph that only one thread at a time can reach, and that spins on no other launch.
    pub fn launch_alone(&self, stream: Stream) -> Result<()> {
        let _entered = stream.context.enter()?;
        // SAFETY: both are alive, and the graph keeps what it touches.
        unsafe { cuda!(cuGraphLaunch(self.executable as sys::CUgraphExec, stream.raw())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is not used again. A launch that is under way runs to its end.
        _ = self
            .context
            .enter()
            .map(|_entered| unsafe { sys::cuGraphExecDestroy(self.executable as sys::CUgraphExec) });
    }
}

/// Lets this thread query, load and allocate during a capture that was begun in a stricter mode.
#[must_use]
pub struct Relaxed(Mode, PhantomData<*const ()>);

impl Relaxed {
    pub fn enter() -> Option<Self> {
        let mut mode = Mode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        let swapped = has_seen_capture() && unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&mut mode)) }.is_ok();
        swapped.then(|| Self(mode, PhantomData))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a field.
        _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

//! Contexts. Each lives as long as the process, since making one takes a large part of a second.
//!
//! HIP has no contexts. There one stands for its GPU, and entering it makes that the thread's device.

use super::api::gpu;
use super::driver::{Driver, Properties, cuda, is_amd};
use super::hip::hip;
use super::stream::Spares;
use crate::Caller;
use crate::os::process::{PerProcess, lock};
use cudarc::driver::sys;
use ignis_error::Result;
use rustc_hash::FxHashMap;
use std::marker::PhantomData;
use std::sync::Mutex;
use std::time::Duration;

pub struct Context {
    /// A `CUcontext`, which any thread may use. On AMD it is only a number of its own.
    handle: usize,
    pub device: usize,
    pub gpu: &'static Properties,
    pub(super) spares: Mutex<Spares>,
    /// The kernel of each loaded module, by its name.
    pub(super) modules: Mutex<FxHashMap<String, super::Kernel>>,
}

/// By GPU, then by which isolated context it is.
type Contexts = FxHashMap<(usize, Option<usize>), &'static Context>;
static CONTEXTS: PerProcess<Mutex<Contexts>> = PerProcess::new();

impl Context {
    pub fn primary(device: usize) -> Result<&'static Self> {
        Self::find(device, None)
    }

    /// That of the GPU which `cudaGetDevice` would name in this thread.
    pub fn of_current_gpu() -> Result<&'static Self> {
        let (mut current, mut ordinal) = (std::ptr::null_mut(), 0);
        super::driver()?;
        // SAFETY: the pointers are to locals.
        unsafe {
            if is_amd() {
                hip!(hipGetDevice(&mut ordinal)).check()?;
                return Self::primary(ordinal as usize);
            }
            cuda!(cuCtxGetCurrent(&mut current))?;
            if !current.is_null() {
                cuda!(cuCtxGetDevice(&mut ordinal))?;
            }
        }
        Self::primary(ordinal as usize)
    }

    /// A context of our own, which stands in for another GPU.
    pub fn isolated(device: usize, index: usize) -> Result<&'static Self> {
        Self::find(device, Some(index))
    }

    fn find(device: usize, isolated: Option<usize>) -> Result<&'static Self> {
        let mut contexts = lock(CONTEXTS.get());
        if let Some(context) = contexts.get(&(device, isolated)) {
            return Ok(context);
        }
        let (gpu, mut handle) = (Driver::gpu(device)?, std::ptr::null_mut());
        // SAFETY: the pointers are to a local. A new context is made current, so it is popped again.
        unsafe {
            if is_amd() {
                handle = contexts.len() as sys::CUcontext;
            } else if isolated.is_some() {
                cuda!(cuCtxCreate_v2(&mut handle, 0, gpu.handle))?;
                cuda!(cuCtxPopCurrent_v2(&mut handle))?;
            } else {
                cuda!(cuDevicePrimaryCtxRetain(&mut handle, gpu.handle))?;
            }
        }
        let context =
            Self { handle: handle as usize, device, gpu, spares: Mutex::default(), modules: Mutex::default() };
        Ok(contexts.entry((device, isolated)).or_insert(Box::leak(Box::new(context))))
    }

    pub(super) fn raw(&self) -> sys::CUcontext {
        self.handle as sys::CUcontext
    }

    /// Makes the context current until the guard drops.
    pub fn enter(&self) -> Result<Entered> {
        if is_amd() {
            return self.enter_device();
        }
        let mut current = std::ptr::null_mut();
        // SAFETY: the pointer is to a local, and the context is never destroyed.
        unsafe {
            cuda!(cuCtxGetCurrent(&mut current))?;
            if current != self.raw() {
                cuda!(cuCtxPushCurrent_v2(self.raw()))?;
            }
        }
        Ok(Entered { undo: (current != self.raw()).then_some(Undo::Pop), thread_bound: PhantomData })
    }

    fn enter_device(&self) -> Result<Entered> {
        let mut current = 0;
        // SAFETY: the pointer is to a local.
        unsafe { hip!(hipGetDevice(&mut current)) }.check()?;
        let undo = (current != self.gpu.handle).then_some(Undo::SetDevice(current));
        if undo.is_some() {
            self.make_current()?;
        }
        Ok(Entered { undo, thread_bound: PhantomData })
    }

    /// Makes the context current for good, as `cudaSetDevice` does.
    pub fn make_current(&self) -> Result<()> {
        // SAFETY: the context is never destroyed.
        unsafe {
            if is_amd() { hip!(hipSetDevice(self.gpu.handle)).check() } else { cuda!(cuCtxSetCurrent(self.raw())) }
        }
    }

    /// Waits for every stream, other libraries' too. Returns false if `timeout` passes first.
    pub fn synchronize(&'static self, timeout: Duration, caller: &mut dyn Caller) -> Result<bool> {
        super::Stream::default_of(self).check_not_captured()?;
        // The driver has no way to poll a whole context, and its wait cannot be interrupted.
        let (sender, receiver) = std::sync::mpsc::channel();
        let waiter = move || {
            // SAFETY: takes no arguments.
            _ = sender.send(self.enter().and_then(|_entered| unsafe { gpu!(cuCtxSynchronize()) }));
        };
        std::thread::Builder::new()
            .spawn(waiter)
            .map_err(|error| ignis_error::Error::Device(format!("Cannot start a thread: {error}")))?;
        caller.wait(timeout, move || receiver.try_recv().map_or(Ok(false), |outcome| outcome.map(|()| true)))
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle
    }
}

#[derive(Clone, Copy)]
enum Undo {
    Pop,
    SetDevice(i32),
}

#[must_use]
pub struct Entered {
    undo: Option<Undo>,
    thread_bound: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: undoes what `enter` did on this thread.
        unsafe {
            match self.undo {
                Some(Undo::Pop) => _ = sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()),
                Some(Undo::SetDevice(device)) => _ = hip!(hipSetDevice(device)),
                None => {}
            }
        }
    }
}

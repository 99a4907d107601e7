//! All of the driver's state, behind one lock.

use crate::graph::Graphs;
use crate::kernel::Function;
use crate::machine::MOST_GPUS;
use crate::memory::Memory;
use crate::report::{Result, violation};
use crate::schedule::Schedule;
use crate::streams::{Event, Stream};
use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::sync::{LazyLock, Mutex, MutexGuard};

pub type Handle = usize;

/// Callers may check that a handle points to readable memory.
pub fn new_handle() -> Handle {
    Box::into_raw(Box::new(0u64)) as Handle
}

pub fn find<'a, T>(objects: &'a mut HashMap<Handle, T>, handle: Handle, kind: &str) -> Result<&'a mut T> {
    let Some(object) = objects.get_mut(&handle) else { violation!(InvalidHandle, "{handle:#x} is not a live {kind}") };
    Ok(object)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Context {
    pub handle: Handle,
    /// The GPU's physical number.
    pub device: usize,
    /// Its legacy default stream.
    pub stream: Handle,
}

impl fmt::Display for Context {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "GPU {} (context {:#x})", self.device, self.handle)
    }
}

impl Context {
    pub fn must_own(self, kind: &str, owner: Self) -> Result {
        if self != owner {
            violation!(InvalidHandle, "the {kind} belongs to {owner}, and is used from {self}");
        }
        Ok(())
    }
}

thread_local! {
    pub static STACK: RefCell<Vec<Context>> = const { RefCell::new(vec![]) };
}

pub fn current() -> Result<Context> {
    let Some(context) = STACK.with_borrow(|stack| stack.last().copied()) else {
        violation!(InvalidContext, "no context is current")
    };
    Ok(context)
}

#[derive(Default)]
pub struct World {
    pub primaries: [Option<Context>; MOST_GPUS],
    pub contexts: HashMap<Handle, Context>,
    pub streams: HashMap<Handle, Stream>,
    pub events: HashMap<Handle, Event>,
    /// A module has one function, and both have the same handle.
    pub functions: HashMap<Handle, Function>,
    pub graphs: Graphs,
    pub memory: Memory,
    pub multicast_objects: HashMap<Handle, crate::api::multicast::Object>,
    pub schedule: Schedule,
}

impl World {
    pub fn lock() -> MutexGuard<'static, Self> {
        static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);
        WORLD.lock().expect("the stand-in has panicked")
    }

    pub fn new_context(&mut self, device: usize) -> Context {
        let context = Context { handle: new_handle(), device, stream: new_handle() };
        self.streams.insert(context.stream, Stream::new(context, true));
        self.contexts.insert(context.handle, context);
        context
    }

    pub fn context(&mut self, handle: Handle) -> Result<Context> {
        find(&mut self.contexts, handle, "context").copied()
    }

    /// Runs queued work for a moment. Returns whether there is more that could run.
    pub fn run(&mut self) -> bool {
        let has_more = self.schedule.run(&self.memory);
        self.forget_finished_launches();
        has_more
    }
}

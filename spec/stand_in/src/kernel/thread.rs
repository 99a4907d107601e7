//! One GPU thread, and the functions that its kernel calls. kernels/thread.h is the other side.

use super::access::{Access, Accesses};
use crate::report::Fault;
use corosensei::stack::StackPointer;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use std::mem::MaybeUninit;

/// With room for a signal's frame. It is no power of two, so that the stacks' tops fall on different cache sets.
const STACK_BYTES: usize = (48 << 10) + 320;
/// A thread that spins gives way after this many polls. The kernels look for an abort every 1,024.
const POLLS_A_TURN: u32 = 16;

/// It has no guard page: Linux allows too few mappings for one a thread.
pub struct Stack(Box<[MaybeUninit<u128>]>);

impl Default for Stack {
    fn default() -> Self {
        Self(Box::new_uninit_slice(STACK_BYTES / size_of::<u128>()))
    }
}

// SAFETY: the range is aligned memory that the stack owns. Kernels do not recurse, and need a fraction of it.
unsafe impl corosensei::stack::Stack for Stack {
    fn base(&self) -> StackPointer {
        self.limit().saturating_add(STACK_BYTES)
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.0.as_ptr() as usize).expect("a box is not null")
    }
}

/// Why a thread has stopped before its end.
pub enum Pause {
    Barrier { vote: bool },
    Spinning,
    Fault(Fault),
}

#[derive(Clone, Copy)]
struct Resumption {
    /// An `Accesses`, which lives until the thread pauses again.
    accesses: *mut (),
    /// The outcome of the last barrier's vote.
    all_voted: bool,
}

/// Where a thread is in its launch.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Place {
    pub index: u32,
    pub count: u32,
    pub block_index: u32,
    pub block_count: u32,
    pub shared: *mut u8,
    pub parameter: *const u64,
}

/// Addresses that ThreadSanitizer takes for what orders threads.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Events {
    pub barriers: *const u8,
    pub last_launch: *const u8,
    pub this_launch: *const u8,
}

/// The kernel sees the fields up to `events`.
#[repr(C)]
pub struct Thread {
    place: Place,
    reach: extern "C" fn(&mut Thread, u64, usize, Access) -> *mut u8,
    barrier: extern "C" fn(&mut Thread, bool) -> bool,
    give_way: extern "C" fn(&mut Thread, u64),
    events: Events,
    yielder: *const Yielder<Resumption, Pause>,
    resumption: Resumption,
    /// A wait for packets polls two addresses in turn.
    last_polled: [u64; 2],
    repeated_polls: u32,
}

impl Thread {
    fn pause(&mut self, why: Pause) {
        // SAFETY: the yielder lives as long as the coroutine.
        self.resumption = unsafe { &*self.yielder }.suspend(why);
    }
}

extern "C" fn reach(thread: &mut Thread, address: u64, bytes: usize, access: Access) -> *mut u8 {
    // SAFETY: see `Resumption`.
    let accesses = unsafe { &mut *thread.resumption.accesses.cast::<Accesses>() };
    accesses.reach(address, bytes, access).unwrap_or_else(|fault| {
        thread.pause(Pause::Fault(fault));
        unreachable!("a thread that has faulted is not resumed")
    })
}

extern "C" fn barrier(thread: &mut Thread, vote: bool) -> bool {
    thread.last_polled = [0; 2];
    thread.pause(Pause::Barrier { vote });
    thread.resumption.all_voted
}

extern "C" fn give_way(thread: &mut Thread, address: u64) {
    if !thread.last_polled.contains(&address) {
        thread.last_polled = [address, thread.last_polled[0]];
        return;
    }
    thread.repeated_polls += 1;
    if thread.repeated_polls.is_multiple_of(POLLS_A_TURN) {
        thread.pause(Pause::Spinning);
    }
}

/// A thread that has begun.
pub struct Running(Option<Coroutine<Resumption, Pause, (), Stack>>);

pub enum Outcome {
    Paused(Pause),
    Ended(Stack),
}

impl Running {
    /// # Safety
    /// `run` must be a module's `run_thread`, and the pointers in `place` outlive the result.
    pub unsafe fn new(run: unsafe extern "C" fn(*mut Thread), place: Place, events: Events, stack: Stack) -> Self {
        Self(Some(Coroutine::with_stack(stack, move |yielder: &Yielder<Resumption, Pause>, resumption| {
            let mut thread = Thread {
                place,
                reach,
                barrier,
                give_way,
                events,
                yielder,
                resumption,
                last_polled: [0; 2],
                repeated_polls: 0,
            };
            // SAFETY: the caller's promise.
            unsafe { run(&mut thread) }
        })))
    }

    pub fn resume(&mut self, accesses: &mut Accesses, all_voted: bool) -> Outcome {
        let coroutine = self.0.as_mut().expect("the thread has not ended");
        match coroutine.resume(Resumption { accesses: std::ptr::from_mut(accesses).cast(), all_voted }) {
            CoroutineResult::Yield(why) => Outcome::Paused(why),
            CoroutineResult::Return(()) => Outcome::Ended(self.0.take().expect("it has just run").into_stack()),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(coroutine) = &mut self.0 {
            // SAFETY: nothing on a kernel's stack has a destructor.
            unsafe { coroutine.force_reset() };
        }
    }
}

//! Slow work runs without the GVL, and stops between its steps for Ruby's interrupts. A communicator's also stops for other
//! fibers, and lib/ refuses their calls if those could change places.

use crate::errors::{self, Error, Result};
use crate::pressure;
use crate::tensor::Pins;
use ignis_core::memory::Allocation;
use ignis_error::Error as Core;
use ignis_sys::Caller;
use ignis_sys::caller::{KeepAlive, NAP, Shortage};
use ignis_sys::os::process::Process;
use magnus::rb_sys::{AsRawValue, FromRawValue};
use magnus::value::ReprValue;
use magnus::{Module, RModule, Ruby, Value};
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// Ruby 3.1 wakes the main thread for a signal only if it was alone when it let go of the GVL, or another thread is
/// still there to do so. Otherwise it must come back this often and look.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// Under a fiber scheduler, the thread's other fibers run this often.
const FIBER_SLICE: Duration = Duration::from_millis(1);

/// About how fast a String is copied into pages that are new to the process.
const COPY_BYTES_A_SECOND: f64 = 1e9;

type Step<'a> = dyn FnMut() -> ignis_error::Result<bool> + Send + 'a;

/// Runs engine code that has no tensors.
pub fn call<T>(ruby: &Ruby, work: impl FnOnce(&mut dyn Caller) -> ignis_error::Result<T>) -> Result<T> {
    call_with(ruby, None, work)
}

/// Does one slow thing. `Send` keeps Ruby values out of it.
pub fn once<T: Send>(ruby: &Ruby, work: impl FnOnce() -> ignis_error::Result<T> + Send) -> Result<T> {
    call(ruby, |caller| caller.once(work))
}

/// Runs engine code on pinned tensors. [`Pins::finish`] must follow, if it writes any.
pub fn call_with<T>(
    ruby: &Ruby,
    pins: Option<&Pins>,
    work: impl FnOnce(&mut dyn Caller) -> ignis_error::Result<T>,
) -> Result<T> {
    RubyCaller::new(ruby, pins, &Memory::new).run(work)
}

/// As [`call_with`], for a communicator's call, which may have to wait.
pub fn call_among_fibers<T>(
    ruby: &Ruby,
    pins: Option<&Pins>,
    work: impl FnOnce(&mut dyn Caller) -> ignis_error::Result<T>,
) -> Result<T> {
    RubyCaller { lets_fibers_run: true, ..RubyCaller::new(ruby, pins, &Memory::new) }.run(work)
}

/// The thread's fiber scheduler, unless the current fiber is a blocking one.
pub fn fiber_scheduler(_: &Ruby) -> Option<Value> {
    // SAFETY: this thread has the GVL, and keeps its scheduler alive.
    Some(unsafe { Value::from_raw(rb_sys::rb_fiber_scheduler_current()) }).filter(|scheduler| !scheduler.is_nil())
}

/// Whether the thread has a fiber scheduler, even if the current fiber is a blocking one.
#[inline]
pub fn has_fiber_scheduler(_: &Ruby) -> bool {
    // SAFETY: this thread has the GVL.
    !unsafe { Value::from_raw(rb_sys::rb_fiber_scheduler_get()) }.is_nil()
}

/// Whether an exception or a signal is pending. Asking costs far less than preparing to handle one.
#[inline]
pub fn has_interrupt() -> bool {
    // SAFETY: only reads the current thread's flags.
    unsafe { rb_sys::rb_thread_interrupted(rb_sys::rb_thread_current()) != 0 }
}

pub type Memory = smallvec::SmallVec<[Arc<Allocation>; 8]>;

/// Runs engine code on tensors that have no pins. Only Ruby code can free or change a tensor, so `hold` is not called until
/// some may run, and never after that. It locks Strings, and returns the memory of Buffers. A small call is over by then.
pub fn call_on<T>(
    ruby: &Ruby,
    hold: &dyn Fn() -> Memory,
    work: impl FnOnce(&mut dyn Caller) -> ignis_error::Result<T>,
) -> Result<T> {
    RubyCaller::new(ruby, None, hold).run(work)
}

struct RubyCaller<'a> {
    ruby: &'a Ruby,
    pins: Option<&'a Pins<'a>>,
    hold: &'a dyn Fn() -> Memory,
    memory: Option<Memory>,
    /// An exception, a `throw` or a kill, to be resumed once the engine has let go of the tensors.
    interrupt: Option<Error>,
    /// When the interrupts that have been put off must be handled.
    interrupts_due: Option<Instant>,
    lets_fibers_run: bool,
}

impl<'a> RubyCaller<'a> {
    fn new(ruby: &'a Ruby, pins: Option<&'a Pins<'a>>, hold: &'a dyn Fn() -> Memory) -> Self {
        Self { ruby, pins, hold, memory: None, interrupt: None, interrupts_due: None, lets_fibers_run: false }
    }

    fn run<T>(mut self, work: impl FnOnce(&mut dyn Caller) -> ignis_error::Result<T>) -> Result<T> {
        let outcome = work(&mut self);
        match self.interrupt {
            Some(interrupt) => Err(interrupt),
            None => Ok(outcome?),
        }
    }

    /// Has the engine let go of the tensors, so that `interrupt` can be resumed.
    fn stop_for(&mut self, interrupt: impl Into<Error>) -> Core {
        self.interrupt = Some(interrupt.into());
        Core::Interrupted
    }

    fn scheduler(&self) -> Option<Value> {
        if self.lets_fibers_run { fiber_scheduler(self.ruby) } else { None }
    }

    fn detach_strings(&mut self) -> ignis_error::Result<()> {
        self.pins.map_or(Ok(()), Pins::detach_strings).map_err(|error| self.stop_for(error))
    }

    /// A trap handler can run only once the Strings that are being written in place have been copied. So the work first goes
    /// on, with the GVL, for as long as that copy would take. Returns whether it has ended.
    fn finish_before_interrupts(&mut self, bytes: usize, step: &mut Step) -> ignis_error::Result<bool> {
        let copy_time = Duration::from_secs_f64(bytes as f64 / COPY_BYTES_A_SECOND);
        let due = *self.interrupts_due.get_or_insert_with(|| Instant::now() + copy_time);
        while Instant::now() < due {
            if step()? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Caller for RubyCaller<'_> {
    fn drive(&mut self, step: &mut Step) -> ignis_error::Result<()> {
        self.memory.get_or_insert_with(self.hold);
        if self.pins.is_some_and(Pins::need_gvl) {
            return ignis_sys::caller::Uninterruptible.drive(step);
        }
        let (process, mut interval) = (Process::current(), SIGNAL_CHECK);
        // Ruby also wakes us for what raises nothing, such as a trapped signal. Then the work goes on.
        loop {
            let may_miss_signals =
                !self.ruby.thread_alone() && self.ruby.thread_current().as_raw() == self.ruby.thread_main().as_raw();
            let slice = self.scheduler().map(|_| FIBER_SLICE).or(may_miss_signals.then_some(interval));
            let until = slice.map(|slice| Instant::now() + slice);
            let Stepped { is_done, gvl_wait } = without_gvl(step, until)?;
            // A thread that was slow to give the GVL back is busy, and so looks out for signals itself.
            interval = if gvl_wait > SIGNAL_CHECK { 20 * SIGNAL_CHECK } else { SIGNAL_CHECK };
            let in_place = self.pins.map_or(0, Pins::string_bytes_in_place);
            if in_place > 0 && (is_done || self.finish_before_interrupts(in_place, step)?) {
                return Ok(());
            }
            self.detach_strings()?;
            self.ruby.thread_check_ints().map_err(|interrupt| self.stop_for(interrupt))?;
            if !is_done {
                self.let_fibers_run()?;
            }
            process.check("call")?;
            if is_done {
                return Ok(());
            }
        }
    }

    fn longest_nap(&self) -> Duration {
        if self.scheduler().is_some() { FIBER_SLICE } else { NAP }
    }

    fn let_fibers_run(&mut self) -> ignis_error::Result<bool> {
        if self.scheduler().is_none() || self.pins.is_some_and(Pins::need_gvl) {
            return Ok(false);
        }
        self.memory.get_or_insert_with(self.hold);
        self.detach_strings()?;
        let (process, races) = (Process::current(), errors::namespace(self.ruby).const_get::<_, RModule>("FiberRaces"));
        races
            .and_then(|races| races.funcall::<_, _, Value>("pause", ()))
            .map_err(|interrupt| self.stop_for(interrupt))?;
        process.check("call").map(|()| true)
    }

    fn keep_alive(&mut self) -> KeepAlive {
        let memory = || Box::new(self.memory.clone().unwrap_or_else(self.hold)) as KeepAlive;
        self.pins.map_or_else(memory, Pins::keep_alive)
    }

    fn collect_garbage(&mut self, shortage: Shortage) -> ignis_error::Result<bool> {
        self.memory.get_or_insert_with(self.hold);
        match shortage {
            Shortage::Growing => pressure::collect_if_due().map(|()| false).map_err(|error| self.stop_for(error)),
            // A finalizer could free a tensor that only the GVL protects.
            Shortage::OutOfMemory if self.pins.is_some_and(Pins::need_gvl) => Ok(false),
            Shortage::OutOfMemory => {
                self.detach_strings()?;
                self.ruby.gc_start();
                Ok(true)
            }
        }
    }
}

struct Stepped {
    is_done: bool,
    /// How long it took to get the GVL back. Zero unless the steps had a time to end at.
    gvl_wait: Duration,
}

/// Steps until done, or until that time has come or Ruby wants the thread back.
fn without_gvl(step: &mut Step, until: Option<Instant>) -> ignis_error::Result<Stepped> {
    struct Shared<'a, 'b> {
        step: &'a mut Step<'b>,
        woken: &'a AtomicBool,
        until: Option<Instant>,
        outcome: ignis_error::Result<bool>,
        ended: Option<Instant>,
    }

    unsafe extern "C" fn run(shared: *mut c_void) -> *mut c_void {
        // SAFETY: the pointer is to the `Shared` below, which nothing else uses meanwhile.
        let Shared { step, woken, until, outcome, ended } = unsafe { &mut *shared.cast::<Shared>() };
        let steps = || loop {
            let done = step()?;
            if done || woken.load(Ordering::Relaxed) || until.is_some_and(|until| Instant::now() > until) {
                return Ok(done);
            }
        };
        // A panic must not unwind into Ruby's C frames.
        *outcome = catch_unwind(AssertUnwindSafe(steps))
            .unwrap_or_else(|_| Err(Core::Communicator("Internal error in ignis-collective; please report it".into())));
        *ended = until.map(|_| Instant::now());
        std::ptr::null_mut()
    }

    unsafe extern "C" fn wake(woken: *mut c_void) {
        // SAFETY: the pointer is to the flag below.
        unsafe { &*woken.cast::<AtomicBool>() }.store(true, Ordering::Relaxed);
    }

    let woken = AtomicBool::new(false);
    let mut shared = Shared { step, woken: &woken, until, outcome: Ok(false), ended: None };
    // With INTR_FAIL, Ruby raises nothing here, so no destructor is skipped; it may not call `run` at all.
    let flags = (rb_sys::RB_NOGVL_INTR_FAIL | rb_sys::RB_NOGVL_UBF_ASYNC_SAFE) as i32;
    // SAFETY: both pointers outlive the call, `run` touches no Ruby object, and `wake` is signal-safe.
    unsafe {
        rb_sys::rb_nogvl(Some(run), (&raw mut shared).cast(), Some(wake), (&raw const woken).cast_mut().cast(), flags)
    };
    Ok(Stepped { is_done: shared.outcome?, gvl_wait: shared.ended.map_or(Duration::ZERO, |ended| ended.elapsed()) })
}

//! How the engine waits without knowing who calls it.

use ignis_error::{Error, Result};
use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// Keeps something alive, and does nothing else.
pub type KeepAlive = Box<dyn Any + Send>;

/// Why a garbage collection is wanted.
#[derive(Clone, Copy)]
pub enum Shortage {
    /// A pool has to grow. The caller collects only if enough has been allocated since the last time.
    Growing,
    OutOfMemory,
}

/// The longest that a death or an interrupt goes unseen.
pub const NAP: Duration = Duration::from_millis(10);

pub trait Caller {
    /// Calls `step` until it returns true. Other threads of the program may run meanwhile, and the caller
    /// may give up between two steps with [`Error::Interrupted`].
    fn drive(&mut self, step: &mut (dyn FnMut() -> Result<bool> + Send)) -> Result<()>;

    /// How long one step may sleep.
    fn longest_nap(&self) -> Duration {
        NAP
    }

    /// Whether the program goes on meanwhile, and so has a better use for the core than a long call's polling.
    fn is_in_background(&self) -> bool {
        false
    }

    /// Lets the other fibers of the thread run. Returns false if the caller cannot do that.
    fn let_fibers_run(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// What keeps the call's tensors alive, for GPU work that outlasts the call.
    fn keep_alive(&mut self) -> KeepAlive;

    /// Runs the program's garbage collector, if it has one, so that unused tensors give their memory back. Returns whether
    /// a collection for [`Shortage::OutOfMemory`] has run.
    fn collect_garbage(&mut self, _shortage: Shortage) -> Result<bool> {
        Ok(false)
    }
}

impl dyn Caller + '_ {
    /// Does one slow thing.
    pub fn once<T: Send>(&mut self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let (mut work, mut outcome) = (Some(work), None);
        self.drive(&mut || {
            outcome = work.take().map(|work| work()).transpose()?;
            Ok(true)
        })?;
        outcome.ok_or(Error::Interrupted)
    }

    /// Polls `ready`, ever more gently. Returns false if `timeout` passes first.
    pub fn wait(&mut self, timeout: Duration, mut ready: impl FnMut() -> Result<bool> + Send) -> Result<bool> {
        // A sleep overshoots by 50 us or more, which is noise only in a wait longer than this.
        const EAGER: Duration = Duration::from_millis(10);

        if briefly(&mut ready)? {
            return Ok(true);
        }
        let start = crate::os::clock::Instant::now();
        let longest_nap = self.longest_nap().min(Duration::from_millis(2));
        let mut done = false;
        self.drive(&mut || {
            done = ready()?;
            let waited = start.elapsed();
            if !done && waited > EAGER {
                std::thread::sleep((waited / 200).min(longest_nap));
            }
            Ok(done || waited > timeout)
        })?;
        Ok(done)
    }
}

/// Polls `ready` without giving way to other threads: handing Ruby's lock to a busy one costs a 100 ms time
/// slice, which a short wait should not pay.
pub fn briefly(mut ready: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while !ready()? {
        if start.elapsed() > Duration::from_micros(100) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A caller that nothing interrupts, and that keeps its tensors alive itself.
pub struct Uninterruptible;

impl Caller for Uninterruptible {
    fn drive(&mut self, step: &mut (dyn FnMut() -> Result<bool> + Send)) -> Result<()> {
        while !step()? {}
        Ok(())
    }

    fn keep_alive(&mut self) -> KeepAlive {
        Box::new(())
    }
}

/// A caller whose waits an abort ends too.
pub struct Abortable<'a> {
    pub caller: &'a mut dyn Caller,
    pub aborted: &'a AtomicBool,
    /// The longest that any one wait may take.
    pub patience: Option<Duration>,
}

impl<'a> Abortable<'a> {
    pub fn new(caller: &'a mut dyn Caller, aborted: &'a AtomicBool) -> Self {
        Self { caller, aborted, patience: None }
    }
}

impl Caller for Abortable<'_> {
    fn drive(&mut self, step: &mut (dyn FnMut() -> Result<bool> + Send)) -> Result<()> {
        let limit = self.patience.map(|patience| (crate::os::clock::Instant::now(), patience));
        self.caller.drive(&mut || match limit {
            _ if self.aborted.load(Ordering::Relaxed) => Err(Error::aborted()),
            Some((start, patience)) if start.elapsed() > patience => {
                let message = format!("Timed out after {} s of waiting for another process", patience.as_secs_f64());
                Err(Error::Timeout { message, ranks: vec![] })
            }
            _ => step(),
        })
    }

    fn longest_nap(&self) -> Duration {
        self.caller.longest_nap()
    }

    fn is_in_background(&self) -> bool {
        self.caller.is_in_background()
    }

    fn let_fibers_run(&mut self) -> Result<bool> {
        self.caller.let_fibers_run()
    }

    fn keep_alive(&mut self) -> KeepAlive {
        self.caller.keep_alive()
    }

    fn collect_garbage(&mut self, shortage: Shortage) -> Result<bool> {
        self.caller.collect_garbage(shortage)
    }
}

//! Runs a long staged call on the host as several pipelines, each with its own windows, buffers and barriers.
//!
//! A thread that keeps to one pipeline of small windows finds its bytes in its own cache, and waits only for the same
//! pipeline in the other processes. That is over twice as fast as threads that share out each large window. Any thread
//! may advance any pipeline, so the call ends even if some never run.

use super::{Cursor, ThreadRunner};
use crate::communicator::multi_process::program::Program;
use crate::control::Pace;
use crate::set::{Set, SharedSet};
use crate::threads::team;
use ignis_error::Result;
use ignis_sys::Caller;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

/// The time between two chances to interrupt the call.
const WAVE: Duration = Duration::from_millis(20);
/// A thread whose pipeline has been stuck for this long looks after the others too.
const STUCK: Duration = Duration::from_micros(50);
/// After this long with no progress, the threads stop and the caller does the waiting.
const STALLED: Duration = Duration::from_micros(500);

#[repr(align(128))]
struct Pipeline<'a> {
    /// `None` once it is done.
    cursor: Mutex<Option<Cursor<'a>>>,
    /// The processes that it last had to wait for.
    late: SharedSet,
}

pub struct Pipelines<'a> {
    runner: &'a ThreadRunner<'a>,
    all: Vec<Pipeline<'a>>,
    unfinished: AtomicUsize,
}

impl<'a> Pipelines<'a> {
    pub fn new(runner: &'a ThreadRunner<'a>, program: &'a Program) -> Self {
        let all = program.pipelines.iter().enumerate().map(|(index, steps)| Pipeline {
            cursor: Some(Cursor::new(runner, steps, Some(index))).into(),
            late: SharedSet::default(),
        });
        Self { runner, all: all.collect(), unfinished: program.pipelines.len().into() }
    }

    pub fn run(&self, caller: &mut dyn Caller) -> Result<()> {
        let mut is_first = true;
        self.runner.members.drive_until(
            || Set::ALL,
            false,
            caller,
            || {
                // The other processes have just agreed. After a stall, the team is woken only once they are under way again.
                let moved = std::mem::take(&mut is_first) || self.advance_any(0)?;
                if moved {
                    let end = Instant::now() + WAVE;
                    team::together(self.all.len(), |own| self.work(own, end))?;
                }
                let late = self.all.iter().fold(Set::NONE, |set, pipeline| set | pipeline.late.load());
                Ok(match (self.is_done(), moved) {
                    (true, _) => Pace::Done,
                    (_, true) => Pace::Moved,
                    _ => Pace::Waiting(late),
                })
            },
        )
    }

    fn is_done(&self) -> bool {
        self.unfinished.load(Acquire) == 0
    }

    fn work(&self, own: usize, end: Instant) -> Result<()> {
        let mut last_move = Instant::now();
        loop {
            let now = Instant::now();
            let idle = now - last_move;
            if now > end || idle > STALLED || self.is_done() {
                return Ok(());
            }
            if self.advance(own)? || (idle > STUCK && self.advance_any(own)?) {
                last_move = Instant::now();
            } else if idle > STUCK {
                std::thread::yield_now();
            }
        }
    }

    /// Advances the first pipeline from `own` on that can move.
    fn advance_any(&self, own: usize) -> Result<bool> {
        for index in (own..self.all.len()).chain(0..own) {
            if self.advance(index)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Runs a pipeline's next step, unless it must wait or another thread has it.
    fn advance(&self, index: usize) -> Result<bool> {
        let pipeline = &self.all[index];
        let Ok(mut slot) = pipeline.cursor.try_lock() else { return Ok(false) };
        let Some(cursor) = &mut *slot else { return Ok(false) };
        let pace = cursor.advance()?;
        if pace == Pace::Done {
            *slot = None;
            self.unfinished.fetch_sub(1, Release);
        }
        let late = if let Pace::Waiting(late) = pace { late } else { Set::NONE };
        pipeline.late.store(late);
        Ok(!matches!(pace, Pace::Waiting(_)))
    }
}

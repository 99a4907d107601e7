//! Runs a long staged call on the host as several pipelines, each with its own windows, buffers and barriers.
//!
//! A thread that keeps to one pipeline of small windows finds its bytes in its own cache, and waits only for the same
//! pipeline in the other processes. That is over twice as fast as threads that share out each large window. Any thread
//! may advance any pipeline, so the call ends even if some never run.

use super::schedule::Schedule;
use crate::control::{Members, Pace, Set};
use crate::exec::Bindings;
use crate::exec::host::Direct;
use crate::threads;
use ignis_error::Result;
use ignis_sys::Caller;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

/// The time between two chances to interrupt the call.
const WAVE: Duration = Duration::from_millis(20);
/// A thread whose pipeline has been stuck for this long looks after the others too.
const STUCK: Duration = Duration::from_micros(50);
/// After this long with no progress, the threads stop and the caller does the waiting.
const STALLED: Duration = Duration::from_micros(500);

#[repr(align(128))]
#[derive(Default)]
struct Pipeline {
    /// The next phase.
    phase: Mutex<usize>,
    /// The processes that it last had to wait for.
    late: AtomicU64,
}

pub struct Pipelines<'a> {
    members: &'a Members,
    schedule: &'a Schedule,
    bindings: Bindings<'a>,
    first_seq: u64,
    all: Vec<Pipeline>,
    unfinished: AtomicUsize,
}

impl<'a> Pipelines<'a> {
    pub fn new(members: &'a Members, schedule: &'a Schedule, bindings: Bindings<'a>, first_seq: u64) -> Self {
        let all = std::iter::repeat_with(Pipeline::default).take(schedule.pipelines).collect();
        Self { members, schedule, bindings, first_seq, all, unfinished: schedule.pipelines.into() }
    }

    pub fn run(&self, threads: usize, caller: &mut dyn Caller) -> Result<()> {
        let threads = threads.min(self.all.len());
        self.members.drive_until(
            || Set::MAX,
            false,
            caller,
            || {
                // The thread pool is woken only once the other processes are under way.
                let moved = self.advance_any(0)?;
                if threads > 1 && moved {
                    let end = Instant::now() + WAVE;
                    threads::each(threads, 0..threads, |own| self.work(own, end))?;
                }
                let late = self.all.iter().fold(0, |set, pipeline| set | pipeline.late.load(Relaxed));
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

    /// Runs a pipeline's next phase, unless it must wait or another thread has it.
    fn advance(&self, index: usize) -> Result<bool> {
        let (Self { members, schedule, .. }, pipeline) = (self, &self.all[index]);
        let phases = schedule.windows.len().saturating_sub(index).div_ceil(schedule.pipelines) + 2;
        let Some(mut phase) = pipeline.phase.try_lock().ok().filter(|phase| **phase < phases) else { return Ok(false) };
        let (seq, reached) = (self.first_seq + *phase as u64, |process| &members.segment(process).pipelines[index]);
        let late = members.others_where(|process| *phase > 0 && reached(process).load(Acquire) + 1 < seq);
        pipeline.late.store(late, Relaxed);
        if late != 0 {
            return Ok(false);
        }
        members.check_not_aborted(self.first_seq + schedule.phases() as u64)?;
        let window = |lag: usize| schedule.windows.get(phase.checked_sub(lag)? * schedule.pipelines + index);
        let copies = [window(2).map(|window| &window.copies_out), window(0).map(|window| &window.copies_in)];
        let work = window(1).into_iter().flat_map(|window| &window.work).map(|(job, _)| job);
        for job in copies.into_iter().flatten().chain(work) {
            let mut direct = Direct::new(job, self.bindings, 1);
            while !direct.step()? {}
        }
        reached(members.me).store(seq, Release);
        members.wake(members.others());
        *phase += 1;
        if *phase == phases {
            self.unfinished.fetch_sub(1, Release);
        }
        Ok(true)
    }
}

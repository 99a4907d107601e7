//! The backend for a plan's lanes within a node. A channel is a counter in its receiver's control segment, which only its
//! sender writes.

use crate::control::segment::CHANNELS;
use crate::control::{Members, Pace};
use crate::exec::{Backend, ChunkMap, Extent};
use crate::set::Set;
use ignis_error::{Result, bail};
use ignis_plan::{Plan, Progress, Stepper};
use ignis_reduce::{Move, Widths};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const LOWERED: &str = "A lowered plan cannot run on shared memory";

/// Each channel's counts so far in the call. They go on from one of its plans to the next.
pub struct SharedSignals<'a> {
    members: &'a Members,
    sent: Vec<u64>,
    taken: Vec<u64>,
}

/// One pass over the lanes.
struct Pass<'a, 'b> {
    signals: &'a mut SharedSignals<'b>,
    plan: &'a Plan,
    signalled: Set,
    awaited: Set,
}

pub fn check_fits(plan: &Plan) -> Result<()> {
    if plan.channels.len() > CHANNELS {
        bail!(Plan, "The plan has {} channels, and between processes {CHANNELS} is the limit", plan.channels.len());
    }
    Ok(())
}

impl<'a> SharedSignals<'a> {
    pub fn new(members: &'a Members) -> Self {
        Self { members, sent: vec![], taken: vec![] }
    }

    pub fn advance(&mut self, stepper: &mut Stepper, chunks: &ChunkMap) -> Result<Pace> {
        let plan = chunks.tiling.plan;
        self.sent.resize(plan.channels.len(), 0);
        self.taken.resize(plan.channels.len(), 0);
        let mut pass = Pass { signals: self, plan, signalled: Set::NONE, awaited: Set::NONE };
        let progress = stepper.advance(&mut chunks.interpreter(&mut pass))?;
        let Pass { signalled, awaited, .. } = pass;
        if signalled.any() {
            self.members.wake(signalled);
        }
        Ok(match progress {
            Progress::Done => Pace::Done,
            Progress::Moved => Pace::Moved,
            Progress::Stalled => Pace::Waiting(awaited & self.members.others()),
        })
    }

    /// For the end of the call. No peer signals again before this process's next agreement round.
    pub fn reset(&self) {
        self.members.mine().signals[..self.taken.len()].iter().for_each(|count| count.store(0, Relaxed));
    }
}

impl Pass<'_, '_> {
    fn process_of(&self, lane: usize) -> usize {
        self.signals.members.ranks.process_of(self.plan.lanes[lane].rank)
    }
}

impl Backend for Pass<'_, '_> {
    unsafe fn try_move(&mut self, _: usize, work: &Move, widths: Option<Widths>) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { work.run_with(widths) };
        Ok(true)
    }

    fn signal(&mut self, _: usize, channel: usize) -> Result<()> {
        let receiver = self.process_of(self.plan.channels[channel].to);
        self.signals.sent[channel] += 1;
        self.signals.members.segment(receiver).signals[channel].store(self.signals.sent[channel], Release);
        self.signalled.insert(receiver);
        Ok(())
    }

    fn try_wait(&mut self, _: usize, channel: usize) -> Result<bool> {
        let arrived = self.signals.members.mine().signals[channel].load(Acquire);
        if arrived + self.plan.channels[channel].credits as u64 <= self.signals.taken[channel] {
            self.awaited.insert(self.process_of(self.plan.channels[channel].from));
            return Ok(false);
        }
        self.signals.taken[channel] += 1;
        Ok(true)
    }

    unsafe fn try_send(&mut self, _: usize, _: usize, _: Extent) -> Result<bool> {
        bail!(Plan, "{LOWERED}")
    }

    unsafe fn try_recv(&mut self, _: usize, _: usize, _: Extent) -> Result<bool> {
        bail!(Plan, "{LOWERED}")
    }
}

//! Proves a plan right under every schedule.
//!
//! Each channel and link has one sender and one receiver, so which signal a wait pairs with is fixed, and
//! all schedules share one happens-before order. One run on symbols therefore finds any deadlock, vector
//! clocks find any race, and with no race every schedule gives the result that this run gives. Two tiles
//! are enough: only scratch is shared between tiles, and each tile stands to the next as the first does to
//! the second. The same goes for one call running into the next.

mod memory;
mod structure;

use crate::clock::Clock;
use crate::{Chunk, Collective, Machine, Plan, Position, Progress, SLOTS, Signals, Step, Stepper};
use ignis_error::{Result, bail};
use memory::{Memory, Value};
use std::collections::VecDeque;

const TILES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proof {
    /// Every rank's copy of a piece was folded in the same order, so all have the same bits.
    pub same_bits: bool,
}

/// `mapped(a, b)` says whether rank `a` can address the memory of rank `b`.
pub fn verify(plan: &Plan, mapped: &dyn Fn(usize, usize) -> bool) -> Result<Proof> {
    structure::check(plan, mapped)?;
    if plan.is_out_of_place() || matches!(plan.collective, Collective::AllGather | Collective::ReduceScatter) {
        simulate(plan, true)?;
    }
    simulate(plan, false)
}

/// With `aliased`, every tensor that may be a part of another is; see [`Plan::aliased`].
fn simulate(plan: &Plan, aliased: bool) -> Result<Proof> {
    let mut run = Run {
        memory: Memory::new(plan, aliased),
        plan,
        clocks: Clock::for_lanes(plan),
        sending: vec![None; plan.lanes.len()],
        signals: Signals::new(plan),
        links: vec![VecDeque::new(); plan.links.len()],
    };
    let mut stepper = Stepper::new(plan, TILES);
    if stepper.run(&mut run)? == Progress::Stalled {
        let stuck: Vec<_> = stepper.unfinished().take(8).map(|at| describe(plan, at)).collect();
        bail!(Plan, "The plan deadlocks: nothing releases {}", stuck.join(", or "));
    }
    let same_bits = (0..TILES).try_fold(true, |same, tile| run.memory.check_outputs(tile).map(|now| same && now))?;
    Ok(Proof { same_bits })
}

fn describe(plan: &Plan, at: Position) -> String {
    format!("step {} of lane {} on rank {}", at.step, at.lane, plan.lanes[at.lane].rank)
}

struct Run<'a> {
    plan: &'a Plan,
    memory: Memory<'a>,
    /// For each lane, a link without slots on which it has last sent.
    sending: Vec<Option<usize>>,
    clocks: Vec<Clock>,
    signals: Signals<Clock>,
    links: Vec<VecDeque<(Clock, Value)>>,
}

impl Run<'_> {
    fn carry(&mut self, at: Position, sources: &[Chunk], targets: &[Chunk], completes: bool) -> Result<()> {
        let clock = &self.clocks[at.lane];
        let values: Vec<Value> =
            sources.iter().map(|&chunk| self.memory.read(at, clock, chunk)).collect::<Result<_>>()?;
        let value = self.memory.fold(at, values, completes)?;
        let value = self.memory.keep(value);
        for &target in targets {
            // Copying a chunk onto itself changes no bit, so it races with no reader.
            if !matches!(sources, [source] if self.memory.same(*source, target)) {
                self.memory.write(at, clock, target, value)?;
            }
        }
        Ok(())
    }
}

impl Machine for Run<'_> {
    fn try_step(&mut self, at: Position, step: &Step) -> Result<bool> {
        if self.sending[at.lane].is_some_and(|link| !self.links[link].is_empty()) {
            return Ok(false);
        }
        match *step {
            Step::Move { ref sources, ref targets, completes } => self.carry(at, sources, targets, completes)?,
            Step::Signal(channel) => self.signals.signal(channel, self.clocks[at.lane].clone()),
            Step::Wait(channel) => match self.signals.take(channel) {
                Some(Some(sender)) => self.clocks[at.lane].join(&sender),
                Some(None) => {}
                None => return Ok(false),
            },
            Step::Send { link, .. } if self.links[link].len() == SLOTS => return Ok(false),
            Step::Send { link, chunk } => {
                let value = self.memory.read(at, &self.clocks[at.lane], chunk)?;
                if let Some(piece) = self.plan.links[link].piece {
                    if piece != value.piece {
                        bail!(Plan, "{} sends another chunk's data than its link is for", describe(self.plan, at));
                    }
                    self.sending[at.lane] = Some(link);
                }
                self.links[link].push_back((self.clocks[at.lane].clone(), value));
            }
            Step::Recv { link, chunk } => {
                let Some((sender, value)) = self.links[link].pop_front() else { return Ok(false) };
                self.clocks[at.lane].join(&sender);
                let value = self.memory.keep(value);
                self.memory.write(at, &self.clocks[at.lane], chunk, value)?;
            }
        }
        self.clocks[at.lane].tick();
        Ok(true)
    }
}

//! Runs a plan's lanes round-robin on one thread, and never blocks.

use crate::{Plan, Step};
use ignis_error::Result;
use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub lane: usize,
    pub step: usize,
    /// Counted from the first tile that this stepper runs.
    pub tile: usize,
}

/// Gives steps their meaning: on host memory, on GPU streams, or on symbols.
pub trait Machine {
    /// Carries out the step, or returns false, having done nothing, if it is not ready.
    fn try_step(&mut self, at: Position, step: &Step) -> Result<bool>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    Moved,
    /// Every lane waits for something that this stepper cannot do.
    Stalled,
}

pub struct Stepper<'a> {
    plan: &'a Plan,
    tiles: usize,
    /// How many tiles may be under way at once.
    lead: usize,
    cursors: Vec<Position>,
}

impl<'a> Stepper<'a> {
    pub fn new(plan: &'a Plan, tiles: usize) -> Self {
        Self {
            plan,
            tiles,
            lead: 2,
            cursors: (0..plan.lanes.len()).map(|lane| Position { lane, step: 0, tile: 0 }).collect(),
        }
    }

    /// Leaves the lanes of all other ranks to someone else.
    pub fn only(mut self, ranks: std::ops::Range<usize>) -> Self {
        self.cursors.retain(|at| ranks.contains(&self.plan.lanes[at.lane].rank));
        self
    }

    pub fn with_lead(self, lead: usize) -> Self {
        Self { lead, ..self }
    }

    /// Takes each lane as far as it can go in its tile. None gets far ahead of the slowest,
    /// which keeps the data in cache and the queues of signals short.
    pub fn advance(&mut self, machine: &mut impl Machine) -> Result<Progress> {
        let Some(slowest) = self.unfinished().map(|at| at.tile).min() else { return Ok(Progress::Done) };
        let limit = self.tiles.min(slowest + self.lead);
        let mut progress = Progress::Stalled;
        for at in self.cursors.iter_mut().filter(|at| at.tile < limit) {
            let steps = &self.plan.lanes[at.lane].steps;
            while at.step < steps.len() && machine.try_step(*at, &steps[at.step])? {
                at.step += 1;
                progress = Progress::Moved;
            }
            if at.step == steps.len() {
                (at.step, at.tile) = (0, at.tile + 1);
                progress = Progress::Moved;
            }
        }
        Ok(progress)
    }

    /// Advances until done or stalled.
    pub fn run(&mut self, machine: &mut impl Machine) -> Result<Progress> {
        loop {
            match self.advance(machine)? {
                Progress::Moved => {}
                end => return Ok(end),
            }
        }
    }

    pub fn unfinished(&self) -> impl Iterator<Item = Position> {
        self.cursors.iter().copied().filter(|at| at.tile < self.tiles)
    }
}

/// The signals that have been sent and not yet waited for, each with what it carries.
pub struct Signals<T>(Vec<VecDeque<Option<T>>>);

impl<T> Signals<T> {
    pub fn new(plan: &Plan) -> Self {
        Self(plan.channels.iter().map(|channel| (0..channel.credits).map(|_| None).collect()).collect())
    }

    pub fn signal(&mut self, channel: usize, token: T) {
        self.0[channel].push_back(Some(token));
    }

    /// `None` if the wait cannot pass yet, and `Some(None)` if it passes on a credit.
    pub fn take(&mut self, channel: usize) -> Option<Option<T>> {
        self.0[channel].pop_front()
    }
}

//! Runs this process's part of a call on the host, as one state machine that never blocks.

use super::schedule::Schedule;
use crate::control::segment::CHANNELS;
use crate::control::{Members, Pace, Set};
use crate::exec::Bindings;
use crate::exec::host::{self, Direct, Mover};
use crate::settings::Settings;
use ignis_error::{Result, bail};
use ignis_plan::job::{Job, Tiling};
use ignis_plan::{Machine, Plan, Position, Progress, Step, Stepper};
use ignis_sys::Caller;
use ignis_sys::caller::Uninterruptible;
use smallvec::SmallVec;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub struct Run<'a> {
    pub members: &'a Members,
    pub schedule: &'a Schedule,
    pub bindings: Bindings<'a>,
    pub settings: &'a Settings,
    pub threads: usize,
    /// Whether this process runs all of a plan's lanes, and not just those of its ranks.
    pub runs_all_lanes: bool,
    /// The first of the call's sequence numbers, one for each phase and one for the end, and the phases that end with a
    /// barrier.
    pub first_seq: u64,
    pub has_barrier: &'a (dyn Fn(usize) -> bool + Sync),
}

enum Action<'a> {
    Move(&'a Job),
    Plan(&'a Job, &'a Plan),
    Barrier(u64),
}

/// The action that is under way.
enum State<'a> {
    Idle,
    Moving(Direct<'a>),
    Stepping(Stepper<'a>, &'a Tiling<'a>, Vec<u64>),
    InBarrier(u64),
}

pub fn check_fits(plan: &Plan) -> Result<()> {
    if plan.channels.len() > CHANNELS {
        bail!(Plan, "The plan has {} channels, and between processes {CHANNELS} is the limit", plan.channels.len());
    }
    Ok(())
}

impl<'a> Run<'a> {
    fn actions(&self) -> SmallVec<[Action<'a>; 8]> {
        let mut actions = SmallVec::new();
        for phase in 0..self.schedule.phases() {
            actions.extend(self.schedule.copies(phase).map(Action::Move));
            for (job, plan) in self.schedule.work(phase) {
                actions.push(plan.map_or(Action::Move(job), |plan| Action::Plan(job, plan)));
            }
            actions.extend((self.has_barrier)(phase).then_some(Action::Barrier(self.first_seq + phase as u64)));
        }
        actions
    }

    pub fn run(&self, caller: &mut dyn Caller) -> Result<()> {
        let (members, actions) = (self.members, self.actions());
        let last_seq = self.first_seq + self.schedule.phases() as u64;
        let (mut traffic, mut plans, mut tile_bytes) = (0, vec![], 0);
        for action in &actions {
            if let Action::Move(job) | Action::Plan(job, _) = action {
                traffic += job.traffic();
            }
            if let Action::Plan(job, plan) = *action {
                tile_bytes = host::plan_tile_bytes(plan, job, self.settings, members.each).max(tile_bytes);
                plans.push((plan, job));
            }
        }
        // One job follows another with no barrier, so a chunk of scratch must stay where its channels guard it.
        let tilings = Vec::from_iter(plans.into_iter().map(|(plan, job)| Tiling::new(plan, job, tile_bytes)));
        let (mut actions, mut tilings, mut state) = (actions.iter(), tilings.iter(), State::Idle);
        let mut signals = Signals { members, sent: vec![], taken: vec![] };

        members.drive_until(
            || Set::MAX,
            traffic < host::BRIEF_TRAFFIC,
            caller,
            || loop {
                if !matches!(state, State::InBarrier(_)) {
                    members.check_not_aborted(last_seq)?;
                }
                let pace = match &mut state {
                    State::Idle => {
                        let Some(action) = actions.next() else { return Ok(Pace::Done) };
                        state = self.begin(action, &mut tilings)?;
                        continue;
                    }
                    State::Moving(direct) => Pace::after_step(direct.step()?),
                    State::Stepping(stepper, tiling, scratch) => {
                        signals.advance(stepper, Mover { tiling, bindings: self.bindings, first: 0, scratch })?
                    }
                    State::InBarrier(seq) => Pace::until_none_of(members.behind(*seq)),
                };
                if pace != Pace::Done {
                    return Ok(pace);
                }
                state = State::Idle;
                return Ok(if actions.len() == 0 { Pace::Done } else { Pace::Moved });
            },
        )?;
        // No peer signals again before this process's next agreement round.
        members.mine().signals[..signals.taken.len()].iter().for_each(|count| count.store(0, Relaxed));
        Ok(())
    }

    fn begin<'b>(
        &'b self,
        action: &Action<'b>,
        tilings: &mut impl Iterator<Item = &'b Tiling<'b>>,
    ) -> Result<State<'b>> {
        let members = self.members;
        Ok(match *action {
            Action::Move(job) => State::Moving(Direct::new(job, self.bindings, self.threads)),
            Action::Barrier(seq) => {
                members.arrive(seq, members.has_gpus.load(Relaxed));
                State::InBarrier(seq)
            }
            Action::Plan(job, plan) => match tilings.next().filter(|_| !self.runs_all_lanes) {
                None => host::run_plan(plan, job, self.bindings, self.settings, &mut Uninterruptible)
                    .map(|()| State::Idle)?,
                Some(tiling) => {
                    let (starts, _) = plan.pack_scratch(members.count(), |rank| rank / members.each);
                    let scratch = |(rank, start): (usize, &usize)| {
                        members.segment(rank / members.each).scratch.0.address() + (start * tiling.tile_bytes) as u64
                    };
                    let stepper = Stepper::new(plan, tiling.tiles()).only(members.ranks_of(members.me));
                    State::Stepping(stepper, tiling, starts.iter().enumerate().map(scratch).collect())
                }
            },
        })
    }
}

/// A channel is a counter in its receiver's control segment, which only its sender writes. It is reset after each call.
struct Signals<'a> {
    members: &'a Members,
    sent: Vec<u64>,
    taken: Vec<u64>,
}

struct Lanes<'a, 'b> {
    signals: &'a mut Signals<'b>,
    mover: Mover<'a>,
    signalled: Set,
    awaited: Set,
}

impl Signals<'_> {
    fn advance(&mut self, stepper: &mut Stepper, mover: Mover) -> Result<Pace> {
        let channels = mover.tiling.plan.channels.len();
        [&mut self.sent, &mut self.taken].into_iter().for_each(|counts| counts.resize(channels, 0));
        let mut lanes = Lanes { signals: self, mover, signalled: 0, awaited: 0 };
        let progress = stepper.advance(&mut lanes)?;
        let Lanes { signalled, awaited, .. } = lanes;
        if signalled != 0 {
            self.members.wake(signalled);
        }
        Ok(match progress {
            Progress::Done => Pace::Done,
            Progress::Moved => Pace::Moved,
            Progress::Stalled => Pace::Waiting(awaited & self.members.others()),
        })
    }
}

impl Machine for Lanes<'_, '_> {
    fn try_step(&mut self, at: Position, step: &Step) -> Result<bool> {
        let (plan, Signals { members, sent, taken }) = (self.mover.tiling.plan, &mut *self.signals);
        let process_of = |lane: usize| plan.lanes[lane].rank / members.each;
        match *step {
            Step::Move { ref sources, ref targets, completes } => self.mover.run(at, sources, targets, completes),
            Step::Signal(channel) => {
                let receiver = process_of(plan.channels[channel].to);
                sent[channel] += 1;
                members.segment(receiver).signals[channel].store(sent[channel], Release);
                self.signalled |= 1 << receiver;
            }
            Step::Wait(channel) => {
                if members.mine().signals[channel].load(Acquire) + plan.channels[channel].credits as u64
                    <= taken[channel]
                {
                    self.awaited |= 1 << process_of(plan.channels[channel].from);
                    return Ok(false);
                }
                taken[channel] += 1;
            }
            Step::Send { .. } | Step::Recv { .. } => bail!(Plan, "A lowered plan cannot run on shared memory"),
        }
        Ok(true)
    }
}

//! Runs this process's part of a call that spans hosts.
//!
//! Within a host, the tensors are mapped or staged as ever. A plan's lanes fold and copy there, and send to other
//! hosts through UCX. They need no signals: all that one host does to a piece is in the lanes of its delegate.

mod courier;
mod lanes;
mod start;

pub use courier::Courier;
pub use start::staging_share;

use super::schedule::Schedule;
use crate::device::Stream;
use crate::group::{Members, Pace};
use crate::host::{self, Direct};
use crate::job::{Job, Tiling};
use crate::memory::Allocation;
use crate::plan::{Plan, Progress, Stepper};
use crate::settings::Settings;
use crate::topology::Cluster;
use crate::{Caller, DType, Result, gpu};
use lanes::Lanes;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

/// What a call needs to run on GPU memory.
pub struct Workshop {
    pub movers: FxHashMap<Option<DType>, gpu::Mover>,
    pub scratch: Arc<Allocation>,
}

/// Who copies tensors to and from staging memory, and who folds.
#[derive(Clone, Copy)]
pub enum Hands<'a> {
    Host,
    /// The process's stream copies, in a program that has been queued. The host folds in pinned memory.
    BehindStream,
    /// The stream does both, a step at a time, and UCX is given GPU memory.
    Gpu(Stream, &'a Workshop),
}

/// One run of a prepared call.
#[derive(Clone, Copy)]
pub struct Passage<'a> {
    pub members: &'a Members,
    pub schedule: &'a Schedule,
    pub hands: Hands<'a>,
    pub terms: Terms,
}

#[derive(Clone, Copy)]
pub struct Terms {
    pub settings: Settings,
    /// That of the agreement.
    pub round: u64,
    /// A mark for each phase and one for the end.
    pub first_mark: u64,
    /// Whether the processes of a host must meet before the first window.
    pub meets_first: bool,
}

enum Action<'a> {
    Copy(&'a Job),
    Plan(Tiling<'a>),
    AwaitCopies(u64),
    Meet(u64),
    OpenGate(u64),
}

enum State<'a> {
    Idle,
    Copying(Direct<'a>),
    Stepping(Stepper<'a>, Box<Lanes<'a>>),
    AwaitingGpu(crate::device::Event),
    AwaitingCopies(u64),
    Meeting(u64),
}

/// How many times longer than a tile a chunk of scratch is.
fn widening(plan: &Plan, job: &Job) -> usize {
    job.reduction.filter(|_| !plan.wide.is_empty()).map_or(1, |reduction| 4 / reduction.dtype.part().bytes())
}

/// The same in every process.
fn tile_bytes(plan: &Plan, job: &Job, settings: &Settings, each: usize, on_gpus: bool) -> usize {
    let (largest, widening) = (Cluster::TILE_BYTES[usize::from(on_gpus)], widening(plan, job));
    let wanted = (largest / widening).min(Tiling::longest_chunk(plan, job).next_multiple_of(512));
    settings.tile_bytes(wanted, each * widening * plan.scratch.iter().max().unwrap_or(&0))
}

impl<'a> Passage<'a> {
    fn last_mark(&self) -> u64 {
        self.terms.first_mark + self.schedule.phases() as u64
    }

    fn actions(&self) -> Vec<Action<'a>> {
        let (Self { schedule, hands, terms, .. }, mut actions) = (*self, vec![]);
        let (is_behind, on_gpus) = (matches!(hands, Hands::BehindStream), matches!(hands, Hands::Gpu(..)));
        for phase in 0..schedule.phases() {
            let [out, into, work] = schedule.phase(phase).map(|window| window.map(|index| &schedule.windows[index]));
            let copies = [out.map(|window| &window.copies_out), into.map(|window| &window.copies_in)];
            actions.extend(copies.into_iter().flatten().filter(|job| !job.is_idle() && !is_behind).map(Action::Copy));
            for (job, plan) in work.iter().flat_map(|window| &window.work) {
                let tile = |plan| tile_bytes(plan, job, &terms.settings, self.members.each, on_gpus);
                actions.extend(plan.as_deref().map(|plan| Action::Plan(Tiling::new(plan, job, tile(plan)))));
            }
            if terms.meets(schedule, phase) {
                let mark = terms.first_mark + phase as u64;
                actions.extend(is_behind.then_some(Action::AwaitCopies(mark)));
                actions.push(Action::Meet(mark));
                actions.extend(is_behind.then_some(Action::OpenGate(mark)));
            }
        }
        actions
    }

    pub fn run(&self, caller: &mut dyn Caller) -> Result<()> {
        let (members, actions, mut state, mut done) = (self.members, self.actions(), State::Idle, 0);
        let traffic = |action: &Action| match action {
            Action::Copy(job) | Action::Plan(Tiling { job, .. }) => job.bytes(),
            _ => 0,
        };
        let is_brief = actions.iter().map(traffic).sum::<usize>() < host::BRIEF_TRAFFIC / 8;
        let mut plans = 0;
        let step = || loop {
            if !matches!(state, State::Meeting(_)) {
                members.check_unspoiled(self.last_mark())?;
            }
            let myself = |is_done: bool| if is_done { Pace::Done } else { Pace::Waiting(1 << members.me) };
            let pace = match &mut state {
                State::Idle => {
                    let Some(action) = actions.get(done) else { return Ok(Pace::Done) };
                    (state, done) = (self.begin(action, &mut plans)?, done + 1);
                    continue;
                }
                State::Copying(direct) => {
                    direct.step().map(|is_done| if is_done { Pace::Done } else { Pace::Moved })?
                }
                State::Stepping(stepper, lanes) => match stepper.advance(lanes.afresh())? {
                    Progress::Done => Pace::Done,
                    Progress::Moved if stepper.unfinished().next().is_none() => Pace::Done,
                    Progress::Moved => Pace::Moved,
                    Progress::Stalled => Pace::Waiting(lanes.awaited),
                },
                State::AwaitingGpu(event) => myself(event.is_done()?),
                State::AwaitingCopies(mark) => myself(members.mine().copied.load(Acquire) >= *mark),
                State::Meeting(mark) => Pace::until_none_of(members.behind(*mark)),
            };
            if pace != Pace::Done {
                return Ok(pace);
            }
            state = State::Idle;
            return Ok(if done == actions.len() { Pace::Done } else { Pace::Moved });
        };
        let outcome = members.pursue(|| members.needed_in(self.terms.round), is_brief, caller, step);
        if let (Err(_), Hands::Gpu(stream, _)) = (&outcome, self.hands) {
            // What is queued there waits for no one.
            _ = stream.block();
        }
        outcome
    }

    /// `plans` counts those that the call has begun.
    fn begin<'b>(&'b self, action: &'b Action<'a>, plans: &mut u64) -> Result<State<'b>> {
        let members = self.members;
        Ok(match (action, self.hands) {
            (Action::Copy(job), Hands::Gpu(stream, _)) => {
                for copy in job.transfers() {
                    // SAFETY: the tensors and the staging memory are held until the stream is idle.
                    unsafe { stream.copy(copy.places[1].address, copy.places[0].address, copy.bytes)? };
                }
                State::AwaitingGpu(stream.record()?)
            }
            (Action::Copy(job), _) => State::Copying(Direct::new(job, 1)),
            (Action::Plan(tiling), _) => {
                *plans += 1;
                let stepper = Stepper::new(tiling.plan, tiling.tiles()).only(members.ranks_of(members.me)).with_lead(8);
                State::Stepping(stepper, Lanes::new(self, tiling, *plans)?.into())
            }
            (&Action::AwaitCopies(mark), _) => State::AwaitingCopies(mark),
            (&Action::Meet(mark), _) => {
                members.arrive(mark, false);
                State::Meeting(mark)
            }
            (&Action::OpenGate(mark), _) => {
                members.mine().gates[members.me].fetch_max(mark, SeqCst);
                State::Idle
            }
        })
    }
}

impl Terms {
    /// The last phase only copies out of the process's own staging memory.
    pub fn meets(&self, schedule: &Schedule, phase: usize) -> bool {
        phase + 1 < schedule.phases() && (phase > 0 || self.meets_first)
    }
}

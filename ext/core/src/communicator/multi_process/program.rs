//! A program is one process's share of a prepared call, as flat steps. It has no addresses. Either of two runners carries it
//! out: `on_threads`, or `on_stream`.

use crate::exec::host::BRIEF_TRAFFIC;
use ignis_plan::Plan;
use ignis_plan::job::{Job, Memory};
use ignis_plan::staging::{self, Barrier, PHASES_A_WINDOW, Schedule};
use std::sync::Arc;

pub enum Step {
    /// From this process's tensors to staging memory.
    CopyIn(Job),
    /// From staging memory to this process's tensors.
    CopyOut(Job),
    /// Folds and copies on the CPU, by the direct algorithm.
    Move(Job),
    Plan(PlanStep),
    /// The call's GPU launch with that number.
    Launch(usize),
    /// Ends a phase, whose sequence number is that far from the call's first.
    Barrier {
        phase: u64,
        kind: Barrier,
    },
}

/// A plan that the CPU steps through.
pub struct PlanStep {
    pub job: Job,
    pub plan: Arc<Plan>,
    pub lanes: Lanes,
}

/// Which of a plan's lanes a process runs, and how they reach the others.
#[derive(Clone, Copy)]
pub enum Lanes {
    All,
    /// Those of its own ranks, with signals in the control segments.
    OnNode {
        tile_bytes: usize,
    },
    /// Those of its own ranks, with sends and receives. The tiles are dealt out to the pipelines.
    BetweenNodes {
        tile_bytes: usize,
        pipelines: usize,
    },
}

/// What works on each window.
pub enum WindowWork<'a> {
    /// The CPU, with those lanes of each plan.
    Steps(&'a dyn Fn(&Plan, &Job) -> Lanes),
    /// A GPU, with one launch a window.
    Launches,
    /// Another process launches for this one.
    Nothing,
}

pub struct Program {
    /// The steps of each pipeline. Only a long staged call on the host has more than one.
    pub pipelines: Vec<Vec<Step>>,
    /// The same in every process.
    pub windows: usize,
    /// Whether any process stages anything.
    pub stages: bool,
    /// Whether this process's work on the CPU is over before it would pay to let other threads run.
    pub is_brief: bool,
}

/// Roughly how many times longer a byte takes between nodes than in memory.
const NETWORK_SLOWNESS: usize = 8;

impl Program {
    /// This process's share must be the schedule's first.
    pub fn new(mut schedule: Schedule, work: &WindowWork) -> Self {
        let (windows, stages) = (schedule.windows, schedule.uses(Memory::Host) || schedule.uses(Memory::Gpu));
        let own = schedule.shares.swap_remove(0);
        let pipelines = Vec::from_iter(own.pipelines.into_iter().map(|steps| lower(steps, work)));
        let is_brief = pipelines.iter().flatten().map(Step::traffic).sum::<usize>() < BRIEF_TRAFFIC;
        Self { pipelines, windows, stages, is_brief }
    }

    /// A call takes a sequence number for each phase, and a last one for its end.
    pub fn seqs(&self) -> usize {
        self.windows + PHASES_A_WINDOW
    }

    /// Roughly the memory that it takes.
    pub fn footprint(&self) -> usize {
        self.pipelines.iter().flatten().map(|step| size_of::<Step>() + step.job().map_or(0, Job::footprint)).sum()
    }
}

impl Step {
    /// Roughly the bytes of memory that the CPU could read and write in the step's time.
    fn traffic(&self) -> usize {
        match self {
            Self::Plan(PlanStep { job, lanes: Lanes::BetweenNodes { .. }, .. }) => NETWORK_SLOWNESS * job.bytes(),
            _ => self.job().map_or(0, Job::traffic),
        }
    }

    fn job(&self) -> Option<&Job> {
        match self {
            Self::CopyIn(job) | Self::CopyOut(job) | Self::Move(job) | Self::Plan(PlanStep { job, .. }) => Some(job),
            Self::Launch(_) | Self::Barrier { .. } => None,
        }
    }
}

fn lower(steps: Vec<staging::Step>, work: &WindowWork) -> Vec<Step> {
    let (mut lowered, mut launches) = (vec![], 0..);
    for step in steps {
        match (step, work) {
            (staging::Step::CopyIn(job), _) => lowered.push(Step::CopyIn(job)),
            (staging::Step::CopyOut(job), _) => lowered.push(Step::CopyOut(job)),
            (staging::Step::Barrier { phase, kind }, _) => lowered.push(Step::Barrier { phase, kind }),
            (staging::Step::Work { jobs, .. }, WindowWork::Steps(lanes_of)) => {
                lowered.extend(jobs.iter().cloned().map(|(job, plan)| match plan {
                    Some(plan) => Step::Plan(PlanStep { lanes: lanes_of(&plan, &job), job, plan }),
                    None => Step::Move(job),
                }))
            }
            (staging::Step::Work { .. }, WindowWork::Launches) => lowered.extend(launches.next().map(Step::Launch)),
            (staging::Step::Work { .. }, WindowWork::Nothing) => {}
        }
    }
    lowered
}

/// One run of a program.
#[derive(Clone, Copy)]
pub struct Run {
    /// The round in which the call was agreed on.
    pub round: u64,
    pub first_seq: u64,
    pub last_seq: u64,
    /// Whether every process's tensors were ready in that round.
    pub all_settled: bool,
}

impl Run {
    /// Whether the runner must stop at a barrier of that kind.
    pub fn waits_at(&self, barrier: Barrier) -> bool {
        barrier == Barrier::Always || (barrier == Barrier::IfUnsettled && !self.all_settled)
    }
}

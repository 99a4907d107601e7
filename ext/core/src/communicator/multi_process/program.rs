//! A program is one process's share of a prepared call, as flat steps. It has no addresses. Either of two runners carries it
//! out: `on_threads`, or `on_stream`.

use super::schedule::{Schedule, Window};
use crate::exec::host::BRIEF_TRAFFIC;
use ignis_plan::Plan;
use ignis_plan::job::{Job, Place};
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
    /// Those of its own ranks, with sends and receives through UCX. The tiles are dealt out to the pipelines.
    BetweenNodes {
        tile_bytes: usize,
        pipelines: usize,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Barrier {
    Always,
    /// Only if some process's tensors were not ready when the call was agreed on.
    IfUnsettled,
    /// The launches wait for each other, so the runner need not.
    InKernels,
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

/// The barriers that end a pipeline's phases.
pub struct Barriers {
    /// After the first phase, which only copies in.
    pub first: Option<Barrier>,
    pub middle: Barrier,
    /// After the last phase, which only copies out.
    pub last: Option<Barrier>,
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

/// A window is copied in during one phase, worked on in the next, and copied out in the third.
const PHASES_A_WINDOW: usize = 3;
/// Roughly how many times longer a byte takes between nodes than in memory.
const NETWORK_SLOWNESS: usize = 8;

impl Program {
    pub fn new(schedule: Schedule, work: &WindowWork, barriers: &Barriers) -> Self {
        let (windows, stages) = (schedule.windows.len(), schedule.stages());
        let mut dealt: Vec<Vec<_>> = (0..schedule.pipelines).map(|_| vec![]).collect();
        for (number, window) in schedule.windows.into_iter().enumerate() {
            dealt[number % schedule.pipelines].push(steps_of(number, window, work));
        }
        let pipelines: Vec<_> = dealt.into_iter().map(|windows| in_phases(windows, barriers)).collect();
        let is_brief = pipelines.iter().flatten().map(Step::traffic).sum::<usize>() < BRIEF_TRAFFIC;
        Self { pipelines, windows, stages, is_brief }
    }

    /// A call takes a sequence number for each phase, and a last one for its end.
    pub fn seqs(&self) -> usize {
        self.windows + PHASES_A_WINDOW
    }

    /// Roughly the memory that it takes.
    pub fn footprint(&self) -> usize {
        let places = |job: &Job| job.transfers().len() * job.shape.width() * size_of::<Place>();
        self.pipelines.iter().flatten().map(|step| size_of::<Step>() + step.job().map_or(0, places)).sum()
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

struct WindowSteps {
    copy_in: Option<Step>,
    work: Vec<Step>,
    copy_out: Option<Step>,
}

fn steps_of(number: usize, window: Window, work: &WindowWork) -> WindowSteps {
    let work = match work {
        WindowWork::Steps(lanes_of) => {
            let step = |(job, plan): (Job, Option<Arc<Plan>>)| match plan {
                Some(plan) => Step::Plan(PlanStep { lanes: lanes_of(&plan, &job), job, plan }),
                None => Step::Move(job),
            };
            window.work.into_iter().map(step).collect()
        }
        WindowWork::Launches => vec![Step::Launch(number)],
        WindowWork::Nothing => vec![],
    };
    WindowSteps {
        copy_in: (!window.copies_in.is_idle()).then_some(Step::CopyIn(window.copies_in)),
        work,
        copy_out: (!window.copies_out.is_idle()).then_some(Step::CopyOut(window.copies_out)),
    }
}

/// In each phase a process copies one window out, copies another in, and works on the one between.
fn in_phases(mut windows: Vec<WindowSteps>, barriers: &Barriers) -> Vec<Step> {
    let mut steps = vec![];
    let phases = windows.len() + PHASES_A_WINDOW - 1;
    for phase in 0..phases {
        if let Some(window) = phase.checked_sub(2) {
            steps.extend(windows[window].copy_out.take());
        }
        if let Some(window) = windows.get_mut(phase) {
            steps.extend(window.copy_in.take());
        }
        if let Some(window) = phase.checked_sub(1).and_then(|window| windows.get_mut(window)) {
            steps.append(&mut window.work);
        }
        let barrier = match phase {
            0 => barriers.first,
            _ if phase == phases - 1 => barriers.last,
            _ => Some(barriers.middle),
        };
        steps.extend(barrier.map(|kind| Step::Barrier { phase: phase as u64, kind }));
    }
    steps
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

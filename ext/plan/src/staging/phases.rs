//! Lays a process's windows out as steps, with a barrier after each phase.

use super::Planned;
use crate::job::{Job, Place};
use std::sync::Arc;

/// A window is copied in during one phase, worked on in the next, and copied out in the third.
pub const PHASES_A_WINDOW: usize = 3;

/// One process's share of a window.
pub struct Window {
    pub copies_in: Job,
    pub work: Arc<[Planned]>,
    pub is_shared: bool,
    pub copies_out: Job,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// From the process's tensors to staging memory.
    CopyIn(Job),
    /// From staging memory to the process's tensors.
    CopyOut(Job),
    /// One window's jobs. Shared ones are a step of every process.
    Work { jobs: Arc<[Planned]>, is_shared: bool },
    /// Ends the phase with that number.
    Barrier { phase: u64, kind: Barrier },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Barrier {
    Always,
    /// Only if some process's tensors were not ready when the call was agreed on.
    IfUnsettled,
    /// Each launch starts and ends with a barrier of its own, so the runner need not wait.
    InKernels,
}

/// The barriers that end a pipeline's phases.
#[derive(Clone, Copy, Debug)]
pub struct Barriers {
    /// After the first phase, which only copies in.
    pub first: Option<Barrier>,
    pub middle: Barrier,
    /// After the last phase, which only copies out.
    pub last: Option<Barrier>,
}

/// One process's share of a call.
#[derive(Clone, Debug)]
pub struct Share {
    /// The steps of each pipeline. A barrier is between the same pipeline of all processes.
    pub pipelines: Vec<Vec<Step>>,
}

impl Share {
    pub(super) fn in_phases(pipelines: Vec<Vec<Window>>, barriers: &Barriers) -> Self {
        Self { pipelines: pipelines.into_iter().map(|windows| in_phases(windows, barriers)).collect() }
    }

    /// The jobs of each window, pipeline by pipeline.
    pub fn work(&self) -> impl Iterator<Item = &[Planned]> {
        self.pipelines.iter().flatten().filter_map(|step| match step {
            Step::Work { jobs, .. } => Some(&jobs[..]),
            _ => None,
        })
    }

    /// The places that the process copies between, and if `works` also those that it works on.
    pub fn places(&self, works: bool) -> impl Iterator<Item = &Place> {
        let steps = self.pipelines.iter().flatten().filter(move |step| works || !matches!(step, Step::Work { .. }));
        steps.flat_map(Step::jobs).flat_map(Job::transfers).flat_map(|transfer| transfer.places)
    }
}

impl Step {
    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        let (copies, work) = match self {
            Self::CopyIn(job) | Self::CopyOut(job) => (Some(job), &[][..]),
            Self::Work { jobs, .. } => (None, &jobs[..]),
            Self::Barrier { .. } => (None, &[][..]),
        };
        copies.into_iter().chain(work.iter().map(|(job, _)| job))
    }
}

/// In each phase a process copies one window out, copies another in, and works on the one between.
fn in_phases(windows: Vec<Window>, barriers: &Barriers) -> Vec<Step> {
    let phases = windows.len() + PHASES_A_WINDOW - 1;
    let mut windows = windows.into_iter();
    let (mut steps, mut next_work, mut next_copies_out) = (vec![], None::<(Step, Job)>, None::<Job>);
    for phase in 0..phases {
        steps.extend(next_copies_out.take().filter(|copies| !copies.is_idle()).map(Step::CopyOut));
        let due = next_work.take();
        if let Some(Window { copies_in, work, is_shared, copies_out }) = windows.next() {
            steps.extend((!copies_in.is_idle()).then_some(Step::CopyIn(copies_in)));
            next_work = Some((Step::Work { jobs: work, is_shared }, copies_out));
        }
        if let Some((work, copies_out)) = due {
            steps.push(work);
            next_copies_out = Some(copies_out);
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

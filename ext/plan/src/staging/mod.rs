//! Divides a call among the processes, and stages the tensors that they cannot address.
//!
//! A call is cut into windows that fit in a staging buffer. A window is copied in, worked on and copied out in three
//! phases. So three buffers go round, and a call of any size takes a fixed amount of staging memory.

mod inline;
mod packer;
mod phases;
mod proof;
mod tasks;

#[cfg(test)]
mod large_tests;
#[cfg(test)]
mod tests;

pub use inline::{inline_moves, inline_shares};
pub use phases::{Barrier, Barriers, PHASES_A_WINDOW, Share, Step};
pub use proof::{Setting, prove};

use crate::job::{Job, Memory, Place};
use crate::{Plan, RankMap, is_large};
use packer::Packer;
use std::ops::Range;
use std::sync::Arc;

pub const BUFFERS: usize = 3;
const ALIGNMENT: usize = 128;

/// A job, and its plan unless it runs by the direct algorithm.
pub type Planned = (Job, Option<Arc<Plan>>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Division {
    /// Each process folds and copies slices of its own.
    Slices,
    /// All processes work on each window together, and their lanes or launch units divide it.
    Shared,
    /// The first process does it all.
    First,
}

/// How a call is to be staged. It must be the same in every process. A worker is the process that folds and copies some bytes,
/// or `None` for all of them together.
pub struct Terms<'a> {
    pub ranks: &'a RankMap,
    pub division: Division,
    /// Whether a worker can use a place where it is.
    pub is_direct: &'a dyn Fn(Option<usize>, &Place) -> bool,
    /// Which memory stages a rank's other tensors for a worker.
    pub memory: &'a dyn Fn(Option<usize>, usize) -> Memory,
    /// Of several tensors in an all-reduce, those shorter than this are staged side by side, and reduced as one.
    pub fuses_below: usize,
    /// Whether each rank has staging memory of its own, rather than each process.
    pub stages_by_rank: bool,
    /// Whether the result of a slice goes back to every slot that was a source, rather than to one for all. Between
    /// cores that is far faster: a cache line that several have read is slow to write again.
    pub refills_slots: bool,
    /// The rank whose process does all the slices, if one does.
    pub sole_worker: Option<usize>,
    /// The size of a buffer, given what the call would take in one.
    pub buffer_bytes: &'a dyn Fn(usize) -> usize,
    /// The size of a buffer and the number of pipelines, if the call is to run in several. Only a call that stages a
    /// part of every task can.
    pub pipelines: &'a dyn Fn(usize) -> Option<(usize, usize)>,
    /// The barriers, given whether any process copies anything in.
    pub barriers: &'a dyn Fn(bool) -> Barriers,
}

pub struct Schedule {
    /// One for each process that was asked for.
    pub shares: Vec<Share>,
    pub windows: usize,
    /// How much is used of each rank's staging memories, by [`Memory`].
    pub staging_bytes: Vec<[usize; 2]>,
}

impl Schedule {
    /// With the shares of those `processes` only. The plans need have no steps but theirs.
    pub fn new(jobs: &[Planned], terms: &Terms, processes: Range<usize>) -> Self {
        let is_cropped = |(job, plan): &Planned| job.is_square() && plan.is_some();
        if !(is_large(terms.ranks.size()) && terms.division == Division::Shared && jobs.iter().any(is_cropped)) {
            return Self::pack(jobs, terms, processes);
        }
        // A process must know what all others do without their columns, so they stage every tensor or none.
        let mut places = jobs.iter().flat_map(|(job, _)| job.transfers()).flat_map(|transfer| transfer.places);
        let is_direct = places.all(|place| (terms.is_direct)(None, place));
        let crop = |(job, plan): &Planned| match plan {
            Some(share) if job.is_square() => {
                let is_touched = touched_processes(share, terms.ranks, processes.clone());
                (job.cropped(|rank| is_touched[terms.ranks.process_of(rank)]), plan.clone())
            }
            _ => (job.clone(), plan.clone()),
        };
        let terms = Terms { is_direct: &|_, _| is_direct, ..*terms };
        Self::pack(&Vec::from_iter(jobs.iter().map(crop)), &terms, processes)
    }

    fn pack(jobs: &[Planned], terms: &Terms, processes: Range<usize>) -> Self {
        let mut queues = tasks::divide(jobs, terms);
        let mut packer = Packer::new(jobs, terms, processes.clone());
        let (buffer_bytes, pipelines) = packer.choose_buffers(&mut queues);

        // Window `w` belongs to pipeline `w % pipelines`, which has three buffers of its own.
        let mut dealt = Vec::from_iter(processes.map(|_| Vec::from_iter((0..pipelines).map(|_| vec![]))));
        let mut windows = 0;
        while queues.iter().any(|queue| !queue.is_empty()) {
            let start = windows % (BUFFERS * pipelines) * buffer_bytes;
            for (own, window) in dealt.iter_mut().zip(packer.fill(&mut queues, start..start + buffer_bytes)) {
                own[windows % pipelines].push(window);
            }
            windows += 1;
        }
        let barriers = (terms.barriers)(packer.stages_in);
        let shares = dealt.into_iter().map(|pipelines| Share::in_phases(pipelines, &barriers)).collect();
        Self { shares, windows, staging_bytes: packer.staging_bytes }
    }

    /// Whether any process stages anything in that memory.
    pub fn uses(&self, memory: Memory) -> bool {
        self.staging_bytes.iter().any(|bytes| bytes[memory as usize] > 0)
    }
}

/// For each process, whether it is one of `own`, or the plan's steps use its memory.
fn touched_processes(plan: &Plan, ranks: &RankMap, own: Range<usize>) -> Vec<bool> {
    let mut is_touched = Vec::from_iter((0..ranks.processes()).map(|process| own.contains(&process)));
    let chunks = plan.lanes.iter().flat_map(|lane| &lane.steps).flat_map(crate::Step::chunks);
    chunks.for_each(|chunk| is_touched[ranks.process_of(chunk.rank)] = true);
    is_touched
}

/// The job among `moves` that folds as `like` does, and into that many targets.
fn moves_like<'a>(moves: &'a mut Vec<Planned>, like: &Job, targets: usize) -> &'a mut Job {
    let wanted = Job::of_moves(like.shape.sources, targets, like.ranks, like.reduction);
    let index = moves.iter().position(|(job, _)| job.is_like(&wanted)).unwrap_or_else(|| {
        moves.push((wanted, None));
        moves.len() - 1
    });
    &mut moves[index].0
}

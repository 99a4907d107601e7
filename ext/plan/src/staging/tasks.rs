//! Divides a call's bytes among the processes.

use super::{Division, Planned, Terms};
use crate::Collective;
use crate::job::Job;
use smallvec::{SmallVec, smallvec};
use std::collections::VecDeque;
use std::ops::Range;

/// A range of bytes in some transfers that must stay together.
#[derive(Clone)]
pub struct Task {
    pub job: usize,
    pub transfers: SmallVec<[usize; 2]>,
    pub bytes: Range<usize>,
    /// The one process that does it, if there is one.
    pub worker: Option<usize>,
    pub is_fused: bool,
}

impl Task {
    /// Deals the parts of a whole task out to at most `count` tasks. Each gets parts from all over the ranks, so that all links and
    /// all staging memories have about as much of it.
    pub fn in_batches(&self, job: &Job, count: usize) -> impl Iterator<Item = Self> {
        let empty = Self { transfers: smallvec![], bytes: 0..0, ..*self };
        let mut batches = vec![empty; count];
        for &transfer in &self.transfers {
            let part = job.part_of(transfer);
            let batch = &mut batches[(part + part / job.ranks) % job.ranks % count];
            batch.transfers.push(transfer);
            batch.bytes.end = batch.bytes.end.max(job.transfer(transfer).bytes);
        }
        batches.into_iter().filter(|batch| !batch.bytes.is_empty())
    }
}

/// A queue for each process that takes slices, or one for all.
pub fn divide(jobs: &[Planned], terms: &Terms) -> Vec<VecDeque<Task>> {
    let (is_sliced, processes) = (terms.division == Division::Slices, terms.ranks.processes());
    let mut queues = vec![VecDeque::new(); if is_sliced { processes } else { 1 }];
    for (index, (job, plan)) in jobs.iter().enumerate() {
        let groups: Vec<_> = match plan {
            Some(_) => job.groups().collect(),
            None => (0..job.transfers().len()).map(|transfer| transfer..transfer + 1).collect(),
        };
        for transfers in groups {
            let first = transfers.start;
            let longest = transfers.clone().map(|transfer| job.transfer(transfer).bytes).max().unwrap_or(0);
            let is_fused =
                job.collective == Collective::AllReduce && job.transfers().len() > 1 && longest < terms.fuses_below;
            let mut add = |worker: Option<usize>, bytes: Range<usize>| {
                if !bytes.is_empty() {
                    let task = Task { job: index, transfers: transfers.clone().collect(), bytes, worker, is_fused };
                    queues[worker.unwrap_or(0)].push_back(task);
                }
            };
            match (terms.division, terms.sole_worker) {
                (Division::Shared, _) => add(None, 0..longest),
                (Division::First, _) => add(Some(0), 0..longest),
                (Division::Slices, Some(rank)) => add(Some(terms.ranks.process_of(rank)), 0..longest),
                (Division::Slices, None) if job.collective.in_place() => {
                    // Small tensors are not cut, and are dealt out round-robin.
                    let length = longest.div_ceil(processes).next_multiple_of(1024);
                    let start = |slice: usize| (slice * length).min(longest);
                    for slice in 0..processes {
                        add(Some((first + slice) % processes), start(slice)..start(slice + 1));
                    }
                }
                // That is the sender in a gather of any kind, and otherwise the receiver.
                (Division::Slices, None) => add(Some(terms.ranks.process_of(first % job.ranks)), 0..longest),
            }
        }
    }
    if terms.fuses_below > 0 {
        queues[0].make_contiguous().sort_by_key(|task| (task.job, !task.is_fused));
    }
    queues
}

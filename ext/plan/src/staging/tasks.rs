//! Divides a call's bytes among the processes.

use super::{Division, Planned, Terms};
use crate::Collective;
use std::collections::VecDeque;
use std::ops::Range;

/// A range of bytes in some transfers that must stay together.
#[derive(Clone)]
pub struct Task {
    pub job: usize,
    pub transfers: Range<usize>,
    pub bytes: Range<usize>,
    /// The one process that does it, if there is one.
    pub worker: Option<usize>,
    pub is_fused: bool,
}

/// A queue for each process that takes slices, or one for all.
pub fn divide(jobs: &[Planned], terms: &Terms) -> Vec<VecDeque<Task>> {
    let (is_sliced, processes) = (terms.division == Division::Slices, terms.ranks.processes());
    let mut queues = vec![VecDeque::new(); if is_sliced { processes } else { 1 }];
    for (index, (job, plan)) in jobs.iter().enumerate() {
        let group = plan.as_ref().map_or(1, |plan| plan.parts());
        for first in (0..job.transfers().len()).step_by(group) {
            let transfers = first..first + group;
            let longest = transfers.clone().map(|transfer| job.transfer(transfer).bytes).max().unwrap_or(0);
            let is_fused =
                job.collective == Collective::AllReduce && job.transfers().len() > 1 && longest < terms.fuses_below;
            let mut add = |worker: Option<usize>, bytes: Range<usize>| {
                if !bytes.is_empty() {
                    let task = Task { job: index, transfers: transfers.clone(), bytes, worker, is_fused };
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

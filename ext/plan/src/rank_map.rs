//! Which ranks each process of a group has. They are numbered process by process, and some may have more than others.

use std::ops::Range;
use std::sync::Arc;

#[derive(Clone)]
pub struct RankMap {
    by_process: Arc<[Range<usize>]>,
    by_rank: Arc<[usize]>,
}

impl RankMap {
    /// Takes each process's number of ranks.
    pub fn new(counts: impl IntoIterator<Item = usize>) -> Self {
        let (mut by_process, mut by_rank) = (vec![], vec![]);
        for (process, count) in counts.into_iter().enumerate() {
            by_process.push(by_rank.len()..by_rank.len() + count);
            by_rank.resize(by_rank.len() + count, process);
        }
        Self { by_process: by_process.into(), by_rank: by_rank.into() }
    }

    pub fn processes(&self) -> usize {
        self.by_process.len()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.by_rank.len()
    }

    pub fn process_of(&self, rank: usize) -> usize {
        self.by_rank[rank]
    }

    pub fn ranks_of(&self, process: usize) -> Range<usize> {
        self.by_process[process].clone()
    }

    pub fn first_of(&self, process: usize) -> usize {
        self.by_process[process].start
    }

    /// The first rank of that rank's process.
    pub fn first_beside(&self, rank: usize) -> usize {
        self.first_of(self.process_of(rank))
    }

    /// Each process's number of ranks.
    pub fn counts(&self) -> impl Iterator<Item = usize> {
        self.by_process.iter().map(Range::len)
    }

    /// The largest of those.
    pub fn most(&self) -> usize {
        self.counts().max().unwrap_or(1)
    }
}

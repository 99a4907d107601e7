//! The direct algorithm in host memory.

use super::{BRIEF_TRAFFIC, WAVE_TRAFFIC};
use crate::exec::Bindings;
use crate::threads;
use ignis_error::Result;
use ignis_plan::job::{Job, Transfer};
use ignis_reduce::Move;
use ignis_sys::Caller;
use smallvec::SmallVec;

/// Small enough that a copy's source stays in cache for all its targets, and that threads end together.
const TILE_BYTES: usize = 256 << 10;

pub fn run_direct(job: &Job, bindings: Bindings, caller: &mut dyn Caller) -> Result<()> {
    if job.is_idle() {
        return Ok(());
    }
    if job.traffic() < BRIEF_TRAFFIC {
        job.transfers().for_each(|transfer| run_range(job, bindings, transfer, 0, transfer.bytes));
        return Ok(());
    }
    let mut direct = Direct::new(job, bindings, usize::MAX);
    caller.drive(&mut || direct.step())
}

/// A job that is run a wave of tiles at a time.
pub struct Direct<'a> {
    job: &'a Job,
    bindings: Bindings<'a>,
    threads: usize,
    tile_bytes: usize,
    /// For each transfer, the number of tiles in it and all before it.
    ends: SmallVec<[usize; 8]>,
    done: usize,
}

impl<'a> Direct<'a> {
    pub fn new(job: &'a Job, bindings: Bindings<'a>, most_threads: usize) -> Self {
        let threads = threads::for_traffic(job.traffic()).min(most_threads);
        let within_wave = WAVE_TRAFFIC / (job.shape.sources + job.shape.targets);
        let tile_bytes = (job.bytes() / (4 * threads)).min(within_wave).clamp(4096, TILE_BYTES) / 4096 * 4096;
        let mut tiles = 0;
        let ends = job.transfers().map(|transfer| {
            tiles += transfer.bytes.div_ceil(tile_bytes);
            tiles
        });
        Self { job, bindings, threads, tile_bytes, ends: ends.collect(), done: 0 }
    }

    /// Returns whether that was the last wave.
    pub fn step(&mut self) -> Result<bool> {
        let Self { job, bindings, threads, tile_bytes, ref ends, done } = *self;
        let wave = threads * (WAVE_TRAFFIC / (tile_bytes * (job.shape.sources + job.shape.targets))).max(1);
        let tiles = ends.last().copied().unwrap_or(0);
        self.done = tiles.min(done + wave);
        threads::each(threads, done..self.done, |tile| {
            let index = ends.partition_point(|&end| end <= tile);
            let transfer = job.transfer(index);
            let start = (tile - (ends[index] - transfer.bytes.div_ceil(tile_bytes))) * tile_bytes;
            run_range(job, bindings, transfer, start, tile_bytes.min(transfer.bytes - start));
            Ok(())
        })?;
        Ok(self.done == tiles)
    }
}

fn run_range(job: &Job, bindings: Bindings, transfer: Transfer, start: usize, bytes: usize) {
    let addresses: SmallVec<[u64; 16]> =
        transfer.places.iter().map(|place| bindings.address(place.plus(start))).collect();
    let work = Move {
        sources: &addresses[..job.shape.sources],
        targets: &addresses[job.shape.target_columns()],
        bytes,
        reduction: job.reduction,
        completes: Some(job.ranks as u32),
    };
    // SAFETY: the bindings are valid, the job has been checked for overlaps, and the range lies within its transfer.
    unsafe { work.run() }
}

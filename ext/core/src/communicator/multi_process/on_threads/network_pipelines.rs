//! One run of a plan between nodes. TCP keeps a core busy, so a long run deals its tiles out to pipelines: each has a thread, scratch
//! and a UCX worker of its own, and talks to the same pipeline of its peers.

use super::network_lanes::NetworkLanes;
use super::{Compute, ThreadRunner};
use crate::control::{Pace, Trickle};
use crate::exec::ChunkMap;
use crate::set::Set;
use crate::threads::team;
use ignis_error::Result;
use ignis_plan::job::Tiling;
use ignis_plan::{Progress, Stepper};
use ignis_sys::os::process::lock;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The tiles that one pipeline may have under way.
const LEAD: usize = 8;
/// The threads come back this often, so that the call can be interrupted.
const WAVE: Duration = Duration::from_millis(30);
/// The threads also come back once all have been idle for this long.
const IDLE: Duration = Duration::from_millis(2);

struct Pipeline<'a> {
    stepper: Stepper<'a>,
    chunks: ChunkMap<'a>,
    lanes: NetworkLanes<'a>,
    /// Whether anything has happened, and whether a step has ended, since the last look.
    is_lively: bool,
    has_moved: bool,
}

pub struct NetworkPipelines<'a> {
    all: Vec<Mutex<Pipeline<'a>>>,
    /// While every pipeline waits, the caller's thread polls them alone.
    are_lively: bool,
    is_in_background: bool,
}

impl Pipeline<'_> {
    fn is_done(&self) -> bool {
        self.stepper.unfinished().next().is_none()
    }

    /// Returns whether anything has happened.
    fn advance(&mut self) -> Result<bool> {
        let has_traffic = self.lanes.drive();
        let has_moved = self.stepper.advance(&mut self.chunks.interpreter(&mut self.lanes))? == Progress::Moved;
        self.has_moved |= has_moved;
        self.is_lively |= has_traffic || has_moved;
        Ok(has_traffic || has_moved)
    }
}

impl<'a> NetworkPipelines<'a> {
    /// `ordinal` says which of the call's plans this is.
    pub fn new(runner: &'a ThreadRunner<'a>, tiling: &Tiling<'a>, count: usize, ordinal: u64) -> Self {
        let (members, plan) = (runner.members, tiling.plan);
        let (starts, held) = plan.pack_scratch(members.count(), |rank| members.ranks.process_of(rank));
        let chunk_bytes = tiling.scratch_bytes();
        let pipeline = |index: usize| {
            let (ucx_worker, base) = match runner.compute {
                Compute::Gpu { scratch, .. } => (runner.resources.gpu_worker, scratch),
                _ => (if count == 1 { 0 } else { 1 + index }, members.mine().scratch.0.address()),
            };
            let scratch = starts.iter().map(|start| base + ((index * held[members.me] + start) * chunk_bytes) as u64);
            let chunks = ChunkMap::new(tiling.clone(), runner.bindings, scratch.collect());
            let chunks = ChunkMap { first_tile: index, tile_step: count, ..chunks };
            let stepper = Stepper::new(plan, chunks.tiles()).only(members.own_ranks()).with_lead(LEAD);
            let lanes = NetworkLanes::new(runner, plan, ucx_worker, ordinal);
            Pipeline { stepper, chunks, lanes, is_lively: false, has_moved: false }.into()
        };
        Self { all: (0..count).map(pipeline).collect(), are_lively: true, is_in_background: runner.is_in_background }
    }

    pub fn step(&mut self) -> Result<Pace> {
        if self.all.len() > 1 && self.are_lively {
            self.run_wave()?;
        } else {
            self.all.iter().try_for_each(|pipeline| lock(pipeline).advance().map(drop))?;
        }
        let (mut is_done, mut has_moved, mut awaited) = (true, false, Set::NONE);
        self.are_lively = false;
        for mut pipeline in self.all.iter().map(lock) {
            self.are_lively |= std::mem::take(&mut pipeline.is_lively);
            has_moved |= std::mem::take(&mut pipeline.has_moved);
            (is_done, awaited) = (is_done && pipeline.is_done(), awaited | pipeline.lanes.awaited);
        }
        Ok(match () {
            () if is_done => Pace::Done,
            () if has_moved => Pace::Moved,
            () => Pace::Waiting(awaited),
        })
    }

    /// The threads stop together: one that left early would hold up its peers until the next wave.
    fn run_wave(&self) -> Result<()> {
        let (start, last_event) = (Instant::now(), AtomicU64::new(0));
        team::together(self.all.len(), |index| {
            let mut pipeline = lock(&self.all[index]);
            let mut trickle = self.is_in_background.then(Trickle::default);
            let mut own_event = Duration::ZERO;
            while !pipeline.is_done() {
                let (is_lively, now) = (pipeline.advance()?, start.elapsed());
                let idle = now.saturating_sub(Duration::from_micros(last_event.load(Relaxed)));
                if now > WAVE || (idle > IDLE && !is_lively) {
                    break;
                }
                if is_lively {
                    own_event = now;
                    last_event.store(now.as_micros() as u64, Relaxed);
                } else if let Some(nap) = trickle.as_mut().and_then(|trickle| trickle.nap(now - own_event)) {
                    std::thread::sleep(nap);
                } else {
                    std::thread::yield_now();
                }
            }
            Ok(())
        })
    }
}

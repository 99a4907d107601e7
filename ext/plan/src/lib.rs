//! Algorithms as data. Nothing here knows of CUDA, Ruby or sockets.
//!
//! A plan is lanes of steps. An executor runs every lane once for each tile of the tensors, and promises
//! two things: no lane touches a rank's tensors before that rank has made the call, and the call ends on a
//! rank only once no lane touches them any more. All other order comes from the plan's own steps.

#![forbid(unsafe_code)]

pub mod algorithms;
mod builder;
mod clock;
mod collective;
pub mod cost;
pub mod custom;
mod dtype;
pub mod job;
mod lower;
mod out_of_place;
mod rank_map;
pub mod slots;
pub mod staging;
mod stepper;
mod verify;

#[cfg(test)]
mod tests;

pub use algorithms::{Algorithm, TwoLevel};
pub use builder::Builder;
pub use collective::{Collective, Piece, Placement, Shape};
pub use dtype::{DType, Op, Reduction, Scale};
pub use lower::lower;
pub use rank_map::RankMap;
pub use stepper::{Machine, Position, Progress, Signals, Stepper};
pub use verify::{Proof, verify};

use smallvec::SmallVec;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// The most ranks that a communicator takes, over all its processes.
pub const MAX_RANKS: usize = 1024;

/// The most ranks that a kernel serves, and so the most on the GPUs of one node. A move on a GPU has at most as many sources, and
/// as many targets.
pub const KERNEL_RANKS: usize = 64;

/// Up to this many ranks, a process builds the whole of a plan and has it proved before its first use. That takes time and memory
/// for every pair of ranks, so in a larger world a process builds only its own share, and the tests have proved the whole.
pub const SMALL_WORLD: usize = 64;

pub fn is_large(ranks: usize) -> bool {
    ranks > SMALL_WORLD
}

/// The messages that a proxied link holds before its sender must wait for a credit.
pub const SLOTS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Buffer {
    Input,
    Output,
    /// One tile a chunk, reused by every tile.
    Scratch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Chunk {
    pub rank: usize,
    pub buffer: Buffer,
    pub index: usize,
}

pub type Chunks = SmallVec<[Chunk; 2]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// Folds the sources in order, or copies the only one, into every target. A source on another rank
    /// makes it a get, and a target there a put. An average divides in the fold that `completes` a sum.
    Move {
        sources: Chunks,
        targets: Chunks,
        completes: bool,
    },
    Signal(usize),
    /// The nth wait on a channel passes once its signals and credits add up to n. A barrier is a signal
    /// to each other lane and a wait for each.
    Wait(usize),
    /// Only over a proxied link: copies a chunk into its next slot, or to another node.
    Send {
        link: usize,
        chunk: Chunk,
    },
    Recv {
        link: usize,
        chunk: Chunk,
    },
}

impl Step {
    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        let [first, second]: [&[Chunk]; 2] = match self {
            Self::Move { sources, targets, .. } => [sources, targets],
            Self::Send { chunk, .. } | Self::Recv { chunk, .. } => [std::slice::from_ref(chunk), &[]],
            Self::Signal(_) | Self::Wait(_) => [&[], &[]],
        };
        first.iter().chain(second)
    }
}

/// Steps that run one after another: a thread block on a GPU.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lane {
    pub rank: usize,
    pub steps: Vec<Step>,
}

/// Carries signals from one lane to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Channel {
    pub from: usize,
    pub to: usize,
    /// Signals that count as sent at the start. With one, a wait is for the tile before.
    pub credits: usize,
    /// Whether an executor with real packets can do without it.
    pub is_implied: bool,
}

/// Carries data from one lane to another that cannot address its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    pub from: usize,
    pub to: usize,
    /// A link between nodes carries this one piece, and has no slots: a send lasts until it has been received.
    pub piece: Option<Piece>,
    /// Its index in the whole plan. The shares of its two ends have other indices.
    pub label: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub collective: Collective,
    pub placement: Placement,
    pub ranks: usize,
    /// The chunks in each of the collective's parts.
    pub chunks: usize,
    /// The scratch chunks on each rank.
    pub scratch: Vec<usize>,
    /// Between nodes, the scratch chunks that hold partial results of narrow floats in float32.
    pub wide: BTreeSet<Chunk>,
    /// The scratch chunks that are written once a tile, with their pieces. An executor may carry a flag with their
    /// data, in two alternating copies, and skip the implied channels.
    pub packets: BTreeMap<Chunk, Piece>,
    /// A chunk is cut into at least this many tiles, of at most `unit` bytes.
    pub instances: usize,
    pub unit: usize,
    pub lanes: Vec<Lane>,
    pub channels: Vec<Channel>,
    pub links: Vec<Link>,
}

impl Plan {
    /// The most tiles that one rank holds in scratch and in the slots of the links that end there.
    pub fn tiles_held(&self) -> usize {
        let mut held = self.scratch.clone();
        self.links.iter().for_each(|link| held[self.lanes[link.to].rank] += SLOTS);
        held.into_iter().max().unwrap_or(0)
    }

    /// The most sources or targets that one move has.
    pub fn widest_move(&self) -> usize {
        let width = |step: &Step| match step {
            Step::Move { sources, targets, .. } => sources.len().max(targets.len()),
            _ => 0,
        };
        self.lanes.iter().flat_map(|lane| &lane.steps).map(width).max().unwrap_or(0)
    }

    /// How many times longer than a tile a chunk of scratch is in that job.
    pub fn widening(&self, job: &job::Job) -> usize {
        match job.reduction {
            Some(reduction) if !self.wide.is_empty() => 4 / reduction.dtype.part().bytes(),
            _ => 1,
        }
    }

    /// Where each rank's scratch starts, in chunks, when ranks with the same `home` share an allocation;
    /// and the chunks that each of `homes` then needs.
    pub fn pack_scratch(&self, homes: usize, home: impl Fn(usize) -> usize) -> (Vec<usize>, Vec<usize>) {
        let mut totals = vec![0; homes];
        let starts = self.scratch.iter().enumerate().map(|(rank, chunks)| {
            totals[home(rank)] += chunks;
            totals[home(rank)] - chunks
        });
        (starts.collect(), totals)
    }
}

impl fmt::Display for Chunk {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let buffer = match self.buffer {
            Buffer::Input => "input",
            Buffer::Output => "output",
            Buffer::Scratch => "scratch",
        };
        write!(out, "rank {}'s {buffer}[{}]", self.rank, self.index)
    }
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2718);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

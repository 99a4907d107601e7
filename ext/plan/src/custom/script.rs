//! A plan as its author wrote it. These types are also our file format, which docs/plan-files.md describes.

use crate::custom::MOST_RANKS;
use crate::{Buffer, Chunk, Collective};
use ignis_error::{Result, bail};
use serde::{Deserialize, Serialize};

pub const MOST_BLOCKS: usize = 4096;
pub const MOST_CHUNKS: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Header {
    pub collective: String,
    pub ranks: u32,
    /// The chunks of one rank's input.
    pub chunks: u32,
    pub root: u32,
    pub instances: u32,
    /// Whether the shorter of a rank's input and output is its own part of the longer.
    pub in_place: bool,
    /// Whether steps may write to an input that the caller keeps. Those writes go to scratch.
    pub overwrites_input: bool,
    /// Whether calls alternate between two copies of the scratch, so that the plan need not keep them apart.
    pub double_scratch: bool,
    /// For each rank.
    pub scratch: Vec<u32>,
    /// For each rank, the count that each starts with.
    pub semaphores: Vec<Vec<u32>>,
}

/// A rank, one of its buffers, and the first of some chunks there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operand(pub u32, pub Buffer, pub u32);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    pub from: Vec<Operand>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub to: Vec<Operand>,
    /// Targets that get the result as packets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub packets: Vec<Operand>,
    /// Whether it waits for the sources that hold packets.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unpacks: bool,
    pub count: u32,
    /// Which slice this thread block takes, and of how many.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<(u32, u32)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub enum Op {
    Move(Move),
    Signal {
        peer: u32,
        channel: u32,
    },
    Wait {
        peer: u32,
        channel: u32,
    },
    Release {
        semaphore: u32,
    },
    Acquire {
        semaphore: u32,
    },
    /// Among the rank's thread blocks that name it.
    Barrier {
        barrier: u32,
    },
    /// The steps up to the next `End` repeat for each `unit` bytes of a chunk.
    Loop {
        unit: u64,
    },
    End,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub rank: u32,
    pub tb: u32,
    /// Each with its place among the script's [`Sites`].
    pub steps: Vec<(Op, usize)>,
}

/// Where the steps were written.
#[derive(Clone, Debug, PartialEq)]
pub enum Sites {
    /// A step has its line in the script's origin.
    Lines,
    /// A step has an index here.
    Listed(Vec<String>),
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Script {
    pub name: Option<String>,
    pub header: Header,
    pub blocks: Vec<Block>,
    /// The file, or the line of Ruby, that the plan comes from.
    pub origin: String,
    pub sites: Sites,
}

impl Collective {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Broadcast { .. } => "broadcast",
            Self::Reduce { .. } => "reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
        }
    }

    pub fn named(name: &str, root: usize) -> Result<Self> {
        use Collective::*;
        let all = [AllReduce, Broadcast { root }, Reduce { root }, AllGather, ReduceScatter, AllToAll];
        match all.into_iter().find(|collective| collective.name() == name) {
            Some(collective) => Ok(collective),
            None => bail!(Plan, "A plan is for one of {}; got {name:.40}", all.map(Self::name).join(", ")),
        }
    }

    pub fn root(self) -> Option<usize> {
        if let Self::Broadcast { root } | Self::Reduce { root } = self { Some(root) } else { None }
    }

    /// The parts in one rank's input.
    pub fn input_parts(self, ranks: usize) -> usize {
        if matches!(self, Self::ReduceScatter | Self::AllToAll) { ranks } else { 1 }
    }
}

impl Header {
    /// One in our own manner, with no scratch yet.
    pub fn new(collective: Collective, ranks: usize, chunks: usize) -> Self {
        Self {
            collective: collective.name().into(),
            ranks: ranks as u32,
            chunks: chunks as u32,
            root: collective.root().unwrap_or(0) as u32,
            instances: 1,
            in_place: collective.in_place(),
            overwrites_input: false,
            double_scratch: false,
            scratch: vec![0; ranks],
            semaphores: vec![vec![]; ranks],
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Returns the collective, and the chunks in each of its parts.
    pub fn check(&self) -> Result<(Collective, usize)> {
        let (ranks, chunks, root) = (self.ranks as usize, self.chunks as usize, self.root as usize);
        let collective = Collective::named(&self.collective, root)?;
        let ranges = [("ranks", ranks, MOST_RANKS), ("chunks", chunks, MOST_CHUNKS)];
        for (name, value, most) in ranges.into_iter().chain([("instances", self.instances as usize, MOST_BLOCKS)]) {
            if !(1..=most).contains(&value) {
                bail!(Plan, "The number of {name} is out of range: it must be from 1 to {most}, and is {value}");
            }
        }
        if root >= collective.root().map_or(1, |_| ranks) {
            bail!(Plan, "Root {root} is out of range for {} on {ranks} ranks", self.collective);
        }
        if chunks % collective.input_parts(ranks) != 0 {
            bail!(
                Plan,
                "The input of {} has a part for each rank, so its {chunks} chunks must be a multiple of {ranks}",
                self.collective
            );
        }
        if self.scratch.len() != ranks || self.semaphores.len() != ranks {
            bail!(Plan, "The lists of scratch and of semaphores must each have an entry for all {ranks} ranks");
        }
        if collective.root().is_some() && !self.in_place {
            bail!(Plan, "A plan for {} must be in place", self.collective);
        }
        Ok((collective, chunks / collective.input_parts(ranks)))
    }
}

impl Operand {
    pub fn chunk(self) -> Chunk {
        Chunk { rank: self.0 as usize, buffer: self.1, index: self.2 as usize }
    }

    pub fn of(chunk: Chunk) -> Self {
        Self(chunk.rank as u32, chunk.buffer, chunk.index as u32)
    }
}

impl Move {
    pub fn targets(&self) -> impl Iterator<Item = &Operand> + Clone {
        self.to.iter().chain(&self.packets)
    }
}

impl Op {
    /// What the DSL calls it, when `rank` takes it.
    pub fn verb(&self, rank: u32) -> &'static str {
        match self {
            Self::Move(step) if step.from.len() > 1 => "reduce",
            Self::Move(step) => match (step.unpacks, !step.packets.is_empty(), step.targets().any(|to| to.0 != rank)) {
                (true, true, _) => "read_put_packets",
                (true, false, _) => "unpack_packets",
                (false, true, true) => "put_packets",
                (false, true, false) => "copy_packets",
                (false, false, true) => "put",
                _ if step.from.iter().any(|from| from.0 != rank) => "get",
                _ => "copy",
            },
            Self::Signal { .. } => "signal",
            Self::Wait { .. } => "wait",
            Self::Release { .. } => "release",
            Self::Acquire { .. } => "acquire",
            Self::Barrier { .. } => "barrier",
            Self::Loop { .. } => "pipeline",
            Self::End => "end",
        }
    }
}

impl Script {
    /// Such as "the get at pair.rb:8 (rank 0, tb 0)".
    pub fn describe(&self, block: usize, step: usize) -> String {
        let Block { rank, tb, steps } = &self.blocks[block];
        let (op, site) = &steps[step];
        let site = match &self.sites {
            Sites::Lines => format!("{}:{site} (step {step} of ", self.origin),
            Sites::Listed(all) => format!("{} (", all.get(*site).unwrap_or(&self.origin)),
            Sites::Unknown => format!("step {step} ("),
        };
        format!("the {} at {site}rank {rank}, tb {tb})", op.verb(*rank))
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.blocks.iter().flat_map(|block| &block.steps).map(|(op, _)| op)
    }

    /// The least `unit` of any loop.
    pub fn unit(&self) -> Option<u64> {
        self.ops().filter_map(|op| if let Op::Loop { unit } = op { Some(*unit) } else { None }).min()
    }
}

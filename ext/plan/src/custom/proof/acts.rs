//! Unrolls a script into acts, each on single slots, and checks all that needs no order.

use super::layout::Layout;
use crate::custom::MOST_RANKS;
use crate::custom::script::{MOST_BLOCKS, Move, Op, Script};
use crate::{Buffer, Chunk};
use ignis_error::{Result, bail};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::ops::Range;

/// A plan's size is its signals and waits, and each slot that each move touches.
pub const MOST_SIZE: usize = 1 << 20;
/// A proof takes time and memory for each thread block at each step.
pub const MOST_EFFORT: usize = 1 << 28;

pub type Slots = SmallVec<[usize; 2]>;

pub enum Deed {
    Move { sources: Slots, targets: Slots },
    Raise(usize),
    Take(usize),
    Barrier(usize),
}

pub struct Act {
    pub block: usize,
    pub step: usize,
    pub deed: Deed,
}

/// A semaphore, or one direction of a channel.
#[derive(Default)]
pub struct Counter {
    pub initial: usize,
    pub raises: Vec<usize>,
    pub takes: Vec<usize>,
}

pub struct Slot {
    pub chunk: Chunk,
    /// The one act that writes packets there, if any does.
    pub packer: Option<usize>,
}

pub struct Acts<'a> {
    pub script: &'a Script,
    pub layout: Layout,
    /// Block after block.
    pub all: Vec<Act>,
    pub of_block: Vec<Range<usize>>,
    pub slots: Vec<Slot>,
    pub counters: Vec<Counter>,
    /// The blocks of each.
    pub barriers: Vec<Vec<usize>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Name {
    Channel { from: u32, to: u32, number: u32 },
    Semaphore { rank: u32, number: u32 },
    Barrier { rank: u32, number: u32 },
}

struct Unroller<'a> {
    acts: Acts<'a>,
    slot_numbers: FxHashMap<Chunk, usize>,
    /// Each with the unit of the loops that use it.
    names: FxHashMap<Name, (usize, Option<u64>)>,
    size: usize,
}

impl<'a> Acts<'a> {
    /// The script's blocks must be in order. Its loops repeat `iterations` times.
    pub fn new(script: &'a Script, iterations: usize) -> Result<Self> {
        let (layout, (all, of_block, slots, counters, barriers)) =
            (Layout::new(script, iterations)?, Default::default());
        if script.blocks.len() > MOST_BLOCKS {
            bail!(
                Plan,
                "The plan is too large: it has {} thread blocks, of at most {MOST_BLOCKS}",
                script.blocks.len()
            );
        }
        let acts = Self { script, layout, all, of_block, slots, counters, barriers };
        let mut unroller = Unroller { acts, slot_numbers: FxHashMap::default(), names: FxHashMap::default(), size: 0 };
        (0..script.blocks.len()).try_for_each(|block| unroller.unroll(block))?;
        unroller.acts.check_packets().map(|()| unroller.acts)
    }

    pub fn describe(&self, act: usize) -> String {
        self.script.describe(self.all[act].block, self.all[act].step)
    }

    pub fn op(&self, act: usize) -> &'a Op {
        &self.script.blocks[self.all[act].block].steps[self.all[act].step].0
    }

    pub fn rank_of(&self, block: usize) -> usize {
        self.script.blocks[block].rank as usize
    }

    /// As the script names it.
    pub fn chunk(&self, slot: usize) -> Chunk {
        self.layout.whole(self.slots[slot].chunk)
    }

    fn check_packets(&self) -> Result<()> {
        for (index, act) in self.all.iter().enumerate() {
            let (Deed::Move { sources, targets }, Op::Move(step)) = (&act.deed, self.op(index)) else { continue };
            let packed = |&slot: &usize| self.slots[slot].packer.map(|packer| (self.chunk(slot), packer));
            if let Some((chunk, packer)) = targets.iter().filter_map(packed).find(|(_, packer)| *packer != index) {
                bail!(
                    Plan,
                    "A race on {chunk}: {} writes packets there, and {} writes there too. A reader could not tell which it has got, so give each a chunk of its own.",
                    self.describe(packer),
                    self.describe(index)
                );
            }
            match (step.unpacks, sources.iter().find_map(packed)) {
                (false, Some((chunk, packer))) => bail!(
                    Plan,
                    "{chunk} holds packets from {}, but {} reads it as plain data. Use unpack_packets, read_put_packets or packet: true.",
                    self.describe(packer),
                    self.describe(index)
                ),
                (true, None) => bail!(
                    Plan,
                    "The plan deadlocks: {} waits for packets in unwritten scratch. No step writes any to {}.",
                    self.describe(index),
                    self.chunk(sources[sources.len() - 1])
                ),
                _ => {}
            }
        }
        Ok(())
    }
}

impl Unroller<'_> {
    fn unroll(&mut self, block: usize) -> Result<()> {
        let (script, first) = (self.acts.script, self.acts.all.len());
        let (own, mut next) = (&script.blocks[block], 0);
        let is_repeat = block > 0 && (script.blocks[block - 1].rank, script.blocks[block - 1].tb) == (own.rank, own.tb);
        if own.rank >= script.header.ranks || is_repeat {
            bail!(Plan, "Thread block {} of rank {} is out of range, or comes twice", own.tb, own.rank);
        }
        while let Some((op, _)) = own.steps.get(next) {
            let Op::Loop { unit } = *op else {
                self.add(block, next, None)?;
                next += 1;
                continue;
            };
            let end = own.steps[next..].iter().position(|(op, _)| *op == Op::End).map(|length| next + length);
            let Some(end) = end.filter(|_| unit > 0) else {
                bail!(Plan, "The unit is 0, or the end is missing, for {}", script.describe(block, next));
            };
            for iteration in 0..self.acts.layout.iterations {
                (next + 1..end).try_for_each(|step| self.add(block, step, Some((unit, iteration))))?;
            }
            next = end + 1;
        }
        self.acts.of_block.push(first..self.acts.all.len());
        Ok(())
    }

    fn grow(&mut self, size: usize) -> Result<()> {
        self.size += size;
        let most = MOST_SIZE.min(MOST_EFFORT / self.acts.script.blocks.len());
        if self.size > most * self.acts.layout.iterations {
            bail!(
                Plan,
                "The plan is too large: with {} thread blocks, its signals, waits and the chunks that its steps touch may number {most}",
                self.acts.script.blocks.len()
            );
        }
        Ok(())
    }

    /// `within` is the unit and the iteration of the loop that the step is in.
    fn add(&mut self, block: usize, step: usize, within: Option<(u64, usize)>) -> Result<()> {
        let (script, index) = (self.acts.script, self.acts.all.len());
        let (rank, op, me) =
            (script.blocks[block].rank, &script.blocks[block].steps[step].0, || script.describe(block, step));
        let (name, initial) = match *op {
            Op::Move(ref what) => return self.add_move(block, step, what, within.map(|(_, iteration)| iteration)),
            Op::Signal { peer, .. } | Op::Wait { peer, .. } if peer >= script.header.ranks => {
                bail!(Plan, "Rank {peer} is out of range as the peer of {}", me())
            }
            Op::Signal { peer, channel } => (Name::Channel { from: rank, to: peer, number: channel }, 0),
            Op::Wait { peer, channel } => (Name::Channel { from: peer, to: rank, number: channel }, 0),
            Op::Release { semaphore } | Op::Acquire { semaphore } => {
                let Some(&initial) = script.header.semaphores[rank as usize].get(semaphore as usize) else {
                    bail!(Plan, "Semaphore {semaphore} is out of range for {}", me())
                };
                (Name::Semaphore { rank, number: semaphore }, initial as usize)
            }
            Op::Barrier { barrier } => (Name::Barrier { rank, number: barrier }, 0),
            Op::Loop { .. } | Op::End => bail!(Plan, "Loops cannot nest, and each has one end: see {}", me()),
        };
        let Acts { counters, barriers, all, .. } = &mut self.acts;
        let (number, unit) = self.names.entry(name).or_insert_with(|| {
            if let Name::Barrier { .. } = name {
                barriers.push(vec![]);
                return (barriers.len() - 1, None);
            }
            counters.push(Counter { initial, ..Counter::default() });
            (counters.len() - 1, None)
        });
        if within.is_some_and(|(own, _)| *unit.get_or_insert(own) != own) {
            bail!(Plan, "Loops with different units repeat unequally often, so they cannot share {}", me());
        }
        let deed = match op {
            Op::Signal { .. } | Op::Release { .. } => {
                counters[*number].raises.push(index);
                Deed::Raise(*number)
            }
            Op::Wait { .. } | Op::Acquire { .. } => {
                counters[*number].takes.push(index);
                Deed::Take(*number)
            }
            _ => {
                let members = &mut barriers[*number];
                members.extend((members.last() != Some(&block)).then_some(block));
                Deed::Barrier(*number)
            }
        };
        all.push(Act { block, step, deed });
        self.grow(1)
    }

    fn add_move(&mut self, block: usize, step: usize, what: &Move, iteration: Option<usize>) -> Result<()> {
        let (script, iterations) = (self.acts.script, self.acts.layout.iterations);
        let me = || script.describe(block, step);
        self.check_move(what, &me)?;
        let iterations_run = iteration.map_or(0..iterations, |iteration| iteration..iteration + 1);
        for slice in self.acts.layout.slices(what.count, what.share.unwrap_or((0, 1))) {
            for offset in iterations_run.clone().map(|iteration| slice * iterations + iteration) {
                self.grow(what.from.len() + what.to.len() + what.packets.len())?;
                let [sources, mut targets, packets] = [&what.from, &what.to, &what.packets]
                    .map(|list| Slots::from_iter(list.iter().map(|operand| self.slot(operand.chunk(), offset))));
                targets.retain(|target| sources[..] != [*target]);
                for &slot in &packets {
                    self.acts.slots[slot].packer.get_or_insert(self.acts.all.len());
                }
                targets.extend(packets);
                let is_kept = |&&slot: &&usize| self.acts.layout.is_kept(self.acts.slots[slot].chunk);
                if let Some(&slot) = targets.iter().find(is_kept).filter(|_| !script.header.overwrites_input) {
                    let (chunk, collective) = (self.acts.chunk(slot), &script.header.collective);
                    bail!(Plan, "{chunk} must stay unchanged in {collective}, but {} writes it. Use scratch.", me());
                }
                if !targets.is_empty() {
                    self.acts.all.push(Act { block, step, deed: Deed::Move { sources, targets } });
                }
            }
        }
        Ok(())
    }

    fn check_move(&self, what: &Move, me: &dyn Fn() -> String) -> Result<()> {
        let (layout, count, (index, blocks)) = (&self.acts.layout, what.count as usize, what.share.unwrap_or((0, 1)));
        if ![what.from.len(), what.targets().count()].iter().all(|length| (1..=MOST_RANKS).contains(length)) {
            bail!(Plan, "A step takes 1 to {MOST_RANKS} sources and 1 to {MOST_RANKS} targets, unlike {}", me());
        }
        if count == 0 || index >= blocks || blocks as usize > MOST_BLOCKS {
            bail!(Plan, "The count, or the place in its thread block group, is out of range for {}", me());
        }
        let mut starts = SmallVec::<[Chunk; 8]>::new();
        for chunk in what.from.iter().chain(what.targets()).map(|operand| operand.chunk()) {
            let chunks = if chunk.rank < layout.frame.ranks { layout.chunks_in(chunk.rank, chunk.buffer) } else { 0 };
            if chunk.index + count > chunks {
                let last = Chunk { index: chunk.index + count - 1, ..chunk };
                bail!(Plan, "{last} is out of range in {}: that buffer has {chunks} chunks", me());
            }
            starts.push(layout.canonical(Chunk { index: chunk.index * layout.slots(), ..chunk }));
        }
        for (position, target) in starts.iter().enumerate().skip(what.from.len()) {
            let is_plain = position < what.from.len() + what.to.len();
            let clashes = |(other, start): (usize, &Chunk)| {
                (start.rank, start.buffer) == (target.rank, target.buffer)
                    && start.index.abs_diff(target.index) < count * layout.slots()
                    && !(start == target && other < what.from.len() && is_plain)
            };
            if starts[..position].iter().enumerate().any(clashes) {
                bail!(Plan, "A race on {}: the chunks of {} overlap", layout.whole(*target), me());
            }
            if !is_plain && target.buffer != Buffer::Scratch {
                bail!(Plan, "Packets go only to scratch, but {} writes them to {}", me(), layout.whole(*target));
            }
        }
        Ok(())
    }

    fn slot(&mut self, first: Chunk, offset: usize) -> usize {
        let Acts { layout, slots, .. } = &mut self.acts;
        let chunk = layout.canonical(Chunk { index: first.index * layout.slots() + offset, ..first });
        *self.slot_numbers.entry(chunk).or_insert_with(|| {
            slots.push(Slot { chunk, packer: None });
            slots.len() - 1
        })
    }
}

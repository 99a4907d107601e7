//! Puts moves into their lanes, with just the signals that their chunks call for.
//!
//! The author's own signals have served for the proof. Many are not needed, since executors keep calls apart, and some
//! are missing, since tiles share scratch.
//!
//! Where packets are real, one that arrives shows that its sender has done all its earlier reads, but publishes no plain
//! write. So each lane has a clock for each of the two.

use super::place::Placed;
use crate::clock::{Clock, Moment};
use crate::{Buffer, Builder, Chunk, Plan, Step};
use rustc_hash::FxHashSet;
use std::cmp::Reverse;
use std::collections::BTreeMap;

#[derive(Clone)]
struct Clocks {
    reads: Clock,
    writes: Clock,
}

/// What an earlier move has done to a chunk. Packets come first, since they cost nothing to wait for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Hazard {
    Packed,
    Written,
    Read,
}

#[derive(Default)]
struct History {
    first_write: Option<usize>,
    write: Option<usize>,
    reads: Vec<usize>,
}

struct Weaver {
    builder: Builder,
    /// For each move: its lane, its clocks, and the channels before and after it.
    lanes: Vec<usize>,
    stamps: Vec<Clocks>,
    waits: Vec<Vec<usize>>,
    signals: Vec<Vec<usize>>,
    /// For each lane.
    clocks: Vec<Clocks>,
    chunks: BTreeMap<Chunk, History>,
}

pub fn weave(mut builder: Builder, moves: Vec<Placed>) -> Plan {
    let lanes = Vec::from_iter(moves.iter().map(|step| builder.lane(step.rank, step.block)));
    let clocks = Clock::for_all(builder.lanes.len()).into_iter().map(|own| Clocks { reads: own.clone(), writes: own });
    let (waits, signals, clocks) = (vec![vec![]; moves.len()], vec![vec![]; moves.len()], clocks.collect());
    let mut weaver = Weaver { builder, lanes, stamps: vec![], waits, signals, clocks, chunks: BTreeMap::new() };
    moves.iter().enumerate().for_each(|(index, step)| weaver.order(index, step));
    weaver.keep_tiles_apart();

    let Weaver { mut builder, lanes, waits, signals, .. } = weaver;
    for (index, Placed { sources, targets, completes, .. }) in moves.into_iter().enumerate() {
        waits[index].iter().for_each(|&channel| builder.push(lanes[index], Step::Wait(channel)));
        builder.push(lanes[index], Step::Move { sources, targets, completes });
        signals[index].iter().for_each(|&channel| builder.push(lanes[index], Step::Signal(channel)));
    }
    builder.finish()
}

impl Weaver {
    fn moment(&self, index: usize) -> Moment {
        self.stamps[index].reads.moment()
    }

    fn connect(&mut self, from: usize, to: usize, credits: usize, is_implied: bool) {
        let channel = self.builder.new_channel(self.lanes[from], self.lanes[to], credits);
        if is_implied {
            self.builder.imply(channel);
        }
        self.signals[from].push(channel);
        self.waits[to].push(channel);
    }

    fn order(&mut self, index: usize, step: &Placed) {
        let (lane, mut hazards) = (self.lanes[index], vec![]);
        for &chunk in &step.sources {
            let hazard = if self.builder.packets.contains_key(&chunk) { Hazard::Packed } else { Hazard::Written };
            let history = self.chunks.entry(self.builder.aliased(chunk)).or_default();
            hazards.extend(history.write.map(|writer| (hazard, Reverse(writer))));
            history.reads.push(index);
        }
        // If the two are one memory, that copy changes nothing.
        for &chunk in step.targets.iter().filter(|&&chunk| step.sources[..] != [self.builder.aliased(chunk)]) {
            let history = self.chunks.entry(self.builder.aliased(chunk)).or_default();
            hazards.extend(history.write.replace(index).map(|writer| (Hazard::Written, Reverse(writer))));
            hazards.extend(
                history.reads.drain(..).filter(|&reader| reader != index).map(|it| (Hazard::Read, Reverse(it))),
            );
            history.first_write.get_or_insert(index);
        }
        // The latest first, since it may vouch for the earlier ones.
        hazards.sort_unstable_by_key(|&(hazard, earlier)| (hazard != Hazard::Packed, earlier, hazard));
        for (hazard, Reverse(earlier)) in hazards {
            let (moment, Clocks { reads, writes }) = (self.moment(earlier), &mut self.clocks[lane]);
            if writes.follows(moment) || (hazard != Hazard::Written && reads.follows(moment)) {
                continue;
            }
            reads.join(&self.stamps[earlier].reads);
            if hazard != Hazard::Packed {
                writes.join(&self.stamps[earlier].writes);
            }
            self.connect(earlier, index, 0, hazard == Hazard::Packed);
        }
        self.stamps.push(self.clocks[lane].clone());
        self.clocks[lane].reads.tick();
        self.clocks[lane].writes.tick();
    }

    /// Whether a clock has heard from a lane that had seen the move done by the end of the tile before.
    fn vouches(&self, clock: &Clock, earlier: usize) -> bool {
        let has_seen =
            |(lane, end): (usize, &Clocks)| clock.time_of(lane) > 0 && end.reads.follows(self.moment(earlier));
        self.clocks.iter().enumerate().any(has_seen)
    }

    /// A tile's first write to scratch waits for the last reads of the tile before. Real packets alternate between two
    /// slots, so for them it is enough that those reads are done a whole tile later.
    fn keep_tiles_apart(&mut self) {
        let mut joined = FxHashSet::default();
        for (chunk, History { first_write, reads, .. }) in std::mem::take(&mut self.chunks) {
            let Some(writer) = first_write.filter(|_| chunk.buffer == Buffer::Scratch) else { continue };
            let mut lanes_seen = FxHashSet::default();
            for reader in reads.into_iter().rev() {
                if !lanes_seen.insert(self.lanes[reader]) || self.vouches(&self.stamps[writer].reads, reader) {
                    continue;
                }
                let end = &self.clocks[self.lanes[writer]].reads;
                let is_implied = self.builder.packets.contains_key(&chunk) && self.vouches(end, reader);
                if joined.insert((reader, writer, is_implied)) {
                    self.connect(reader, writer, 1, is_implied);
                }
            }
        }
    }
}

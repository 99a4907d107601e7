//! Turns transfers into the moves of one batch.

use super::{MOVES_A_STAGE, Move, OPERANDS_A_STAGE, Operand, Operands, Protocol, STAGES, Slot, Terms};
use crate::Collective;
use crate::job::{Job, Memory, Place, Transfer};
use smallvec::smallvec;
use std::ops::Range;

/// Slices start this far apart at least, so that they are as well aligned as their tensor.
const SLICE_ALIGNMENT: usize = 512;
/// From this size on, the root of a broadcast sends each byte once, and the other ranks pass their slices on.
const RELAYED_FROM: usize = 256 << 10;

/// What one rank has in one stage.
#[derive(Clone, Copy, Default)]
struct Load {
    moves: usize,
    operands: usize,
    /// By [`Memory`].
    slots: [usize; 2],
}

pub struct Router<'a> {
    job: &'a Job,
    terms: &'a Terms<'a>,
    moves: Vec<Move>,
    loads: Vec<[Load; STAGES]>,
    /// By receiver and sender.
    eager_slots: Vec<usize>,
}

impl<'a> Router<'a> {
    pub fn new(job: &'a Job, terms: &'a Terms<'a>) -> Self {
        Self {
            job,
            terms,
            moves: vec![],
            loads: vec![Default::default(); job.ranks],
            eager_slots: vec![0; job.ranks * job.ranks],
        }
    }

    /// Returns false if the batch has no room for the transfer. Nothing may be added after that.
    pub fn add(&mut self, transfer: Transfer) -> bool {
        let (before, shape) = (self.moves.len(), self.job.shape);
        self.route(&transfer.places[..shape.sources], &transfer.places[shape.target_columns()], transfer.bytes);
        // Fewer slots can be larger, so a batch has no more than one transfer may need.
        let most_slots = self.job.ranks - usize::from(self.terms.protocol != Protocol::Multicast);
        let fits = self.loads.iter().flatten().all(|load| {
            load.moves <= MOVES_A_STAGE
                && load.operands <= OPERANDS_A_STAGE
                && load.slots.iter().all(|&slots| slots <= most_slots)
        });
        if !fits {
            self.moves.truncate(before);
        }
        fits
    }

    pub fn finish(self) -> Vec<Move> {
        self.moves
    }

    fn route(&mut self, sources: &[Place], targets: &[Place], bytes: usize) {
        match (self.terms.protocol, sources, self.job.collective) {
            (Protocol::Eager, ..) => self.send_to_each(sources, targets, bytes),
            (Protocol::Multicast, &[one], _) => self.multicast(one.rank, sources, targets, 0..bytes),
            (Protocol::Multicast, _, Collective::AllReduce) => slices(bytes, 0..self.job.ranks)
                .for_each(|(worker, range)| self.multicast(worker, sources, targets, range)),
            (Protocol::Multicast, ..) => self.multicast(targets[0].rank, sources, targets, 0..bytes),
            (_, &[source], Collective::Broadcast { .. }) if self.relays(source.rank, bytes) => {
                self.relay(source, targets, bytes)
            }
            (_, &[source], _) => self.spread(source.rank, 0, smallvec![Operand::Tensor(source)], targets, 0..bytes),
            (_, _, Collective::ReduceScatter) => self.fold(targets[0].rank, sources, targets, 0..bytes),
            _ => {
                slices(bytes, 0..self.job.ranks).for_each(|(worker, range)| self.fold(worker, sources, targets, range))
            }
        }
    }

    /// A slot on the host serves all its readers, so only mapped links gain by a relay.
    fn relays(&self, root: usize, bytes: usize) -> bool {
        let are_all_mapped = (0..self.job.ranks).all(|rank| (self.terms.are_mapped)(root, rank));
        are_all_mapped && self.job.ranks > 2 && bytes >= RELAYED_FROM
    }

    fn send_to_each(&mut self, sources: &[Place], targets: &[Place], bytes: usize) {
        let mut arrivals = vec![Operands::new(); targets.len()];
        for &source in sources {
            let slots: Operands = targets.iter().map(|target| self.eager_slot(source.rank, target.rank)).collect();
            arrivals.iter_mut().zip(&slots).for_each(|(arrived, &slot)| arrived.push(slot));
            self.push(source.rank, 0, bytes, smallvec![Operand::Tensor(source)], slots);
        }
        for (&target, arrived) in targets.iter().zip(arrivals) {
            self.push(target.rank, 1, bytes, arrived, smallvec![Operand::Tensor(target)]);
        }
    }

    fn relay(&mut self, source: Place, targets: &[Place], bytes: usize) {
        let (own, others): (Vec<Place>, Vec<Place>) = targets.iter().partition(|target| target.rank == source.rank);
        for (worker, range) in slices(bytes, others.iter().map(|target| target.rank)) {
            let (slot, tensor) = (self.slot_between(source.rank, worker, 0), |place: &Place| tensor_at(*place, &range));
            let first_targets = own.iter().map(tensor).chain([slot]).collect();
            self.push(source.rank, 0, range.len(), smallvec![tensor(&source)], first_targets);
            self.spread(worker, 1, smallvec![slot], &others, range);
        }
    }

    /// Has `worker` take that range across the switch. Tensors cannot be bound to it, so they are copied in and out.
    fn multicast(&mut self, worker: usize, sources: &[Place], targets: &[Place], range: Range<usize>) {
        // The slots have the same index at every rank, so the first rank's count serves all.
        let index = take_next(&mut self.loads[0][0].slots[Memory::Gpu as usize]);
        let input = |holder| Slot { holder, memory: Memory::Gpu, sender: holder, stage: 0, index };
        let result = |holder| Slot { sender: worker, stage: 1, ..input(holder) };
        let (bytes, collective) = (range.len(), self.job.collective);
        for &source in sources {
            let slot = Operand::Slot(input(source.rank));
            self.push(source.rank, 0, bytes, smallvec![tensor_at(source, &range)], smallvec![slot]);
        }
        let read = if collective.folds() { Operand::Multicast } else { Operand::Slot };
        let written = if collective.spreads() { Operand::Multicast } else { Operand::Slot };
        self.push(worker, 1, bytes, smallvec![read(input(worker))], smallvec![written(result(worker))]);
        for &target in targets {
            let slot = Operand::Slot(result(target.rank));
            self.push(target.rank, 2, bytes, smallvec![slot], smallvec![tensor_at(target, &range)]);
        }
    }

    /// Has `worker` fold that range of the sources.
    fn fold(&mut self, worker: usize, sources: &[Place], targets: &[Place], range: Range<usize>) {
        let mut gathered = Operands::new();
        for &source in sources {
            let mut operand = tensor_at(source, &range);
            if source.rank != worker {
                let slot = self.slot_between(source.rank, worker, 0);
                self.push(source.rank, 0, range.len(), smallvec![operand], smallvec![slot]);
                operand = slot;
            }
            gathered.push(operand);
        }
        self.spread(worker, 1, gathered, targets, range);
    }

    /// Has `worker` write what it makes of `sources` to that range of every target. Other ranks copy it from slots.
    fn spread(&mut self, worker: usize, stage: usize, sources: Operands, targets: &[Place], range: Range<usize>) {
        let (mut written, mut on_host) = (Operands::new(), None);
        // Each rank starts with its next neighbour, so that not all write to one GPU at once.
        let (earlier, later) = targets.split_at(targets.partition_point(|target| target.rank <= worker));
        for &target in later.iter().chain(earlier) {
            let tensor = tensor_at(target, &range);
            if target.rank == worker {
                written.push(tensor);
                continue;
            }
            let is_mapped = (self.terms.are_mapped)(worker, target.rank);
            let slot = match on_host {
                Some(shared) if !is_mapped => shared,
                _ => {
                    let slot = self.slot_between(worker, target.rank, stage);
                    written.push(slot);
                    slot
                }
            };
            if !is_mapped {
                on_host = Some(slot);
            }
            self.push(target.rank, stage + 1, range.len(), smallvec![slot], smallvec![tensor]);
        }
        self.push(worker, stage, range.len(), sources, written);
    }

    /// A slot on a GPU is the receiver's, so that peers only write across a link. One on the host is the sender's.
    fn slot_between(&mut self, sender: usize, receiver: usize, stage: usize) -> Operand {
        let is_mapped = (self.terms.are_mapped)(sender, receiver);
        let (holder, memory) = if is_mapped { (receiver, Memory::Gpu) } else { (sender, Memory::Host) };
        let index = take_next(&mut self.loads[holder][stage].slots[memory as usize]);
        Operand::Slot(Slot { holder, memory, sender, stage, index })
    }

    /// It is always the receiver's, who clears it.
    fn eager_slot(&mut self, sender: usize, receiver: usize) -> Operand {
        let memory =
            if sender == receiver || (self.terms.are_mapped)(sender, receiver) { Memory::Gpu } else { Memory::Host };
        let index = take_next(&mut self.eager_slots[receiver * self.job.ranks + sender]);
        Operand::Slot(Slot { holder: receiver, memory, sender, stage: 0, index })
    }

    fn push(&mut self, rank: usize, stage: usize, bytes: usize, sources: Operands, targets: Operands) {
        let load = &mut self.loads[rank][stage];
        load.moves += 1;
        load.operands += sources.len() + targets.len();
        self.moves.push(Move { rank, stage, bytes, sources, targets });
    }
}

fn take_next(count: &mut usize) -> usize {
    std::mem::replace(count, *count + 1)
}

fn tensor_at(place: Place, range: &Range<usize>) -> Operand {
    Operand::Tensor(place.plus(range.start))
}

/// The range of each worker that gets any of the bytes.
fn slices(bytes: usize, workers: impl ExactSizeIterator<Item = usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let slice = bytes.div_ceil(workers.len()).next_multiple_of(SLICE_ALIGNMENT);
    workers.zip((0..bytes).step_by(slice)).map(move |(worker, start)| (worker, start..bytes.min(start + slice)))
}

//! A plan as the plan kernel reads it: for each unit, its lanes' instructions, its flags and its epochs.

use super::abi::{IN_PACKETS, Instruction, NO_PART, Operand, PLACES, Program};
use super::packets::Packets;
use super::peers::Peers;
use super::units::Units;
use crate::memory::{Allocation, Kind, Pool};
use bytemuck::{Zeroable, bytes_of, cast_slice};
use ignis_error::Result;
use ignis_plan::{Chunk, Plan, Step};
use ignis_sys::Caller;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// No GPU has use for more blocks than this on a multiprocessor.
const MOST_BLOCKS_EACH: usize = 8;

pub struct Programs {
    /// For each unit of this process. It starts with the unit's [`Program`].
    pub memory: Vec<Arc<Allocation>>,
    /// The lanes of each unit. One without any gets an empty lane, since it must still join the barriers.
    pub lanes: Vec<usize>,
    pub scratch_chunks: Vec<usize>,
    /// The instances that there are flags for.
    pub most_instances: usize,
    /// The data that a packet slot holds.
    pub packet_bytes: usize,
    pub stands_alone: bool,
}

impl Programs {
    pub fn upload(plan: &Plan, units: &Units, peers: &mut dyn Peers, caller: &mut dyn Caller) -> Result<Self> {
        let count = units.all.len();
        let ((scratch_starts, scratch_chunks), packets) =
            (plan.pack_scratch(units.count, |rank| units.of_rank[rank]), Packets::new(plan, &units.of_rank));
        let map = Map { plan, unit_of: &units.of_rank, scratch_starts: &scratch_starts, packets: &packets };
        let mut codes: Vec<Code> = (0..count).map(|unit| Code::compile(&map, units.first + unit)).collect();
        let lanes: Vec<usize> = codes.iter().map(|code| code.starts.len() - 1).collect();
        let fitting = |unit: usize| units.all[unit].context.gpu.multiprocessors * MOST_BLOCKS_EACH / lanes[unit];
        let most_instances = peers.least((0..count).map(fitting).min().unwrap_or(usize::MAX), caller)?;
        let most_instances = most_instances.min(packets.most_instances()).max(1);

        // The header, the packets and the flags come first, so their offsets are the same on every unit.
        let packet_bytes = 2 * most_instances * packets.stride();
        let flag_bytes = packet_bytes + 8 * most_instances * plan.channels.len();
        let layouts: Vec<[usize; 5]> = codes
            .iter()
            .zip(&lanes)
            .map(|(code, lanes)| code.layout(FLAGS + flag_bytes, 8 * most_instances * lanes))
            .collect();
        let allocate = |unit: usize| Pool::of(Kind::for_flags(units.all[unit].context))?.allocate(layouts[unit][4]);
        let memory: Vec<_> = caller.once(|| (0..count).map(allocate).collect())?;
        let addresses = peers.addresses(&Vec::from_iter(memory.iter().cloned().map(Some)), caller)?;

        for (unit, code) in codes.iter_mut().enumerate() {
            for &(operand, holder) in &code.shared {
                let operand = &mut code.operands[operand];
                operand.at += addresses[holder] + if operand.per_tile > 0 { packet_bytes as u64 } else { 0 };
            }
            let [epochs, operands, instructions, starts, end] = layouts[unit];
            let at = |offset: usize| memory[unit].address() + offset as u64;
            let program = Program {
                starts: at(starts),
                instructions: at(instructions),
                operands: at(operands),
                epochs: at(epochs),
                packet_stride: packets.stride() as u64,
                lanes: lanes[unit] as u32,
                channels: plan.channels.len() as u32,
                parts: plan.parts() as u32,
                padding: 0,
            };
            let mut image = vec![0u8; end];
            let parts = [
                (0, bytes_of(&program)),
                (operands, cast_slice(&code.operands)),
                (instructions, cast_slice(&code.instructions)),
                (starts, cast_slice(&code.starts)),
            ];
            parts.iter().for_each(|(offset, bytes)| image[*offset..][..bytes.len()].copy_from_slice(bytes));
            caller.once(|| memory[unit].upload(units.all[unit].context, &image))?;
        }
        let stands_alone = Packets::stand_alone(plan, &units.of_rank, units.count == count);
        Ok(Self { memory, lanes, scratch_chunks, most_instances, packet_bytes: packets.bytes, stands_alone })
    }
}

/// Where the packets and then the flags start: off the header's cache line.
const FLAGS: usize = 128;
/// In one instruction.
const MOST_FLAGS: u16 = 1024;

/// Where a plan's chunks are.
struct Map<'a> {
    plan: &'a Plan,
    unit_of: &'a [usize],
    scratch_starts: &'a [usize],
    packets: &'a Packets,
}

#[derive(Default)]
struct Code {
    starts: Vec<u32>,
    instructions: Vec<Instruction>,
    operands: Vec<Operand>,
    /// The operands that are flags or packets, and the unit whose memory each is in: always the one that polls it.
    shared: Vec<(usize, usize)>,
}

impl Code {
    fn compile(map: &Map, unit: usize) -> Self {
        let (&Map { plan, unit_of, .. }, mut code) = (map, Self { starts: vec![0], ..Self::default() });
        let is_needed =
            |step: &&Step| !matches!(**step, Step::Signal(it) | Step::Wait(it) if plan.channels[it].is_implied);
        for lane in plan.lanes.iter().filter(|lane| unit_of[lane.rank] == unit) {
            let (first, [mut per_tile, mut so_far]) =
                (code.instructions.len(), [(); 2].map(|()| FxHashMap::<_, i32>::default()));
            lane.steps.iter().for_each(|step| *per_tile.entry(step).or_default() += 1);
            for step in lane.steps.iter().filter(is_needed) {
                let operands = code.operands.len();
                let instruction = code.instruction_for(step, first);
                match *step {
                    Step::Move { ref sources, ref targets, completes } => {
                        (instruction.sources, instruction.targets) = (sources.len() as u16, targets.len() as u16);
                        instruction.completes = completes.into();
                        // The verifier has seen to it that a move's tensor chunks all stand for one piece.
                        let piece_of =
                            |chunk: &Chunk| plan.piece_of(*chunk).or_else(|| plan.packets.get(chunk).copied());
                        if let Some(piece) = sources.iter().chain(targets).find_map(piece_of) {
                            (instruction.part, instruction.chunk) = (piece.part as u32, piece.index as u32);
                        }
                        for &chunk in sources.iter().chain(targets) {
                            let holder = plan.packets.contains_key(&chunk).then_some(unit_of[chunk.rank]);
                            code.shared.extend(holder.map(|holder| (code.operands.len(), holder)));
                            code.operands.push(map.place(chunk));
                        }
                    }
                    Step::Signal(channel) | Step::Wait(channel) => {
                        let (ends, waits) = (plan.channels[channel], matches!(step, Step::Wait(_)));
                        *(if waits { &mut instruction.waits } else { &mut instruction.signals }) += 1;
                        let uses = so_far.entry(step).and_modify(|uses| *uses += 1).or_insert(1);
                        code.shared.push((operands, unit_of[plan.lanes[ends.to].rank]));
                        code.operands.push(Operand {
                            at: (FLAGS + 8 * channel) as u64,
                            index: *uses - if waits { ends.credits as i32 } else { 0 },
                            per_tile: per_tile[step] as u16,
                            peer: unit_of[plan.lanes[ends.from].rank] as u16,
                        });
                    }
                    Step::Send { .. } | Step::Recv { .. } => unreachable!("a lowered plan is stepped from the host"),
                }
            }
            code.starts.push(code.instructions.len() as u32);
        }
        if code.starts.len() == 1 {
            code.starts.push(0);
        }
        code
    }

    /// The lane's last instruction if the step can join it, or else a new one. Different threads send an
    /// instruction's signals, so two on one channel must not share one.
    fn instruction_for(&mut self, step: &Step, lane_start: usize) -> &mut Instruction {
        let joins = self.instructions[lane_start..].last().is_some_and(|last| match *step {
            _ if last.waits.max(last.signals) >= MOST_FLAGS => false,
            Step::Signal(channel) => {
                self.operands.iter().rev().take(last.signals.into()).all(|flag| flag.at != (FLAGS + 8 * channel) as u64)
            }
            _ => last.sources == 0 && last.signals == 0,
        });
        if !joins {
            self.instructions.push(Instruction {
                first_operand: self.operands.len() as u32,
                part: NO_PART,
                ..Instruction::zeroed()
            });
        }
        let last = self.instructions.len() - 1;
        &mut self.instructions[last]
    }

    /// The offsets of the epochs, operands, instructions and starts, and the end.
    fn layout(&self, start: usize, epoch_bytes: usize) -> [usize; 5] {
        let mut offset = start;
        [
            0,
            epoch_bytes,
            size_of_val(&self.operands[..]),
            size_of_val(&self.instructions[..]),
            size_of_val(&self.starts[..]),
        ]
        .map(|bytes| {
            offset = (offset + bytes).next_multiple_of(128);
            offset
        })
    }
}

impl Map<'_> {
    fn place(&self, chunk: Chunk) -> Operand {
        let (at, index, sender) = match (self.plan.piece_of(chunk), self.packets.slots.get(&chunk)) {
            (Some(_), _) => (PLACES + self.plan.column_of(chunk), -1, 0),
            (_, Some(slot)) => (FLAGS + slot.offset, IN_PACKETS, slot.sender),
            _ => (self.unit_of[chunk.rank], (self.scratch_starts[chunk.rank] + chunk.index) as i32, 0),
        };
        Operand { at: at as u64, index, per_tile: 0, peer: sender as u16 }
    }
}

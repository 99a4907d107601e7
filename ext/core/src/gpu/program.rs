//! A plan as the plan kernel reads it: for each node, its lanes' instructions, its flags and its epochs.

use super::abi::{Instruction, NO_PART, Operand, PLACES, Program};
use super::nodes::Nodes;
use super::peers::Peers;
use crate::memory::{Allocation, Kind, Pool};
use crate::plan::{Chunk, Plan, Step};
use crate::{Caller, Result};
use bytemuck::{Zeroable, bytes_of, cast_slice};
use std::sync::Arc;

/// No GPU has use for more blocks than this on a multiprocessor.
const MOST_BLOCKS_EACH: usize = 8;

pub struct Programs {
    /// For each node of this process. It starts with the node's [`Program`].
    pub memory: Vec<Arc<Allocation>>,
    /// A node without lanes gets an empty one, since it must still meet the others.
    pub lanes: Vec<usize>,
    pub scratch_chunks: Vec<usize>,
    /// The instances that there are flags for.
    pub most_instances: usize,
}

impl Programs {
    pub fn upload(plan: &Plan, nodes: &Nodes, peers: &mut dyn Peers, caller: &mut dyn Caller) -> Result<Self> {
        let count = nodes.all.len();
        let (scratch_starts, scratch_chunks) = plan.pack_scratch(nodes.count, |rank| nodes.of_rank[rank]);
        let mut codes: Vec<Code> =
            (0..count).map(|node| Code::compile(plan, nodes.first + node, &nodes.of_rank, &scratch_starts)).collect();
        let lanes: Vec<usize> = codes.iter().map(|code| code.starts.len() - 1).collect();
        let fitting = |node: usize| nodes.all[node].context.gpu.multiprocessors * MOST_BLOCKS_EACH / lanes[node];
        let most_instances = peers.least((0..count).map(fitting).min().unwrap_or(usize::MAX), caller)?.max(1);

        // The header and the flags come first, so a flag's offset is the same on every node.
        let flag_bytes = 8 * most_instances * plan.channels.len();
        let layouts: Vec<[usize; 5]> = codes
            .iter()
            .zip(&lanes)
            .map(|(code, lanes)| code.layout(FLAGS + flag_bytes, 8 * most_instances * lanes))
            .collect();
        let allocate = |node: usize| Pool::of(Kind::Gpu(nodes.all[node].context.device))?.allocate(layouts[node][4]);
        let memory: Vec<_> = caller.once(|| (0..count).map(allocate).collect())?;
        let addresses = peers.addresses(&Vec::from_iter(memory.iter().cloned().map(Some)), caller)?;

        for (node, code) in codes.iter_mut().enumerate() {
            for &(operand, holder) in &code.flags {
                code.operands[operand].at += addresses[holder];
            }
            let [epochs, operands, instructions, starts, end] = layouts[node];
            let at = |offset: usize| memory[node].address() + offset as u64;
            let program = Program {
                starts: at(starts),
                instructions: at(instructions),
                operands: at(operands),
                epochs: at(epochs),
                lanes: lanes[node] as u32,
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
            caller.once(|| nodes.all[node].context.upload(&memory[node], &image))?;
        }
        Ok(Self { memory, lanes, scratch_chunks, most_instances })
    }
}

/// Where the flags start: off the header's cache line.
const FLAGS: usize = 128;

#[derive(Default)]
struct Code {
    starts: Vec<u32>,
    instructions: Vec<Instruction>,
    operands: Vec<Operand>,
    /// The operands that are flags, and the node whose memory each is in: always the one that polls it.
    flags: Vec<(usize, usize)>,
}

impl Code {
    fn compile(plan: &Plan, node: usize, node_of: &[usize], scratch_starts: &[usize]) -> Self {
        let mut code = Self { starts: vec![0], ..Self::default() };
        for lane in plan.lanes.iter().filter(|lane| node_of[lane.rank] == node) {
            let first = code.instructions.len();
            for (index, step) in lane.steps.iter().enumerate() {
                let operands = code.operands.len();
                let instruction = code.instruction_for(step, first);
                match *step {
                    Step::Move { ref sources, ref targets, completes } => {
                        (instruction.sources, instruction.targets) = (sources.len() as u16, targets.len() as u16);
                        instruction.completes = completes.into();
                        // The verifier has seen to it that a move's tensor chunks all stand for one piece.
                        if let Some(piece) = sources.iter().chain(targets).find_map(|&chunk| plan.piece_of(chunk)) {
                            (instruction.part, instruction.chunk) = (piece.part as u32, piece.index as u32);
                        }
                        code.operands.extend(
                            sources.iter().chain(targets).map(|&chunk| place(plan, chunk, node_of, scratch_starts)),
                        );
                    }
                    Step::Signal(channel) | Step::Wait(channel) => {
                        let (ends, waits) = (plan.channels[channel], matches!(step, Step::Wait(_)));
                        *(if waits { &mut instruction.waits } else { &mut instruction.signals }) += 1;
                        let uses = |steps: &[Step]| steps.iter().filter(|other| *other == step).count();
                        code.flags.push((operands, node_of[plan.lanes[ends.to].rank]));
                        code.operands.push(Operand {
                            at: (FLAGS + 8 * channel) as u64,
                            index: uses(&lane.steps[..=index]) as i32 - if waits { ends.credits as i32 } else { 0 },
                            per_tile: uses(&lane.steps) as u16,
                            peer: node_of[plan.lanes[ends.from].rank] as u16,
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

fn place(plan: &Plan, chunk: Chunk, node_of: &[usize], scratch_starts: &[usize]) -> Operand {
    let (at, index) = match plan.piece_of(chunk) {
        Some(_) => (PLACES + plan.column_of(chunk), -1),
        None => (node_of[chunk.rank], (scratch_starts[chunk.rank] + chunk.index) as i32),
    };
    Operand { at: at as u64, index, ..Operand::zeroed() }
}

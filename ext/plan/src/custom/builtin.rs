//! A built-in plan as an author would have written it.

use super::script::{Block, Header, Move, Op, Operand, Script, Sites};
use crate::{Algorithm, Collective, Step};
use std::collections::BTreeSet;

/// Executors keep calls apart for a built-in plan. In a script, each lane does so with the ranks that it touches.
pub fn script(collective: Collective, algorithm: Algorithm, ranks: usize) -> Script {
    let plan = algorithm.plan(collective, &Vec::from_iter(0..ranks));
    let (mut blocks, mut block_of) = (Vec::from_iter((0..ranks).map(|rank| (rank, 0, vec![]))), vec![]);
    let mut lanes_seen = vec![0; ranks];
    for lane in &plan.lanes {
        block_of.push(if lanes_seen[lane.rank] == 0 { lane.rank } else { blocks.len() });
        blocks.extend((lanes_seen[lane.rank] > 0).then(|| (lane.rank, lanes_seen[lane.rank], vec![])));
        lanes_seen[lane.rank] += 1;
    }

    // What a block does before and after its lane's steps: each time signals, and then waits.
    let mut greetings = vec![[const { vec![] }; 4]; blocks.len()];
    for (number, (lane, &block)) in plan.lanes.iter().zip(&block_of).enumerate() {
        let mut touched = BTreeSet::new();
        let peer = |lane: usize| plan.lanes[lane].rank as u32;
        for step in &lane.steps {
            blocks[block].2.push(match *step {
                Step::Move { ref sources, ref targets, .. } => {
                    touched.extend(sources.iter().chain(targets).map(|chunk| chunk.rank));
                    let [from, to] = [sources, targets].map(|chunks| chunks.iter().copied().map(Operand::of).collect());
                    Op::Move(Move { from, to, count: 1, ..Move::default() })
                }
                Step::Signal(index) if plan.channels[index].credits == 0 => {
                    Op::Signal { peer: peer(plan.channels[index].to), channel: index as u32 }
                }
                Step::Wait(index) if plan.channels[index].credits == 0 => {
                    Op::Wait { peer: peer(plan.channels[index].from), channel: index as u32 }
                }
                _ => continue,
            });
        }
        let (me, ready) = (lane.rank as u32, (plan.channels.len() + 2 * number) as u32);
        for other in touched.into_iter().filter(|&other| other != lane.rank) {
            greetings[other][0].push(Op::Signal { peer: me, channel: ready });
            greetings[block][1].push(Op::Wait { peer: other as u32, channel: ready });
            greetings[block][2].push(Op::Signal { peer: other as u32, channel: ready + 1 });
            greetings[other][3].push(Op::Wait { peer: me, channel: ready + 1 });
        }
    }

    let blocks = blocks.into_iter().zip(greetings).map(|((rank, tb, own), [ready, await_ready, done, await_done])| {
        let steps = [ready, await_ready, own, done, await_done].concat().into_iter().map(|op| (op, 0)).collect();
        Block { rank: rank as u32, tb, steps }
    });
    let header = Header {
        scratch: plan.scratch.iter().map(|&chunks| chunks as u32).collect(),
        ..Header::new(collective, ranks, plan.chunks * collective.input_parts(ranks))
    };
    let name = algorithm.for_collective(collective).name().to_string();
    Script { origin: name.clone(), name: Some(name), header, blocks: blocks.collect(), sites: Sites::Unknown }
}

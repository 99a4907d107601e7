//! What can be checked without running a plan: every index is in range, and every signal has its wait.

use super::describe;
use crate::{Chunk, MAX_RANKS, Plan, Position, Step};
use ignis_error::{Result, bail};

pub fn check(plan: &Plan, mapped: &dyn Fn(usize, usize) -> bool) -> Result<()> {
    let root = plan.collective.root().unwrap_or(0);
    let ranks_fit =
        root < plan.ranks && plan.scratch.len() == plan.ranks && plan.lanes.iter().all(|lane| lane.rank < plan.ranks);
    if !ranks_fit || plan.chunks == 0 {
        bail!(Plan, "The plan's root, lanes or scratch do not fit its {} ranks and {} chunks", plan.ranks, plan.chunks);
    }

    let mut channels: Vec<_> = plan.channels.iter().map(|channel| Pairing::new(channel.from, channel.to)).collect();
    let mut links: Vec<_> = plan.links.iter().map(|link| Pairing::new(link.from, link.to)).collect();
    for (lane, steps) in plan.lanes.iter().enumerate() {
        for (step, what) in steps.steps.iter().enumerate() {
            let name = || describe(plan, Position { lane, step, tile: 0 });
            let reach = |chunk: &Chunk| {
                if chunk.rank >= plan.ranks || chunk.index >= plan.chunks_in(chunk.rank, chunk.buffer) {
                    bail!(Plan, "{} uses {chunk}, which is out of range", name());
                }
                if !mapped(steps.rank, chunk.rank) {
                    bail!(Plan, "{} uses {chunk}, which that rank cannot address", name());
                }
                Ok(())
            };
            // A network adapter keeps the pages that it was given, and only their own process knows when they change.
            let transfer = |link: usize, chunk: &Chunk| {
                let is_between_nodes = plan.links.get(link).is_some_and(|link| link.piece.is_some());
                if is_between_nodes && chunk.rank != steps.rank {
                    bail!(Plan, "{} gives the network {chunk}, which is another rank's", name());
                }
                reach(chunk)
            };
            let count = |pairings: &mut [Pairing], index: usize, end: usize| match pairings.get_mut(index) {
                Some(pairing) if pairing.lanes[end] == lane => {
                    pairing.uses[end] += 1;
                    Ok(())
                }
                _ => Err(ignis_error::Error::Plan(format!("{} uses a channel or link that is not its lane's", name()))),
            };
            match what {
                Step::Move { sources, targets, .. } => {
                    if ![sources, targets].iter().all(|chunks| (1..=MAX_RANKS).contains(&chunks.len())) {
                        bail!(Plan, "{} needs 1 to {MAX_RANKS} sources and as many targets", name());
                    }
                    // Executors have a bit for each of the first.
                    if sources.iter().skip(u64::BITS as usize).any(|chunk| plan.wide.contains(chunk)) {
                        bail!(Plan, "{} has a partial result in float32 after its first 64 sources", name());
                    }
                    sources.iter().chain(targets).try_for_each(reach)?;
                }
                Step::Signal(channel) => count(&mut channels, *channel, 0)?,
                Step::Wait(channel) => count(&mut channels, *channel, 1)?,
                Step::Send { link, chunk } => transfer(*link, chunk).and_then(|()| count(&mut links, *link, 0))?,
                Step::Recv { link, chunk } => transfer(*link, chunk).and_then(|()| count(&mut links, *link, 1))?,
            }
        }
    }

    for pairing in channels.iter().chain(&links) {
        let Pairing { lanes: [from, to], uses: [sent, taken] } = pairing;
        if sent != taken || *from.max(to) >= plan.lanes.len() {
            bail!(
                Plan,
                "Lane {from} signals or sends to lane {to} {sent} times a tile, which waits or receives {taken} times"
            );
        }
    }
    // More would let a lane run two tiles ahead, which a run of two tiles cannot vouch for.
    if let Some(index) = (0..channels.len()).find(|&index| plan.channels[index].credits > channels[index].uses[0]) {
        bail!(Plan, "Channel {index} has more credits than it has signals in a tile");
    }
    Ok(())
}

/// The two ends of a channel or link, and how often each uses it in a tile.
struct Pairing {
    lanes: [usize; 2],
    uses: [usize; 2],
}

impl Pairing {
    fn new(from: usize, to: usize) -> Self {
        Self { lanes: [from, to], uses: [0, 0] }
    }
}

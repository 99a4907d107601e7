//! All pairs: each piece has one owner, who reads it from every source, folds it in rank order and writes
//! it to every target. Mapped links run this as a hand-tuned loop instead; the plan is for proxied ones.

use crate::{Builder, Collective, Plan};

pub fn plan(collective: Collective, ranks: usize) -> Plan {
    let chunks = if collective.in_place() { ranks } else { 1 };
    let mut builder = Builder::new(collective, ranks, chunks);
    for piece in builder.pieces() {
        let sources = collective.sources(ranks, piece.part);
        let owner = match collective {
            Collective::AllGather | Collective::AllToAll => sources.start,
            Collective::ReduceScatter => piece.part,
            _ => piece.index,
        };
        let inputs = sources.map(|rank| builder.input(rank, piece)).collect();
        let outputs = collective.targets(ranks, piece.part).map(|rank| builder.output(rank, piece)).collect();
        let lane = builder.lane(owner, 0);
        builder.deliver(lane, inputs, outputs);
    }
    builder.finish()
}

//! All pairs: each piece has one owner, who reads it from every source, folds it in rank order and writes
//! it to every target. Mapped links run this as a hand-tuned loop instead; the plan is for proxied ones.

use super::{Edges, Pattern, Trunk};
use crate::{Builder, Collective, Plan};

pub struct Direct;

impl Pattern for Direct {
    fn plan(&self, collective: Collective, order: &[usize]) -> Plan {
        let ranks = order.len();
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

    fn trees(&self, order: &[usize], root: usize) -> Vec<Edges> {
        vec![order.iter().filter(|&&rank| rank != root).map(|&rank| (rank, root)).collect()]
    }

    /// Each home starts with another peer, so that they do not all queue at one.
    fn trunk(&self, nodes: &[usize], _: usize, home: Option<usize>) -> Trunk {
        let home = home.unwrap_or(0);
        let star = (1..nodes.len()).map(|step| ((home + step) % nodes.len(), home)).collect();
        Trunk { fills_links: true, ..Trunk::on_tree(star, home) }
    }
}

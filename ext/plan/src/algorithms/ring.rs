//! The ring. A piece is summed on its way once round to its owner, then carried once round from there.
//! In an all-reduce each rank owns one piece, so every link is busy at every step.

use super::route::{self, Route, Tree};
use super::{Edges, Pattern, Trunk};
use crate::{Builder, Collective, Plan};

pub struct Ring;

impl Pattern for Ring {
    fn plan(&self, collective: Collective, order: &[usize]) -> Plan {
        let ranks = order.len();
        let chunks = if collective == Collective::AllReduce { ranks } else { 1 };
        let builder = Builder::new(collective, ranks, chunks);

        let routes = builder.pieces().map(|piece| {
            let owner = route::fixed_root(collective, piece).unwrap_or(piece.index);
            let [up, down] = edges(order, owner).map(|chain| Tree::new(ranks, chain, owner));
            Route { piece, up, down, lanes: [0, 0] }
        });
        route::follow(builder, routes.collect())
    }

    fn trees(&self, order: &[usize], root: usize) -> Vec<Edges> {
        edges(order, root)[1..].to_vec()
    }

    fn turns(&self, collective: Collective, nodes: usize) -> usize {
        if collective == Collective::AllReduce { nodes } else { 1 }
    }

    fn trunk(&self, nodes: &[usize], turn: usize, home: Option<usize>) -> Trunk {
        let home = home.unwrap_or(turn);
        let [up, down] = edges(nodes, home);
        Trunk { home, up, down, fills_links: true }
    }
}

/// Towards the owner from the one after it, and away from the owner to the one before it.
fn edges(order: &[usize], owner: usize) -> [Edges; 2] {
    let start = order.iter().position(|&rank| rank == owner).unwrap_or(0);
    let after = |steps: usize| order[(start + steps) % order.len()];
    [1, 0].map(|first| (first..first + order.len() - 1).map(|steps| (after(steps), after(steps + 1))).collect())
}

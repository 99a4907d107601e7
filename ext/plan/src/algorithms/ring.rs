//! The ring. A piece is summed on its way once round to its owner, then carried once round from there.
//! In an all-reduce each rank owns one piece, so every link is busy at every step.

use super::route::{self, Route, Tree};
use crate::{Builder, Collective, Plan};

pub fn plan(collective: Collective, order: &[usize]) -> Plan {
    let ranks = order.len();
    let chunks = if collective == Collective::AllReduce { ranks } else { 1 };
    let builder = Builder::new(collective, ranks, chunks);

    let routes = builder.pieces().map(|piece| {
        let owner = route::fixed_root(collective, piece).unwrap_or(piece.index);
        let [up, down] = edges(order, owner).map(|chain| Tree::new(ranks, chain, owner));
        Route { piece, up, down, lanes: [0, 0] }
    });
    route::follow(builder, routes.collect(), &|_, _| true)
}

/// Towards the owner from the one after it, and away from the owner to the one before it.
pub fn edges(order: &[usize], owner: usize) -> [Vec<(usize, usize)>; 2] {
    let start = order.iter().position(|&rank| rank == owner).unwrap_or(0);
    let after = |steps: usize| order[(start + steps) % order.len()];
    [1, 0].map(|first| (first..first + order.len() - 1).map(|steps| (after(steps), after(steps + 1))).collect())
}

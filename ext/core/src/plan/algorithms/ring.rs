//! The ring. A piece is summed on its way once round to its owner, then carried once round from there.
//! In an all-reduce each rank owns one piece, so every link is busy at every step.

use super::route::{self, Route, Tree};
use crate::plan::{Builder, Collective, Plan};

pub fn plan(collective: Collective, order: &[usize]) -> Plan {
    let ranks = order.len();
    let chunks = if collective == Collective::AllReduce { ranks } else { 1 };
    let builder = Builder::new(collective, ranks, chunks);

    let routes = builder.pieces().map(|piece| {
        let owner = route::fixed_root(collective, piece).unwrap_or(piece.index);
        let start = order.iter().position(|&rank| rank == owner).unwrap_or(0);
        let after = |steps: usize| order[(start + steps) % ranks];
        // Towards the owner from the rank after it, and away from the owner to the rank before it.
        let inward = (1..ranks).map(|steps| (after(steps), after(steps + 1)));
        let outward = (1..ranks).map(|steps| (after(steps - 1), after(steps)));
        Route { piece, up: Tree::new(ranks, inward, owner), down: Tree::new(ranks, outward, owner), lanes: [0, 0] }
    });
    route::follow(builder, routes.collect())
}

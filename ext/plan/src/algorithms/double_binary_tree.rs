//! Two binary trees that each carry half of the data. The inner ranks of one are leaves of the other, so
//! every rank sends and receives about as much as any other.

use super::route::{self, Route};
use crate::{Builder, Collective, Plan};
use std::ops::Range;

pub fn plan(collective: Collective, order: &[usize]) -> Plan {
    let builder = Builder::new(collective, order.len(), 2);
    let routes = builder.pieces().map(|piece| {
        let (edges, top) = edges(order, piece.index);
        Route::on_tree(&builder, piece, &edges, top, [2 * piece.index, 2 * piece.index + 1])
    });
    let routes = routes.collect();
    route::follow(builder, routes, &|_, _| true)
}

/// The edges of the first or the second tree, and its top.
pub fn edges(order: &[usize], which: usize) -> (Vec<(usize, usize)>, usize) {
    let mut edges = vec![];
    let top = subtree(0..order.len(), &mut edges).unwrap_or(0);
    // Only odd positions have children, so a shift by one swaps the roles.
    let rank = |position: usize| order[(position + which) % order.len()];
    (edges.into_iter().map(|(child, parent)| (rank(child), rank(parent))).collect(), rank(top))
}

/// Joins `positions` in order under a root whose left side is a full tree, and returns that root.
fn subtree(positions: Range<usize>, edges: &mut Vec<(usize, usize)>) -> Option<usize> {
    let root = positions.start + (1 << positions.len().checked_ilog2()?) - 1;
    for side in [positions.start..root, root + 1..positions.end] {
        if let Some(child) = subtree(side, edges) {
            edges.push((child, root));
        }
    }
    Some(root)
}

//! Two binary trees that each carry half of the data. The inner ranks of one are leaves of the other, so
//! every rank sends and receives about as much as any other.

use super::route::{self, Route};
use super::{Edges, Pattern, Trunk};
use crate::{Builder, Collective, Plan};
use std::ops::Range;

pub struct DoubleBinaryTree;

impl Pattern for DoubleBinaryTree {
    fn plan(&self, collective: Collective, order: &[usize]) -> Plan {
        let builder = Builder::new(collective, order.len(), 2);
        let routes = builder.pieces().map(|piece| {
            let (edges, top) = edges(order, piece.index);
            Route::on_tree(&builder, piece, &edges, top, [2 * piece.index, 2 * piece.index + 1])
        });
        let routes = routes.collect();
        route::follow(builder, routes)
    }

    fn trees(&self, order: &[usize], _: usize) -> Vec<Edges> {
        (0..2).map(|which| edges(order, which).0).collect()
    }

    fn turns(&self, _: Collective, _: usize) -> usize {
        2
    }

    fn trunk(&self, nodes: &[usize], turn: usize, home: Option<usize>) -> Trunk {
        let (edges, top) = edges(nodes, turn);
        Trunk::on_tree(edges, home.unwrap_or(top))
    }
}

/// The edges of the first or the second tree, and its top.
fn edges(order: &[usize], which: usize) -> (Edges, usize) {
    let mut edges = vec![];
    let top = subtree(0..order.len(), &mut edges).unwrap_or(0);
    // Only odd positions have children, so a shift by one swaps the roles.
    let rank = |position: usize| order[(position + which) % order.len()];
    (edges.into_iter().map(|(child, parent)| (rank(child), rank(parent))).collect(), rank(top))
}

/// Joins `positions` in order under a root whose left side is a full tree, and returns that root.
fn subtree(positions: Range<usize>, edges: &mut Edges) -> Option<usize> {
    let root = positions.start + (1 << positions.len().checked_ilog2()?) - 1;
    for side in [positions.start..root, root + 1..positions.end] {
        if let Some(child) = subtree(side, edges) {
            edges.push((child, root));
        }
    }
    Some(root)
}

//! One binary tree. Sums climb it in one lane while finished tiles come down in another.

use super::route::{self, Route};
use super::{Edges, Pattern, Trunk};
use crate::{Builder, Collective, Plan};

pub struct BinaryTree;

impl Pattern for BinaryTree {
    fn plan(&self, collective: Collective, order: &[usize]) -> Plan {
        let (edges, builder) = (edges(order), Builder::new(collective, order.len(), 1));
        let routes = builder.pieces().map(|piece| Route::on_tree(&builder, piece, &edges, order[0], [0, 1])).collect();
        route::follow(builder, routes)
    }

    fn trees(&self, order: &[usize], _: usize) -> Vec<Edges> {
        vec![edges(order)]
    }

    fn trunk(&self, nodes: &[usize], _: usize, home: Option<usize>) -> Trunk {
        Trunk::on_tree(edges(nodes), home.unwrap_or(0))
    }
}

/// The first is at the top.
fn edges(order: &[usize]) -> Edges {
    (1..order.len()).map(|child| (order[child], order[(child - 1) / 2])).collect()
}

//! One binary tree. Sums climb it in one lane while finished tiles come down in another.

use super::route::{self, Route};
use crate::{Builder, Collective, Plan};

pub fn plan(collective: Collective, order: &[usize]) -> Plan {
    let (edges, builder) = (edges(order), Builder::new(collective, order.len(), 1));
    let routes = builder.pieces().map(|piece| Route::on_tree(&builder, piece, &edges, order[0], [0, 1])).collect();
    route::follow(builder, routes, &|_, _| true)
}

/// The first is at the top.
pub fn edges(order: &[usize]) -> Vec<(usize, usize)> {
    (1..order.len()).map(|child| (order[child], order[(child - 1) / 2])).collect()
}

//! The built-in plans.

mod across_nodes;
mod direct;
mod double_binary_tree;
mod ring;
mod route;
mod tree;

use crate::{Collective, Plan, named};

named!(Algorithm { Direct => "direct", Ring => "ring", Tree => "tree", DoubleBinaryTree => "double_binary_tree" });

impl Algorithm {
    /// In an all-to-all each byte has one sender and one receiver, so a relay could only add traffic.
    pub fn for_collective(self, collective: Collective) -> Self {
        if collective == Collective::AllToAll { Self::Direct } else { self }
    }

    /// `order` holds every rank once, with well-connected ranks side by side.
    pub fn plan(self, collective: Collective, order: &[usize]) -> Plan {
        match self.for_collective(collective) {
            Self::Direct => direct::plan(collective, order.len()),
            Self::Ring => ring::plan(collective, order),
            Self::Tree => tree::plan(collective, order),
            Self::DoubleBinaryTree => double_binary_tree::plan(collective, order),
        }
    }

    /// The parent of each rank in each tree that the algorithm broadcasts down. The root is its own.
    pub fn parents(self, ranks: usize, root: usize) -> Vec<Vec<usize>> {
        let order = Vec::from_iter(0..ranks);
        let trees = match self {
            Self::Direct => vec![order.iter().filter(|&&rank| rank != root).map(|&rank| (rank, root)).collect()],
            Self::Ring => ring::edges(&order, root)[1..].to_vec(),
            Self::Tree => vec![tree::edges(&order)],
            Self::DoubleBinaryTree => (0..2).map(|which| double_binary_tree::edges(&order, which).0).collect(),
        };
        trees.into_iter().map(|edges| route::Tree::new(ranks, edges, root).parent).collect()
    }

    /// `nodes` has the ranks of each. A plan that `widens` keeps partial results in float32.
    pub fn plan_across(self, collective: Collective, nodes: &[Vec<usize>], widens: bool) -> Plan {
        across_nodes::plan(self, collective, nodes, widens)
    }
}

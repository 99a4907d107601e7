//! The built-in plans.

mod direct;
mod double_binary_tree;
mod ring;
mod route;
mod tree;
mod two_level;

pub use two_level::TwoLevel;

use crate::{Collective, Plan, named};

named!(Algorithm { Direct => "direct", Ring => "ring", Tree => "tree", DoubleBinaryTree => "double_binary_tree" });

/// Pairs of ranks or nodes, each a child and its parent.
type Edges = Vec<(usize, usize)>;

/// All that an algorithm's file has to say.
trait Pattern {
    /// On one node. `order` holds every rank once, with well-connected ranks side by side.
    fn plan(&self, collective: Collective, order: &[usize]) -> Plan;

    /// The trees that it broadcasts down.
    fn trees(&self, order: &[usize], root: usize) -> Vec<Edges>;

    /// Between that many nodes: how many different ways the pieces of a part take through them.
    fn turns(&self, _: Collective, _nodes: usize) -> usize {
        1
    }

    /// The way of one turn through the `nodes`. `home` is the node that the piece must start or end on, if there is one.
    fn trunk(&self, nodes: &[usize], turn: usize, home: Option<usize>) -> Trunk;
}

/// A piece's way between the node leaders.
struct Trunk {
    /// The node where it is complete.
    home: usize,
    up: Edges,
    down: Edges,
    /// Whether all links are busy at once even if a piece goes up and down in one lane.
    fills_links: bool,
}

impl Trunk {
    /// Up and down one tree.
    fn on_tree(edges: Edges, home: usize) -> Self {
        Self { home, up: edges.clone(), down: edges, fills_links: false }
    }
}

impl Algorithm {
    fn pattern(self) -> &'static dyn Pattern {
        match self {
            Self::Direct => &direct::Direct,
            Self::Ring => &ring::Ring,
            Self::Tree => &tree::BinaryTree,
            Self::DoubleBinaryTree => &double_binary_tree::DoubleBinaryTree,
        }
    }

    /// In an all-to-all each byte has one sender and one receiver, so a relay could only add traffic.
    pub fn for_collective(self, collective: Collective) -> Self {
        if collective == Collective::AllToAll { Self::Direct } else { self }
    }

    /// In one level, on one node. `order` holds every rank once, with well-connected ranks side by side.
    pub fn plan(self, collective: Collective, order: &[usize]) -> Plan {
        self.for_collective(collective).pattern().plan(collective, order)
    }

    /// The parent of each rank in each tree that the algorithm broadcasts down. The root is its own.
    pub fn parents(self, ranks: usize, root: usize) -> Vec<Vec<usize>> {
        let trees = self.pattern().trees(&Vec::from_iter(0..ranks), root);
        trees.into_iter().map(|edges| route::Tree::new(ranks, edges, root).parent).collect()
    }
}

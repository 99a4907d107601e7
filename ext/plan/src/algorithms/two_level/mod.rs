//! The built-in algorithms in two levels: within nodes, and between them. For each piece, one rank of every node is the node
//! leader. It folds the inputs of its node, takes part in the ring or tree of leaders, and hands the result round its node. So a
//! piece crosses between two nodes at most once each way, and different pieces keep different ranks busy.
//!
//! `:direct` folds at the owner alone, in rank order, and only its result comes down through the leaders.
//!
//! A large world on one node is cut into groups of ranks, which take the place of nodes. A ring of single ranks would have a
//! step and a channel for every pair.

mod load;
mod steps;

#[cfg(test)]
mod tests;

use super::route::{self, Tree};
use super::{Algorithm, Trunk};
use crate::{Collective, MAX_RANKS, Piece, SMALL_WORLD, is_large};

/// Up to this many nodes, a ring's pieces go up and down in lanes of their own, so that two tiles are under way at
/// once. A longer ring keeps its links busy anyway.
const SHORT_RING: usize = 8;
/// The most ranks of a node among which the role of node leader rotates.
const MOST_SHIFTS: usize = 8;
/// With this many groups on one node, every plan's channels fit in a control segment.
const GROUPS: usize = 16;

pub struct TwoLevel {
    algorithm: Algorithm,
    collective: Collective,
    /// The ranks of each.
    nodes: Vec<Vec<usize>>,
    /// Whether the nodes are only groups of ranks on one node.
    is_one_node: bool,
    seats: Vec<Seat>,
    /// How many ranks of each node take the role of node leader in turn.
    shifts: usize,
    chunks: usize,
}

/// A rank's node, and its place there.
#[derive(Clone, Copy, Default)]
struct Seat {
    node: usize,
    place: usize,
}

/// One piece's way through the nodes.
struct Way {
    piece: Piece,
    /// The node where it is complete.
    home: usize,
    /// By node.
    leaders: Vec<usize>,
    /// The trees of nodes that it is summed up and copied down, if the collective does so.
    up: Option<Tree>,
    down: Option<Tree>,
    /// The names of the lanes that carry it up and down. No other piece has them.
    lanes: [usize; 2],
}

impl TwoLevel {
    /// `nodes` has the ranks of each.
    pub fn between_nodes(algorithm: Algorithm, collective: Collective, nodes: &[Vec<usize>]) -> Self {
        Self::new(algorithm, collective, nodes.to_vec(), false)
    }

    /// `order` holds every rank once.
    pub fn on_one_node(algorithm: Algorithm, collective: Collective, order: &[usize]) -> Self {
        let groups = order.chunks(order.len().div_ceil(GROUPS)).map(<[usize]>::to_vec).collect();
        Self::new(algorithm, collective, groups, true)
    }

    fn new(algorithm: Algorithm, collective: Collective, nodes: Vec<Vec<usize>>, is_one_node: bool) -> Self {
        let mut seats = vec![Seat::default(); nodes.iter().map(Vec::len).sum()];
        for (node, members) in nodes.iter().enumerate() {
            members.iter().enumerate().for_each(|(place, &rank)| seats[rank] = Seat { node, place });
        }
        let algorithm = algorithm.for_collective(collective);
        let turns = algorithm.pattern().turns(collective, nodes.len());
        // `:tree` is for short calls, which more pieces would only slow.
        let rotates = collective.in_place() && !matches!(algorithm, Algorithm::Direct | Algorithm::Tree);
        let most_shifts = (MAX_RANKS / turns).min(if is_one_node { MAX_RANKS } else { MOST_SHIFTS });
        let shifts = if rotates { nodes.iter().map(Vec::len).fold(1, usize::max).min(most_shifts) } else { 1 };
        let chunks = match (algorithm, collective) {
            // Every owner gets a message for each rank, so a large world has fewer owners than ranks.
            (Algorithm::Direct, Collective::AllReduce) => seats.len().min(nodes.len().max(SMALL_WORLD)),
            _ => turns * shifts,
        };
        Self { algorithm, collective, nodes, is_one_node, seats, shifts, chunks }
    }

    fn ranks(&self) -> usize {
        self.seats.len()
    }

    fn is_direct(&self) -> bool {
        self.algorithm == Algorithm::Direct
    }

    /// The rank that a piece must start from or end at, if there is one.
    fn owner(&self, piece: Piece) -> Option<usize> {
        match self.collective {
            Collective::AllReduce if self.is_direct() && is_large(self.ranks()) => {
                let (round, node) = (piece.index / self.nodes.len(), piece.index % self.nodes.len());
                Some(self.rank_at(node, node + round))
            }
            Collective::AllReduce if self.is_direct() => Some(piece.index),
            collective => route::fixed_root(collective, piece),
        }
    }

    /// Places go round a node that has fewer.
    fn rank_at(&self, node: usize, place: usize) -> usize {
        self.nodes[node][place % self.nodes[node].len()]
    }

    fn ways(&self) -> impl Iterator<Item = Way> {
        let (count, pattern) = (self.nodes.len(), self.algorithm.pattern());
        let all = Vec::from_iter(0..count);
        (0..self.collective.parts(self.ranks()) * self.chunks).map(move |number| {
            let piece = Piece { part: number / self.chunks, index: number % self.chunks };
            let (shift, turn) = (piece.index % self.shifts, piece.index / self.shifts);
            let owner = self.owner(piece);
            let Trunk { home, up, down, fills_links } =
                pattern.trunk(&all, turn, owner.map(|owner| self.seats[owner].node));
            let owner = owner.unwrap_or(self.rank_at(home, shift));
            let place = if self.collective.in_place() && !self.is_direct() { shift } else { self.seats[owner].place };
            let leader = |node: usize| if node == home { owner } else { self.rank_at(node, place) };
            let has_two_lanes = count <= SHORT_RING || !fills_links;
            Way {
                piece,
                home,
                leaders: (0..count).map(leader).collect(),
                up: self.collective.folds().then(|| Tree::new(count, up, home)),
                down: self.collective.spreads().then(|| Tree::new(count, down, home)),
                lanes: [2 * number, 2 * number + usize::from(has_two_lanes)],
            }
        })
    }

    /// The node leaders that wait for each tile of a result, though they have no use for it. A short send ends before it is received,
    /// so without this the root of a direct reduce could be left holding every rank's whole input.
    fn acknowledged<'a>(&self, way: &'a Way) -> impl Iterator<Item = usize> + 'a {
        let is_needed =
            self.is_direct() && is_large(self.ranks()) && matches!(self.collective, Collective::Reduce { .. });
        let leaders = if is_needed { &way.leaders[..] } else { &[] };
        leaders.iter().copied().filter(|&leader| leader != way.leaders[way.home])
    }

    /// The rank that sends what `from` has for a rank on another node. In a large world that is the one in the receiver's place, so
    /// that a rank has one connection a node.
    fn sender_of_pair(&self, from: usize, to: usize) -> usize {
        if is_large(self.ranks()) { self.rank_at(self.seats[from].node, self.seats[to].place) } else { from }
    }

    /// For `:direct`: each rank on another node than the piece's home, with the rank that sends its input there. In a large world
    /// that is its node leader, so that the owner has one connection a node. Each owner starts with another rank, so that they
    /// do not all queue at one.
    fn senders<'a>(&'a self, way: &'a Way) -> impl Iterator<Item = (usize, usize)> {
        let owner = way.leaders[way.home];
        let far = (owner + 1..self.ranks()).chain(0..owner).filter(|&rank| self.seats[rank].node != way.home);
        far.map(|rank| (rank, if is_large(self.ranks()) { way.leaders[self.seats[rank].node] } else { rank }))
    }
}

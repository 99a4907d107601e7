//! What a plan between nodes asks of each rank, counted from the pieces' ways. Every process needs this to choose an algorithm,
//! and none has the whole plan of a large world.

use super::{TwoLevel, Way};
use crate::Collective;
use crate::algorithms::route::Tree;
use crate::cost::Loads;

impl TwoLevel {
    /// The same as [`crate::cost::Demand::loads`] of the whole plan.
    pub fn loads(&self) -> Loads {
        let mut loads = Loads::new(self.ranks(), self.chunks);
        if self.collective == Collective::AllToAll {
            self.count_pairs(&mut loads);
            return loads;
        }
        for way in self.ways() {
            match &way.up {
                Some(_) if self.is_direct() => self.count_collection(&way, &mut loads),
                Some(tree) => self.count_sums(&way, tree, &mut loads),
                None => {}
            }
            if let Some(tree) = &way.down {
                self.count_copies(&way, tree, &mut loads);
            }
            for leader in self.acknowledged(&way) {
                loads.between_nodes(way.leaders[way.home], leader, 1);
                loads.hops = 3;
            }
            let heights = [&way.up, &way.down].into_iter().flatten().map(|tree| tree.height[way.home]);
            loads.hops = loads.hops.max(1 + heights.sum::<usize>());
        }
        loads
    }

    fn count_pairs(&self, loads: &mut Loads) {
        for (from, to) in (0..self.ranks()).flat_map(|from| (0..self.ranks()).map(move |to| (from, to))) {
            if self.seats[from].node == self.seats[to].node {
                loads.within_node(from, from, 1);
                loads.within_node(from, to, 1);
            } else {
                count_send(from, self.sender_of_pair(from, to), to, loads);
                loads.hops = 2;
            }
        }
    }

    fn count_collection(&self, way: &Way, loads: &mut Loads) {
        for (rank, sender) in self.senders(way) {
            count_send(rank, sender, way.leaders[way.home], loads);
        }
        self.count_fold(way, way.home, self.ranks() - self.nodes[way.home].len(), loads);
    }

    fn count_sums(&self, way: &Way, tree: &Tree, loads: &mut Loads) {
        for (node, children) in tree.children.iter().enumerate() {
            if self.nodes[node].len() + children.len() > 1 {
                self.count_fold(way, node, children.len(), loads);
            }
            children.iter().for_each(|&child| loads.between_nodes(way.leaders[child], way.leaders[node], 1));
        }
    }

    /// The leader reads its node's inputs and the chunks that it has `received`, and writes one.
    fn count_fold(&self, way: &Way, node: usize, received: usize, loads: &mut Loads) {
        let leader = way.leaders[node];
        self.nodes[node].iter().for_each(|&rank| loads.within_node(rank, leader, 1));
        loads.within_node(leader, leader, received + 1);
    }

    fn count_copies(&self, way: &Way, tree: &Tree, loads: &mut Loads) {
        for (node, &leader) in way.leaders.iter().enumerate() {
            let members = &self.nodes[node];
            let own_accesses = match (node == way.home, self.collective) {
                // The last fold has been counted with its own output.
                (true, Collective::AllReduce) => 0,
                (true, Collective::AllGather) => 2,
                _ => usize::from(members.len() > 1),
            };
            loads.within_node(leader, leader, own_accesses);
            members.iter().filter(|&&rank| rank != leader).for_each(|&rank| loads.within_node(leader, rank, 1));
            tree.children[node].iter().for_each(|&child| loads.between_nodes(leader, way.leaders[child], 1));
        }
    }
}

/// The `sender` copies the chunk first, unless it is its own.
fn count_send(from: usize, sender: usize, to: usize, loads: &mut Loads) {
    if sender != from {
        loads.within_node(from, sender, 1);
        loads.within_node(sender, sender, 1);
    }
    loads.between_nodes(sender, to, 1);
}

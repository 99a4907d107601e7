//! Lays moves out between nodes, as the built-in plans are: all that one node does to a piece is in one lane of its
//! node leader, so it needs no signals. Data crosses between nodes where the author has it cross.

use super::place::Placed;
use crate::{Buffer, Builder, Chunk, Chunks, Piece, Plan, Step};
use rustc_hash::FxHashMap;
use smallvec::smallvec;
use std::collections::BTreeMap;

struct Spreader {
    builder: Builder,
    node_of: Vec<usize>,
    /// By node and piece.
    leaders: FxHashMap<(usize, Piece), usize>,
    /// The node leader's scratch that stands for a chunk of scratch, while it holds a piece.
    scratch: FxHashMap<(Chunk, Piece), Chunk>,
    /// Where a lane keeps operands that are on their way.
    landings: FxHashMap<(usize, usize), Chunk>,
    /// Where a lane sends or receives another rank's chunk, since only its own may be given to the network.
    bounce_buffers: FxHashMap<usize, Chunk>,
}

/// Every lane takes its sends and receives in the one order of the moves, so none waits for a later one.
pub fn spread(placed: &Plan, moves: Vec<Placed>, nodes: &[Vec<usize>]) -> Plan {
    let mut node_of = vec![0; placed.ranks];
    nodes.iter().enumerate().for_each(|(node, ranks)| ranks.iter().for_each(|&rank| node_of[rank] = node));
    let (builder, mut leaders) = (Builder::new(placed.collective, placed.ranks, placed.chunks), FxHashMap::default());
    for (step, chunk) in
        moves.iter().flat_map(|step| step.sources.iter().chain(&step.targets).map(move |it| (step, it)))
    {
        // The role of node leader rotates among the ranks of a node.
        let number = step.piece.part + step.piece.part / placed.ranks + step.piece.index;
        for node in [node_of[step.rank], node_of[chunk.rank]] {
            leaders.insert((node, step.piece), nodes[node][number % nodes[node].len()]);
        }
    }
    let mut spreader = Spreader {
        builder,
        node_of,
        leaders,
        scratch: FxHashMap::default(),
        landings: FxHashMap::default(),
        bounce_buffers: FxHashMap::default(),
    };
    moves.iter().for_each(|step| spreader.add(step));
    spreader.builder.finish()
}

impl Spreader {
    fn lane(&mut self, node: usize, piece: Piece) -> usize {
        self.builder.lane(self.leaders[&(node, piece)], piece.part * self.builder.chunks + piece.index)
    }

    fn locate(&mut self, chunk: Chunk, piece: Piece) -> Chunk {
        if chunk.buffer != Buffer::Scratch {
            return chunk;
        }
        let leader = self.leaders[&(self.node_of[chunk.rank], piece)];
        *self.scratch.entry((chunk, piece)).or_insert_with(|| self.builder.new_scratch(leader))
    }

    fn landing(&mut self, lane: usize, index: usize) -> Chunk {
        let rank = self.builder.lanes[lane].rank;
        *self.landings.entry((lane, index)).or_insert_with(|| self.builder.new_scratch(rank))
    }

    /// The chunk itself if it belongs to the lane's rank, and otherwise the lane's bounce buffer.
    fn own_place(&mut self, lane: usize, chunk: Chunk) -> Chunk {
        let rank = self.builder.lanes[lane].rank;
        if chunk.rank == rank {
            return chunk;
        }
        *self.bounce_buffers.entry(lane).or_insert_with(|| self.builder.new_scratch(rank))
    }

    fn send(&mut self, piece: Piece, source: Chunk, target: Chunk) {
        let [from, to] = [source, target].map(|chunk| self.lane(self.node_of[chunk.rank], piece));
        let link = self.builder.new_link_for(piece, from, to);
        let sent = self.own_place(from, source);
        self.builder.deliver(from, smallvec![source], smallvec![sent]);
        self.builder.push(from, Step::Send { link, chunk: sent });
        let received = self.own_place(to, target);
        self.builder.push(to, Step::Recv { link, chunk: received });
        self.builder.deliver(to, smallvec![received], smallvec![target]);
    }

    fn copy(&mut self, piece: Piece, source: Chunk, targets: Chunks) {
        let lane = self.lane(self.node_of[source.rank], piece);
        self.builder.deliver(lane, smallvec![source], targets);
    }

    fn add(&mut self, step: &Placed) {
        let (piece, home, mut by_node) = (step.piece, self.node_of[step.rank], BTreeMap::<usize, Chunks>::new());
        for &target in &step.targets {
            let target = self.locate(target, piece);
            by_node.entry(self.node_of[target.rank]).or_default().push(target);
        }
        let mut sources = Chunks::from_iter(step.sources.iter().map(|&source| self.locate(source, piece)));
        let mut result = sources[0];
        if sources.len() > 1 {
            let lane = self.lane(home, piece);
            for index in 0..sources.len() {
                if self.node_of[sources[index].rank] != home {
                    let landing = self.landing(lane, index);
                    self.send(piece, std::mem::replace(&mut sources[index], landing), landing);
                }
            }
            let targets = by_node.remove(&home).unwrap_or_else(|| smallvec![self.landing(lane, 0)]);
            result = targets[0];
            self.builder.push(lane, Step::Move { sources, targets, completes: step.completes });
        }
        for (node, targets) in by_node {
            if node == self.node_of[result.rank] {
                self.copy(piece, result, targets);
            } else {
                self.send(piece, result, targets[0]);
                self.copy(piece, targets[0], targets);
            }
        }
    }
}

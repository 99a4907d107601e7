//! Writes the steps of a plan in two levels. Every piece has lanes of its own, whose steps depend only on the nodes next to
//! theirs. So one process's share takes no more time than a walk through each piece's nodes, and no memory for the others.

use super::{TwoLevel, Way};
use crate::algorithms::route::Tree;
use crate::{Builder, Chunk, Chunks, Collective, Piece, Placement, Plan, Step, is_large};
use rustc_hash::FxHashMap;
use smallvec::smallvec;
use std::ops::Range;

/// With `:direct` an owner holds a tile from every rank, so in a large world those are short.
const COLLECTED_TILE_BYTES: usize = 32 << 10;

/// A rank, and the name of one of its lanes.
type LaneName = (usize, usize);

/// What a lane must do to receive a chunk that has been sent to it.
#[derive(Clone, Copy)]
enum Arrival {
    /// Its rank is not in the share.
    Elsewhere,
    Link {
        link: usize,
        target: Chunk,
    },
    /// On one node, the receiver copies the chunk between two signals.
    Copy {
        ready: usize,
        done: usize,
        source: Chunk,
        target: Chunk,
    },
}

struct Writer<'a> {
    layout: &'a TwoLevel,
    builder: Builder,
    /// The ranks whose steps are wanted.
    share: Range<usize>,
    widens: bool,
    /// How many links the whole plan has so far.
    links: usize,
    bounce_buffers: FxHashMap<LaneName, Chunk>,
}

impl TwoLevel {
    /// The plan with the steps of the ranks in `share`. Its scratch, its channels and its links' labels are numbered as in the
    /// whole plan. A plan that `widens` keeps partial results in float32.
    pub fn plan(&self, placement: Placement, widens: bool, share: Range<usize>) -> Plan {
        let builder = Builder::new(self.collective, self.ranks(), self.chunks).placed(placement);
        let mut writer =
            Writer { layout: self, builder, share, widens, links: 0, bounce_buffers: FxHashMap::default() };
        if self.collective == Collective::AllToAll {
            writer.builder.pieces().for_each(|piece| writer.pair(piece));
        } else {
            self.ways().for_each(|way| writer.follow(&way));
        }
        let plan = writer.builder.finish();
        let collects = self.is_direct() && self.collective.folds() && is_large(self.ranks());
        if collects { Plan { unit: COLLECTED_TILE_BYTES, ..plan } } else { plan }
    }
}

impl Writer<'_> {
    fn pair(&mut self, piece: Piece) {
        let (from, to) = (piece.part / self.builder.ranks, piece.part % self.builder.ranks);
        let (source, target) = (self.builder.input(from, piece), self.builder.output(to, piece));
        if self.layout.is_one_node || self.layout.seats[from].node == self.layout.seats[to].node {
            self.deliver((from, piece.part), smallvec![source], smallvec![target]);
        } else {
            let sender = self.layout.sender_of_pair(from, to);
            let name = sender * self.builder.ranks + to;
            let sent = self.own_copy((sender, name), source);
            let arrival = self.send(piece, [name; 2], sent, target);
            self.receive((to, name), arrival);
        }
    }

    /// A rank may give the network only its own memory, so a lane copies another rank's chunk to its bounce buffer first.
    fn own_copy(&mut self, lane: LaneName, chunk: Chunk) -> Chunk {
        if chunk.rank == lane.0 {
            return chunk;
        }
        let copy = *self.bounce_buffers.entry(lane).or_insert_with(|| self.builder.new_scratch(lane.0));
        self.deliver(lane, smallvec![chunk], smallvec![copy]);
        copy
    }

    fn follow(&mut self, way: &Way) {
        let owner = way.leaders[way.home];
        let sources = match &way.up {
            Some(_) if self.layout.is_direct() => self.collect_at_owner(way),
            Some(tree) => self.sum_up(way, tree),
            None => smallvec![self.builder.input(owner, way.piece)],
        };
        match &way.down {
            Some(tree) => self.copy_down(way, tree, sources),
            None => self.deliver((owner, way.lanes[0]), sources, smallvec![self.builder.output(owner, way.piece)]),
        }
        for leader in self.layout.acknowledged(way) {
            let (result, landing) = (self.builder.output(owner, way.piece), self.builder.new_scratch(leader));
            let arrival = self.send(way.piece, [way.lanes[0]; 2], result, landing);
            self.receive((leader, way.lanes[0]), arrival);
        }
    }

    /// Has every input sent to the owner. Returns them in rank order.
    fn collect_at_owner(&mut self, way: &Way) -> Chunks {
        let (layout, owner, name) = (self.layout, way.leaders[way.home], way.lanes[0]);
        let mut sources = Chunks::from_iter((0..layout.ranks()).map(|rank| self.builder.input(rank, way.piece)));
        for (rank, sender) in layout.senders(way) {
            let sent = self.own_copy((sender, name), sources[rank]);
            sources[rank] = self.builder.new_scratch(owner);
            let arrival = self.send(way.piece, [name; 2], sent, sources[rank]);
            self.receive((owner, name), arrival);
        }
        sources
    }

    /// Has each node pass its sum to its parent. Returns the operands of the last fold.
    fn sum_up(&mut self, way: &Way, tree: &Tree) -> Chunks {
        let (layout, name) = (self.layout, way.lanes[0]);
        let mut sent = vec![None; layout.nodes.len()];
        for &node in tree.downwards[1..].iter().rev() {
            let (leader, parent) = (way.leaders[node], way.leaders[tree.parent[node]]);
            let operands = self.operands(way, tree, node, &sent);
            let (sum, landing) = if layout.nodes[node].len() + tree.children[node].len() == 1 {
                (self.builder.input(leader, way.piece), self.builder.new_scratch(parent))
            } else {
                // Only an all-reduce has an output on every rank, in which a partial sum can wait.
                let sum = match layout.collective {
                    Collective::AllReduce if !self.widens => self.builder.output(leader, way.piece),
                    _ => self.new_partial(leader),
                };
                self.push((leader, name), Step::Move { sources: operands, targets: smallvec![sum], completes: false });
                (sum, self.new_partial(parent))
            };
            sent[node] = Some((self.send(way.piece, [name; 2], sum, landing), landing));
        }
        self.operands(way, tree, way.home, &sent)
    }

    /// Receives the sums of a node's children. Returns those, and then the node's inputs with the leader's last. A fold of every
    /// rank's own input is in rank order.
    fn operands(&mut self, way: &Way, tree: &Tree, node: usize, sent: &[Option<(Arrival, Chunk)>]) -> Chunks {
        let leader = way.leaders[node];
        if !self.share.contains(&leader) {
            return Chunks::new();
        }
        let mut by_rank = vec![];
        for &child in &tree.children[node] {
            if let Some((arrival, landing)) = sent[child] {
                self.receive((leader, way.lanes[0]), arrival);
                by_rank.push((way.leaders[child], landing));
            }
        }
        let members = self.layout.nodes[node].iter().copied().filter(|&rank| rank != leader).chain([leader]);
        by_rank.extend(members.map(|rank| (rank, self.builder.input(rank, way.piece))));
        if by_rank.len() == self.builder.ranks {
            by_rank.sort_unstable();
        }
        by_rank.into_iter().map(|(_, chunk)| chunk).collect()
    }

    /// The owner makes the piece from `sources`. Each leader then hands it round its node, and sends it to its children.
    fn copy_down(&mut self, way: &Way, tree: &Tree, mut sources: Chunks) {
        let mut arrivals = vec![Arrival::Elsewhere; self.layout.nodes.len()];
        for &node in &tree.downwards {
            let (leader, is_home) = (way.leaders[node], node == way.home);
            // The last fold also takes the first hop down.
            let name = way.lanes[usize::from(!(is_home && way.up.is_some()))];
            let output = self.builder.output(leader, way.piece);
            let finished = if is_home && way.up.is_none() { sources[0] } else { output };
            if self.share.contains(&leader) {
                self.receive((leader, name), arrivals[node]);
                let others = self.layout.nodes[node].iter().filter(|&&rank| rank != leader);
                let targets = [&leader].into_iter().chain(others).map(|&rank| self.builder.output(rank, way.piece));
                let sources = if is_home { std::mem::take(&mut sources) } else { smallvec![output] };
                self.deliver((leader, name), sources, targets.collect());
            }
            for &child in &tree.children[node] {
                let target = self.builder.output(way.leaders[child], way.piece);
                arrivals[child] = self.send(way.piece, [name, way.lanes[1]], finished, target);
            }
        }
    }

    /// Has the source's rank send it, and wait until the target's has received it. `names` are those of their lanes.
    fn send(&mut self, piece: Piece, names: [usize; 2], source: Chunk, target: Chunk) -> Arrival {
        let (sender, label) = ((source.rank, names[0]), self.links);
        self.links += 1;
        if !(self.layout.is_one_node || self.share.contains(&source.rank) || self.share.contains(&target.rank)) {
            return Arrival::Elsewhere;
        }
        let (from, to) = (self.builder.lane(source.rank, names[0]), self.builder.lane(target.rank, names[1]));
        if self.layout.is_one_node {
            let (ready, done) = (self.builder.new_channel(from, to, 0), self.builder.new_channel(to, from, 0));
            self.push(sender, Step::Signal(ready));
            self.push(sender, Step::Wait(done));
            return Arrival::Copy { ready, done, source, target };
        }
        let link = self.builder.new_labelled_link(label, piece, from, to);
        self.push(sender, Step::Send { link, chunk: source });
        Arrival::Link { link, target }
    }

    fn receive(&mut self, lane: LaneName, arrival: Arrival) {
        match arrival {
            Arrival::Elsewhere => {}
            Arrival::Link { link, target } => self.push(lane, Step::Recv { link, chunk: target }),
            Arrival::Copy { ready, done, source, target } => {
                self.push(lane, Step::Wait(ready));
                self.deliver(lane, smallvec![source], smallvec![target]);
                self.push(lane, Step::Signal(done));
            }
        }
    }

    /// Scratch for a partial result. Whether a plan has any wide chunk decides the size of its tiles, so every share has the first.
    fn new_partial(&mut self, rank: usize) -> Chunk {
        let chunk = self.builder.new_scratch(rank);
        if self.widens && (self.share.contains(&rank) || self.builder.wide.is_empty()) {
            self.builder.widen(chunk);
        }
        chunk
    }

    fn push(&mut self, (rank, name): LaneName, step: Step) {
        if self.share.contains(&rank) {
            let lane = self.builder.lane(rank, name);
            self.builder.push(lane, step);
        }
    }

    fn deliver(&mut self, (rank, name): LaneName, sources: Chunks, targets: Chunks) {
        if self.share.contains(&rank) {
            let lane = self.builder.lane(rank, name);
            self.builder.deliver(lane, sources, targets);
        }
    }
}

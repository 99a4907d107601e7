//! Turns routes into steps. A ring and both trees differ only in the route that each piece takes: summed up one tree of
//! ranks, then copied down another. A ring's trees are chains.
//!
//! Going up, a rank reads its children's partial sums where they lie. Going down, it writes straight into its
//! children's outputs. So leaves have no steps, and nothing is copied only to be copied again.

use crate::{Buffer, Builder, Chunk, Chunks, Collective, Piece, Plan, Step};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

pub struct Tree {
    root: usize,
    pub parent: Vec<usize>,
    pub children: Vec<SmallVec<[usize; 3]>>,
    /// From the root on, each after its parent.
    pub downwards: Vec<usize>,
    /// The steps from the root.
    depth: Vec<usize>,
    /// The steps from the farthest leaf.
    pub height: Vec<usize>,
}

impl Tree {
    /// Hangs the edges, whichever way they point, from `root`.
    pub fn new(ranks: usize, edges: impl IntoIterator<Item = (usize, usize)>, root: usize) -> Self {
        let mut children = vec![SmallVec::new(); ranks];
        for (a, b) in edges {
            children[a].push(b);
            children[b].push(a);
        }
        let (mut parent, mut depth, mut height) = (vec![root; ranks], vec![0; ranks], vec![0; ranks]);
        let (mut found, mut next) = (vec![root], 0);
        while let Some(&rank) = found.get(next) {
            children[rank].retain(|neighbour| *neighbour != parent[rank]);
            for &child in &children[rank] {
                (parent[child], depth[child]) = (rank, depth[rank] + 1);
                found.push(child);
            }
            next += 1;
        }
        for &rank in found[1..].iter().rev() {
            height[parent[rank]] = height[parent[rank]].max(height[rank] + 1);
        }
        Self { root, parent, children, downwards: found, depth, height }
    }

    fn has_steps(&self, rank: usize) -> bool {
        rank == self.root || !self.children[rank].is_empty()
    }
}

pub struct Route {
    pub piece: Piece,
    pub up: Tree,
    pub down: Tree,
    /// The names of the lanes that carry the piece up and down.
    pub lanes: [usize; 2],
}

impl Route {
    /// Up and down the same tree, from `top` unless the collective says where the piece starts or ends.
    pub fn on_tree(plan: &Plan, piece: Piece, edges: &[(usize, usize)], top: usize, lanes: [usize; 2]) -> Self {
        let tree = || Tree::new(plan.ranks, edges.iter().copied(), fixed_root(plan.collective, piece).unwrap_or(top));
        Self { piece, up: tree(), down: tree(), lanes }
    }
}

/// The one rank that a piece must start from or end at. Any will do in an all-reduce.
pub fn fixed_root(collective: Collective, piece: Piece) -> Option<usize> {
    match collective {
        Collective::Broadcast { root } | Collective::Reduce { root } => Some(root),
        Collective::AllReduce => None,
        _ => Some(piece.part),
    }
}

/// What a rank has been told to expect, for one route.
#[derive(Clone, Default)]
struct Inbox {
    waits: Vec<usize>,
    /// Children's partial sums, by child.
    partials: Vec<(usize, Chunk)>,
    /// Channels that give those children their scratch back.
    releases: Vec<usize>,
}

/// By rank, and by whether the piece is on its way down.
type Inboxes = FxHashMap<(usize, bool), Inbox>;

pub fn follow(mut builder: Builder, routes: Vec<Route>) -> Plan {
    let collective = builder.collective;
    let spreads = collective.spreads();

    // Every lane takes its hops in the one order in which each comes after those it needs: no deadlock.
    let mut hops = vec![];
    for (index, route) in routes.iter().enumerate() {
        for rank in 0..builder.ranks {
            if collective.folds() && route.up.has_steps(rank) {
                hops.push((false, route.up.height[rank], index, rank));
            }
            // The last fold also takes the first hop down.
            if spreads && route.down.has_steps(rank) && !(collective.folds() && rank == route.down.root) {
                hops.push((true, route.down.depth[rank], index, rank));
            }
        }
    }
    hops.sort_unstable();

    let mut inboxes: Vec<Inboxes> = vec![Inboxes::default(); routes.len()];
    for (down, _, index, rank) in hops {
        let (route, inboxes) = (&routes[index], &mut inboxes[index]);
        let lane = builder.lane(rank, route.lanes[usize::from(down)]);
        let inbox = inboxes.remove(&(rank, down)).unwrap_or_default();
        inbox.waits.iter().for_each(|&channel| builder.push(lane, Step::Wait(channel)));

        let mut hop = Hop { builder: &mut builder, route, inboxes, rank, lane };
        let sources = if down { hop.finished_piece() } else { hop.shares(&inbox) };
        if down || rank == route.up.root {
            hop.pass_down(sources, spreads)
        } else {
            hop.pass_up(sources)
        }
        inbox.releases.iter().for_each(|&channel| builder.push(lane, Step::Signal(channel)));
    }
    builder.finish()
}

/// One rank's work on one piece.
struct Hop<'a> {
    builder: &'a mut Builder,
    route: &'a Route,
    inboxes: &'a mut Inboxes,
    rank: usize,
    lane: usize,
}

impl Hop<'_> {
    fn finished_piece(&self) -> Chunks {
        let locate = if self.rank == self.route.down.root { Plan::input } else { Plan::output };
        smallvec![locate(self.builder, self.rank, self.route.piece)]
    }

    /// What the children have summed, which for a leaf is its input, and then this rank's input. A fold of every
    /// rank's own input is in rank order.
    fn shares(&self, inbox: &Inbox) -> Chunks {
        let mut ranks: Vec<usize> = self.route.up.children[self.rank].iter().copied().chain([self.rank]).collect();
        if ranks.len() == self.builder.ranks {
            ranks.sort_unstable();
        }
        let partial = |rank: usize| inbox.partials.iter().find(|(child, _)| *child == rank).map(|(_, chunk)| *chunk);
        ranks
            .into_iter()
            .map(|rank| partial(rank).unwrap_or_else(|| self.builder.input(rank, self.route.piece)))
            .collect()
    }

    fn pass_up(&mut self, sources: Chunks) {
        let parent = self.route.up.parent[self.rank];
        // Only an all-reduce may overwrite every rank's input.
        let partial = match self.builder.collective {
            Collective::AllReduce => self.builder.input(self.rank, self.route.piece),
            _ => self.builder.new_scratch(self.rank),
        };
        let parent_lane = self.builder.lane(parent, self.route.lanes[0]);
        let inbox = self.inboxes.entry((parent, false)).or_default();
        if partial.buffer == Buffer::Scratch {
            let released = self.builder.new_channel(parent_lane, self.lane, 1);
            self.builder.push(self.lane, Step::Wait(released));
            inbox.releases.push(released);
        }
        self.builder.push(self.lane, Step::Move { sources, targets: smallvec![partial], completes: false });
        let ready = self.builder.new_channel(self.lane, parent_lane, 0);
        self.builder.push(self.lane, Step::Signal(ready));
        inbox.waits.push(ready);
        inbox.partials.push((self.rank, partial));
    }

    fn pass_down(&mut self, sources: Chunks, spreads: bool) {
        let Route { down, piece, lanes, .. } = self.route;
        let children = if spreads { &down.children[self.rank][..] } else { &[] };
        let targets = [&self.rank].into_iter().chain(children).map(|&rank| self.builder.output(rank, *piece)).collect();
        self.builder.deliver(self.lane, sources, targets);
        for &child in children.iter().filter(|&&child| down.has_steps(child)) {
            let child_lane = self.builder.lane(child, lanes[1]);
            let ready = self.builder.new_channel(self.lane, child_lane, 0);
            self.builder.push(self.lane, Step::Signal(ready));
            self.inboxes.entry((child, true)).or_default().waits.push(ready);
        }
    }
}

//! Writes a plan step by step.

use crate::{Buffer, Channel, Chunk, Chunks, Collective, Lane, Link, Piece, Placement, Plan, Step};
use rustc_hash::FxHashMap;

pub struct Builder {
    plan: Plan,
    named_lanes: FxHashMap<(usize, usize), usize>,
}

impl std::ops::Deref for Builder {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.plan
    }
}

impl Builder {
    pub fn new(collective: Collective, ranks: usize, chunks: usize) -> Self {
        Self::extending(Plan {
            collective,
            placement: Placement::Usual,
            ranks,
            chunks,
            scratch: vec![0; ranks],
            wide: Default::default(),
            packets: Default::default(),
            instances: 1,
            unit: usize::MAX,
            lanes: vec![],
            channels: vec![],
            links: vec![],
        })
    }

    pub fn extending(plan: Plan) -> Self {
        Self { plan, named_lanes: FxHashMap::default() }
    }

    pub fn placed(mut self, placement: Placement) -> Self {
        self.plan.placement = placement;
        self
    }

    /// The rank's lane of that name, made on first use.
    pub fn lane(&mut self, rank: usize, name: usize) -> usize {
        *self.named_lanes.entry((rank, name)).or_insert_with(|| {
            self.plan.lanes.push(Lane { rank, steps: vec![] });
            self.plan.lanes.len() - 1
        })
    }

    pub fn new_scratch(&mut self, rank: usize) -> Chunk {
        self.plan.scratch[rank] += 1;
        Chunk { rank, buffer: Buffer::Scratch, index: self.plan.scratch[rank] - 1 }
    }

    /// Has a chunk of scratch hold float32.
    pub fn widen(&mut self, chunk: Chunk) {
        self.plan.wide.insert(chunk);
    }

    pub fn new_channel(&mut self, from: usize, to: usize, credits: usize) -> usize {
        self.plan.channels.push(Channel { from, to, credits, is_implied: false });
        self.plan.channels.len() - 1
    }

    pub fn imply(&mut self, channel: usize) {
        self.plan.channels[channel].is_implied = true;
    }

    pub fn hold_packets(&mut self, chunk: Chunk, piece: Piece) {
        self.plan.packets.insert(chunk, piece);
    }

    pub fn new_link(&mut self, from: usize, to: usize) -> usize {
        self.plan.links.push(Link { from, to, piece: None, label: self.plan.links.len() });
        self.plan.links.len() - 1
    }

    /// A link between nodes.
    pub fn new_link_for(&mut self, piece: Piece, from: usize, to: usize) -> usize {
        self.new_labelled_link(self.plan.links.len(), piece, from, to)
    }

    /// The same in a plan that may lack some of the links before it.
    pub fn new_labelled_link(&mut self, label: usize, piece: Piece, from: usize, to: usize) -> usize {
        self.plan.links.push(Link { from, to, piece: Some(piece), label });
        self.plan.links.len() - 1
    }

    pub fn push(&mut self, lane: usize, step: Step) {
        let steps = &mut self.plan.lanes[lane].steps;
        // A plan of pairs has very many lanes, with one step each.
        if steps.is_empty() {
            steps.reserve_exact(1);
        }
        steps.push(step);
    }

    /// A move of a finished piece, or the fold that finishes it. Copies nothing onto itself.
    pub fn deliver(&mut self, lane: usize, sources: Chunks, mut targets: Chunks) {
        if let [source] = sources[..] {
            targets.retain(|target| *target != source);
        }
        if !targets.is_empty() {
            let completes = sources.len() > 1;
            self.push(lane, Step::Move { sources, targets, completes });
        }
    }

    pub fn finish(self) -> Plan {
        self.plan
    }
}

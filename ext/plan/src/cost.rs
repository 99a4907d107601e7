//! What a plan asks of any machine: the bytes between each pair of ranks, and its longest chain of moves.

use crate::{Collective, Machine, Plan, Position, Signals, Step, Stepper};
use ignis_error::Result;

pub struct Demand {
    /// The most times that data is handed from one move to the next, counting the first move.
    pub hops: usize,
    /// The chunks of one part.
    pub chunks: usize,
    /// `flow[from][to]`, in parts. The diagonal holds a rank's accesses to its own memory.
    pub flow: Vec<Vec<f64>>,
}

/// What a plan between nodes asks of each rank.
#[derive(Debug, PartialEq)]
pub struct Loads {
    /// As in [`Demand`].
    pub hops: usize,
    pub chunks: usize,
    pub ranks: Vec<Load>,
}

/// In chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// To and from other nodes.
    pub sent: usize,
    pub received: usize,
    /// To and from the ranks of its node. Its accesses to its `own` memory count as both.
    pub given: usize,
    pub taken: usize,
    pub own: usize,
}

impl Loads {
    pub(crate) fn new(ranks: usize, chunks: usize) -> Self {
        Self { hops: 1, chunks, ranks: vec![Load::default(); ranks] }
    }

    pub(crate) fn within_node(&mut self, from: usize, to: usize, chunks: usize) {
        self.ranks[from].given += chunks;
        self.ranks[to].taken += chunks;
        if from == to {
            self.ranks[from].own += chunks;
        }
    }

    pub(crate) fn between_nodes(&mut self, from: usize, to: usize, chunks: usize) {
        self.ranks[from].sent += chunks;
        self.ranks[to].received += chunks;
    }
}

struct Tally<'a> {
    plan: &'a Plan,
    signals: Signals<usize>,
    sent: Vec<Option<usize>>,
    hops: Vec<usize>,
    flow: Vec<Vec<f64>>,
}

impl Machine for Tally<'_> {
    fn try_step(&mut self, at: Position, step: &Step) -> Result<bool> {
        let (rank, share) = (self.plan.lanes[at.lane].rank, 1.0 / self.plan.chunks as f64);
        match step {
            Step::Move { sources, targets, .. } => {
                sources.iter().for_each(|source| self.flow[source.rank][rank] += share);
                targets.iter().for_each(|target| self.flow[rank][target.rank] += share);
            }
            Step::Signal(channel) => self.signals.signal(*channel, self.hops[at.lane] + 1),
            Step::Wait(channel) => match self.signals.take(*channel) {
                Some(hops) => self.hops[at.lane] = self.hops[at.lane].max(hops.unwrap_or(0)),
                None => return Ok(false),
            },
            &Step::Send { link, .. } => {
                self.flow[rank][self.plan.lanes[self.plan.links[link].to].rank] += share;
                self.sent[link] = Some(self.hops[at.lane] + 1);
            }
            &Step::Recv { link, .. } => match self.sent[link].take() {
                Some(hops) => self.hops[at.lane] = self.hops[at.lane].max(hops),
                None => return Ok(false),
            },
        }
        Ok(true)
    }
}

impl Demand {
    /// Each sender reads one part and writes it to its receiver.
    pub fn of_pairs(ranks: usize, pairs: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut flow = vec![vec![0.0; ranks]; ranks];
        for (from, to) in pairs {
            flow[from][from] += 1.0;
            flow[from][to] += 1.0;
        }
        Self { hops: 1, chunks: 1, flow }
    }

    /// Through a switch that folds and copies. Each rank's traffic with the switch counts as if it went to the next rank.
    pub fn of_multicast(collective: Collective, ranks: usize) -> Self {
        let parts = collective.parts(ranks) as f64;
        let across = if collective == Collective::AllReduce { 1.0 + 1.0 / ranks as f64 } else { parts };
        let mut flow = vec![vec![0.0; ranks]; ranks];
        for rank in 0..ranks {
            // The copies into the slots and out of them each read and write.
            flow[rank][rank] = if collective.in_place() { 4.0 } else { 2.0 * (parts + 1.0) };
            flow[rank][(rank + 1) % ranks] = across;
        }
        Self { hops: 3, chunks: 1, flow }
    }

    /// `are_apart` says whether two ranks are on different nodes.
    pub fn loads(&self, are_apart: impl Fn(usize, usize) -> bool) -> Loads {
        let mut loads = Loads { hops: self.hops, ..Loads::new(self.flow.len(), self.chunks) };
        for (from, row) in self.flow.iter().enumerate() {
            for (to, parts) in row.iter().enumerate() {
                let chunks = (parts * self.chunks as f64).round() as usize;
                if are_apart(from, to) {
                    loads.between_nodes(from, to, chunks);
                } else {
                    loads.within_node(from, to, chunks);
                }
            }
        }
        loads
    }

    /// Takes the plan as it is before lowering.
    pub fn of(plan: &Plan) -> Result<Self> {
        let flow = vec![vec![0.0; plan.ranks]; plan.ranks];
        let mut tally = Tally {
            plan,
            signals: Signals::new(plan),
            sent: vec![None; plan.links.len()],
            hops: vec![1; plan.lanes.len()],
            flow,
        };
        Stepper::new(plan, 1).run(&mut tally)?;
        Ok(Self { hops: tally.hops.into_iter().max().unwrap_or(1), chunks: plan.chunks, flow: tally.flow })
    }
}

//! Chooses a call's algorithm, and keeps the plans that it has built and proved.

use super::request::Kind;
use crate::dtype::Reduction;
use crate::observe::Log;
use crate::plan::cost::Demand;
use crate::plan::{Algorithm, Collective, Plan, lower, verify};
use crate::topology::{Cluster, Cost, Selector, fastest};
use crate::transport::Transport;
use crate::{Caller, Op, Result, bail};
use rustc_hash::FxHashMap;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq)]
pub struct Explanation {
    pub algorithm: Algorithm,
    pub transports: Vec<Transport>,
    pub predicted_us: f64,
    pub ucx: Option<UcxReport>,
}

/// What joins the hosts.
#[derive(Clone, Debug, PartialEq)]
pub struct UcxReport {
    pub version: String,
    /// Such as `tcp/eth0`, from all hosts.
    pub transports: Vec<String>,
    pub takes_gpu_memory: bool,
}

/// Whose tensors a rank can address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reach {
    /// Those of its own node.
    Node,
    /// Also those over mapped links.
    Links,
    /// Everyone's on its host, since those out of reach have been staged.
    All,
}

pub struct Planner {
    pub selector: Selector,
    pub all_mapped: bool,
    pub log: Log,
    pub ucx: Option<UcxReport>,
    /// Between hosts, an input of up to this size travels with the agreement.
    pub riding_bytes: usize,
    /// Whether `:auto` must fold in rank order.
    rank_order: bool,
    plans: FxHashMap<(Collective, Algorithm, Reach, bool), Arc<Plan>>,
    costs: FxHashMap<(Collective, Algorithm), Cost>,
}

impl Planner {
    pub fn new(selector: Selector, reproducible: bool, log: Log) -> Self {
        let (all_mapped, rank_order) = (selector.all_mapped(), reproducible || selector.one_memory());
        let (ucx, riding_bytes, plans, costs) = Default::default();
        Self { selector, all_mapped, log, ucx, riding_bytes, rank_order, plans, costs }
    }

    /// Whether `:auto` goes by the cost model.
    pub fn weighs_costs(&self) -> bool {
        !self.rank_order
    }

    /// `part_bytes` is the size of one of the collective's parts.
    pub fn choose(
        &mut self,
        collective: Collective,
        asked: Option<Algorithm>,
        reduction: Option<Reduction>,
        part_bytes: usize,
    ) -> Result<Algorithm> {
        match (asked, reduction) {
            (Some(Algorithm::Direct), _) => Ok(Algorithm::Direct),
            (Some(algorithm), Some(Reduction { dtype, op: Op::Avg, .. })) if !dtype.is_float() => {
                bail!(
                    Argument,
                    "algorithm: :{algorithm} keeps partial sums in {dtype}, where an integer :avg could overflow. Use algorithm: :auto."
                )
            }
            (Some(algorithm), _) => Ok(algorithm.for_collective(collective)),
            _ if self.rank_order
                || (reduction.is_some_and(Reduction::needs_wide_partials) && !self.widens(None, reduction)) =>
            {
                Ok(Algorithm::Direct)
            }
            _ => self.times(collective, part_bytes).map(|times| fastest(times).0),
        }
    }

    /// Whether a ring or a tree keeps the call's partial results in float32, as `:auto` does between hosts.
    pub fn widens(&self, asked: Option<Algorithm>, reduction: Option<Reduction>) -> bool {
        let is_narrow = |reduction: Reduction| reduction.dtype.is_narrow_float() && reduction.needs_wide_partials();
        asked.is_none() && self.selector.cluster().is_some() && reduction.is_some_and(is_narrow)
    }

    /// What the model predicts for each algorithm that `:auto` may choose.
    pub(super) fn times(&mut self, collective: Collective, part_bytes: usize) -> Result<Vec<(Algorithm, f64)>> {
        let candidates = match self.selector.cluster() {
            _ if collective == Collective::AllToAll => vec![Algorithm::Direct],
            Some(_) => Cluster::candidates(part_bytes).into(),
            None => Algorithm::ALL.into(),
        };
        let time = |algorithm| Ok((algorithm, self.cost(collective, algorithm)?.microseconds(part_bytes)));
        candidates.into_iter().map(time).collect()
    }

    /// As it is before lowering.
    fn draft(&self, collective: Collective, algorithm: Algorithm, widens: bool) -> Plan {
        match self.selector.cluster() {
            Some(cluster) => algorithm.plan_across(collective, &cluster.hosts, widens),
            None => algorithm.plan(collective, self.selector.order()),
        }
    }

    fn cost(&mut self, collective: Collective, algorithm: Algorithm) -> Result<Cost> {
        if let Some(&cost) = self.costs.get(&(collective, algorithm)) {
            return Ok(cost);
        }
        let cost = self.selector.cost(&Demand::of(&self.draft(collective, algorithm, false))?);
        Ok(*self.costs.entry((collective, algorithm)).or_insert(cost))
    }

    /// `None` for `:direct` over mapped links, which needs no plan.
    pub fn plan(
        &mut self,
        collective: Collective,
        algorithm: Algorithm,
        reach: Reach,
        widens: bool,
        caller: &mut dyn Caller,
    ) -> Result<Option<Arc<Plan>>> {
        if algorithm == Algorithm::Direct
            && ((reach == Reach::All && self.selector.cluster().is_none())
                || (reach == Reach::Links && self.all_mapped))
        {
            return Ok(None);
        }
        if let Some(proved) = self.plans.get(&(collective, algorithm, reach, widens)) {
            return Ok(Some(proved.clone()));
        }
        let selector = &self.selector;
        let proved = caller.once(|| {
            let node_of = selector.node_of();
            let mapped = |from: usize, to: usize| {
                if let Some(cluster) = selector.cluster() {
                    return !cluster.are_apart(from, to);
                }
                reach == Reach::All
                    || node_of[from] == node_of[to]
                    || (reach == Reach::Links && selector.transport(from, to).is_mapped())
            };
            let plan = lower(&self.draft(collective, algorithm, widens), &mapped);
            verify(&plan, &mapped)?;
            Ok(Arc::new(plan))
        })?;
        self.plans.insert((collective, algorithm, reach, widens), proved.clone());
        Ok(Some(proved))
    }

    /// `bytes` is the size of one rank's input, or of all that it sends.
    pub fn explain(
        &mut self,
        kind: Kind,
        bytes: usize,
        asked: Option<Algorithm>,
        reduction: Reduction,
    ) -> Result<Explanation> {
        let (collective, ranks) = (kind.collective(), self.selector.devices().len());
        let part_bytes = if matches!(kind, Kind::ReduceScatter | Kind::AllToAll | Kind::Scatter { .. }) {
            bytes.div_ceil(ranks)
        } else {
            bytes
        };
        let algorithm = self.choose(collective, asked, Some(reduction).filter(|_| collective.folds()), part_bytes)?;
        let demand = match kind {
            Kind::Gather { root } => Demand::of_pairs(ranks, (0..ranks).map(|rank| (rank, root))),
            Kind::Scatter { root } => Demand::of_pairs(ranks, (0..ranks).map(|rank| (root, rank))),
            Kind::SendRecv(pair) => Demand::of_pairs(ranks, [(pair.from, pair.to)]),
            Kind::Exchange { .. } => Demand::of_pairs(ranks, (0..ranks).map(|rank| (rank, (rank + 1) % ranks))),
            _ => Demand::of(&self.draft(collective, algorithm, false))?,
        };
        let pairs = || (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));
        let is_used = |transport: &Transport| {
            pairs().any(|(from, to)| {
                (ranks == 1 || from != to && demand.flow[from][to] > 0.0)
                    && self.selector.transport(from, to) == *transport
            })
        };
        let transports = Transport::ALL.iter().copied().filter(is_used).collect();
        let rides =
            kind.is_collective() && bytes <= self.riding_bytes && asked.is_none_or(|asked| asked == Algorithm::Direct);
        let predicted_us = match self.selector.cluster().filter(|_| rides) {
            Some(cluster) => cluster.agreement_us(bytes * ranks),
            None => self.selector.cost(&demand).microseconds(part_bytes),
        };
        Ok(Explanation { algorithm, transports, predicted_us, ucx: self.ucx.clone() })
    }
}

//! Chooses a call's algorithm, and keeps the plans that it has built and proved.

use super::Method;
use super::request::Kind;
use crate::lru::Lru;
use crate::memory::Device;
use crate::observe::Log;
use crate::topology::{Cluster, Cost, Fastest, Link, Path, Selector, Tuning, Winners, fastest};
use crate::transport;
use ignis_error::{Error, Result, bail};
use ignis_plan::cost::Demand;
use ignis_plan::job::Job;
use ignis_plan::{Algorithm, Collective, Op, Placement, Plan, Reduction, TwoLevel, is_large, lower, verify};
use ignis_sys::Caller;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;

/// Enough for every built-in plan with each of 64 roots.
const KEPT_PLANS: usize = 512;
/// In a large world, one plan may take tens of megabytes.
const KEPT_LARGE_PLANS: usize = 32;
const KEPT_CUSTOM_PLANS: usize = 32;
/// Scratch chunks and links, so that the smallest tiles of all fit in an executor's memory.
const MOST_HELD: usize = 1 << 18;
/// Lanes times steps, which a proof takes time and memory for.
const MOST_EFFORT: usize = 1 << 30;

#[derive(Clone, Debug, PartialEq)]
pub struct Explanation {
    pub algorithm: Method,
    /// The names of the links that carry the call's bytes.
    pub transports: Vec<&'static str>,
    pub predicted_us: f64,
    pub ucx: Option<UcxReport>,
    /// Why a call that wants the switch does not get it.
    pub no_multicast: Option<String>,
}

/// What joins the nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct UcxReport {
    pub version: String,
    /// Such as `tcp/eth0`, from all nodes.
    pub transports: Vec<String>,
    pub takes_gpu_memory: bool,
    /// Whether it does so in calls on streams too.
    pub serves_streams: bool,
    /// How much of the traffic is, as `explain` words it.
    pub encrypted: &'static str,
}

/// Whose tensors a rank can address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reach {
    /// The tensors of its own launch unit.
    Unit,
    /// Also the tensors behind mapped links.
    Links,
    /// All tensors on its node, since those out of reach have been staged.
    All,
}

/// All that decides which plan a job gets.
#[derive(Clone, PartialEq)]
struct Recipe {
    collective: Collective,
    placement: Placement,
    method: Method,
    reach: Reach,
    partials: Partials,
}

/// What becomes of partial results.
#[derive(Clone, Copy, PartialEq)]
pub enum Partials {
    /// They are kept in the element type, and that rounds nothing.
    Exact,
    /// They are kept in the element type, so a plan must round wherever its author has it.
    Rounded,
    /// They are kept in float32, as `:auto` does between nodes.
    Wide,
}

pub struct Planner {
    pub selector: Selector,
    pub all_mapped: bool,
    pub log: Log,
    pub ucx: Option<UcxReport>,
    /// Between nodes, an input of up to this size travels with the agreement.
    pub inline_bytes: usize,
    /// With a process a GPU, an input below this size goes through slots, whatever its memory.
    pub slots_below: usize,
    /// Why no call can go through an NVSwitch. It is the same in every process.
    pub no_multicast: Option<String>,
    /// Whether `:auto` must fold in rank order.
    rank_order: bool,
    pub(super) winners: Winners,
    /// The built-in ones, and those that users wrote.
    plans: [Lru<Recipe, Arc<Plan>>; 2],
    costs: FxHashMap<(Collective, Algorithm), Cost>,
}

impl Planner {
    pub fn new(selector: Selector, reproducible: bool, tuning: Option<&Tuning>, log: Log) -> Self {
        let (all_mapped, rank_order) = (selector.all_mapped(), reproducible || selector.one_memory());
        let winners = tuning.map(|tuning| tuning.winners_for(&selector.arrangement())).unwrap_or_default();
        let kept = if is_large(selector.devices().len()) { KEPT_LARGE_PLANS } else { KEPT_PLANS };
        let ((ucx, inline_bytes, costs), plans) = (Default::default(), [kept, KEPT_CUSTOM_PLANS].map(Lru::new));
        Self {
            selector,
            all_mapped,
            log,
            ucx,
            inline_bytes,
            slots_below: 0,
            no_multicast: None,
            rank_order,
            winners,
            plans,
            costs,
        }
    }

    /// Whether `:auto` goes by the cost model.
    pub fn weighs_costs(&self) -> bool {
        !self.rank_order
    }

    /// For a call that does not go through the switch. `part_bytes` is the size of one of the collective's parts.
    pub fn choose(
        &mut self,
        collective: Collective,
        asked: Option<&Method>,
        reduction: Option<Reduction>,
        part_bytes: usize,
    ) -> Result<Method> {
        Ok(Method::BuiltIn(match (asked, reduction) {
            (Some(Method::BuiltIn(Algorithm::Direct)), _) => Algorithm::Direct,
            (Some(method), Some(Reduction { dtype, op: Op::Avg, .. })) if !dtype.is_float() => {
                bail!(
                    Argument,
                    "algorithm: {method} keeps partial sums in {dtype}, where an integer :avg could overflow. Use algorithm: :auto."
                )
            }
            (Some(Method::BuiltIn(algorithm)), _) => algorithm.for_collective(collective),
            (Some(custom), _) => return Ok(custom.clone()),
            _ if self.rank_order || self.would_round(reduction) => Algorithm::Direct,
            _ if collective == Collective::AllToAll || self.takes_slots(collective, part_bytes) => Algorithm::Direct,
            _ => match self.tuned(collective, part_bytes) {
                Some(winner) => winner,
                None => fastest(self.times(collective, part_bytes)?).0,
            },
        }))
    }

    pub(super) fn input_bytes(&self, collective: Collective, part_bytes: usize) -> usize {
        part_bytes.saturating_mul(collective.input_parts(self.selector.devices().len()))
    }

    pub(super) fn takes_slots(&self, collective: Collective, part_bytes: usize) -> bool {
        self.input_bytes(collective, part_bytes) < self.slots_below
    }

    pub(super) fn tuned(&self, collective: Collective, part_bytes: usize) -> Option<Algorithm> {
        let bytes = self.input_bytes(collective, part_bytes);
        match self.winners.find(collective, bytes)? {
            Fastest::Plan(winner) => Some(winner.for_collective(collective)),
            Fastest::Multicast => None,
        }
    }

    /// Whether `:auto` would lose precision in a ring or a tree.
    pub(super) fn would_round(&self, reduction: Option<Reduction>) -> bool {
        reduction.is_some_and(Reduction::needs_wide_partials)
            && !(self.selector.cluster().is_some() && rounds(reduction))
    }

    /// The jobs of one call all get the same custom plan, since they follow each other on its channels.
    pub fn partials(&self, asked: Option<&Method>, job: &Job, all: &[Job]) -> Partials {
        match asked {
            None if self.selector.cluster().is_some() && rounds(job.reduction) => Partials::Wide,
            Some(Method::Custom(_)) if all.iter().any(|job| rounds(job.reduction)) => Partials::Rounded,
            _ => Partials::Exact,
        }
    }

    /// What the model predicts for each algorithm that `:auto` may choose.
    pub(super) fn times(&mut self, collective: Collective, part_bytes: usize) -> Result<Vec<(Algorithm, f64)>> {
        let candidates = match self.selector.cluster() {
            Some(_) => Cluster::candidates(part_bytes).to_vec(),
            None => Algorithm::ALL.into(),
        };
        let time = |algorithm| Ok((algorithm, self.cost(collective, algorithm)?.microseconds(part_bytes)));
        candidates.into_iter().map(time).collect()
    }

    fn cost(&mut self, collective: Collective, algorithm: Algorithm) -> Result<Cost> {
        if let Some(&cost) = self.costs.get(&(collective, algorithm)) {
            return Ok(cost);
        }
        let (selector, ranks) = (&self.selector, self.selector.devices().len());
        let cost = match selector.cluster() {
            Some(cluster) => cluster.cost(&TwoLevel::between_nodes(algorithm, collective, &cluster.nodes).loads()),
            None if collective == Collective::AllToAll => selector.cost(&Demand::of_pairs(ranks, all_pairs(ranks))),
            None => {
                selector.cost(&Demand::of(&draft(selector, collective, &Method::BuiltIn(algorithm), Partials::Exact))?)
            }
        };
        Ok(*self.costs.entry((collective, algorithm)).or_insert(cost))
    }

    /// `None` for `:direct` over mapped links, which needs no plan. In a large world, the plan has only the steps of the ranks in
    /// `share`, which must be the same in every call.
    pub fn plan(
        &mut self,
        &Job { collective, placement, ranks, .. }: &Job,
        method: Method,
        (reach, share): (Reach, Range<usize>),
        partials: Partials,
        caller: &mut dyn Caller,
    ) -> Result<Option<Arc<Plan>>> {
        if method == Method::DIRECT
            && ((reach == Reach::All && self.selector.cluster().is_none())
                || (reach == Reach::Links && self.all_mapped))
        {
            return Ok(None);
        }
        let (selector, recipe) = (&self.selector, Recipe { collective, placement, method, reach, partials });
        let is_custom = matches!(recipe.method, Method::Custom(_));
        let make = || {
            if let Some(layout) = two_level(selector, collective, &recipe.method).filter(|_| is_large(ranks)) {
                return Ok(Arc::new(layout.plan(placement, partials == Partials::Wide, share)));
            }
            let unit_of = selector.unit_of();
            let mapped = |from: usize, to: usize| {
                if let Some(cluster) = selector.cluster() {
                    return !cluster.are_apart(from, to);
                }
                reach == Reach::All
                    || unit_of[from] == unit_of[to]
                    || (reach == Reach::Links && selector.link(from, to).is_mapped)
            };
            let mut plan = lower(&draft(selector, collective, &recipe.method, partials), &mapped);
            is_custom.then(|| check_size(&plan)).transpose()?;
            let internal = |error| {
                Error::Plan(format!("Internal error in compiling {}; please report it: {error}", recipe.method))
            };
            verify(&plan, &mapped).map_err(internal)?;
            if placement == Placement::OutOfPlace {
                plan = plan.out_of_place()?;
                verify(&plan, &mapped).map_err(internal)?;
            }
            Ok(Arc::new(plan))
        };
        self.plans[usize::from(is_custom)].get_or_make(&recipe, || caller.once(make)).map(Some)
    }

    /// `bytes` is the size of one rank's input, or of all that it sends.
    pub fn explain(
        &mut self,
        kind: Kind,
        bytes: usize,
        asked: Option<&Method>,
        reduction: Reduction,
    ) -> Result<Explanation> {
        let (collective, ranks) = (kind.collective(), self.selector.devices().len());
        asked.iter().try_for_each(|method| method.check_fits(kind, ranks))?;
        let part_bytes = if matches!(kind, Kind::ReduceScatter | Kind::AllToAll | Kind::Scatter { .. }) {
            bytes.div_ceil(ranks)
        } else {
            bytes
        };
        let reduction = collective.folds().then_some(reduction);
        let wants_multicast = self.wants_multicast(asked, collective, self.input_bytes(collective, part_bytes));
        let no_multicast = wants_multicast.then(|| self.why_no_multicast(collective, reduction)).flatten();
        let asked = Method::without_switch(asked);
        let algorithm = match no_multicast {
            None if wants_multicast => Method::Multicast,
            _ => self.choose(collective, asked, reduction, part_bytes)?,
        };
        let demand = self.demand(kind, &algorithm)?;
        let cost = match (&demand, &algorithm) {
            (Some(demand), _) => self.selector.cost(demand),
            (None, &Method::BuiltIn(algorithm)) => self.cost(collective, algorithm)?,
            (None, custom) => bail!(Plan, "{custom} cannot run on {ranks} ranks"),
        };
        let is_inline =
            kind.is_collective() && bytes <= self.inline_bytes && asked.is_none_or(|asked| *asked == Method::DIRECT);
        let predicted_us = match self.selector.cluster().filter(|_| is_inline) {
            Some(cluster) => cluster.agreement_us(bytes * ranks),
            None => cost.microseconds(part_bytes) + self.staging_us(kind, bytes),
        };
        let transports = self.transports(demand.as_ref());
        Ok(Explanation { algorithm, transports, predicted_us, ucx: self.ucx.clone(), no_multicast })
    }

    /// Between nodes, the time of the copies between a GPU and pinned memory. No algorithm changes it.
    fn staging_us(&self, kind: Kind, bytes: usize) -> f64 {
        let devices = self.selector.devices();
        let has_gpus = devices.iter().any(|&device| device != Device::Host);
        if !has_gpus || self.ucx.as_ref().is_none_or(|ucx| ucx.takes_gpu_memory) {
            return 0.0;
        }
        let inputs = if matches!(kind, Kind::AllGather | Kind::Gather { .. }) { devices.len() } else { 1 };
        bytes as f64 * inputs as f64 / (Path::STAGED_GBPS * 1e3)
    }

    /// `None` if it would take the whole plan of a large world to tell.
    pub(super) fn demand(&self, kind: Kind, method: &Method) -> Result<Option<Demand>> {
        let ranks = self.selector.devices().len();
        Ok(Some(match kind {
            Kind::Gather { root } => Demand::of_pairs(ranks, (0..ranks).map(|rank| (rank, root))),
            Kind::Scatter { root } => Demand::of_pairs(ranks, (0..ranks).map(|rank| (root, rank))),
            Kind::SendRecv(pair) => Demand::of_pairs(ranks, [(pair.from, pair.to)]),
            Kind::Exchange { .. } => Demand::of_pairs(ranks, (0..ranks).map(|rank| (rank, (rank + 1) % ranks))),
            _ if is_large(ranks) => return Ok(None),
            _ if *method == Method::Multicast => Demand::of_multicast(kind.collective(), ranks),
            _ => Demand::of(&draft(&self.selector, kind.collective(), method, Partials::Exact))?,
        }))
    }

    /// The names of the links that carry a demand, or without one, of all links.
    pub(super) fn transports(&self, demand: Option<&Demand>) -> Vec<&'static str> {
        let ranks = self.selector.devices().len();
        let is_used = |link: &&Link| {
            let has_link = |(from, to)| self.selector.link(from, to) == *link;
            let Some(demand) = demand else { return self.selector.typical_pairs().any(has_link) };
            all_pairs(ranks).filter(|&(from, to)| ranks == 1 || from != to && demand.flow[from][to] > 0.0).any(has_link)
        };
        transport::all_links().filter(is_used).map(|link| link.name).collect()
    }
}

fn all_pairs(ranks: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..ranks).flat_map(move |from| (0..ranks).map(move |to| (from, to)))
}

fn rounds(reduction: Option<Reduction>) -> bool {
    reduction.is_some_and(|reduction| reduction.dtype.is_narrow_float() && reduction.needs_wide_partials())
}

/// The layout of a built-in plan, if it is in two levels.
fn two_level(selector: &Selector, collective: Collective, method: &Method) -> Option<TwoLevel> {
    let &Method::BuiltIn(algorithm) = method else { return None };
    match selector.cluster() {
        Some(cluster) => Some(TwoLevel::between_nodes(algorithm, collective, &cluster.nodes)),
        None if is_large(selector.devices().len()) && algorithm != Algorithm::Direct => {
            Some(TwoLevel::on_one_node(algorithm, collective, selector.order()))
        }
        None => None,
    }
}

/// The whole plan, as it is before lowering.
fn draft(selector: &Selector, collective: Collective, method: &Method, partials: Partials) -> Plan {
    if let Some(layout) = two_level(selector, collective, method) {
        return layout.plan(Placement::Usual, partials == Partials::Wide, 0..selector.devices().len());
    }
    match method {
        Method::Custom(plan) => {
            plan.compile(collective, partials == Partials::Exact, selector.cluster().map(|cluster| &cluster.nodes[..]))
        }
        Method::BuiltIn(algorithm) => algorithm.plan(collective, selector.order()),
        Method::Multicast => unreachable!("a call through the switch has no plan"),
    }
}

fn check_size(plan: &Plan) -> Result<()> {
    let (held, steps) =
        (plan.scratch.iter().sum::<usize>() + plan.links.len(), plan.lanes.iter().map(|lane| lane.steps.len()));
    // Without channels, only the lanes of one piece hear of each other.
    let (lanes, steps) = (if plan.channels.is_empty() { plan.ranks } else { plan.lanes.len() }, steps.sum::<usize>());
    if held > MOST_HELD || lanes * steps > MOST_EFFORT {
        bail!(
            Plan,
            "The plan is too large for these ranks: it comes to {steps} steps, with {held} scratch chunks and links"
        );
    }
    Ok(())
}

use super::*;
use crate::cost::Demand;
use crate::{Placement, Plan, Proof, Step, verify};
use proptest::prelude::*;
use std::collections::BTreeSet;
use std::ops::Range;

/// The limits of the executors: a control segment's channels, and the labels that a transfer's tag has room for.
const CHANNELS: usize = 1 << 16;
const LABELS: usize = 1 << 21;

fn built_ins(root: usize) -> impl Iterator<Item = (Algorithm, Collective)> {
    use Collective::*;
    let collectives = [AllReduce, Broadcast { root }, Reduce { root }, AllGather, ReduceScatter, AllToAll];
    let pairs = collectives.into_iter().flat_map(|collective| Algorithm::ALL.iter().map(move |&it| (it, collective)));
    pairs.filter(|&(algorithm, collective)| algorithm.for_collective(collective) == algorithm)
}

fn nodes_of(node_of: &[usize]) -> Vec<Vec<usize>> {
    let on = |node: usize| Vec::from_iter((0..node_of.len()).filter(|&rank| node_of[rank] == node));
    BTreeSet::from_iter(node_of.iter().copied()).into_iter().map(on).collect()
}

fn are_near(layout: &TwoLevel, one: usize, other: usize) -> bool {
    layout.is_one_node || layout.seats[one].node == layout.seats[other].node
}

/// The steps of those ranks' lanes, with each link's label for its index, and the rank at the other end of each link or channel.
fn lanes_of(plan: &Plan, ranks: Range<usize>) -> Vec<(usize, String)> {
    let rank_of = |lane: usize| plan.lanes[lane].rank;
    let describe = |step: &Step| {
        let is_wide = Vec::from_iter(step.chunks().map(|chunk| plan.wide.contains(chunk)));
        match *step {
            Step::Send { link, chunk } | Step::Recv { link, chunk } => {
                let crate::Link { from, to, piece, label } = plan.links[link];
                format!("{label} {piece:?} {} {} {chunk} {is_wide:?}", rank_of(from), rank_of(to))
            }
            Step::Signal(channel) => format!("{step:?} {}", rank_of(plan.channels[channel].to)),
            _ => format!("{step:?} {is_wide:?}"),
        }
    };
    let own = plan.lanes.iter().filter(|lane| ranks.contains(&lane.rank) && !lane.steps.is_empty());
    let mut lanes = Vec::from_iter(own.map(|lane| (lane.rank, lane.steps.iter().map(describe).collect())));
    lanes.sort_unstable();
    lanes
}

/// Proves the whole plan, and compares the share of some ranks with it.
fn assert_proved(layout: &TwoLevel, placement: Placement, widens: bool, ranks: Range<usize>) {
    let name = format!("{} {:?} {placement:?} on {} ranks", layout.algorithm, layout.collective, layout.ranks());
    let whole = layout.plan(placement, widens, 0..layout.ranks());
    assert_eq!(verify(&whole, &|a, b| are_near(layout, a, b)), Ok(Proof { same_bits: true }), "{name}");
    assert!(whole.channels.len() <= CHANNELS && whole.links.len() <= LABELS, "{name}");
    assert!(whole.links.iter().enumerate().all(|(index, link)| link.label == index), "{name}");

    let share = layout.plan(placement, widens, ranks.clone());
    assert!(lanes_of(&share, 0..layout.ranks()) == lanes_of(&whole, ranks), "{name}");
    assert_eq!((share.chunks, &share.scratch), (whole.chunks, &whole.scratch), "{name}");
    assert_eq!(share.wide.is_empty(), whole.wide.is_empty(), "{name}");
}

fn assert_all_proved(
    layout: impl Fn(Algorithm, Collective) -> Option<TwoLevel>,
    root: usize,
    widens: bool,
    ranks: Range<usize>,
) {
    for layout in built_ins(root).filter_map(|(algorithm, collective)| layout(algorithm, collective)) {
        assert_proved(&layout, Placement::Usual, widens, ranks.clone());
        if layout.collective.in_place() {
            assert_proved(&layout, Placement::OutOfPlace, !widens && !layout.is_one_node, ranks.clone());
        }
    }
}

#[test]
fn proves_every_built_in_plan_for_1024_ranks_on_128_nodes() {
    let nodes = nodes_of(&Vec::from_iter((0..MAX_RANKS).map(|rank| rank / 8)));
    assert_all_proved(
        |algorithm, collective| Some(TwoLevel::between_nodes(algorithm, collective, &nodes)),
        777,
        false,
        776..784,
    );
}

/// On one node, `:direct` needs no plan.
fn on_one_node(ranks: usize) -> impl Fn(Algorithm, Collective) -> Option<TwoLevel> {
    let order = Vec::from_iter(0..ranks);
    move |algorithm, collective| {
        (algorithm != Algorithm::Direct).then(|| TwoLevel::on_one_node(algorithm, collective, &order))
    }
}

#[test]
fn proves_every_built_in_plan_for_1024_ranks_on_one_node() {
    assert_all_proved(on_one_node(MAX_RANKS), 777, false, 776..784);
}

#[test]
fn proves_every_built_in_plan_for_large_worlds_of_odd_shapes() {
    for ranks in [65, 100, 131] {
        assert_all_proved(on_one_node(ranks), ranks / 3, false, 20..27);
    }
    let shapes: [fn(usize) -> usize; 4] = [|rank| rank, |rank| rank % 5, |rank| rank / 80, |rank| rank.min(30)];
    for node_of in shapes {
        let nodes = nodes_of(&Vec::from_iter((0..97).map(node_of)));
        assert_all_proved(
            |algorithm, collective| Some(TwoLevel::between_nodes(algorithm, collective, &nodes)),
            41,
            true,
            41..42,
        );
        assert_loads_are_the_plans(&nodes, 41);
    }
}

#[test]
fn the_labels_fit_however_1024_ranks_are_spread() {
    for nodes in [1024, 1017, 512, 2] {
        let nodes = nodes_of(&Vec::from_iter((0..MAX_RANKS).map(|rank| rank.min(nodes - 1))));
        for (algorithm, collective) in built_ins(0) {
            let loads = TwoLevel::between_nodes(algorithm, collective, &nodes).loads();
            assert!(loads.ranks.iter().map(|load| load.sent).sum::<usize>() <= LABELS, "{algorithm} {collective:?}");
        }
    }
}

#[test]
fn direct_folds_in_rank_order_over_one_connection_a_node_in_a_large_world() {
    let nodes = nodes_of(&Vec::from_iter((0..256).map(|rank| rank % 32)));
    let plan =
        TwoLevel::between_nodes(Algorithm::Direct, Collective::AllReduce, &nodes).plan(Placement::Usual, false, 0..256);
    let mut peers = vec![BTreeSet::new(); 256];
    for link in &plan.links {
        let (from, to) = (plan.lanes[link.from].rank, plan.lanes[link.to].rank);
        peers[from].insert(to);
        peers[to].insert(from);
    }
    assert_eq!(peers.iter().map(BTreeSet::len).max(), Some(31));

    // Follows each input through the copies and sends that bring it to the fold.
    let (mut carried, mut folds) = (vec![0; plan.links.len()], vec![]);
    for is_last_pass in [false, true] {
        for lane in &plan.lanes {
            let mut held = std::collections::HashMap::new();
            for step in &lane.steps {
                let origins = Vec::from_iter(step.chunks().map(|chunk| held.get(chunk).copied().unwrap_or(chunk.rank)));
                match step {
                    Step::Move { sources, completes: true, .. } if is_last_pass => {
                        folds.push(origins[..sources.len()].to_vec())
                    }
                    Step::Move { targets, .. } => _ = held.insert(targets[0], origins[0]),
                    Step::Send { link, .. } => carried[*link] = origins[0],
                    Step::Recv { link, chunk } => _ = held.insert(*chunk, carried[*link]),
                    _ => {}
                }
            }
        }
    }
    assert_eq!(folds, vec![Vec::from_iter(0..256); plan.chunks]);
}

fn assert_loads_are_the_plans(nodes: &[Vec<usize>], root: usize) {
    for (algorithm, collective) in built_ins(root) {
        let layout = TwoLevel::between_nodes(algorithm, collective, nodes);
        let demand = Demand::of(&layout.plan(Placement::Usual, false, 0..layout.ranks())).unwrap();
        assert_eq!(layout.loads(), demand.loads(|a, b| !are_near(&layout, a, b)), "{algorithm} {collective:?}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(60))]

    #[test]
    fn shares_and_loads_are_those_of_the_proved_whole(others in prop::collection::vec(0..12usize, 0..14), rank in 0..16usize, widens: bool) {
        let node_of = [&[0, 1], &others[..]].concat();
        let (nodes, rank) = (nodes_of(&node_of), rank % node_of.len());
        let layout = |algorithm, collective| Some(TwoLevel::between_nodes(algorithm, collective, &nodes));
        assert_all_proved(layout, rank / 2, widens, rank..rank + 1);
        assert_loads_are_the_plans(&nodes, rank);
    }
}

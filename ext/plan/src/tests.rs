use crate::cost::Demand;
use crate::*;
use ignis_error::Error;
use proptest::prelude::*;
use smallvec::smallvec;

fn everywhere(_: usize, _: usize) -> bool {
    true
}

fn nowhere(a: usize, b: usize) -> bool {
    a == b
}

fn built_ins(order: &[usize], root: usize) -> impl Iterator<Item = (Algorithm, Plan)> {
    use Collective::*;
    let collectives = [AllReduce, Broadcast { root }, Reduce { root }, AllGather, ReduceScatter, AllToAll];
    let pairs = collectives
        .into_iter()
        .flat_map(|collective| Algorithm::ALL.iter().map(move |&algorithm| (algorithm, collective)));
    pairs
        .filter(|&(algorithm, collective)| algorithm.for_collective(collective) == algorithm)
        .map(|(algorithm, collective)| (algorithm, algorithm.plan(collective, order)))
}

fn in_order(ranks: usize) -> Vec<usize> {
    (0..ranks).collect()
}

fn assert_proved(algorithm: Algorithm, plan: &Plan, mapped: &dyn Fn(usize, usize) -> bool) {
    assert_eq!(
        verify(plan, mapped),
        Ok(Proof { same_bits: true }),
        "{algorithm} {:?} on {} ranks",
        plan.collective,
        plan.ranks
    );
}

fn rejection(plan: &Plan) -> String {
    match verify(plan, &everywhere) {
        Err(Error::Plan(message)) => message,
        other => panic!("expected a plan error, got {other:?} for {plan:#?}"),
    }
}

#[test]
fn proves_every_built_in_plan_for_1_to_64_ranks() {
    for ranks in 1..=SMALL_WORLD {
        built_ins(&in_order(ranks), ranks / 3)
            .for_each(|(algorithm, plan)| assert_proved(algorithm, &plan, &everywhere));
    }
}

#[test]
fn proves_every_built_in_plan_with_every_link_proxied() {
    for ranks in (1..=17).chain([33, SMALL_WORLD]) {
        for (algorithm, plan) in built_ins(&in_order(ranks), ranks / 3) {
            assert_proved(algorithm, &lower(&plan, &nowhere), &nowhere);
        }
    }
}

/// Every built-in plan for ranks on those nodes.
fn across(node_of: &[usize], root: usize, widens: bool) -> Vec<(Algorithm, Plan)> {
    let on = |node| Vec::from_iter((0..node_of.len()).filter(|&rank| node_of[rank] == node));
    let nodes: Vec<_> = (0..SMALL_WORLD).map(on).filter(|ranks| !ranks.is_empty()).collect();
    let plan = |(algorithm, plan): (Algorithm, Plan)| {
        let layout = TwoLevel::between_nodes(algorithm, plan.collective, &nodes);
        (algorithm, layout.plan(Placement::Usual, widens, 0..node_of.len()))
    };
    built_ins(&in_order(node_of.len()), root).map(plan).collect()
}

#[test]
fn proves_every_built_in_plan_for_64_ranks_on_several_nodes() {
    for per_node in [1, 4, 31] {
        let node_of = Vec::from_iter((0..SMALL_WORLD).map(|rank| rank / per_node));
        for (algorithm, plan) in across(&node_of, 9, false) {
            assert_proved(algorithm, &plan, &|a, b| node_of[a] == node_of[b]);
        }
    }
}

#[test]
fn proves_the_out_of_place_form_of_every_built_in_plan() {
    for ranks in [1, 2, 3, 5, 8, 17] {
        let node_of = Vec::from_iter((0..ranks).map(|rank| rank / 2));
        let prove = |algorithm, plan: Plan, mapped: &dyn Fn(usize, usize) -> bool| {
            if plan.collective.in_place() {
                assert_proved(algorithm, &plan.out_of_place().unwrap(), mapped);
            }
        };
        for (algorithm, plan) in built_ins(&in_order(ranks), ranks / 3) {
            prove(algorithm, lower(&plan, &nowhere), &nowhere);
            prove(algorithm, plan, &everywhere);
        }
        for (algorithm, plan) in across(&node_of, ranks / 3, true) {
            prove(algorithm, plan, &|a, b| node_of[a] == node_of[b]);
        }
    }
}

#[test]
fn rejects_an_out_of_place_plan_that_writes_an_input() {
    let in_place = Algorithm::Ring.plan(Collective::AllReduce, &in_order(3));
    let plan = Plan { placement: Placement::OutOfPlace, ..in_place };
    assert!(rejection(&plan).contains("which must stay unchanged"));
}

#[test]
fn a_ring_of_nodes_sends_each_piece_twice_round_and_only_to_the_next_node() {
    let nodes = [vec![0, 1, 2], vec![3], vec![4, 5], vec![6, 7]];
    let layout = TwoLevel::between_nodes(Algorithm::Ring, Collective::AllReduce, &nodes);
    let flow = Demand::of(&layout.plan(Placement::Usual, false, 0..8)).unwrap().flow;
    for (from, to) in (0..4).flat_map(|from| (0..4).map(move |to| (from, to))).filter(|(from, to)| from != to) {
        let parts: f64 = nodes[from]
            .iter()
            .flat_map(|&one| nodes[to].iter().map(|&other| flow[one][other]).collect::<Vec<_>>())
            .sum();
        assert!((parts - if to == (from + 1) % 4 { 1.5 } else { 0.0 }).abs() < 1e-9, "{parts} from {from} to {to}");
    }
}

#[test]
fn rejects_two_nodes_that_both_send_before_they_receive() {
    let mut builder = Builder::new(Collective::AllToAll, 2, 1);
    let (lanes, mut receives) = ([0, 1].map(|rank| builder.lane(rank, 0)), vec![]);
    for piece in builder.pieces() {
        let (from, to) = (piece.part / 2, piece.part % 2);
        let (source, target) = (builder.input(from, piece), builder.output(to, piece));
        if from == to {
            builder.deliver(lanes[from], smallvec![source], smallvec![target]);
        } else {
            let link = builder.new_link_for(piece, lanes[from], lanes[to]);
            builder.push(lanes[from], Step::Send { link, chunk: source });
            receives.push((lanes[to], Step::Recv { link, chunk: target }));
        }
    }
    receives.into_iter().for_each(|(lane, step)| builder.push(lane, step));
    let mut plan = builder.finish();
    assert!(rejection(&plan).contains("deadlocks"));
    plan.links.iter_mut().for_each(|link| link.piece = None);
    assert!(verify(&plan, &nowhere).is_ok());
}

#[test]
fn rejects_a_transfer_between_nodes_from_another_ranks_memory() {
    // Ranks 0 and 1 share a node, and `sender` sends rank 0's tensor to rank 2.
    let broadcast_through = |sender: usize| {
        let mut builder = Builder::new(Collective::Broadcast { root: 0 }, 3, 1);
        let piece = builder.pieces().next().unwrap();
        let [from, to] = [sender, 2].map(|rank| builder.lane(rank, 0));
        let source = builder.input(0, piece);
        let [near, far] = [1, 2].map(|rank| builder.output(rank, piece));
        let link = builder.new_link_for(piece, from, to);
        builder.deliver(from, smallvec![source], smallvec![near]);
        builder.push(from, Step::Send { link, chunk: source });
        builder.push(to, Step::Recv { link, chunk: far });
        builder.finish()
    };
    assert!(verify(&broadcast_through(0), &everywhere).is_ok());
    assert!(rejection(&broadcast_through(1)).contains("which is another rank's"));
}

proptest! {
    #![proptest_config(crate::seeded(60))]

    #[test]
    fn proves_any_spread_over_nodes(others in prop::collection::vec(0..6usize, 0..11), root in 0..12usize, widens: bool) {
        let node_of = [&[0, 1], &others[..]].concat();
        for (algorithm, plan) in across(&node_of, root % node_of.len(), widens) {
            assert_proved(algorithm, &plan, &|a, b| node_of[a] == node_of[b]);
            prop_assert!(plan.channels.is_empty());
            for step in plan.lanes.iter().flat_map(|lane| &lane.steps) {
                if let Step::Move { sources, targets, completes } = step {
                    let is_partial = sources.len() > 1 && !completes;
                    prop_assert!(targets.iter().all(|target| plan.wide.contains(target) == (widens && is_partial)));
                }
            }
        }
    }

    #[test]
    fn proves_any_ring_order_root_and_mix_of_links(
        order in (1..10usize).prop_flat_map(|ranks| Just(in_order(ranks)).prop_shuffle()),
        root in 0..10usize,
        links in any::<u128>(),
    ) {
        let mapped = |a: usize, b: usize| a == b || links >> (a * 10 + b) & 1 == 1;
        for (algorithm, plan) in built_ins(&order, root % order.len()) {
            assert_proved(algorithm, &lower(&plan, &mapped), &mapped);
        }
    }
}

#[test]
fn rejects_a_plan_with_any_one_step_dropped() {
    for ranks in [2, 3, 5] {
        for (_, plan) in
            built_ins(&in_order(ranks), 1).flat_map(|(name, plan)| [(name, lower(&plan, &nowhere)), (name, plan)])
        {
            for lane in 0..plan.lanes.len() {
                for step in 0..plan.lanes[lane].steps.len() {
                    let mut damaged = plan.clone();
                    damaged.lanes[lane].steps.remove(step);
                    rejection(&damaged);
                }
            }
        }
    }
}

/// With its signal gone too, the counts still balance: only the run on symbols can notice.
#[test]
fn rejects_a_wait_removed_with_its_signal() {
    for collective in [Collective::AllReduce, Collective::Reduce { root: 0 }, Collective::Broadcast { root: 2 }] {
        for algorithm in [Algorithm::Ring, Algorithm::Tree, Algorithm::DoubleBinaryTree] {
            let plan = algorithm.plan(collective, &in_order(7));
            assert!(!plan.channels.is_empty());
            for channel in 0..plan.channels.len() {
                let mut damaged = plan.clone();
                damaged.channels[channel].credits = 0;
                for lane in &mut damaged.lanes {
                    lane.steps.retain(|step| *step != Step::Wait(channel) && *step != Step::Signal(channel));
                }
                let message = rejection(&damaged);
                assert!(
                    ["races with", "lacks", "before anything"].iter().any(|text| message.contains(text)),
                    "{message}"
                );
            }
        }
    }
}

#[test]
fn rejects_a_deadlock() {
    let mut plan = Algorithm::Ring.plan(Collective::Reduce { root: 0 }, &in_order(4));
    plan.channels.iter_mut().for_each(|channel| channel.credits = 0);
    assert!(rejection(&plan).contains("deadlocks"));
}

fn input(rank: usize, index: usize) -> Chunk {
    Chunk { rank, buffer: Buffer::Input, index }
}

fn one_move(collective: Collective, chunks: usize, sources: Chunks, targets: Chunks, completes: bool) -> Plan {
    let mut builder = Builder::new(collective, 2, chunks);
    let lane = builder.lane(0, 0);
    builder.push(lane, Step::Move { sources, targets, completes });
    builder.finish()
}

#[test]
fn names_what_is_wrong_with_a_move() {
    use Collective::{AllReduce, Reduce};
    let both = || smallvec![input(0, 0), input(1, 0)];
    let cases = [
        (one_move(AllReduce, 1, smallvec![input(0, 0), input(0, 0)], both(), true), "input of rank 0 twice"),
        (one_move(AllReduce, 1, both(), smallvec![input(0, 0)], true), "rank 1's input[0] lacks the input of rank 0"),
        (one_move(AllReduce, 1, both(), both(), false), "divide twice or never"),
        (one_move(AllReduce, 1, both(), smallvec![input(0, 1)], true), "out of range"),
        (one_move(AllReduce, 2, smallvec![input(0, 0), input(1, 1)], both(), true), "two different chunks"),
        (one_move(AllReduce, 2, both(), smallvec![input(0, 1)], true), "another chunk's data"),
        (one_move(Reduce { root: 0 }, 1, both(), both(), true), "must stay unchanged"),
    ];
    for (plan, expected) in cases {
        assert!(rejection(&plan).contains(expected), "{}", rejection(&plan));
    }
}

#[test]
fn rejects_a_wide_partial_result_among_the_late_sources_of_a_move() {
    let nodes = [Vec::from_iter(0..70), vec![70, 71]];
    let layout = TwoLevel::between_nodes(Algorithm::Tree, Collective::Reduce { root: 0 }, &nodes);
    let mut plan = layout.plan(Placement::Usual, true, 0..72);
    assert!(verify(&plan, &everywhere).is_ok());
    for step in plan.lanes.iter_mut().flat_map(|lane| &mut lane.steps) {
        if let Step::Move { sources, .. } = step {
            sources.reverse();
        }
    }
    assert!(rejection(&plan).contains("after its first 64 sources"));
}

#[test]
fn rejects_a_remote_access_over_a_proxied_link() {
    let plan = Algorithm::Ring.plan(Collective::AllReduce, &in_order(2));
    assert!(verify(&plan, &nowhere).unwrap_err().to_string().contains("cannot address"));
}

#[test]
fn notices_ranks_that_fold_in_different_orders() {
    let mut builder = Builder::new(Collective::AllReduce, 2, 1);
    let (lane, copy) = (builder.lane(0, 0), builder.new_scratch(0));
    builder.deliver(lane, smallvec![input(0, 0)], smallvec![copy]);
    builder.deliver(lane, smallvec![copy, input(1, 0)], smallvec![input(0, 0)]);
    builder.deliver(lane, smallvec![input(1, 0), copy], smallvec![input(1, 0)]);
    assert_eq!(verify(&builder.finish(), &everywhere), Ok(Proof { same_bits: false }));
}

#[test]
fn a_ring_sends_only_to_the_next_rank_and_as_little_as_can_be() {
    let order = [2, 0, 3, 1];
    let demand = Demand::of(&Algorithm::Ring.plan(Collective::AllReduce, &order)).unwrap();
    for (position, &from) in order.iter().enumerate() {
        for to in (0..4).filter(|&to| to != from) {
            assert_eq!(demand.flow[from][to], if to == order[(position + 1) % 4] { 2.0 * 3.0 / 4.0 } else { 0.0 });
        }
    }
}

#[test]
fn the_double_tree_is_shallow_and_spreads_the_load() {
    let busiest = |algorithm: Algorithm| {
        let demand = Demand::of(&algorithm.plan(Collective::AllReduce, &in_order(64))).unwrap();
        let sent = (0..64).map(|from| demand.flow[from].iter().sum::<f64>() - demand.flow[from][from]);
        (demand.hops, sent.fold(0.0, f64::max))
    };
    assert_eq!(busiest(Algorithm::Tree), (11, 3.0));
    assert_eq!(busiest(Algorithm::DoubleBinaryTree), (11, 2.0));
}

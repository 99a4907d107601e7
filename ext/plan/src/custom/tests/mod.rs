//! spec/plans/ checks the proof against a simulator. Here the engine's own verifier checks the compiler.

mod author;
mod fuzz;

use super::*;
use crate::{Buffer, Chunk, Step, lower, verify};
use author::{Author, Dice};
use proptest::prelude::*;
use rustc_hash::FxHashMap;

const COLLECTIVES: [&str; 6] = ["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all"];

fn moves(plan: &Plan) -> Vec<(usize, usize)> {
    let steps = plan.lanes.iter().flat_map(|lane| &lane.steps);
    steps
        .filter_map(|step| {
            if let Step::Move { sources, targets, .. } = step { Some((sources.len(), targets.len())) } else { None }
        })
        .collect()
}

/// Only reads are kept apart from the next tile.
fn every_write_to_scratch_is_read(plan: &Plan) -> bool {
    let (mut read, mut written) = (Vec::<Chunk>::new(), Vec::<Chunk>::new());
    for step in plan.lanes.iter().flat_map(|lane| &lane.steps) {
        if let Step::Move { sources, targets, .. } = step {
            read.extend(sources);
            written.extend(targets.iter().filter(|chunk| chunk.buffer == Buffer::Scratch));
        }
    }
    let count = |list: &[Chunk], chunk: &Chunk| list.iter().filter(|other| *other == chunk).count();
    written.iter().all(|chunk| count(&read, chunk) >= count(&written, chunk))
}

/// Runs six tiles as a GPU does: without the implied channels, and with two slots for packets. Some lanes are slow.
fn run_with_real_packets(plan: &Plan, dice: &mut Dice) {
    let (mut places, mut held) = (vec![(0, 0); plan.lanes.len()], FxHashMap::default());
    let mut counts = Vec::from_iter(plan.channels.iter().map(|channel| channel.credits));
    let mut lanes = Vec::from_iter(0..plan.lanes.len());
    let mut attempt = |lane: usize| {
        let (tile, index) = places[lane];
        let slot = |chunk: &Chunk| (*chunk, if plan.packets.contains_key(chunk) { tile % 2 } else { 0 });
        match plan.lanes[lane].steps[index] {
            _ if tile == 6 => return false,
            Step::Signal(channel) => counts[channel] += 1,
            Step::Wait(channel) if plan.channels[channel].is_implied => {}
            Step::Wait(channel) if counts[channel] == 0 => return false,
            Step::Wait(channel) => counts[channel] -= 1,
            Step::Move { ref sources, ref targets, .. } => {
                let is_stale = |chunk: &&Chunk| held.get(&slot(chunk)) != Some(&tile);
                if sources.iter().filter(is_stale).any(|chunk| plan.packets.contains_key(chunk)) {
                    return false;
                }
                assert!(sources.iter().filter(is_stale).all(|chunk| chunk.buffer != Buffer::Scratch));
                held.extend(targets.iter().map(|chunk| (slot(chunk), tile)));
            }
            _ => unreachable!(),
        }
        places[lane] = if index + 1 == plan.lanes[lane].steps.len() { (tile + 1, 0) } else { (tile, index + 1) };
        true
    };
    while let Some(position) = lanes.iter().position(|&lane| attempt(lane)) {
        if dice.below(8) == 0 {
            let other = dice.below(lanes.len());
            lanes.swap(position, other);
        }
    }
    assert!(places.iter().all(|&(tile, _)| tile == 6), "packets were overwritten before they were read");
}

proptest! {
    #![proptest_config(crate::seeded(6000))]

    #[test]
    fn compiles_any_right_script_for_any_links_nodes_and_root(seed: u64, links: u64) {
        let dice = &mut Dice(seed | 1);
        let custom = Custom::prove(Author::write(dice)).unwrap();
        prop_assert_eq!(&Custom::read(custom.to_json().as_bytes(), "saved", None).unwrap(), &custom);
        let ranks = custom.header().ranks as usize;
        let collective = Collective::named(&custom.header().collective, dice.below(ranks)).unwrap();
        let node_of = Vec::from_iter((0..ranks).map(|_| dice.below(3)));
        let nodes = (0..3).map(|node| Vec::from_iter((0..ranks).filter(|&rank| node_of[rank] == node)));
        let nodes = Vec::from_iter(nodes.filter(|ranks| !ranks.is_empty()));
        let mapped = |a: usize, b: usize| a == b || links >> (a * 8 + b) & 1 == 1;
        for fuses_folds in [false, true] {
            let plan = custom.compile(collective, fuses_folds, None);
            verify(&plan, &|_, _| true).unwrap();
            prop_assert!(every_write_to_scratch_is_read(&plan));
            verify(&lower(&plan, &mapped), &mapped).unwrap();
            (0..4).for_each(|_| run_with_real_packets(&plan, dice));
            let across = custom.compile(collective, fuses_folds, Some(&nodes));
            verify(&across, &|a, b| node_of[a] == node_of[b]).unwrap();
            prop_assert!(across.channels.is_empty());
            if collective.in_place() {
                verify(&lower(&plan, &mapped).out_of_place().unwrap(), &mapped).unwrap();
                verify(&across.out_of_place().unwrap(), &|a, b| node_of[a] == node_of[b]).unwrap();
            }
        }
    }
}

#[test]
fn a_built_in_plan_compiles_back_to_no_more_than_it_was() {
    for (ranks, name) in [2, 3, 5, 8, 64].into_iter().flat_map(|ranks| COLLECTIVES.map(|name| (ranks, name))) {
        for &algorithm in Algorithm::ALL {
            let collective = Collective::named(name, ranks / 2).unwrap();
            let custom = Custom::builtin(collective, algorithm, ranks).unwrap();
            let (plan, original) =
                (custom.compile(collective, false, None), algorithm.plan(collective, &Vec::from_iter(0..ranks)));
            assert!(custom.folds_in_same_order() && verify(&plan, &|_, _| true).unwrap().same_bits);
            assert!(moves(&plan).len() <= moves(&original).len(), "{algorithm} {name} {ranks}");
            assert!(plan.channels.len() <= original.channels.len(), "{algorithm} {name} {ranks}");
        }
    }
}

/// Rank 0 folds the other two ranks' inputs one after the other, and puts the sum back.
const CHAIN: &str = r#"{"format": "ignis-collective-plan", "version": 1, "name": null,
  "header": {"collective": "all_reduce", "ranks": 3, "chunks": 1, "root": 0, "instances": 1, "in_place": true,
    "overwrites_input": false, "double_scratch": false, "scratch": [1, 0, 0], "semaphores": [[], [], []]},
  "blocks": [
    {"rank": 1, "tb": 0, "steps": [{"op": "signal", "peer": 0, "channel": 0}, {"op": "wait", "peer": 0, "channel": 0}]},
    {"rank": 2, "tb": 0, "steps": [{"op": "signal", "peer": 0, "channel": 0}, {"op": "wait", "peer": 0, "channel": 0}]},
    {"rank": 0, "tb": 0, "steps": [{"op": "wait", "peer": 1, "channel": 0}, {"op": "wait", "peer": 2, "channel": 0},
      {"op": "move", "from": [[1, "input", 0]], "to": [[0, "scratch", 0]], "count": 1},
      {"op": "move", "from": [[0, "input", 0], [0, "scratch", 0]], "to": [[0, "input", 0]], "count": 1},
      {"op": "move", "from": [[0, "input", 0], [2, "input", 0]], "to": [[0, "input", 0]], "count": 1},
      {"op": "move", "from": [[0, "input", 0]], "to": [[1, "input", 0]], "count": 1},
      {"op": "move", "from": [[0, "input", 0]], "to": [[2, "input", 0]], "count": 1},
      {"op": "signal", "peer": 1, "channel": 0}, {"op": "signal", "peer": 2, "channel": 0}]}]}"#;

#[test]
fn fuses_copies_always_and_folds_only_where_that_rounds_nothing() {
    let custom = Custom::read(CHAIN.as_bytes(), "chain", None).unwrap();
    let [rounded, exact] = [false, true].map(|fuses_folds| custom.compile(Collective::AllReduce, fuses_folds, None));
    assert_eq!((moves(&rounded), moves(&exact)), (vec![(2, 1), (2, 3)], vec![(3, 3)]));
    assert!(exact.channels.is_empty() && exact.scratch == [0; 3]);
}

//! The built-in algorithms between nodes, in two levels. For each piece, one rank of every node is the node leader. It
//! folds the inputs of its node, takes part in the ring or tree of leaders, and hands the result round its node. So a
//! piece crosses between two nodes at most once each way, and different pieces keep different ranks busy.
//!
//! `:direct` folds at the owner alone, in rank order, and only its result comes down through the leaders.

use super::route::{self, Route, Tree};
use super::{Algorithm, Trunk};
use crate::{Builder, Collective, Plan, Step};
use smallvec::smallvec;

/// Up to this many nodes, a ring's pieces go up and down in lanes of their own, so that two tiles are under way at
/// once. A longer ring keeps its links busy anyway.
const SHORT_RING: usize = 8;
/// The most ranks of a node among which the role of node leader rotates.
const MOST_SHIFTS: usize = 8;

pub fn plan(algorithm: Algorithm, collective: Collective, nodes: &[Vec<usize>], widens: bool) -> Plan {
    let (ranks, count) = (nodes.iter().map(Vec::len).sum::<usize>(), nodes.len());
    // Each rank's node, and its place there.
    let mut seats = vec![(0, 0); ranks];
    for (node, members) in nodes.iter().enumerate() {
        members.iter().enumerate().for_each(|(place, &rank)| seats[rank] = (node, place));
    }
    let is_near = |one: usize, other: usize| seats[one].0 == seats[other].0;
    if collective == Collective::AllToAll {
        return all_pairs(ranks, &is_near);
    }

    let (pattern, is_direct, all) = (algorithm.pattern(), algorithm == Algorithm::Direct, Vec::from_iter(0..count));
    // `:tree` is for short calls, which more pieces would only slow.
    let rotates = collective.in_place() && !matches!(algorithm, Algorithm::Direct | Algorithm::Tree);
    let shifts = if rotates { nodes.iter().map(Vec::len).fold(1, usize::max).min(MOST_SHIFTS) } else { 1 };
    let has_own_pieces = is_direct && collective == Collective::AllReduce;
    let chunks = if has_own_pieces { ranks } else { pattern.turns(collective, count) * shifts };
    let mut builder = Builder::new(collective, ranks, chunks);
    builder.widens = widens;
    let routes = builder.pieces().enumerate().map(|(number, piece)| {
        let owner = if has_own_pieces { Some(piece.index) } else { route::fixed_root(collective, piece) };
        let (shift, turn) = (piece.index % shifts, piece.index / shifts);
        let Trunk { home, up, down, fills_links } = pattern.trunk(&all, turn, owner.map(|owner| seats[owner].0));
        let owner = owner.unwrap_or(nodes[home][shift % nodes[home].len()]);
        let place = if collective.in_place() && !is_direct { shift } else { seats[owner].1 };
        let leader = |node: usize| if node == home { owner } else { nodes[node][place % nodes[node].len()] };
        let grow = |trunk: &[(usize, usize)]| {
            let leaves = (0..ranks).map(|rank| (rank, leader(seats[rank].0))).filter(|(rank, above)| rank != above);
            Tree::new(ranks, trunk.iter().map(|&(one, other)| (leader(one), leader(other))).chain(leaves), owner)
        };
        let from_all = || Tree::new(ranks, (1..ranks).map(|step| ((owner + step) % ranks, owner)), owner);
        let (up, down) = (if is_direct { from_all() } else { grow(&up) }, grow(&down));
        let has_two_lanes = count <= SHORT_RING || !fills_links;
        Route { piece, up, down, lanes: [2 * number, 2 * number + usize::from(has_two_lanes)] }
    });
    let routes = routes.collect();
    route::follow(builder, routes, &is_near)
}

fn all_pairs(ranks: usize, is_near: &dyn Fn(usize, usize) -> bool) -> Plan {
    let mut builder = Builder::new(Collective::AllToAll, ranks, 1);
    for piece in builder.pieces() {
        let (from, to) = (piece.part / ranks, piece.part % ranks);
        let (source, target, lane) =
            (builder.input(from, piece), builder.output(to, piece), builder.lane(from, piece.part));
        if is_near(from, to) {
            builder.deliver(lane, smallvec![source], smallvec![target]);
        } else {
            let receiver = builder.lane(to, piece.part);
            let link = builder.new_link_for(piece, lane, receiver);
            builder.push(lane, Step::Send { link, chunk: source });
            builder.push(receiver, Step::Recv { link, chunk: target });
        }
    }
    builder.finish()
}

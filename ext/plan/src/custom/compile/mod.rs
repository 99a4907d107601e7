//! Turns what a proof has found into a plan for the executors. That plan is verified again, like a built-in one.

mod fuse;
mod nodes;
mod place;
mod signals;

use super::proof::Proof;
use crate::{Collective, Plan};

/// `collective` may have another root than the script. `nodes` has the ranks of each, if there are several.
pub fn compile(proof: &Proof, collective: Collective, fuses_folds: bool, nodes: Option<&[Vec<usize>]>) -> Plan {
    let flow = fuse::fuse(&proof.flow, fuses_folds, |cell| place::is_input(&proof.layout, cell));
    let (builder, moves) = place::place(&proof.layout, &flow, collective);
    match nodes {
        Some(nodes) => nodes::spread(&builder, moves, nodes),
        None => signals::weave(builder, moves),
    }
}

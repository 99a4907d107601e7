//! Turns what a proof has found into a plan for the executors. That plan is verified again, like a built-in one.

mod fuse;
mod hosts;
mod place;
mod signals;

use super::proof::Proof;
use crate::plan::{Collective, Plan};

/// `collective` may have another root than the script. `hosts` has the ranks of each, if there are several.
pub fn compile(proof: &Proof, collective: Collective, fuses_folds: bool, hosts: Option<&[Vec<usize>]>) -> Plan {
    let flow = fuse::fuse(&proof.flow, fuses_folds, |cell| place::is_input(&proof.layout, cell));
    let (builder, moves) = place::place(&proof.layout, &flow, collective);
    match hosts {
        Some(hosts) => hosts::spread(&builder, moves, hosts),
        None => signals::weave(builder, moves),
    }
}

//! Proves a script right under every schedule, also when one call runs into the next.

pub mod acts;
pub mod flow;
pub mod layout;
mod order;
mod races;
pub mod schedule;

use super::script::Script;
use acts::Acts;
use flow::Flow;
use ignis_error::{Error, Result};
use layout::Layout;
use order::Order;
use races::Accesses;

pub struct Proof {
    pub layout: Layout,
    pub flow: Flow,
    pub same_order: bool,
}

/// The script's blocks must be in order. What runs is the flow of a single iteration of its loops, tile after tile. The
/// proof of two iterations only holds their author to what a loop means.
pub fn prove(script: &Script) -> Result<Proof> {
    let proof = prove_iterations(script, 1)?;
    let repeated = script.unit().map(|_| prove_iterations(script, 2)).transpose();
    repeated.map(|_| proof).map_err(|error| {
        Error::Plan(format!(
            "Once a pipeline repeats, so do the signals and waits in it, and then the plan is wrong. {error}"
        ))
    })
}

/// The checks go from the fault that explains the most to the one that explains the least.
fn prove_iterations(script: &Script, iterations: usize) -> Result<Proof> {
    let acts = Acts::new(script, iterations)?;
    let schedule = schedule::find(&acts)?;
    let mut order = Order::new(&acts, &schedule)?;
    order.needs().iter().try_for_each(|needs| schedule::check_rivals(&acts, needs))?;
    let accesses = Accesses::trace(&acts, &mut order)?;
    let (flow, same_order) = flow::follow(&acts, &schedule)?;
    accesses.check_tensors()?;
    schedule::check_balance(&acts)?;
    accesses.check_scratch()?;
    Ok(Proof { layout: acts.layout, flow, same_order })
}

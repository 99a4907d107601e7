//! The all-reduces of the test. In each, every rank sends to every other and gets its result from all.

use super::bounded::{Bound, Bounded, fail_test, test_failed};
use super::tensors::Tensors;
use super::{Candidate, Outcome, Started, gather, give_up, members_of};
use crate::communicator::{Kind, Method, Options, Request};
use crate::control::Members;
use crate::exec::gpu::Order;
use crate::topology::Selector;
use ignis_error::{Error, Result};
use ignis_plan::{Algorithm, DType, KERNEL_RANKS, is_large};
use ignis_sys::Caller;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// Short enough for packets among 32 ranks. No length is a whole number of vectors.
const SHORT_ELEMENTS: usize = 259;
/// Too long for packets.
const LONG_BYTES: usize = 68 << 10;
/// A unit's slice is a multiple of this.
const TILE_BYTES: usize = 4 << 10;

/// The ways in which a communicator's calls can travel.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Routes {
    pub has_slots: bool,
    /// Whether kernels may also read and write their peers' Buffers, in place of slots.
    pub addresses_buffers: bool,
    /// Whether `:auto` may choose a plan on one node.
    pub runs_plans: bool,
    pub gives_ucx_gpu_memory: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// On a stream if the ranks have GPUs, and through slots if there are any.
    Usual,
    WithoutSlots,
    Ring,
    /// UCX is given tensors on a GPU only in such a call.
    WithoutStream,
}

struct Case {
    /// Completes "an all-reduce".
    name: &'static str,
    route: Route,
    elements: usize,
    /// Later runs have other numbers at the same addresses, which shows stale data and flags.
    runs: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    /// Whether a call has not ended. A process that only hears of the failure cannot tell otherwise.
    pub is_stall: bool,
    /// Whether it was given less time than a verdict on a link takes.
    pub was_hurried: bool,
    case: usize,
    pub rank: usize,
    pub cause: String,
}

impl Failure {
    /// Of those that the processes have seen.
    pub fn most_telling(all: Vec<Self>) -> Self {
        all.into_iter().min_by_key(|failure| (failure.is_stall, failure.case)).expect("a group has processes")
    }
}

fn cases(routes: Routes, selector: &Selector, local_ranks: usize) -> Vec<Case> {
    let long = LONG_BYTES.next_multiple_of(TILE_BYTES * selector.units().min(KERNEL_RANKS)) / 4 - 1;
    let (short_name, long_name) = match routes.has_slots {
        true => ("as packets through slots", "as tiles through slots"),
        false => ("of a short tensor", "of a long tensor"),
    };
    // Packets take two sets of slots in turn, so only a third run uses one again.
    let short = Case { name: short_name, route: Route::Usual, elements: SHORT_ELEMENTS, runs: 3 };
    let others = [
        (true, long_name, Route::Usual),
        (routes.addresses_buffers, "on the peers' Buffers", Route::WithoutSlots),
        (routes.runs_plans, "round a ring", Route::Ring),
        (routes.gives_ucx_gpu_memory, "on GPU memory that UCX is given", Route::WithoutStream),
    ];
    let others = others.into_iter().filter(|&(applies, ..)| applies && !is_large(local_ranks));
    [short].into_iter().chain(others.map(|(_, name, route)| Case { name, route, elements: long, runs: 2 })).collect()
}

/// Every process comes to the same kind of outcome.
pub fn make_all<C: Candidate>(mut candidate: C, options: &Options, caller: &mut dyn Caller) -> Started<Outcome<C>> {
    let members = members_of(&mut candidate);
    let most_local = members.as_ref().map_or(options.devices.len(), |members| members.ranks.most());
    let cases = cases(candidate.routes(), candidate.selector(), most_local);
    let first_rank = members.as_ref().map_or(0, |members| members.own_ranks().start);
    let (size, longest) = (candidate.selector().devices().len(), cases.iter().map(|case| case.elements).max());
    let tensors = match Tensors::new(&options.devices, first_rank, size, longest.unwrap_or(0), caller) {
        Ok(tensors) => tensors,
        Err(error) => return Err(give_up(candidate, error, caller)),
    };

    let bound = Bound::new(members.as_deref(), size, options.timeout);
    let mut test = Test { candidate, bound, members, tensors, case: 0, wrong: None };
    let Err(error) = test.run(&cases, caller) else {
        test.candidate.forget_calls();
        return Ok(Outcome::Passed(test.candidate));
    };
    let Test { candidate, members, tensors, case, wrong, .. } = test;
    let is_verdict = match members.and_then(|members| members.first_error()) {
        // A kernel has found a peer's header garbled.
        Some(Error::Mismatch(_)) => true,
        first_error => first_error.as_ref().unwrap_or(&error) == &test_failed(),
    };
    let (error, group) = give_up(candidate, error, caller);
    if !is_verdict || error == Error::Interrupted {
        return Err((error, group));
    }
    if let Err(error) = tensors.await_streams(options.timeout, caller) {
        return Err((error, group));
    }
    let what = match wrong {
        Some(Wrong { count, .. }) => format!("got {count} of {} numbers wrong", cases[case].elements),
        None => "did not end, as when a flag never arrives".into(),
    };
    let (rank, cause) = (wrong.map_or(first_rank, |it| it.rank), format!("an all-reduce {} {what}", cases[case].name));
    Ok(Outcome::Failed(
        Failure { is_stall: wrong.is_none(), was_hurried: bound.is_cut_short, case, rank, cause },
        group,
    ))
}

#[derive(Clone, Copy)]
pub struct Wrong {
    pub rank: usize,
    pub count: usize,
}

struct Test<C> {
    candidate: C,
    bound: Bound,
    members: Option<Arc<Members>>,
    tensors: Tensors,
    /// The index of the case that is running.
    case: usize,
    wrong: Option<Wrong>,
}

impl<C: Candidate> Test<C> {
    fn run(&mut self, cases: &[Case], caller: &mut dyn Caller) -> Result<()> {
        let runs = cases.iter().enumerate().flat_map(|(index, case)| std::iter::repeat_n(index, case.runs));
        for (seed, index) in runs.enumerate() {
            let Case { route, elements, .. } = cases[index];
            self.case = index;
            let tensors = &self.tensors;
            caller.once(|| tensors.write(seed, elements))?;
            self.all_reduce(route, elements, caller)?;
            let tensors = &self.tensors;
            self.wrong = caller.once(|| tensors.find_wrong(seed, elements))?;
            if self.wrong.is_some() {
                return Err(fail_test(self.members.as_deref()));
            }
        }
        // A process that has found a wrong number never comes to this round.
        let caller = &mut self.bounded(caller);
        gather(self.candidate.group(), (), caller).map(drop)
    }

    fn bounded<'a>(&self, caller: &'a mut dyn Caller) -> Bounded<'a> {
        Bounded::new(caller, self.members.clone(), self.tensors.memory(), self.bound)
    }

    fn all_reduce(&mut self, route: Route, elements: usize, caller: &mut dyn Caller) -> Result<()> {
        let algorithm = match route {
            Route::Ring => Some(Method::BuiltIn(Algorithm::Ring)),
            // Between nodes, :direct would connect pairs that most jobs never use.
            _ if self.candidate.selector().cluster().is_some() => None,
            _ => Some(Method::DIRECT),
        };
        let order = if route == Route::WithoutStream { Order::default() } else { self.tensors.order() };
        let (inputs, dtype) = (&self.tensors.spans(elements), Some(DType::Float32));
        let request = Request { algorithm, order, dtype, ..Request::new(Kind::AllReduce, inputs) };
        let caller = &mut self.bounded(caller);
        self.candidate.all_reduce(&request, route, caller)
    }
}

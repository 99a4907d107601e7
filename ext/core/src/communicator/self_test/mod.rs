//! On hardware that this library has never run on, a new communicator makes a few all-reduces before the program gets it, and
//! compares their results with numbers from the host.
//!
//! They are ordinary calls, so they take the real kernels, flags and routes. If one fails, the group fails as after any fault. Its
//! processes then shrink it to a new group of them all, give up some links, and start again.

mod bounded;
mod calls;
mod hardware;
mod pairs;
mod tensors;

pub use bounded::Bounded;
pub use calls::{Route, Routes};

use super::{Options, Request};
use crate::control::{Group, Members};
use crate::observe::{Level, Log};
use crate::set::Set;
use crate::topology::Selector;
use calls::Failure;
use hardware::Hardware;
use ignis_error::{Error, Result, name_ranks};
use ignis_sys::Caller;
use pairs::PeerLinks;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::Arc;

/// After an error, the group comes back with it, if there still is one.
pub type Started<T> = std::result::Result<T, (Error, Option<Box<Group>>)>;

/// A communicator that the program has not been given yet.
pub trait Candidate: Sized {
    /// Without a group, all ranks are in this process.
    fn connect(group: Option<Group>, options: &Options, caller: &mut dyn Caller) -> Started<Self>;

    fn group(&mut self) -> Option<&mut Group>;

    fn selector(&self) -> &Selector;

    fn routes(&self) -> Routes;

    /// Makes an all-reduce in place, and waits for it.
    fn all_reduce(&mut self, request: &Request, route: Route, caller: &mut Bounded) -> Result<()>;

    /// Drops what the test's calls have left in its caches.
    fn forget_calls(&mut self);

    /// Ends the waits of its streams and kernels, and lets go of all but the group.
    fn abandon(self, error: &Error, caller: &mut dyn Caller) -> Option<Group>;
}

/// Connects the ranks over links that pass. Also returns a sentence for each cause for which they do without a faster link.
pub fn start<C: Candidate>(
    mut group: Option<Group>,
    options: &Options,
    caller: &mut dyn Caller,
) -> Started<(C, Vec<String>)> {
    let mut remedies = Remedies::default();
    loop {
        let mut candidate = C::connect(group, options, caller)?;
        let mut hardware = match Hardware::survey(&mut candidate, options, remedies.has_failed, caller) {
            Ok(hardware) => hardware,
            Err(error) => return Err(give_up(candidate, error, caller)),
        };
        if !hardware.needs_test {
            return Ok((candidate, report(hardware, options)));
        }
        let (links, gives_ucx_gpu_memory) = (PeerLinks::of(&mut candidate), candidate.routes().gives_ucx_gpu_memory);
        let failure = match calls::make_all(candidate, options, caller)? {
            Outcome::Passed(candidate) => {
                hardware.note_pass();
                return Ok((candidate, report(hardware, options)));
            }
            Outcome::Failed(own, failed) => {
                group = failed.map(|failed| regroup(*failed, caller)).transpose().map_err(|error| (error, None))?;
                gather(group.as_mut(), own, caller).map(Failure::most_telling)
            }
        };
        let mut setting = Setting { group: group.as_mut(), options, hardware, links, gives_ucx_gpu_memory };
        if let Err(error) = failure.and_then(|failure| remedies.apply_next::<C>(failure, &mut setting, caller)) {
            // A shrink would go on with the group, which helps only if it has lost a process.
            let group = group.filter(|_| matches!(error, Error::PeerLost { .. }));
            return Err((error, group.map(Box::new)));
        }
    }
}

enum Outcome<C> {
    Passed(C),
    /// As this process has seen it. The group has failed.
    Failed(Failure, Option<Box<Group>>),
}

/// The ranks whose test has failed.
struct Setting<'a> {
    group: Option<&'a mut Group>,
    options: &'a Options,
    hardware: Hardware,
    links: PeerLinks,
    gives_ucx_gpu_memory: bool,
}

/// What has been tried. Every process takes the same steps, since all know of the same failures.
#[derive(Default)]
struct Remedies {
    has_failed: bool,
    has_tested_pairs: bool,
    has_left_only_staging: bool,
}

impl Remedies {
    /// Fails if there is none left.
    fn apply_next<C: Candidate>(&mut self, failure: Failure, at: &mut Setting, caller: &mut dyn Caller) -> Result<()> {
        // The first stall may be that of a process that was paused, or of a GPU that was full of other work.
        if !std::mem::replace(&mut self.has_failed, true) && failure.is_stall {
            return Ok(());
        }
        if failure.is_stall && failure.was_hurried {
            let message = format!(
                "Timed out in the communicator's self-test: {}. Raise timeout:, so that it can tell a broken link from a slow one.",
                failure.cause
            );
            return Err(Error::Timeout { message, ranks: vec![] });
        }
        if !std::mem::replace(&mut self.has_tested_pairs, true) {
            let failing = at.links.test_apart::<C>(at.group.as_deref_mut(), at.options, &failure.cause, caller)?;
            failing.iter().for_each(|(pair, cause)| at.hardware.distrust(*pair, cause));
            if !failing.is_empty() {
                return Ok(());
            }
        }
        let has_fallback = !at.links.all().is_empty() || at.gives_ucx_gpu_memory;
        if std::mem::replace(&mut self.has_left_only_staging, true) || !has_fallback {
            return Err(Error::Transport(format!(
                "The communicator has failed its self-test, and has no other links to fall back to: on rank {}, {}. \
                 Run `ignis-collective check`, and please send its report to the maintainers.",
                failure.rank, failure.cause
            )));
        }
        at.links.all().iter().for_each(|&pair| at.hardware.distrust(pair, &failure.cause));
        if at.gives_ucx_gpu_memory {
            crate::transport::ucx::distrust_gpu_memory(&failure.cause);
        }
        Ok(())
    }
}

fn report(hardware: Hardware, options: &Options) -> Vec<String> {
    let log = Log::new(options.settings.log, hardware.first_rank);
    hardware.fallbacks.iter().for_each(|sentence| log.say(Level::Info, sentence));
    hardware.fallbacks
}

/// For an error that is no failure of the test, such as the loss of a process.
fn give_up<C: Candidate>(candidate: C, error: Error, caller: &mut dyn Caller) -> (Error, Option<Box<Group>>) {
    let group = candidate.abandon(&error, caller);
    (error, group.map(Box::new))
}

/// A new group of all the processes of one that has failed.
fn regroup(failed: Group, caller: &mut dyn Caller) -> Result<Group> {
    let old = failed.members.clone();
    let group = failed.shrink(caller)?.group;
    let missing = old.all_where(|_| true) & !group.members.forebears();
    if missing.is_empty() { Ok(group) } else { Err(absence_of(missing, &old)) }
}

fn absence_of(missing: Set, members: &Members) -> Error {
    if (missing & members.gone()).any() {
        return members.loss_of(missing & members.gone());
    }
    let ranks = Vec::from_iter(missing.iter().flat_map(|process| members.ranks.ranks_of(process)));
    let (seconds, late) = (members.timeout.as_secs_f64(), name_ranks(&ranks));
    Error::Timeout { message: format!("Timed out after {seconds} s: {late} stopped in the self-test."), ranks }
}

/// Every process's value.
fn gather<T: Serialize + DeserializeOwned>(
    group: Option<&mut Group>,
    own: T,
    caller: &mut dyn Caller,
) -> Result<Vec<T>> {
    match group {
        Some(group) => group.gather("initialize!", &own, caller),
        None => Ok(vec![own]),
    }
}

fn members_of(candidate: &mut impl Candidate) -> Option<Arc<Members>> {
    candidate.group().map(|group| group.members.clone())
}

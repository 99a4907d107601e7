//! A communicator of several processes, as the self-test sees it.

use super::{CallCache, MultiProcess, Setup};
use crate::communicator::self_test::{Bounded, Candidate, Route, Routes, Started};
use crate::communicator::{Options, Request, ranks_of};
use crate::control::Group;
use crate::observe::Log;
use crate::topology::Selector;
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use std::mem::take;

impl Candidate for MultiProcess {
    fn connect(group: Option<Group>, options: &Options, caller: &mut dyn Caller) -> Started<Self> {
        let ranks = ranks_of(group.as_ref(), options);
        Self::new(group.expect("several processes have a group"), options, ranks, caller)
            .map_err(|failure| (failure.0, Some(failure.1.into())))
    }

    fn group(&mut self) -> Option<&mut Group> {
        Some(&mut self.group)
    }

    fn selector(&self) -> &Selector {
        &self.setup.planner.selector
    }

    fn routes(&self) -> Routes {
        let Setup { links, planner, .. } = &self.setup;
        Routes {
            has_slots: links.has_slots,
            addresses_buffers: links.has_slots && links.shared_launch.is_some(),
            runs_plans: links.shared_launch.is_some() && planner.weighs_costs(),
            gives_ucx_gpu_memory: links.ucx_takes_gpu_memory,
        }
    }

    fn all_reduce(&mut self, request: &Request, route: Route, caller: &mut Bounded) -> Result<()> {
        let (log, waits): (Log, _) = (take(&mut self.setup.planner.log), take(&mut self.waits));
        let slots = self.setup.slots.take_if(|_| route == Route::WithoutSlots);
        let outcome = self.run(request, caller).and_then(|_| {
            caller.note_launch();
            self.finish(caller)
        });
        self.setup.slots = self.setup.slots.take().or(slots);
        (self.setup.planner.log, self.waits) = (log, waits);
        outcome
    }

    fn forget_calls(&mut self) {
        self.cache = CallCache::new();
    }

    fn abandon(mut self, error: &Error, caller: &mut dyn Caller) -> Option<Group> {
        // Every process sees a mismatch for itself, and must not hear of a lost peer first.
        if self.failure.is_none() && (self.members().first_error().is_some() || !matches!(error, Error::Mismatch(_))) {
            self.fail(error.clone(), caller);
        }
        Some(self.dissolve())
    }
}

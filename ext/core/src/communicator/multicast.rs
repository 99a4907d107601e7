//! Decides whether a call goes through an NVSwitch. One that cannot runs as under `:auto`, and `explain` says why.

use super::planner::Planner;
use super::request::Request;
use super::{Method, Options};
use crate::exec::gpu::slots::{Multicast, Slots, why_not_folded};
use crate::exec::gpu::{Engine, Peers};
use crate::memory::Device;
use crate::settings::Isolate;
use crate::topology::{Fastest, Selector};
use ignis_error::Result;
use ignis_plan::job::Job;
use ignis_plan::slots::MOST_RANKS;
use ignis_plan::{Collective, Reduction};
use ignis_sys::Caller;
use std::sync::Arc;

/// Why no call of these ranks can, as far as is known before any try. `is_offered` is what the driver says of all their GPUs.
pub fn obstacle(selector: &Selector, options: &Options, is_offered: bool) -> Option<String> {
    let ranks = selector.devices().len();
    let acts_as_distinct = options.settings.isolate == Isolate::Streams && selector.units() == ranks;
    let reason = if selector.cluster().is_some() {
        "the ranks are on several nodes"
    } else if selector.devices().contains(&Device::Host) {
        "some ranks are on the host"
    } else if !is_offered {
        "the driver does not offer it, which takes NVIDIA's GPUs from Hopper on, behind an NVSwitch"
    } else if selector.gpu_count() < ranks && !acts_as_distinct {
        "some ranks share a GPU"
    } else if !(2..=MOST_RANKS).contains(&ranks) {
        return Some(format!("it takes 2 to {MOST_RANKS} ranks"));
    } else if ![1, ranks].contains(&selector.processes()) {
        "it takes one process, or a process a rank"
    } else if !selector.all_mapped() {
        "some of the GPUs lack peer access"
    } else if options.reproducible {
        "the switch chooses the order of a sum, which reproducible: true excludes"
    } else {
        return None;
    };
    Some(reason.into())
}

impl Planner {
    /// Whether the call asks for the switch, or `tune` has found that the fastest for an input of that size.
    pub(super) fn wants_multicast(&self, asked: Option<&Method>, collective: Collective, input_bytes: usize) -> bool {
        match asked {
            Some(method) => *method == Method::Multicast,
            None => self.winners.find(collective, input_bytes) == Some(Fastest::Multicast),
        }
    }

    pub(super) fn why_no_multicast(&self, collective: Collective, reduction: Option<Reduction>) -> Option<String> {
        if collective == Collective::AllToAll {
            return Some("each byte has one sender and one receiver".into());
        }
        let ranks = self.selector.devices().len();
        self.no_multicast.clone().or_else(|| why_not_folded(reduction?, ranks))
    }

    /// A guess from one process's first tensor, before the processes have agreed on the call.
    pub(super) fn may_multicast(&self, request: &Request) -> bool {
        let (None, Some(input)) = (&self.no_multicast, request.inputs.first()) else { return false };
        let (collective, bytes) = (request.kind.collective(), request.inputs.iter().map(|span| span.bytes()).sum());
        let dtype = input.dtype.or(request.plain_dtype()).filter(|_| collective.folds());
        self.wants_multicast(request.algorithm.as_ref(), collective, bytes)
            && self.why_no_multicast(collective, dtype.and_then(|dtype| request.reduction(dtype).ok())).is_none()
    }

    /// What the call needs to go through the switch, if all its jobs are to. The first such call sets that up, so every process
    /// must ask. Between processes, there are `slots`.
    pub(super) fn multicast_for(
        &mut self,
        (request, jobs): (&Request, &[Job]),
        (engine, slots): (&mut Engine, Option<&Slots>),
        peers: &mut dyn Peers,
        caller: &mut dyn Caller,
    ) -> Result<Option<Arc<Multicast>>> {
        let (asked, jobs) = (request.algorithm.as_ref(), Vec::from_iter(jobs.iter().filter(|job| !job.is_idle())));
        let wants = |job: &&Job| {
            self.wants_multicast(asked, job.collective, self.input_bytes(job.collective, job.part_bytes()))
        };
        if jobs.is_empty() || !jobs.iter().all(wants) {
            return Ok(None);
        }
        let mut why_not = jobs.iter().find_map(|job| self.why_no_multicast(job.collective, job.reduction));
        if why_not.is_none() && engine.multicast.is_none() {
            if request.order.capture.is_some() {
                why_not = Some("it cannot be set up in a capture, so make one such call before".into());
            } else {
                self.no_multicast = engine.open_multicast((self.selector.gpu_count(), slots), peers, caller)?;
                why_not = self.no_multicast.clone();
            }
        }
        if let Some(reason) = why_not {
            self.log_no_multicast(request.kind, &reason);
            return Ok(None);
        }
        jobs.into_iter().try_for_each(|job| self.log_multicast(request.kind, job, asked))?;
        Ok(engine.multicast.clone())
    }
}

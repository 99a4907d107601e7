//! Whether a communicator's hardware is new to this library, and what this process has already found out about it.

use super::{Candidate, Routes, gather, members_of};
use crate::communicator::{Options, Pair};
use crate::control::Members;
use crate::peer_access;
use crate::topology::Selector;
use crate::transport::ucx;
use ignis_error::{Result, bail};
use ignis_sys::Caller;
use ignis_sys::gpu::{Driver, Properties};
use ignis_sys::os::process::{PerProcess, lock, variable};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Mutex;

/// Only Hopper.
fn has_run_on(gpu: &Properties) -> bool {
    gpu.architecture == "sm_90"
}

/// What `IGNIS_SELF_TEST` says. A group goes by the highest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Wish {
    Off,
    Auto,
    On,
}

impl Wish {
    fn from_env() -> Result<Self> {
        match variable("IGNIS_SELF_TEST").as_deref() {
            None | Some("auto") => Ok(Self::Auto),
            Some("on") => Ok(Self::On),
            Some("off") => Ok(Self::Off),
            Some(other) => bail!(Argument, "IGNIS_SELF_TEST is {other:?}. Set it to auto, on or off, or unset it."),
        }
    }
}

/// What a process tells the others.
#[derive(Serialize, Deserialize)]
struct Profile {
    wish: Wish,
    /// Whether its processor, a GPU or its network is of a kind that this library has never run on.
    is_new: bool,
    /// The UUID of each rank's GPU. A rank on the host has an empty one.
    uuids: Vec<String>,
    /// For each rank, the UUIDs of the GPUs that it has failed to reach, and how.
    failed_links: Vec<Vec<(String, String)>>,
    gpu_memory_failure: Option<String>,
}

impl Profile {
    fn of(options: &Options, members: Option<&Members>) -> Result<Self> {
        let ids = options.gpus();
        let gpus = ids.iter().map(|&id| Driver::gpu(id)).collect::<Result<Vec<_>>>()?;
        let network = members.and_then(Members::network);
        let has_rdma = network.is_some_and(|network| network.access.devices.uses_rdma);
        let uuid = |rank: usize| gpus.get(rank).map_or(String::new(), |gpu| gpu.uuid.clone());
        Ok(Self {
            wish: Wish::from_env()?,
            is_new: !cfg!(target_arch = "x86_64") || has_rdma || !gpus.iter().all(|gpu| has_run_on(gpu)),
            uuids: (0..options.devices.len()).map(uuid).collect(),
            failed_links: (0..options.devices.len())
                .map(|rank| ids.get(rank).map_or(vec![], |&id| peer_access::failures_from(id)))
                .collect(),
            gpu_memory_failure: ucx::gpu_memory_failure().filter(|_| network.is_some() && !ids.is_empty()),
        })
    }
}

/// A link from one of this process's ranks, as a test has used it.
#[derive(PartialEq, Eq, Hash)]
struct UsedLink {
    uuids: [String; 2],
    name: &'static str,
    is_between_processes: bool,
    routes: Routes,
}

/// A process tests each once. So a split or a shrink mostly needs no test.
static PASSED: PerProcess<Mutex<FxHashSet<UsedLink>>> = PerProcess::new();

pub struct Hardware {
    /// The same in all processes.
    pub needs_test: bool,
    /// Why some faster links are not used.
    pub fallbacks: Vec<String>,
    pub first_rank: usize,
    /// The GPU of each of this process's ranks.
    gpus: Vec<usize>,
    /// Those of all ranks.
    uuids: Vec<String>,
    links: FxHashSet<UsedLink>,
}

impl Hardware {
    /// Every process must call it. A group that `has_failed` a test is tested again, whatever has passed before.
    pub fn survey(
        candidate: &mut impl Candidate,
        options: &Options,
        has_failed: bool,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let members = members_of(candidate);
        let profiles = gather(candidate.group(), Profile::of(options, members.as_deref())?, caller)?;
        let uuids = Vec::from_iter(profiles.iter().flat_map(|profile| profile.uuids.clone()));
        let mut hardware = Self {
            needs_test: false,
            fallbacks: fallbacks(&profiles, &uuids, candidate.selector()),
            first_rank: members.as_ref().map_or(0, |members| members.own_ranks().start),
            gpus: options.gpus(),
            uuids,
            links: FxHashSet::default(),
        };

        let distinct = FxHashSet::from_iter(hardware.uuids.iter().filter(|uuid| !uuid.is_empty()));
        let is_new = distinct.len() > 1 || profiles.iter().any(|profile| profile.is_new);
        let wish = profiles.iter().map(|profile| profile.wish).fold(Wish::Off, Wish::max);
        if hardware.uuids.len() == 1 || wish == Wish::Off || (wish == Wish::Auto && !is_new) {
            return Ok(hardware);
        }
        hardware.links = hardware.links_of(candidate.selector(), candidate.routes(), options.devices.len());
        let is_untested = !hardware.links.is_subset(&lock(PASSED.get()));
        hardware.needs_test =
            has_failed || wish == Wish::On || gather(candidate.group(), is_untested, caller)?.contains(&true);
        Ok(hardware)
    }

    fn links_of(&self, selector: &Selector, routes: Routes, local_ranks: usize) -> FxHashSet<UsedLink> {
        let own = self.first_rank..self.first_rank + local_ranks;
        let link = |(from, to): (usize, usize)| UsedLink {
            uuids: [self.uuids[from].clone(), self.uuids[to].clone()],
            name: selector.link(from, to).name,
            is_between_processes: !own.contains(&to),
            routes,
        };
        selector.typical_pairs().filter(|(from, _)| own.contains(from)).map(link).collect()
    }

    pub fn note_pass(&mut self) {
        lock(PASSED.get()).extend(self.links.drain());
    }

    /// If the pair's first rank is in this process, its GPU never addresses the other's again.
    pub fn distrust(&self, Pair { from, to }: Pair, cause: &str) {
        if let Some(&gpu) = from.checked_sub(self.first_rank).and_then(|local| self.gpus.get(local)) {
            peer_access::distrust(gpu, &self.uuids[to], cause);
        }
    }
}

/// A sentence for each cause for which these ranks do without peer access, or UCX without their GPU memory.
fn fallbacks(profiles: &[Profile], uuids: &[String], selector: &Selector) -> Vec<String> {
    let mut causes = BTreeMap::<(usize, usize), &str>::new();
    for (from, failed) in profiles.iter().flat_map(|profile| &profile.failed_links).enumerate() {
        for (uuid, cause) in failed {
            for to in (0..uuids.len()).filter(|&to| uuids[to] == *uuid && !selector.link(from, to).is_mapped) {
                causes.entry((from.min(to), from.max(to))).or_insert(cause);
            }
        }
    }
    let mut pairs = BTreeMap::<&str, Vec<String>>::new();
    causes.into_iter().for_each(|((one, other), cause)| pairs.entry(cause).or_default().push(format!("{one}-{other}")));
    let of_links = pairs
        .into_iter()
        .map(|(cause, pairs)| format!("peer access is not used between ranks {}, because {cause}", pairs.join(", ")));
    let of_ucx = profiles.iter().find_map(|profile| profile.gpu_memory_failure.as_ref());
    of_links.chain(of_ucx.map(|cause| format!("UCX is not given GPU memory, because {cause}"))).collect()
}

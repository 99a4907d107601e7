//! Has the verifier prove a call's steps before they first run.

use super::MultiProcess;
use super::call::Call;
use crate::control::segment::PAYLOAD_BYTES;
use ignis_error::{Error, Result};
use ignis_plan::is_large;
use ignis_plan::job::{Job, Memory, Place, Region};
use ignis_plan::staging::{self, Planned, Schedule, Setting, Share, Terms};
use ignis_sys::Caller;

/// With more places than this in its steps, a proof takes long enough to let other threads run.
const BRIEF_PROOF: usize = 1000;

impl MultiProcess {
    /// A schedule whose first share is this process's. The first process builds every share and proves them together. If that
    /// fails, it refuses the round that ends the preparation, so that none runs. In a large world each builds only its own
    /// share, and checks that it stays within the staging memory.
    pub(super) fn proved_schedule(
        &self,
        call: &Call,
        planned: &[Planned],
        terms: &Terms,
        (host_bytes, calls_overlap): (usize, bool),
        caller: &mut dyn Caller,
    ) -> Result<Schedule> {
        let (members, links) = (&self.group.members, &self.setup.links);
        if members.me > 0 || is_large(members.ranks.size()) {
            let schedule = Schedule::new(planned, terms, members.me..members.me + 1);
            return match schedule.staging_bytes.iter().find(|[on_host, _]| *on_host > host_bytes) {
                Some([needed, _]) => Err(internal(Error::Plan(format!("It takes {needed} of {host_bytes} bytes")))),
                None => Ok(schedule),
            };
        }
        let schedule = Schedule::new(planned, terms, 0..members.count());
        let reaches = |process: usize, place: &Place| {
            let owner = members.ranks.process_of(place.rank);
            match place.region {
                // A plan's own proof keeps its lanes to their node's memory.
                _ if !members.share_a_node(process, owner) => true,
                Region::Staging(Memory::Gpu) => owner == process || links.maps(process, owner),
                Region::Staging(Memory::Host) => true,
                _ => owner == process || (links.maps(process, owner) && call.is_mappable(place)),
            }
        };
        let capacity = Vec::from_iter(schedule.staging_bytes.iter().map(|&[_, on_gpu]| [host_bytes, on_gpu]));
        let setting = Setting { ranks: &members.ranks, reaches: &reaches, capacity: &capacity, calls_overlap };
        let jobs = Vec::from_iter(planned.iter().map(|(job, _)| job));
        let prove = || staging::prove(&jobs, &schedule.shares, &setting, 0..members.ranks.size()).map_err(internal);
        if is_brief(&schedule.shares) { prove() } else { caller.once(prove) }?;
        Ok(schedule)
    }

    /// What this process does in an inline call. No round follows, so each process of a small world proves its own.
    pub(super) fn proved_inline_moves(&self, call: &Call, jobs: &[Job]) -> Result<Vec<Job>> {
        let members = &self.group.members;
        let payload_offset = |number: usize| call.origins[number].payload_offset;
        if is_large(members.ranks.size()) {
            let moves = staging::inline_moves(jobs, &members.ranks, members.me, payload_offset);
            return Ok(moves.into_iter().map(|(job, _)| job).collect());
        }
        let shares = staging::inline_shares(jobs, &members.ranks, members.me, payload_offset);
        let setting = Setting {
            ranks: &members.ranks,
            reaches: &|process, place| place.is_staging() || members.ranks.process_of(place.rank) == process,
            capacity: &vec![[PAYLOAD_BYTES, 0]; members.ranks.size()],
            calls_overlap: false,
        };
        staging::prove(&Vec::from_iter(jobs), &shares, &setting, members.own_ranks()).map_err(internal)?;
        Ok(shares[members.me].work().flatten().map(|(job, _)| job.clone()).collect())
    }
}

fn is_brief(shares: &[Share]) -> bool {
    shares.iter().flat_map(|share| share.places(true)).nth(BRIEF_PROOF).is_none()
}

fn internal(error: Error) -> Error {
    Error::Plan(format!("Internal error in staging a call; please report it: {error}"))
}

//! Chooses the windows and the barriers of a call whose processes are all on one node.

use super::MultiProcess;
use super::call::Call;
use super::prepare::GPU_STAGING_BYTES;
use super::program::{Lanes, Program, WindowWork};
use crate::control::segment::{PIPELINES, STAGING_BYTES};
use crate::exec::host;
use crate::threads::team;
use ignis_error::Result;
use ignis_plan::Collective;
use ignis_plan::job::Place;
use ignis_plan::staging::{BUFFERS, Barrier, Barriers, Division, Planned, Schedule, Terms};
use ignis_sys::Caller;
use std::sync::atomic::Ordering::Relaxed;

/// Smaller windows stay in cache, but this one already takes far longer than the barrier after it.
const SMALLEST_HOST_BUFFER: usize = 192 << 10;
/// In a broadcast the others are idle until the root has written its first window.
const SMALLEST_BROADCAST_BUFFER: usize = 16 << 10;

/// With two windows, a pipeline fills the second while the other processes read the first.
const FEWEST_WINDOWS_A_PIPELINE: usize = 2;
/// Beyond this many, pipelines take larger windows, since each window is prepared and kept.
const MOST_WINDOWS: usize = 4096;

impl MultiProcess {
    pub(super) fn schedule_on_node(
        &self,
        call: &Call,
        planned: &[Planned],
        caller: &mut dyn Caller,
    ) -> Result<Schedule> {
        let (members, links) = (&self.group.members, &self.setup.links);
        let (on_gpus, has_gpus) = (links.shared_launch.is_some(), members.has_gpus.load(Relaxed));
        let division = self.division(planned);
        let root = root_of_staged_broadcast(call, planned).filter(|_| links.share_host_memory);
        let buffer_bytes = |whole: usize| match on_gpus {
            true if whole <= GPU_STAGING_BYTES => whole,
            true => GPU_STAGING_BYTES / BUFFERS,
            false if has_gpus => STAGING_BYTES / BUFFERS,
            false if root.is_some() => (whole / 16).clamp(SMALLEST_BROADCAST_BUFFER, STAGING_BYTES / BUFFERS),
            false => (whole / 8).clamp(SMALLEST_HOST_BUFFER, STAGING_BYTES / BUFFERS),
        };
        let most = self.settings().most_window_bytes();
        let pipelines = |whole: usize| {
            // Tiny windows stand in for a long call.
            let (count, least) = if most < SMALLEST_HOST_BUFFER { (2, 4 * most) } else { (1, team::WORTHWHILE_BYTES) };
            let count = self.setup.resources.threads.clamp(count, PIPELINES);
            let wanted = SMALLEST_HOST_BUFFER.max(members.count() * (16 << 10)).max(whole / MOST_WINDOWS);
            let wanted = wanted.min((whole / (FEWEST_WINDOWS_A_PIPELINE * count)).next_multiple_of(4096));
            let room = wanted.min(most).min(STAGING_BYTES / (BUFFERS * count) / 4096 * 4096);
            (links.share_host_memory && division == Division::Slices && count > 1 && whole >= least)
                .then_some((room, count))
        };
        let terms = Terms {
            ranks: &members.ranks,
            division,
            is_direct: &|worker, place| self.is_direct(call, worker, place),
            memory: &|worker, rank| links.staging_between(worker.unwrap_or(0), members.ranks.process_of(rank)),
            fuses_below: 0,
            stages_by_rank: on_gpus,
            refills_slots: !has_gpus,
            sole_worker: root,
            buffer_bytes: &|whole| buffer_bytes(whole).min(most),
            pipelines: &pipelines,
            barriers: &|stages_in| self.barriers(stages_in),
        };
        self.proved_schedule(call, planned, &terms, (STAGING_BYTES, has_gpus), caller)
    }

    /// Processes can work together only if all map each other. Of those that share one GPU, the first launches for all.
    fn division(&self, planned: &[Planned]) -> Division {
        let links = &self.setup.links;
        match links.shared_launch {
            Some(_) if self.setup.planner.selector.units() == 1 => Division::First,
            Some(_) => Division::Shared,
            None if planned.iter().all(|(_, plan)| plan.is_none()) => Division::Slices,
            None if links.share_host_memory => Division::Shared,
            None => Division::First,
        }
    }

    /// A process works on the device of its first rank. There it can address any tensor of its own, and over a mapped link a Buffer.
    fn is_direct(&self, call: &Call, worker: Option<usize>, place: &Place) -> bool {
        let (ranks, devices) = (&self.group.members.ranks, self.setup.planner.selector.devices());
        let owner = ranks.process_of(place.rank);
        let is_own = worker == Some(owner) && devices[place.rank] == devices[ranks.first_of(owner)];
        is_own || (call.is_mappable(place) && worker.is_none_or(|worker| self.setup.links.maps(worker, owner)))
    }

    fn barriers(&self, stages_in: bool) -> Barriers {
        let shared_launch = self.setup.links.shared_launch;
        if shared_launch.is_some_and(|shared| shared.has_kernel_barriers) {
            return Barriers { first: None, middle: Barrier::InKernels, last: None };
        }
        Barriers {
            first: Some(if stages_in { Barrier::Always } else { Barrier::IfUnsettled }),
            middle: Barrier::Always,
            // A stream may still be reading a peer's staging memory when that peer starts its next call.
            last: (shared_launch.is_none() && self.group.members.has_gpus.load(Relaxed)).then_some(Barrier::Always),
        }
    }

    pub(super) fn program_on_node(&self, schedule: Schedule) -> Program {
        let (members, links) = (&self.group.members, &self.setup.links);
        // One job follows another with no barrier, so a chunk of scratch must stay where its channels guard it.
        let tile_bytes = schedule.shares[0].work().flatten().filter_map(|(job, plan)| {
            Some(host::plan_tile_bytes(plan.as_ref()?, job, self.settings(), members.ranks.most()))
        });
        let tile_bytes = tile_bytes.max().unwrap_or(0);
        let lanes = if links.share_host_memory { Lanes::OnNode { tile_bytes } } else { Lanes::All };
        let work = match self.setup.gpus {
            None => WindowWork::Steps(&move |_, _| lanes),
            Some(_) if links.works() => WindowWork::Launches,
            Some(_) => WindowWork::Nothing,
        };
        Program::new(schedule, &work)
    }
}

/// If no tensor of a direct broadcast can be mapped, the root stages each window once, and the others read it while it
/// writes the next.
fn root_of_staged_broadcast(call: &Call, planned: &[Planned]) -> Option<usize> {
    let [(job, None)] = planned else { return None };
    let Collective::Broadcast { root } = job.collective else { return None };
    job.transfers().flat_map(|transfer| transfer.places).all(|place| !call.is_mappable(place)).then_some(root)
}

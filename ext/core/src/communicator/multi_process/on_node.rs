//! Chooses the windows and the barriers of a call whose processes are all on one node.

use super::MultiProcess;
use super::call::Call;
use super::prepare::{GPU_STAGING_BYTES, Planned};
use super::program::{Barrier, Barriers, Lanes, Program, WindowWork};
use super::schedule::{BUFFERS, Division, Schedule, Terms};
use super::setup::Route;
use crate::control::segment::{PIPELINES, STAGING_BYTES};
use crate::exec::host;
use ignis_plan::Collective;
use std::sync::atomic::Ordering::Relaxed;

/// Smaller windows stay in cache, but this one already takes far longer than the barrier after it.
const SMALLEST_HOST_BUFFER: usize = 192 << 10;
/// In a broadcast the others are idle until the root has written its first window.
const SMALLEST_BROADCAST_BUFFER: usize = 16 << 10;

/// Below this much to stage, waking the threads costs more than pipelines gain.
const PIPELINED_BYTES: usize = 2 << 20;
/// Beyond this many, pipelines take larger windows, since each window is prepared and kept.
const MOST_WINDOWS: usize = 4096;

impl MultiProcess {
    pub(super) fn schedule_on_node(&self, call: &Call, planned: &Planned) -> Schedule {
        let (members, selector, route) = (&self.group.members, &self.setup.planner.selector, self.setup.route);
        let on_gpus = matches!(route, Route::CudaIpc { .. });
        let has_gpus = members.has_gpus.load(Relaxed);
        let division = match (route, planned.iter().any(|(_, plan)| plan.is_some())) {
            (Route::SharedMemory | Route::Staged, false) => Division::Slices,
            (Route::Staged, true) => Division::First,
            (Route::CudaIpc { .. }, _) if selector.units() == 1 => Division::First,
            _ => Division::Shared,
        };
        let is_near = |rank: usize| selector.devices()[rank] == selector.devices()[members.ranks.first_beside(rank)];
        let root = root_of_staged_broadcast(call, planned).filter(|_| route == Route::SharedMemory);
        let buffer_bytes = |whole: usize| match on_gpus {
            true if whole <= GPU_STAGING_BYTES => whole,
            true => GPU_STAGING_BYTES / BUFFERS,
            false if has_gpus => STAGING_BYTES / BUFFERS,
            false if root.is_some() => (whole / 16).clamp(SMALLEST_BROADCAST_BUFFER, STAGING_BYTES / BUFFERS),
            false => (whole / 8).clamp(SMALLEST_HOST_BUFFER, STAGING_BYTES / BUFFERS),
        };
        let most = self.settings().tile_bytes.map_or(usize::MAX, |tile| tile.saturating_mul(16));
        let pipelines = |whole: usize| {
            // Tiny windows stand in for a long call.
            let (count, least) = if most < SMALLEST_HOST_BUFFER { (2, 4 * most) } else { (1, PIPELINED_BYTES) };
            let count = self.setup.resources.threads.clamp(count, PIPELINES);
            let wanted = SMALLEST_HOST_BUFFER.max(members.count() * (16 << 10)).max(whole / MOST_WINDOWS);
            let room = wanted.min(most).min(STAGING_BYTES / (BUFFERS * count) / 4096 * 4096);
            (route == Route::SharedMemory && division == Division::Slices && count > 1 && whole >= least)
                .then_some((room, count))
        };
        Schedule::new(
            planned,
            &Terms {
                me: members.me,
                ranks: &members.ranks,
                division,
                is_mapped: &|place| route != Route::Staged && call.is_mappable(place),
                is_near: &is_near,
                stays: &|_| false,
                fuses_below: 0,
                stages_by_rank: on_gpus,
                refills_slots: !has_gpus,
                sole_worker: root,
                buffer_bytes: &|whole| buffer_bytes(whole).min(most),
                pipelines: &pipelines,
            },
        )
    }

    pub(super) fn program_on_node(&self, schedule: Schedule) -> Program {
        let (members, route) = (&self.group.members, self.setup.route);
        // One job follows another with no barrier, so a chunk of scratch must stay where its channels guard it.
        let tile_bytes = schedule.windows.iter().flat_map(|window| &window.work).filter_map(|(job, plan)| {
            Some(host::plan_tile_bytes(plan.as_ref()?, job, self.settings(), members.ranks.most()))
        });
        let lanes = match route {
            Route::SharedMemory => Lanes::OnNode { tile_bytes: tile_bytes.max().unwrap_or(0) },
            _ => Lanes::All,
        };
        let work = match route {
            _ if self.setup.gpus.is_none() => WindowWork::Steps(&move |_, _| lanes),
            Route::CudaIpc { launches: false, .. } => WindowWork::Nothing,
            _ => WindowWork::Launches,
        };
        let barriers = match route {
            Route::CudaIpc { has_kernel_barriers: true, .. } => {
                Barriers { first: None, middle: Barrier::InKernels, last: None }
            }
            _ => Barriers {
                first: Some(if schedule.stages_in { Barrier::Always } else { Barrier::IfUnsettled }),
                middle: Barrier::Always,
                // A stream may still be reading a peer's staging memory when that peer starts its next call.
                last: (route == Route::Staged && members.has_gpus.load(Relaxed)).then_some(Barrier::Always),
            },
        };
        Program::new(schedule, &work, &barriers)
    }
}

/// If no tensor of a direct broadcast can be mapped, the root stages each window once, and the others read it while it
/// writes the next.
fn root_of_staged_broadcast(call: &Call, planned: &Planned) -> Option<usize> {
    let [(job, None)] = &planned[..] else { return None };
    let Collective::Broadcast { root } = job.collective else { return None };
    job.transfers().flat_map(|transfer| transfer.places).all(|place| !call.is_mappable(place)).then_some(root)
}

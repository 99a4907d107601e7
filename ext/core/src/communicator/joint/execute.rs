//! Hands a call that all have agreed on to the executor for its route.

use super::prepare::{Scheduled, Work};
use super::setup::Route;
use super::{Joint, Lent, Made, Request, on_gpu, on_host, strands, turn};
use crate::caller::Keepsake;
use crate::memory::lingering;
use crate::transport::Import;
use crate::{Caller, Result, host};
use std::sync::atomic::Ordering::Relaxed;

impl Joint {
    pub(super) fn execute(
        &mut self,
        index: usize,
        all_settled: bool,
        request: &Request,
        (imports, made): (Vec<Import>, &Made),
        caller: &mut dyn Caller,
    ) -> Result<()> {
        if let Some((_, Work::Ride(jobs))) = &self.recent.get(index).agreed {
            return jobs[self.group.round() as usize % 2].iter().try_for_each(|job| host::run_direct(job, caller));
        }
        if let Route::Hosts { .. } = self.setup.route {
            let members = self.group.members.clone();
            let held = |caller: &mut dyn Caller| {
                Box::new(Lent(members, Some(Box::new((caller.keepsake(), made.clone()))))) as Keepsake
            };
            return self.execute_across(index, request, held, caller);
        }
        let Some(Scheduled { schedule, launches, staging, .. }) = self.recent.get(index).scheduled() else {
            return Ok(());
        };
        let (phases, route) = (schedule.phases(), self.setup.route);
        let waits_on_gpus = match route {
            Route::CudaIpc { .. } => self.setup.planner.selector.nodes() > 1 || schedule.stages() || !all_settled,
            _ => self.group.members.has_gpus.load(Relaxed),
        };
        let _turn = waits_on_gpus.then(|| turn::take(&mut self.group, caller)).transpose()?;
        let first_mark = self.group.take_marks(phases + 1);
        let (members, last_mark) = (&self.group.members, first_mark + phases as u64);
        let meets = |phase: usize| match route {
            Route::CudaIpc { meets_in_kernels: true, .. } => false,
            _ if phase == 0 => schedule.stages_in || !all_settled,
            // A stream may still be reading a peer's staging memory when that peer starts its next call.
            _ if phase == phases - 1 => route == Route::Staged && members.has_gpus.load(Relaxed),
            _ => true,
        };
        members.commit(last_mark)?;
        match &mut self.setup.gpus {
            None if schedule.strands > 1 => {
                strands::Strands::new(members, schedule, first_mark).run(self.setup.threads, caller)?
            }
            None => {
                let (settings, threads, runs_all_lanes) = (&self.settings, self.setup.threads, route == Route::Staged);
                on_host::Run { members, schedule, settings, threads, runs_all_lanes, first_mark, meets: &meets }
                    .run(caller)?;
            }
            Some(gpus) if request.order.waits() && !schedule.stages() => {
                let outcome = gpus.run_from_host(
                    on_gpu::Run { schedule, launches, first_mark, meets: &meets },
                    all_settled,
                    caller,
                );
                outcome.inspect_err(|_| {
                    let members = members.clone();
                    lingering::hold_until(move || members.are_quiet(), Box::new(imports));
                })?;
            }
            Some(gpus) => {
                gpus.watch.exposed.add(members, last_mark, request.written(self.ranks.first));
                let held =
                    Lent(members.clone(), Some(Box::new((caller.keepsake(), imports, made.clone(), staging.clone()))));
                return gpus.run_on_stream(
                    on_gpu::Run { schedule, launches, first_mark, meets: &meets },
                    &request.order,
                    Box::new(held),
                    caller,
                );
            }
        }
        members.complete(last_mark)
    }
}

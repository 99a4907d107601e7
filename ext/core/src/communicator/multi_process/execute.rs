//! Hands a call that all have agreed on to the executor for its route.

use super::prepare::{Scheduled, Work};
use super::setup::Route;
use super::{Exported, Made, MultiProcess, Request, gpu_lock, on_gpu, on_host, pipelines};
use crate::exec::host;
use crate::memory::deferred_free;
use crate::transport::Import;
use ignis_error::Result;
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use std::sync::atomic::Ordering::Relaxed;

impl MultiProcess {
    pub(super) fn execute(
        &mut self,
        index: usize,
        all_settled: bool,
        request: &Request,
        (imports, made): (Vec<Import>, &Made),
        caller: &mut dyn Caller,
    ) -> Result<()> {
        if let Some((_, Work::Inline(jobs))) = &self.recent.get(index).agreed {
            return jobs[self.group.round() as usize % 2].iter().try_for_each(|job| host::run_direct(job, caller));
        }
        if let Route::Nodes { .. } = self.setup.route {
            let members = self.group.members.clone();
            let held = |caller: &mut dyn Caller| {
                Box::new(Exported(members, Some(Box::new((caller.keep_alive(), made.clone()))))) as KeepAlive
            };
            return self.execute_across(index, request, held, caller);
        }
        let Some(Scheduled { schedule, launches, staging, .. }) = self.recent.get(index).scheduled() else {
            return Ok(());
        };
        let (phases, route) = (schedule.phases(), self.setup.route);
        let waits_on_gpus = match route {
            Route::CudaIpc { .. } => self.setup.planner.selector.units() > 1 || schedule.stages() || !all_settled,
            _ => self.group.members.has_gpus.load(Relaxed),
        };
        let _gpu_lock = waits_on_gpus.then(|| gpu_lock::take(&mut self.group, caller)).transpose()?;
        let first_seq = self.group.take_seqs(phases + 1);
        let (members, last_seq) = (&self.group.members, first_seq + phases as u64);
        let has_barrier = |phase: usize| match route {
            Route::CudaIpc { has_kernel_barriers: true, .. } => false,
            _ if phase == 0 => schedule.stages_in || !all_settled,
            // A stream may still be reading a peer's staging memory when that peer starts its next call.
            _ if phase == phases - 1 => route == Route::Staged && members.has_gpus.load(Relaxed),
            _ => true,
        };
        members.commit(last_seq)?;
        match &mut self.setup.gpus {
            None if schedule.pipelines > 1 => {
                pipelines::Pipelines::new(members, schedule, first_seq).run(self.setup.threads, caller)?
            }
            None => {
                let (settings, threads, runs_all_lanes) = (&self.settings, self.setup.threads, route == Route::Staged);
                on_host::Run {
                    members,
                    schedule,
                    settings,
                    threads,
                    runs_all_lanes,
                    first_seq,
                    has_barrier: &has_barrier,
                }
                .run(caller)?;
            }
            Some(gpus) if request.order.waits() && !schedule.stages() => {
                let outcome = gpus.run_from_host(
                    on_gpu::Run { schedule, launches, first_seq, has_barrier: &has_barrier },
                    all_settled,
                    caller,
                );
                outcome.inspect_err(|_| {
                    let members = members.clone();
                    deferred_free::hold_until(move || members.are_quiet(), Box::new(imports));
                })?;
            }
            Some(gpus) => {
                gpus.watchdog.exposed.add(members, last_seq, request.written(self.ranks.first));
                let held = Exported(
                    members.clone(),
                    Some(Box::new((caller.keep_alive(), imports, made.clone(), staging.clone()))),
                );
                return gpus.run_on_stream(
                    on_gpu::Run { schedule, launches, first_seq, has_barrier: &has_barrier },
                    &request.order,
                    Box::new(held),
                    caller,
                );
            }
        }
        members.complete(last_seq)
    }
}

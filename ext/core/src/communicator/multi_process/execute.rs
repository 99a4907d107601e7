//! Hands a call that all have agreed on to the executor for its route.

use super::prepare::{Agreed, Scheduled, Work};
use super::setup::Route;
use super::{Exported, Made, MultiProcess, Request, gpu_lock, on_gpu, on_host, pipelines};
use crate::communicator::cache::Slot;
use crate::exec::host;
use crate::memory::deferred_free;
use crate::transport::Import;
use ignis_error::{Result, bail};
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use std::sync::atomic::Ordering::Relaxed;

impl MultiProcess {
    pub(super) fn execute(
        &mut self,
        slot: Slot,
        all_settled: bool,
        request: &Request,
        (imports, made): (Vec<Import>, &Made),
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let Some(Agreed { work, addresses, .. }) = &mut self.cache.get(slot).agreed else {
            bail!(Communicator, "Internal error: a call was agreed on but not prepared; please report it")
        };
        addresses.bind(request);
        let Scheduled { schedule, launches, staging, .. } = match work {
            Work::Inline(jobs) => {
                // SAFETY: all have agreed on the call, and their payloads stay until this process's next round.
                let bindings = unsafe { addresses.with_staging(&self.payloads[self.group.round() as usize % 2]) };
                return jobs.iter().try_for_each(|job| host::run_direct(job, bindings, caller));
            }
            Work::Scheduled(work) if work.schedule.windows.is_empty() => return Ok(()),
            Work::Scheduled(work) => work,
        };
        // SAFETY: all have agreed on the call, and the request is bound.
        let bindings = unsafe { addresses.bindings() };
        if let Route::Nodes { .. } = self.setup.route {
            let members = self.group.members.clone();
            let held = |caller: &mut dyn Caller| {
                Box::new(Exported(members, Some(Box::new((caller.keep_alive(), made.clone()))))) as KeepAlive
            };
            return self.execute_across(slot, request, held, caller);
        }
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
                pipelines::Pipelines::new(members, schedule, bindings, first_seq).run(self.setup.threads, caller)?
            }
            None => {
                let (settings, threads, runs_all_lanes) = (&self.settings, self.setup.threads, route == Route::Staged);
                on_host::Run {
                    members,
                    schedule,
                    bindings,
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
                    on_gpu::Run { schedule, bindings, launches, first_seq, has_barrier: &has_barrier },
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
                    on_gpu::Run { schedule, bindings, launches, first_seq, has_barrier: &has_barrier },
                    &request.order,
                    Box::new(held),
                    caller,
                );
            }
        }
        members.complete(last_seq)
    }
}

//! Hands a call that all have agreed on to a runner.

use super::across::GpuResources;
use super::on_stream::StreamRunner;
use super::on_threads::{Compute, GpuQueue, ThreadRunner};
use super::prepare::{Agreed, Scheduled, Work};
use super::program::Run;
use super::{Exported, Made, MultiProcess, Request, gpu_lock, through_slots};
use crate::communicator::cache::Slot;
use crate::exec::host;
use crate::ipc::Import;
use crate::memory::deferred_free;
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
        let Scheduled { program, launches, gpu_resources, staging, .. } = match work {
            Work::Inline(jobs) => {
                // SAFETY: all have agreed on the call, and their payloads stay until this process's next round.
                let bindings = unsafe { addresses.with_staging(&self.payloads[self.group.round() as usize % 2]) };
                return jobs.iter().try_for_each(|job| host::run_direct(job, bindings, caller));
            }
            Work::Slots(launches) => {
                let Some(gpus) = &mut self.setup.gpus else { return through_slots::no_slots() };
                return through_slots::run(launches, (&mut self.group, gpus), (request, made), caller);
            }
            Work::Scheduled(work) if work.program.windows == 0 => return Ok(()),
            Work::Scheduled(work) => work,
        };
        // SAFETY: all have agreed on the call, and the request is bound.
        let bindings = unsafe { addresses.bindings() };
        let waits_on_gpus = match self.setup.links.shared_launch {
            Some(_) => self.setup.planner.selector.units() > 1 || program.stages || !all_settled,
            None => {
                self.group.members.has_gpus.load(Relaxed)
                    && !matches!(gpu_resources, Some(GpuResources::Launched { .. }))
            }
        };
        let _gpu_lock = waits_on_gpus.then(|| gpu_lock::take(&mut self.group, caller)).transpose()?;
        let first_seq = self.group.take_seqs(program.seqs());
        let last_seq = first_seq + program.seqs() as u64 - 1;
        let run = Run { round: self.group.round(), first_seq, last_seq, all_settled };
        let (members, resources) = (&self.group.members, &self.setup.resources);
        members.commit(last_seq)?;

        let is_in_background = caller.is_in_background();
        let on_threads = |compute| ThreadRunner { members, resources, compute, bindings, run, is_in_background };
        let on_stream = StreamRunner { members, bindings, launches, run };
        match (&mut self.setup.gpus, &*gpu_resources, &self.setup.proxy_thread) {
            (None, ..) => on_threads(Compute::Cpu).run(program, caller)?,
            (Some(gpus), Some(GpuResources::Launched { movers, scratch }), _) => {
                let queue = GpuQueue::Stream(gpus.own_stream(), movers);
                on_threads(Compute::Gpu { queue, scratch: scratch.address() }).run(program, caller)?
            }
            (Some(gpus), None, None) if request.order.waits() && !program.stages => {
                on_stream.run_from_host(program, gpus, caller).inspect_err(|_| {
                    let members = members.clone();
                    deferred_free::hold_until(move || members.are_quiet(), Box::new(imports));
                })?
            }
            (Some(gpus), resources, proxy_thread) => {
                let served = if let Some(GpuResources::Served(served)) = resources { Some(served) } else { None };
                match proxy_thread {
                    Some(proxy_thread) => proxy_thread.dispatch(program.clone(), bindings, run, served.cloned()),
                    None => gpus.watchdog.exposed.add(members, last_seq, request.written(self.ranks.first)),
                }
                let held = (caller.keep_alive(), imports, made.clone(), staging.clone(), served.cloned());
                let held: KeepAlive = Box::new(Exported(members.clone(), Some(Box::new(held))));
                // The stream itself reports the call's end.
                return match served {
                    Some(served) => on_stream.queue_kernel(&served.ring, gpus, &request.order, held, caller),
                    None => on_stream.queue(program, gpus, &request.order, held, caller),
                };
            }
        }
        members.complete(last_seq)
    }
}

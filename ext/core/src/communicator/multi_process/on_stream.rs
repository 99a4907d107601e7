//! Runs a program on this process's GPUs.
//!
//! Processes that share a GPU are time-sliced, so none may spin there. Their barriers are on the host or in a stream's
//! own waits, and the first process launches for all. Processes with a GPU each have their barriers inside the kernels.

use super::gpus::{Gpus, joining};
use super::program::{Program, Run, Step};
use crate::control::Members;
use crate::exec::Bindings;
use crate::exec::gpu::{self, Order};
use ignis_error::Result;
use ignis_plan::job::Job;
use ignis_plan::staging::Barrier;
use ignis_sys::Caller;
use ignis_sys::caller::{KeepAlive, Uninterruptible};
use ignis_sys::gpu::{Stream, launch_lock_is_free};
use smallvec::smallvec;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

/// Where the barriers are in the kernels, the stream reports its progress after this many phases.
const REPORT_EVERY: u64 = 32;

pub struct StreamRunner<'a> {
    pub members: &'a Members,
    pub bindings: Bindings<'a>,
    pub launches: &'a mut [gpu::Prepared],
    pub run: Run,
}

impl StreamRunner<'_> {
    /// For a settled call that stages nothing, whose barriers can be on the host. Only a process that launches queues
    /// anything.
    pub fn run_from_host(self, program: &Program, gpus: &mut Gpus, caller: &mut dyn Caller) -> Result<()> {
        let Self { members, launches, run, .. } = self;
        for step in &program.pipelines[0] {
            match *step {
                Step::Launch(number) => {
                    members.check_not_aborted(run.last_seq)?;
                    gpus.engine.run(&mut launches[number], &[], &Order::default(), caller)?;
                }
                Step::Barrier { phase, kind } if run.waits_at(kind) => {
                    members.barrier(run.first_seq + phase, !run.all_settled, caller)?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Queues the whole call at once, so that nothing in this process ever waits behind a stream that is held.
    pub fn queue(
        mut self,
        program: &Program,
        gpus: &mut Gpus,
        order: &Order,
        held: KeepAlive,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let (members, run) = (self.members, self.run);
        let is_crowded = |seq: u64| is_crowded(members, seq);
        let is_brief = program.windows == 1 && !is_crowded(run.last_seq);
        gpus.on_stream(order, held, caller, |gpus, hub, caller| {
            let (mut steps, mut seq) = (program.pipelines[0].iter(), run.first_seq);
            let mut queue_phase = || {
                if is_crowded(seq) {
                    std::thread::sleep(Duration::from_micros(100));
                    return gpus.engine.status().check().map(|()| false);
                }
                for step in steps.by_ref() {
                    self.queue_step(step, gpus, hub)?;
                    if let Step::Barrier { phase, .. } = step {
                        seq = run.first_seq + phase + 1;
                        return Ok(false);
                    }
                }
                self.report(hub, run.last_seq).map(|()| true)
            };
            if is_brief { Uninterruptible.drive(&mut queue_phase) } else { caller.drive(&mut queue_phase) }
        })
    }

    /// Queues the one kernel of a call that the proxy thread serves. `held` must keep the ring.
    pub fn queue_kernel(
        self,
        ring: &gpu::CommandRing,
        gpus: &mut Gpus,
        order: &Order,
        held: KeepAlive,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        gpus.on_stream(order, held, caller, |gpus, hub, caller| {
            let has_room = || gpus.engine.status().check().map(|()| !is_crowded(self.members, self.run.first_seq));
            caller.wait(Duration::MAX, has_room)?;
            joining(hub, gpus.own_stream(), |stream| {
                // SAFETY: the ring is held until the call is over.
                let mut launch = || unsafe { gpus.engine.serve(ring, stream) };
                if launch_lock_is_free() { launch() } else { caller.once(launch) }
            })?;
            self.report(hub, self.run.last_seq)
        })
    }

    fn queue_step(&mut self, step: &Step, gpus: &mut Gpus, hub: Stream) -> Result<()> {
        match *step {
            Step::CopyIn(ref copies) => self.queue_copies(copies, 0, gpus, hub),
            Step::CopyOut(ref copies) => self.queue_copies(copies, 1, gpus, hub),
            Step::Launch(number) => {
                let order = Order { streams: smallvec![hub], ..Order::default() };
                gpus.engine.run(&mut self.launches[number], &[], &order, &mut Uninterruptible)
            }
            // Between nodes, the proxy thread runs these steps of the same program.
            Step::Move(_) | Step::Plan(_) => Ok(()),
            Step::Barrier { phase, kind } if self.run.waits_at(kind) => {
                self.queue_barrier(hub, self.run.first_seq + phase)
            }
            Step::Barrier { phase, kind: Barrier::InKernels } if (phase + 1) % REPORT_EVERY == 0 => {
                self.report(hub, self.run.first_seq + phase)
            }
            Step::Barrier { .. } => Ok(()),
        }
    }

    /// `own` is the column of the places that are this process's tensors.
    fn queue_copies(&self, copies: &Job, own: usize, gpus: &Gpus, hub: Stream) -> Result<()> {
        copies.transfers().try_for_each(|copy| {
            let [source, target] = [0, 1].map(|column| self.bindings.address(copy.places[column]));
            // SAFETY: the tensors and the staging memory are held until the call is over.
            unsafe { gpus.copy(hub, copy.places[own].rank, target, source, copy.bytes) }
        })
    }

    fn queue_barrier(&self, hub: Stream, seq: u64) -> Result<()> {
        let members = self.members;
        // SAFETY: the control segments stay registered until the call is over.
        unsafe {
            if members.network().is_some() {
                // The proxy thread joins the barrier in the stream's place.
                hub.write(&members.mine().copied, seq)?;
                return hub.wait_until(&members.mine().flags[members.me], seq);
            }
            self.report(hub, seq)?;
            members.others().iter().try_for_each(|peer| hub.write(&members.segment(peer).flags[members.me], seq))?;
            members.others().iter().try_for_each(|peer| hub.wait_until(&members.mine().flags[peer], seq))
        }
    }

    /// Has the stream tell all processes that it has reached `seq`.
    fn report(&self, hub: Stream, seq: u64) -> Result<()> {
        // SAFETY: the control segments stay registered until the call is over.
        unsafe { hub.write(&self.members.mine().progress, seq) }
    }
}

/// Whether the driver's queues may be full before the stream has reached `seq`. Its wait for room could not be interrupted.
fn is_crowded(members: &Members, seq: u64) -> bool {
    seq > members.mine().progress.load(Acquire) + gpu::CROWDED as u64
}

//! Runs this process's part of a call that spans nodes.
//!
//! Within a node, the tensors are mapped or staged as on a single node. A plan's lanes fold and copy there, and send to
//! other nodes through UCX. They need no signals: all that one node does to a piece is in the lanes of its node leader.

mod lanes;
mod pipelines;
mod proxy_thread;
mod setup;
mod start;
mod workers;

pub use proxy_thread::ProxyThread;
pub use start::staging_share;
pub use workers::DataWorkers;

use super::schedule::Schedule;
use crate::control::{Members, Pace};
use crate::exec::host::{self, Direct};
use crate::exec::{Bindings, gpu};
use crate::memory::Allocation;
use crate::settings::Settings;
use crate::topology::Cluster;
use ignis_error::Result;
use ignis_plan::job::{Job, Tiling};
use ignis_plan::{DType, Plan};
use ignis_sys::Caller;
use ignis_sys::gpu::Stream;
use pipelines::Pipelines;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

/// What a call needs to run on GPU memory.
pub struct GpuResources {
    pub movers: FxHashMap<Option<DType>, gpu::Mover>,
    pub scratch: Arc<Allocation>,
}

/// Who copies tensors to and from staging memory, and who folds.
#[derive(Clone, Copy)]
pub enum Runner<'a> {
    Host,
    /// The process's stream makes the copies, which have all been queued. The host folds in pinned memory.
    BehindStream,
    /// The stream does both, a step at a time, and UCX is given GPU memory.
    Gpu(Stream, &'a GpuResources),
}

/// One run of a prepared call.
#[derive(Clone, Copy)]
pub struct Execution<'a> {
    pub members: &'a Members,
    pub schedule: &'a Schedule,
    pub bindings: Bindings<'a>,
    pub runner: Runner<'a>,
    pub terms: Terms,
}

#[derive(Clone, Copy)]
pub struct Terms {
    pub settings: Settings,
    pub data_workers: DataWorkers,
    /// The round in which the call was agreed on.
    pub round: u64,
    /// The first of the call's sequence numbers: one for each phase, and one for the end.
    pub first_seq: u64,
    /// Whether the processes of a node need a barrier before the first window.
    pub starts_with_barrier: bool,
}

enum Action<'a> {
    Copy(&'a Job),
    /// With its number of pipelines.
    Plan(Tiling<'a>, usize),
    AwaitCopies(u64),
    Barrier(u64),
    SetFlag(u64),
}

enum State<'a> {
    Idle,
    Copying(Direct<'a>),
    Stepping(Pipelines<'a>),
    AwaitingGpu(ignis_sys::gpu::Event),
    AwaitingCopies(u64),
    InBarrier(u64),
}

/// How many times longer than a tile a chunk of scratch is.
fn widening(plan: &Plan, job: &Job) -> usize {
    job.reduction.filter(|_| !plan.wide.is_empty()).map_or(1, |reduction| 4 / reduction.dtype.part().bytes())
}

/// The bytes of a tile, and the number of pipelines. They are the same in every process. A call on GPU memory has no
/// `pipelines` to choose from.
fn cut(plan: &Plan, job: &Job, settings: &Settings, each: usize, pipelines: Option<usize>) -> (usize, usize) {
    let (largest, widening) = (Cluster::TILE_BYTES[usize::from(pipelines.is_none())], widening(plan, job));
    let worthwhile =
        job.bytes() / settings.tile_bytes.map_or(Cluster::PIPELINE_BYTES, |tile| tile.min(Cluster::PIPELINE_BYTES));
    let pipelines = pipelines.unwrap_or(1).min(worthwhile).max(1);
    let wanted = (largest / widening).min(Tiling::longest_chunk(plan, job).div_ceil(pipelines).next_multiple_of(512));
    let wanted = wanted.min(Tiling::limit(plan, job));
    (settings.tile_bytes(wanted, pipelines * each * widening * plan.scratch.iter().max().unwrap_or(&0)), pipelines)
}

impl<'a> Execution<'a> {
    fn last_seq(&self) -> u64 {
        self.terms.first_seq + self.schedule.phases() as u64
    }

    fn actions(&self) -> Vec<Action<'a>> {
        let (Self { schedule, runner, terms, .. }, mut actions) = (*self, vec![]);
        let (is_behind, on_gpus) = (matches!(runner, Runner::BehindStream), matches!(runner, Runner::Gpu(..)));
        for phase in 0..schedule.phases() {
            actions.extend(schedule.copies(phase).filter(|_| !is_behind).map(Action::Copy));
            for (job, plan) in schedule.work(phase) {
                actions.extend(plan.map(|plan| {
                    let most = (!on_gpus).then_some(terms.data_workers.pipelines);
                    let (tile_bytes, pipelines) = cut(plan, job, &terms.settings, self.members.each, most);
                    Action::Plan(Tiling::new(plan, job, tile_bytes), pipelines)
                }));
            }
            if terms.has_barrier(schedule, phase) {
                let seq = terms.first_seq + phase as u64;
                actions.extend(is_behind.then_some(Action::AwaitCopies(seq)));
                actions.push(Action::Barrier(seq));
                actions.extend(is_behind.then_some(Action::SetFlag(seq)));
            }
        }
        actions
    }

    pub fn run(&self, caller: &mut dyn Caller) -> Result<()> {
        let (members, actions, mut state, mut done) = (self.members, self.actions(), State::Idle, 0);
        let traffic = |action: &Action| match action {
            Action::Copy(job) | Action::Plan(Tiling { job, .. }, _) => job.bytes(),
            _ => 0,
        };
        let is_brief = actions.iter().map(traffic).sum::<usize>() < host::BRIEF_TRAFFIC / 8;
        let mut plans = 0;
        let step = || loop {
            if !matches!(state, State::InBarrier(_)) {
                members.check_not_aborted(self.last_seq())?;
            }
            let myself = |is_done: bool| if is_done { Pace::Done } else { Pace::Waiting(1 << members.me) };
            let pace = match &mut state {
                State::Idle => {
                    let Some(action) = actions.get(done) else { return Ok(Pace::Done) };
                    (state, done) = (self.begin(action, &mut plans)?, done + 1);
                    continue;
                }
                State::Copying(direct) => Pace::after_step(direct.step()?),
                State::Stepping(pipelines) => pipelines.step()?,
                State::AwaitingGpu(event) => myself(event.is_done()?),
                State::AwaitingCopies(seq) => myself(members.mine().copied.load(Acquire) >= *seq),
                State::InBarrier(seq) => Pace::until_none_of(members.behind(*seq)),
            };
            if pace != Pace::Done {
                return Ok(pace);
            }
            state = State::Idle;
            return Ok(if done == actions.len() { Pace::Done } else { Pace::Moved });
        };
        let outcome = members.drive_until(|| members.needed_in(self.terms.round), is_brief, caller, step);
        if let (Err(_), Runner::Gpu(stream, _)) = (&outcome, self.runner) {
            // The stream's work waits for no peer, so this wait ends.
            _ = stream.block();
        }
        outcome
    }

    /// `plans` counts those that the call has begun.
    fn begin<'b>(&'b self, action: &'b Action<'a>, plans: &mut u64) -> Result<State<'b>> {
        let members = self.members;
        Ok(match (action, self.runner) {
            (Action::Copy(job), Runner::Gpu(stream, _)) => {
                for copy in job.transfers() {
                    let [source, target] = [0, 1].map(|column| self.bindings.address(copy.places[column]));
                    // SAFETY: the tensors and the staging memory are held until the stream is idle.
                    unsafe { stream.copy(target, source, copy.bytes)? };
                }
                State::AwaitingGpu(stream.record()?)
            }
            (Action::Copy(job), _) => {
                State::Copying(Direct::new(job, self.bindings, self.terms.data_workers.pipelines.max(1)))
            }
            (Action::Plan(tiling, count), _) => {
                *plans += 1;
                State::Stepping(Pipelines::new(self, tiling, *count, *plans)?)
            }
            (&Action::AwaitCopies(seq), _) => State::AwaitingCopies(seq),
            (&Action::Barrier(seq), _) => {
                members.arrive(seq, false);
                State::InBarrier(seq)
            }
            (&Action::SetFlag(seq), _) => {
                members.mine().flags[members.me].fetch_max(seq, SeqCst);
                State::Idle
            }
        })
    }
}

impl Terms {
    /// The last phase only copies out of the process's own staging memory.
    pub fn has_barrier(&self, schedule: &Schedule, phase: usize) -> bool {
        phase + 1 < schedule.phases() && (phase > 0 || self.starts_with_barrier)
    }
}

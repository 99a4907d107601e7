//! Runs a program on this process's threads. Each pipeline is a state machine that never blocks.

mod gpu_queue;
mod network_lanes;
mod network_pipelines;
mod pipelines;
mod proxy_thread;

pub use gpu_queue::{GpuQueue, Movers};
pub use proxy_thread::{ProxyThread, Served};

use super::program::{Lanes, PlanStep, Program, Run, Step};
use crate::control::{Members, Pace};
use crate::exec::host::{self, Direct};
use crate::exec::{Bindings, ChunkMap};
use crate::set::Set;
use crate::settings::Settings;
use crate::transport::Transport;
use crate::transport::shared_memory::SharedSignals;
use gpu_queue::Mark;
use ignis_error::{Result, bail};
use ignis_plan::Stepper;
use ignis_plan::job::Tiling;
use ignis_sys::Caller;
use ignis_sys::caller::Uninterruptible;
use network_pipelines::NetworkPipelines;
use pipelines::Pipelines;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

/// What copies tensors to and from staging memory, and what folds.
#[derive(Clone, Copy)]
pub enum Compute<'a> {
    Cpu,
    /// The process's stream makes the copies, which have all been queued. The CPU folds in pinned memory.
    BehindStream,
    /// The GPU does both, a step at a time, and UCX is given GPU memory. `scratch` is an address there.
    Gpu {
        queue: GpuQueue<'a>,
        scratch: u64,
    },
}

/// What stays the same for all of a communicator's calls.
#[derive(Clone)]
pub struct Resources {
    pub settings: Settings,
    /// The most threads that may share one move, or the pipelines of a call. It is the same in every process.
    pub threads: usize,
    /// Between nodes, the number of the UCX worker that takes GPU memory, if there is one.
    pub gpu_worker: usize,
    /// The transport to each process.
    pub transports: Vec<&'static dyn Transport>,
}

pub struct ThreadRunner<'a> {
    pub members: &'a Members,
    pub resources: &'a Resources,
    pub compute: Compute<'a>,
    pub bindings: Bindings<'a>,
    pub run: Run,
    /// See [`Caller::is_in_background`].
    pub is_in_background: bool,
}

impl ThreadRunner<'_> {
    pub fn run(&self, program: &Program, caller: &mut dyn Caller) -> Result<()> {
        let [steps] = &program.pipelines[..] else { return Pipelines::new(self, program).run(caller) };
        let mut cursor = Cursor::new(self, steps, None);
        let needed = || self.members.needed_in(self.run.round);
        let outcome = self.members.drive_until(needed, program.is_brief, caller, || cursor.advance());
        match (&outcome, self.compute) {
            (Ok(()), _) => cursor.signals.reset(),
            // The stream's work waits for no peer, so this wait ends.
            (Err(_), Compute::Gpu { queue: GpuQueue::Stream(stream, _), .. }) => _ = stream.block(),
            (Err(_), _) => {}
        }
        outcome
    }
}

/// How far one pipeline has come.
struct Cursor<'a> {
    runner: &'a ThreadRunner<'a>,
    steps: std::slice::Iter<'a, Step>,
    /// The pipeline's number, if the program has several. Each then has barriers of its own, and one thread.
    pipeline: Option<usize>,
    state: State<'a>,
    signals: SharedSignals<'a>,
    plans_begun: u64,
}

/// The step that is under way.
enum State<'a> {
    Idle,
    Moving(Direct<'a>),
    OnNode(Stepper<'a>, ChunkMap<'a>),
    BetweenNodes(NetworkPipelines<'a>),
    AwaitingGpu(Mark<'a>),
    /// Behind a stream, a barrier starts by waiting for the stream's copies, and ends by releasing the stream.
    AwaitingCopies(u64),
    InBarrier(u64),
    Releasing(u64),
}

impl<'a> Cursor<'a> {
    fn new(runner: &'a ThreadRunner<'a>, steps: &'a [Step], pipeline: Option<usize>) -> Self {
        let signals = SharedSignals::new(runner.members);
        Self { runner, steps: steps.iter(), pipeline, state: State::Idle, signals, plans_begun: 0 }
    }

    /// Goes on until a step has ended, has done a share of its work, or must wait.
    fn advance(&mut self) -> Result<Pace> {
        let (members, is_behind_stream) = (self.runner.members, matches!(self.runner.compute, Compute::BehindStream));
        loop {
            if !matches!(self.state, State::InBarrier(_)) {
                members.check_not_aborted(self.runner.run.last_seq)?;
            }
            let own_gpu = Pace::Waiting(Set::of(members.me));
            let pace = match &mut self.state {
                State::Idle => {
                    let Some(step) = self.steps.next() else { return Ok(Pace::Done) };
                    self.state = self.begin(step)?;
                    continue;
                }
                State::Moving(direct) => Pace::after_step(direct.step()?),
                State::OnNode(stepper, chunks) => self.signals.advance(stepper, chunks)?,
                State::BetweenNodes(pipelines) => pipelines.step()?,
                State::AwaitingGpu(mark) if mark.is_reached()? => Pace::Done,
                State::AwaitingGpu(_) => own_gpu,
                &mut State::AwaitingCopies(seq) if members.mine().copied.load(Acquire) >= seq => {
                    self.state = self.arrive(seq);
                    continue;
                }
                State::AwaitingCopies(_) => own_gpu,
                &mut State::InBarrier(seq) => match self.behind(seq) {
                    Set::NONE if is_behind_stream => {
                        self.state = State::Releasing(seq);
                        continue;
                    }
                    late => Pace::until_none_of(late),
                },
                &mut State::Releasing(seq) => {
                    members.mine().flags[members.me].fetch_max(seq, SeqCst);
                    Pace::Done
                }
            };
            if pace != Pace::Done {
                return Ok(pace);
            }
            self.state = State::Idle;
            return Ok(Pace::after_step(self.steps.len() == 0));
        }
    }

    fn begin(&mut self, step: &'a Step) -> Result<State<'a>> {
        let ThreadRunner { resources, compute, bindings, run, .. } = *self.runner;
        Ok(match (step, compute) {
            (Step::CopyIn(_) | Step::CopyOut(_), Compute::BehindStream) => State::Idle,
            (Step::CopyIn(job) | Step::CopyOut(job), Compute::Gpu { queue, .. }) => {
                State::AwaitingGpu(queue.queue_copies(job, bindings)?)
            }
            (Step::CopyIn(job) | Step::CopyOut(job) | Step::Move(job), _) => {
                State::Moving(Direct::new(job, bindings, if self.pipeline.is_some() { 1 } else { resources.threads }))
            }
            (Step::Plan(step), _) => self.begin_plan(step)?,
            (Step::Launch(_), _) => bail!(Communicator, "Internal error: a launch needs a stream; please report it"),
            (&Step::Barrier { kind, .. }, _) if !run.waits_at(kind) => State::Idle,
            (&Step::Barrier { phase, .. }, Compute::BehindStream) => State::AwaitingCopies(run.first_seq + phase),
            (&Step::Barrier { phase, .. }, _) => self.arrive(run.first_seq + phase),
        })
    }

    fn begin_plan(&mut self, PlanStep { job, plan, lanes }: &'a PlanStep) -> Result<State<'a>> {
        let ThreadRunner { members, resources, bindings, .. } = *self.runner;
        self.plans_begun += 1;
        Ok(match *lanes {
            Lanes::All => {
                host::run_plan(plan, job, bindings, &resources.settings, &mut Uninterruptible)?;
                State::Idle
            }
            Lanes::OnNode { tile_bytes } => {
                let (starts, _) = plan.pack_scratch(members.count(), |rank| members.ranks.process_of(rank));
                let scratch = starts.iter().enumerate().map(|(rank, start)| {
                    members.segment(members.ranks.process_of(rank)).scratch.0.address() + (start * tile_bytes) as u64
                });
                let chunks = ChunkMap::new(Tiling::new(plan, job, tile_bytes), bindings, scratch.collect());
                State::OnNode(Stepper::new(plan, chunks.tiles()).only(members.own_ranks()), chunks)
            }
            Lanes::BetweenNodes { tile_bytes, pipelines } => {
                let tiling = Tiling::new(plan, job, tile_bytes);
                State::BetweenNodes(NetworkPipelines::new(self.runner, &tiling, pipelines, self.plans_begun))
            }
        })
    }

    fn arrive(&self, seq: u64) -> State<'a> {
        let members = self.runner.members;
        match self.pipeline {
            Some(index) => {
                members.mine().pipelines[index].store(seq, Release);
                members.wake(members.others());
            }
            // Between nodes, a peer's stream waits for its own proxy thread instead.
            None => members.arrive(seq, members.has_gpus.load(Relaxed) && members.network().is_none()),
        }
        State::InBarrier(seq)
    }

    /// The processes that have yet to reach a barrier.
    fn behind(&self, seq: u64) -> Set {
        let members = self.runner.members;
        match self.pipeline {
            Some(index) => {
                members.others_where(|process| members.segment(process).pipelines[index].load(Acquire) < seq)
            }
            None => members.behind(seq),
        }
    }
}

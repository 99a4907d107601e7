//! Ranks on GPUs. A call is first prepared, which may load and allocate but writes no tensor, and then run.

mod abi;
mod direct;
mod executor;
pub mod in_flight;
mod kernels;
mod launch;
mod nodes;
mod ordering;
mod program;
mod resources;
mod status;
mod stepped;

pub use ordering::Order;
pub use status::Status;

use crate::device::{launch_lock, launch_lock_is_free};
use crate::job::Job;
use crate::memory::Allocation;
use crate::plan::Plan;
use crate::settings::Settings;
use crate::topology::Selector;
use crate::{Caller, Device, Result, Span};
use in_flight::Completion;
use launch::Launch;
use nodes::Nodes;
use ordering::Lineup;
use resources::Resources;
use smallvec::SmallVec;
use std::sync::Arc;
use std::time::Duration;
use stepped::Stepped;

/// With this many calls in flight the driver's queues may be full, and then a launch blocks.
const CROWDED: usize = 128;

/// One call, ready to run.
#[derive(Default)]
pub struct Prepared {
    /// For each job, a launch a node.
    launches: SmallVec<[SmallVec<[Launch; 1]>; 1]>,
    stepped: Vec<Stepped>,
    spins: bool,
    /// Memory of ours that the call touches.
    pub held: Vec<Arc<Allocation>>,
}

pub struct Engine {
    resources: Resources,
    previous: Option<Arc<Completion>>,
}

impl Engine {
    pub fn new(selector: &Selector, settings: Settings, timeout: Duration) -> Result<Self> {
        Ok(Self {
            resources: Resources::new(Nodes::new(selector, settings.isolate, timeout)?, settings),
            previous: None,
        })
    }

    pub fn status(&self) -> &Arc<Status> {
        &self.resources.nodes.status
    }

    /// Whether the kernels of every node that has peer access to the span's GPU can address the span.
    pub fn peers_reach(&self, span: &Span, selector: &Selector) -> Result<bool> {
        let nodes = &self.resources.nodes.all;
        let (Device::Gpu(id), false) = (span.device(), span.pooled || span.bytes() == 0 || nodes.len() == 1) else {
            return Ok(true);
        };
        let has_access =
            |device: usize| selector.matrix().path(device, id).is_none_or(|path| path.transport().is_mapped());
        for node in nodes.iter().filter(|node| has_access(node.context.device)) {
            if !node.context.reaches(span.address())? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Without a plan the job runs as `:direct`, which takes every link to be `mapped`.
    pub fn prepare(
        &mut self,
        call: &mut Prepared,
        job: &Job,
        plan: Option<&Arc<Plan>>,
        mapped: bool,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let resources = &mut self.resources;
        let launches = match plan {
            None => Some(direct::prepare(job, resources, caller)?),
            Some(plan) if mapped => executor::prepare(plan, job, resources, caller)?,
            Some(_) => None,
        };
        match (launches, plan) {
            (None, Some(plan)) => call.stepped.push(Stepped::prepare(plan, job, resources, caller)?),
            (launches, _) => {
                call.launches.extend(launches);
                call.spins |= plan.is_some() || resources.nodes.all.len() > 1;
            }
        }
        call.held.append(&mut resources.held);
        Ok(())
    }

    /// After an error, the engine must not be used again.
    pub fn run(&mut self, call: Prepared, order: &Order, caller: &mut dyn Caller) -> Result<()> {
        let nodes = self.resources.nodes.clone();
        let lineup = Lineup::new(&nodes, order, !call.stepped.is_empty());
        let mut outcome = self.enqueue(&call, &lineup, order, caller);
        if outcome.is_ok() && order.waits() {
            outcome = self.finish(caller);
        }
        if outcome.is_err() {
            // Whatever was queued still runs, if only to give up.
            nodes.status.abort();
            if !call.stepped.is_empty() {
                _ = lineup.join();
            }
            self.previous = lineup.end(&Order::default()).ok();
        }
        if let Some(completion) = self.previous.clone() {
            in_flight::push(completion, Box::new((caller.keepsake(), call.held, nodes.clone())));
        }
        in_flight::reap();
        outcome
    }

    fn enqueue(&mut self, call: &Prepared, lineup: &Lineup, order: &Order, caller: &mut dyn Caller) -> Result<()> {
        let previous = self.previous.clone();
        let launch = || {
            let _turn = call.spins.then(launch_lock);
            lineup.begin(previous.as_deref())?;
            if call.spins {
                lineup.wait_for_other_spinners()?;
            }
            for launches in &call.launches {
                // SAFETY: `run` holds the tensors and the working memory until the call's completion.
                unsafe {
                    launches
                        .iter()
                        .zip(&lineup.streams)
                        .try_for_each(|(launch, &stream)| launch.write_table(stream))?;
                    launches.iter().zip(&lineup.streams).try_for_each(|(launch, &stream)| launch.start(stream))?;
                }
            }
            let completion = lineup.end(order)?;
            if call.spins {
                lineup.register_spinner(&completion);
            }
            Ok(completion)
        };
        let may_block = in_flight::count() > CROWDED || (call.spins && !launch_lock_is_free());
        let mut completion = if may_block { caller.once(launch)? } else { launch()? };

        if !call.stepped.is_empty() {
            for stepped in &call.stepped {
                lineup.join()?;
                // SAFETY: as above.
                unsafe { stepped.enqueue(&self.resources.nodes, caller)? };
            }
            lineup.join()?;
            completion = lineup.end(order)?;
        }
        self.previous = Some(completion);
        Ok(())
    }

    /// Waits for every call so far.
    pub fn finish(&mut self, caller: &mut dyn Caller) -> Result<()> {
        let status = self.status();
        if let Some(completion) = &self.previous {
            // Kernels that spin have the same patience, and know who is late: they get a moment to say so.
            let timeout = status.timeout.saturating_add(Duration::from_millis(100));
            if !caller.wait(timeout, || status.check().and_then(|()| completion.is_done()))? {
                return Err(status.timed_out(|node| completion.events[node].is_done() != Ok(true)));
            }
        }
        status.check()?;
        self.previous = None;
        Ok(())
    }

    /// Waits until the GPUs are idle.
    pub fn barrier(&mut self, caller: &mut dyn Caller) -> Result<()> {
        self.finish(caller)?;
        let nodes = &self.resources.nodes;
        for (index, node) in nodes.all.iter().enumerate() {
            let is_first = nodes.sharing(index).next() == Some(index);
            if is_first && !node.home.context.synchronize(nodes.status.timeout, caller)? {
                return Err(nodes.status.timed_out(|late| nodes.all[late].context.device == node.context.device));
            }
        }
        in_flight::reap_all();
        Ok(())
    }
}

//! Proves that the processes' shares of a staged call carry out its jobs, under every schedule.
//!
//! Barriers cut each pipeline into epochs. Two steps are ordered only if they are in one pipeline, and either in different
//! epochs or in one process. One run on symbols finds any race in staging memory, and with no race every schedule gives the
//! result that this run gives. Tensors cannot race, even where an output is an input: no byte is read twice, and each is
//! written once, with a value that comes from those reads.
//!
//! A shared job counts as one step. If it has a plan, [`crate::verify`] has proved the order within it.

mod memory;
mod tensors;

use super::{Barrier, Share, Step};
use crate::RankMap;
use crate::job::{Job, Place, Region, Transfer};
use ignis_error::{Result, bail};
use memory::{Access, Actor, StagingMemory};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use std::ops::Range;
use tensors::{Tensors, Value};

/// What the shares must be right under.
pub struct Setting<'a> {
    pub ranks: &'a RankMap,
    /// Whether a process can address a place.
    pub reaches: &'a (dyn Fn(usize, &Place) -> bool + Sync),
    /// The size of each rank's staging memories, by [`crate::job::Memory`].
    pub capacity: &'a [[usize; 2]],
    /// Whether a process may begin a call while others are still in the one before, as on streams.
    pub calls_overlap: bool,
}

/// `shares` has one for each process. The results are checked on the ranks of `targets`.
pub fn prove(jobs: &[&Job], shares: &[Share], setting: &Setting, targets: Range<usize>) -> Result<()> {
    let mut run = Run {
        setting,
        tensors: Tensors::new(jobs),
        staging: StagingMemory::new(setting.capacity),
        reached_by_all: FxHashSet::default(),
        starts_in_peers_staging: false,
        ends_in_staging: false,
        transfers: 0,
    };
    let pipelines = shares[0].pipelines.len();
    if shares.iter().any(|share| share.pipelines.len() != pipelines) {
        bail!(Plan, "The processes have unequal numbers of pipelines");
    }
    for pipeline in 0..pipelines {
        run.pipeline(pipeline, shares)?;
    }
    if setting.calls_overlap && run.starts_in_peers_staging && run.ends_in_staging {
        bail!(Plan, "The start of a call may overwrite a peer's staging memory before the last call has read it");
    }
    run.tensors.check_complete(targets)
}

/// A process's steps in one pipeline, cut at the barriers.
struct Epochs<'a> {
    steps: Vec<&'a [Step]>,
    /// The phase of each barrier, or `None` if it is in a kernel.
    barriers: Vec<Option<u64>>,
}

fn epochs(steps: &[Step]) -> Result<Epochs<'_>> {
    let in_kernels = steps.iter().any(|step| matches!(step, Step::Barrier { kind: Barrier::InKernels, .. }));
    let (mut epochs, mut barriers, mut start) = (vec![], vec![], 0);
    for (index, step) in steps.iter().enumerate() {
        match *step {
            Step::Barrier { kind: Barrier::InKernels, .. } => continue,
            Step::Barrier { kind: Barrier::IfUnsettled, .. } if index > 0 => {
                bail!(Plan, "A barrier that may be skipped follows other steps")
            }
            Step::Barrier { phase, .. } => {
                epochs.push(&steps[start..index]);
                barriers.push(Some(phase));
            }
            Step::Work { .. } if in_kernels => {
                epochs.extend([&steps[start..index], &steps[index..=index]]);
                barriers.extend([None; 2]);
            }
            _ => continue,
        }
        start = index + 1;
    }
    epochs.push(&steps[start..]);
    Ok(Epochs { steps: epochs, barriers })
}

struct Run<'a> {
    setting: &'a Setting<'a>,
    tensors: Tensors<'a>,
    staging: StagingMemory<'a>,
    reached_by_all: FxHashSet<(usize, Region)>,
    /// What the first and the last epochs do.
    starts_in_peers_staging: bool,
    ends_in_staging: bool,
    /// How many have run.
    transfers: usize,
}

impl Run<'_> {
    fn pipeline(&mut self, pipeline: usize, shares: &[Share]) -> Result<()> {
        let all = shares.iter().map(|share| epochs(&share.pipelines[pipeline])).collect::<Result<Vec<_>>>()?;
        let barriers = &all[0].barriers;
        if all.iter().any(|theirs| theirs.barriers != *barriers) {
            bail!(Plan, "The processes deadlock, since they have different barriers");
        }
        for epoch in 0..=barriers.len() {
            let shared_jobs = |process: usize| {
                all[process].steps[epoch].iter().filter_map(|step| match step {
                    Step::Work { jobs, is_shared: true } => Some(jobs.as_ptr()),
                    _ => None,
                })
            };
            for (process, epochs) in all.iter().enumerate() {
                if !shared_jobs(process).eq(shared_jobs(0)) {
                    bail!(Plan, "Processes 0 and {process} have different shared work in epoch {epoch}");
                }
                for (index, step) in epochs.steps[epoch].iter().enumerate() {
                    let actor = match step {
                        Step::Work { is_shared: true, .. } if process > 0 => continue,
                        Step::Work { is_shared: true, .. } => Actor::Several,
                        _ => Actor::Process(process),
                    };
                    let access = Access { pipeline, epoch, actor, step: index, transfer: 0 };
                    self.step(step, access, epoch == barriers.len())?;
                }
            }
        }
        Ok(())
    }

    fn step(&mut self, step: &Step, access: Access, is_last_epoch: bool) -> Result<()> {
        for job in step.jobs() {
            for transfer in job.transfers().filter(|transfer| transfer.bytes > 0) {
                for place in transfer.places {
                    self.check_reach(access.actor, place)?;
                    self.check_ends_of_call(access, is_last_epoch, place)?;
                }
                self.transfers += 1;
                self.carry(job, transfer, Access { transfer: self.transfers, ..access })?;
            }
        }
        Ok(())
    }

    fn check_reach(&mut self, actor: Actor, place: &Place) -> Result<()> {
        let mut processes = match actor {
            Actor::Process(process) => process..process + 1,
            Actor::Several if self.reached_by_all.insert((place.rank, place.region)) => {
                0..self.setting.ranks.processes()
            }
            Actor::Several => 0..0,
        };
        match processes.find(|&process| !(self.setting.reaches)(process, place)) {
            Some(process) => bail!(Plan, "Process {process} cannot address {place}"),
            None => Ok(()),
        }
    }

    /// A peer may have returned once it is past the last barrier. Where calls overlap, it may also be in the next call by
    /// then, and still in the last one until the first barrier.
    fn check_ends_of_call(&mut self, access: Access, is_last_epoch: bool, place: &Place) -> Result<()> {
        let is_peers = access.actor != Actor::Process(self.setting.ranks.process_of(place.rank));
        let (is_first_epoch, overlap) = (access.epoch == 0, self.setting.calls_overlap);
        if is_peers && is_last_epoch && (overlap || !place.is_staging()) {
            bail!(Plan, "{access} uses {place} after the last barrier");
        }
        if is_peers && is_first_epoch && overlap && !place.is_staging() {
            bail!(Plan, "{access} uses {place} before the first barrier");
        }
        self.starts_in_peers_staging |= is_peers && is_first_epoch && place.is_staging();
        self.ends_in_staging |= is_last_epoch && place.is_staging();
        Ok(())
    }

    /// Runs a transfer on symbols, in runs of bytes over which every source holds one value.
    fn carry(&mut self, job: &Job, transfer: Transfer, access: Access) -> Result<()> {
        let (sources, targets) = (&transfer.places[..job.shape.sources], &transfer.places[job.shape.target_columns()]);
        let mut done = 0;
        while done < transfer.bytes {
            let runs = sources.iter().map(|source| self.staging.run_at(source.plus(done)));
            let bytes = runs.fold(transfer.bytes - done, usize::min);
            let mut values = SmallVec::<[Option<Value>; 16]>::new();
            for source in sources.iter().map(|source| source.plus(done)) {
                values.push(match source.region {
                    Region::Staging(memory) => self.staging.read(source, memory, bytes, access)?,
                    _ => Some(self.tensors.read(source, bytes)?),
                });
            }
            let value = self.tensors.fold(job, &values);
            for target in targets {
                let (is_in_place, target) = (sources.contains(target), target.plus(done));
                match target.region {
                    Region::Staging(memory) => self.staging.write(target, memory, bytes, access, value, is_in_place)?,
                    _ => self.tensors.write(target, bytes, value)?,
                }
            }
            done += bytes;
        }
        Ok(())
    }
}

//! Queued work. Nothing orders it but what it was told to wait for, so a missing wait tends to show as a wrong result.

use crate::kernel::Launch;
use crate::memory::Memory;
use crate::report::{Code, Fault, Result};
use crate::world::Context;
use std::collections::BTreeMap;

pub type TaskId = usize;

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    Stalled,
    Moved,
    Done,
}

/// An address, and the context that it is reached from.
pub type End = (Context, u64);

#[derive(Clone)]
pub enum Work {
    Join,
    Launch(Box<Launch>),
    Copy { target: End, source: End, bytes: usize },
    Write { target: End, data: Vec<u8> },
}

impl Work {
    fn advance(&mut self, memory: &Memory) -> Result<Progress> {
        match self {
            Self::Join => {}
            Self::Launch(launch) => return launch.advance(memory),
            Self::Copy { target, source, bytes } => {
                memory.seen_from(target.0).write(target.1, &memory.seen_from(source.0).read(source.1, *bytes)?)?
            }
            Self::Write { target, data } => memory.seen_from(target.0).write(target.1, data)?,
        }
        Ok(Progress::Done)
    }

    fn name(&self) -> &str {
        if let Self::Launch(launch) = self { &launch.function.module } else { "a queued copy" }
    }
}

#[derive(Default)]
pub struct Schedule {
    /// Each unfinished task, with those that it comes after.
    pending: BTreeMap<TaskId, (Work, Vec<TaskId>)>,
    count: usize,
    random: u64,
    /// As on a GPU, a fault in queued work ends all of it, and fails every later wait.
    fault: Option<Code>,
}

impl Schedule {
    pub fn add(&mut self, work: Work, after: Vec<TaskId>) -> TaskId {
        self.count += 1;
        self.pending.insert(self.count, (work, after));
        self.count
    }

    pub fn is_pending(&self, task: TaskId) -> bool {
        self.pending.contains_key(&task)
    }

    pub fn query(&self, tasks: &[TaskId]) -> Result {
        let unready = tasks.iter().any(|&task| self.is_pending(task)).then_some(Code::NotReady);
        self.fault.or(unready).map_or(Ok(()), |code| Err(Fault::Answer(code)))
    }

    fn random(&mut self, limit: usize) -> usize {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 33) as usize % limit
    }

    /// Runs until all that is left waits.
    pub fn run(&mut self, memory: &Memory) {
        let (mut ready, mut stalled, mut followers) = (vec![], vec![], BTreeMap::<_, Vec<_>>::new());
        for (&task, (_, after)) in &self.pending {
            after.iter().for_each(|&earlier| followers.entry(earlier).or_default().push(task));
            ready.extend(self.is_ready(task).then_some(task));
        }
        while !ready.is_empty() && self.fault.is_none() {
            let pick = self.random(ready.len());
            let task = ready.swap_remove(pick);
            let (work, _) = self.pending.get_mut(&task).expect("a ready task is pending");
            match work.advance(memory) {
                Ok(Progress::Stalled) => {
                    stalled.push(task);
                    continue;
                }
                Ok(Progress::Moved) => ready.push(task),
                Ok(Progress::Done) => {
                    self.pending.remove(&task);
                    let mut next = followers.remove(&task).unwrap_or_default();
                    next.dedup();
                    ready.extend(next.into_iter().filter(|&task| self.is_ready(task)));
                }
                Err(fault) => self.fault = Some(fault.report(work.name())),
            }
            ready.append(&mut stalled);
        }
        if self.fault.is_some() {
            self.pending.clear();
        }
    }

    fn is_ready(&self, task: TaskId) -> bool {
        !self.pending[&task].1.iter().any(|&earlier| self.is_pending(earlier))
    }
}

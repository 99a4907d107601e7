//! Queued work. Nothing orders it but what it was told to wait for, so a missing wait tends to show as a wrong result.

use crate::kernel::{Grid, Launch, Processors};
use crate::memory::{Memory, transfer};
use crate::report::{Code, Fault, Result};
use crate::world::Context;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub type TaskId = usize;

/// How long the driver's lock is held for running work.
const TIME_SLICE: Duration = Duration::from_millis(2);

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
    Launch(Arc<Launch>),
    Copy {
        target: End,
        source: End,
        bytes: usize,
    },
    /// Writes `pattern` that many times, end to end.
    Write {
        target: End,
        pattern: Arc<[u8]>,
        times: usize,
    },
    StoreWord {
        target: End,
        value: u64,
    },
    /// Lasts until a word of 4 or 8 bytes has reached the value.
    AwaitWord {
        word: End,
        bytes: usize,
        value: u64,
    },
}

struct Task {
    work: Work,
    /// The blocks of a launch that has begun.
    grid: Option<Grid>,
    unfinished_before: usize,
    followers: Vec<TaskId>,
}

impl Task {
    fn advance(&mut self, memory: &Memory, processors: &mut Processors) -> Result<Progress> {
        let word_at = |(context, address): End, bytes| {
            memory.seen_from(context).for_access(address, bytes).map(|region| region.host_address(address))
        };
        // SAFETY: each range has just been checked, and stays mapped while the driver's lock is held.
        unsafe {
            match self.work {
                Work::Join | Work::Copy { bytes: 0, .. } | Work::Write { times: 0, .. } => {}
                Work::Launch(ref launch) => {
                    return self.grid.get_or_insert_with(|| Grid::new(launch.clone())).advance(memory, processors);
                }
                Work::Copy { target, source, bytes } => transfer(
                    memory.seen_from(target.0).target(target.1, bytes)?,
                    memory.seen_from(source.0).source(source.1, bytes)?,
                    bytes,
                ),
                Work::Write { target, ref pattern, times } => {
                    match (memory.seen_from(target.0).target(target.1, times * pattern.len())?, &pattern[..]) {
                        (None, _) => {}
                        (Some(start), &[byte]) => start.write_bytes(byte, times),
                        (Some(start), bytes) => {
                            (0..times).for_each(|i| start.add(i * bytes.len()).copy_from(bytes.as_ptr(), bytes.len()))
                        }
                    }
                }
                Work::StoreWord { target, value } => {
                    AtomicU64::from_ptr(word_at(target, 8)?.cast()).store(value, Ordering::Release)
                }
                Work::AwaitWord { word, bytes, value } => {
                    let word = word_at(word, bytes)?;
                    // The driver compares by signed difference.
                    let is_behind = if bytes == 4 {
                        (AtomicU32::from_ptr(word.cast()).load(Ordering::Acquire).wrapping_sub(value as u32) as i32) < 0
                    } else {
                        (AtomicU64::from_ptr(word.cast()).load(Ordering::Acquire).wrapping_sub(value) as i64) < 0
                    };
                    if is_behind {
                        return Ok(Progress::Stalled);
                    }
                }
            }
        }
        Ok(Progress::Done)
    }

    fn name(&self) -> &str {
        if let Work::Launch(launch) = &self.work { &launch.function.module } else { "queued work" }
    }
}

#[derive(Default)]
pub struct Schedule {
    pending: HashMap<TaskId, Task>,
    /// The pending tasks that wait for no other.
    ready: Vec<TaskId>,
    count: usize,
    processors: Processors,
    /// As on a GPU, a fault in queued work ends all of it, and fails every later wait.
    fault: Option<Code>,
}

impl Schedule {
    pub fn add(&mut self, work: Work, after: Vec<TaskId>) -> TaskId {
        self.count += 1;
        let mut task = Task { work, grid: None, unfinished_before: 0, followers: vec![] };
        for earlier in after {
            if let Some(earlier) = self.pending.get_mut(&earlier) {
                earlier.followers.push(self.count);
                task.unfinished_before += 1;
            }
        }
        if task.unfinished_before == 0 {
            self.ready.push(self.count);
        }
        self.pending.insert(self.count, task);
        self.count
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn is_pending(&self, task: TaskId) -> bool {
        self.pending.contains_key(&task)
    }

    pub fn query(&self, tasks: &[TaskId]) -> Result {
        let unready = tasks.iter().any(|&task| self.is_pending(task)).then_some(Code::NotReady);
        self.fault.or(unready).map_or(Ok(()), |code| Err(Fault::Answer(code)))
    }

    /// Runs for a time slice, or until all that is left waits. Returns whether there is more that could run.
    pub fn run(&mut self, memory: &Memory) -> bool {
        let start = Instant::now();
        let mut stalled = vec![];
        while !self.ready.is_empty() && self.fault.is_none() && start.elapsed() < TIME_SLICE {
            let id = self.ready.swap_remove(self.processors.random.usize(..self.ready.len()));
            let task = self.pending.get_mut(&id).expect("a ready task is pending");
            match task.advance(memory, &mut self.processors) {
                Ok(Progress::Stalled) => {
                    stalled.push(id);
                    continue;
                }
                Ok(Progress::Moved) => self.ready.push(id),
                Ok(Progress::Done) => self.finish(id),
                Err(fault) => self.fault = Some(fault.report(task.name())),
            }
            self.ready.append(&mut stalled);
        }
        if self.fault.is_some() {
            self.pending.clear();
            self.ready.clear();
            return false;
        }
        let has_more = !self.ready.is_empty();
        self.ready.append(&mut stalled);
        has_more
    }

    fn finish(&mut self, id: TaskId) {
        for follower in self.pending.remove(&id).expect("the task is pending").followers {
            let task = self.pending.get_mut(&follower).expect("a follower is pending");
            task.unfinished_before -= 1;
            if task.unfinished_before == 0 {
                self.ready.push(follower);
            }
        }
    }
}

//! Fills windows with tasks, and gives each place that must be staged a slot in the window's buffers.

use super::phases::Window;
use super::tasks::Task;
use super::{ALIGNMENT, Division, Planned, Terms, moves_like};
use crate::is_large;
use crate::job::{Job, Memory, Place, Region};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

type Places = SmallVec<[Place; 16]>;

/// In a large world, a window takes fewer of a plan's parts rather than cut each shorter than this.
const SHORTEST_CUT: usize = 16 << 10;

/// One staging memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Holder {
    rank: usize,
    memory: Memory,
}

/// One process's share of the window that is being filled.
struct Draft {
    copies_in: Job,
    copies_out: Job,
    /// How many of each come before those of the process's own slices.
    before_own: [usize; 2],
    work: Vec<Planned>,
}

pub struct Packer<'a> {
    jobs: &'a [Planned],
    terms: &'a Terms<'a>,
    /// The processes whose shares are wanted, and a draft for each.
    processes: Range<usize>,
    drafts: Vec<Draft>,
    shared_work: Vec<Planned>,
    /// Where the window's buffer is in every staging memory, and how much of it is filled in each.
    buffer: Range<usize>,
    filled: Vec<[usize; 2]>,
    /// In a large world, how much of it counts as filled in all. See [`Self::slots`].
    charged: usize,
    pub staging_bytes: Vec<[usize; 2]>,
    /// Whether any process copies anything in.
    pub stages_in: bool,
}

impl<'a> Packer<'a> {
    pub fn new(jobs: &'a [Planned], terms: &'a Terms<'a>, processes: Range<usize>) -> Self {
        let zeros = vec![[0; 2]; terms.ranks.size()];
        Self {
            jobs,
            terms,
            processes,
            drafts: vec![],
            shared_work: vec![],
            buffer: 0..0,
            filled: zeros.clone(),
            charged: 0,
            staging_bytes: zeros,
            stages_in: false,
        }
    }

    /// The size of a buffer, and the number of pipelines. Splits the tasks that have too many parts for such a buffer.
    pub fn choose_buffers(&self, queues: &mut [VecDeque<Task>]) -> (usize, usize) {
        let mut needs = vec![[0; 2]; self.terms.ranks.size()];
        let (mut most_slots, mut stages_all) = (0, true);
        for task in queues.iter().flatten() {
            let slots = self.slots(task);
            stages_all &= !slots.is_empty();
            for (holder, count) in slots {
                needs[holder.rank][holder.memory as usize] += count * task.bytes.len().next_multiple_of(ALIGNMENT);
                most_slots = most_slots.max(count);
            }
        }
        let whole = needs.into_iter().flatten().max().unwrap_or(0);
        let pipelined = if stages_all && whole > 0 { (self.terms.pipelines)(whole) } else { None };
        let (bytes, pipelines) = pipelined.unwrap_or_else(|| ((self.terms.buffer_bytes)(whole), 1));
        if self.is_large_and_whole() {
            queues[0] = queues[0].iter().flat_map(|task| self.split(task, bytes)).collect();
            most_slots = queues[0].iter().map(|task| self.depth(task)).max().unwrap_or(0);
        }
        (bytes.max(most_slots * ALIGNMENT).next_multiple_of(ALIGNMENT), pipelines)
    }

    fn split(&self, task: &Task, buffer_bytes: usize) -> impl Iterator<Item = Task> {
        let needed = self.depth(task) * task.bytes.len().min(SHORTEST_CUT).next_multiple_of(ALIGNMENT);
        let count = needed.div_ceil(buffer_bytes.max(1)).clamp(1, task.transfers.len().min(self.terms.ranks.size()));
        task.in_batches(&self.jobs[task.job].0, count)
    }

    /// Takes as much from each queue as fits in that buffer. Returns each wanted process's share of the window.
    pub fn fill(&mut self, queues: &mut [VecDeque<Task>], buffer: Range<usize>) -> impl Iterator<Item = Window> {
        let copies = || Job::of_moves(1, 1, self.terms.ranks.size(), None);
        let draft = |_| Draft { copies_in: copies(), copies_out: copies(), before_own: [0; 2], work: vec![] };
        self.drafts = self.processes.clone().map(draft).collect();
        self.buffer = buffer;
        self.filled.fill([0; 2]);
        self.charged = 0;
        for (worker, queue) in queues.iter_mut().enumerate() {
            if let Some(draft) = self.draft_of(worker) {
                draft.before_own = [draft.copies_in.transfers().len(), draft.copies_out.transfers().len()];
            }
            self.take(queue);
        }

        let is_shared = self.terms.division == Division::Shared;
        let shared_work: Arc<[Planned]> = std::mem::take(&mut self.shared_work).into();
        self.drafts.drain(..).map(move |Draft { mut copies_in, mut copies_out, before_own, work }| {
            // Each process visits the workers in another order, so that they do not all draw on one core at once.
            copies_in.rotate(before_own[0]);
            copies_out.rotate(before_own[1]);
            Window { copies_in, work: if is_shared { shared_work.clone() } else { work.into() }, is_shared, copies_out }
        })
    }

    fn draft_of(&mut self, process: usize) -> Option<&mut Draft> {
        self.drafts.get_mut(process.checked_sub(self.processes.start)?)
    }

    fn is_sliced(&self) -> bool {
        self.terms.division == Division::Slices
    }

    /// Whether tasks are whole groups of parts in a large world, whose jobs may have been cropped.
    fn is_large_and_whole(&self) -> bool {
        is_large(self.terms.ranks.size()) && !self.is_sliced()
    }

    /// The staging memory that stands in for a place, if it is staged. A slice's is all with its worker.
    fn holder(&self, task: &Task, place: &Place) -> Option<Holder> {
        if !task.is_fused && (self.terms.is_direct)(task.worker, place) {
            return None;
        }
        let rank = match task.worker {
            Some(worker) if self.is_sliced() => self.terms.ranks.first_of(worker),
            _ if self.terms.stages_by_rank => place.rank,
            _ => self.terms.ranks.first_beside(place.rank),
        };
        Some(Holder { rank, memory: (self.terms.memory)(task.worker, place.rank) })
    }

    /// How many slots each holder is charged for a task. Processes that have cropped a job see different holders, and must still
    /// cut the same windows. So in a large world, one holder stands for all, and is charged the most that any could need.
    fn slots(&self, task: &Task) -> Vec<(Holder, usize)> {
        if !self.is_large_and_whole() {
            return self.needed_slots(task).into_iter().collect();
        }
        let depth = self.depth(task);
        if depth == 0 { vec![] } else { vec![(Holder { rank: 0, memory: Memory::Host }, depth)] }
    }

    /// The most slots that any holder could need for a task, however its job has been cropped.
    fn depth(&self, task: &Task) -> usize {
        let most = self.needed_slots(task).into_values().max().unwrap_or(0);
        if most == 0 || !self.jobs[task.job].0.is_square() {
            return most;
        }
        // Each of the holder's ranks has a place in every part, and may own one.
        let (parts, ranks) =
            (task.transfers.len(), if self.terms.stages_by_rank { 1 } else { self.terms.ranks.most() });
        parts * ranks + parts.min(ranks)
    }

    fn needed_slots(&self, task: &Task) -> FxHashMap<Holder, usize> {
        let (job, mut slots) = (&self.jobs[task.job].0, FxHashMap::default());
        for transfer in task.transfers.iter().map(|&index| job.transfer(index)).filter(|transfer| transfer.bytes > 0) {
            let mut has_slot = [false; 2];
            for (column, place) in transfer.places.iter().enumerate() {
                let Some(holder) = self.holder(task, place) else { continue };
                // The targets of a slice share the first slot in their memory.
                let had_slot = std::mem::replace(&mut has_slot[holder.memory as usize], true);
                if had_slot && self.is_sliced() && column >= job.shape.sources {
                    continue;
                }
                *slots.entry(holder).or_default() += 1;
            }
        }
        slots
    }

    fn take(&mut self, queue: &mut VecDeque<Task>) {
        while let Some(task) = queue.front_mut() {
            let fits = |&(holder, count): &(Holder, usize)| {
                let filled = self.filled[holder.rank][holder.memory as usize].max(self.charged);
                (self.buffer.len() - filled) / count / ALIGNMENT * ALIGNMENT
            };
            let slots = self.slots(task);
            let bytes = slots.iter().map(fits).fold(task.bytes.len(), usize::min);
            if bytes == 0 {
                break;
            }
            let part = Task { bytes: task.bytes.start..task.bytes.start + bytes, ..task.clone() };
            part.transfers.iter().for_each(|&transfer| self.add(&part, transfer));
            if self.is_large_and_whole() {
                self.charged += slots.iter().map(|(_, count)| count * bytes.next_multiple_of(ALIGNMENT)).sum::<usize>();
            }
            task.bytes.start += bytes;
            if task.bytes.is_empty() {
                queue.pop_front();
            }
        }
    }

    fn add(&mut self, task: &Task, transfer: usize) {
        let (job, plan) = &self.jobs[task.job];
        let bytes = task.bytes.end.min(job.transfer(transfer).bytes).saturating_sub(task.bytes.start);
        let (places, results) = self.stage(task, transfer, bytes);
        let is_sliced = self.is_sliced();
        let work = match task.worker.map(|worker| self.draft_of(worker)) {
            Some(Some(draft)) => &mut draft.work,
            Some(None) => return,
            None => &mut self.shared_work,
        };
        if is_sliced {
            let sources = &places[..job.shape.sources];
            let tensors = places[job.shape.target_columns()].iter().filter(|place| !place.is_staging());
            // A copy's staged source is its result already.
            let targets: Places = tensors.chain(results.iter().filter(|&&slot| sources != [slot])).copied().collect();
            if !targets.is_empty() {
                moves_like(work, job, targets.len()).push(bytes, sources.iter().copied().chain(targets));
            }
            return;
        }
        if work.last().is_none_or(|(last, _)| !last.is_like(job)) {
            work.push((job.emptied(), plan.clone()));
        }
        if let Some((last, _)) = work.last_mut()
            && !(task.is_fused && last.lengthen(ALIGNMENT, bytes, &places))
        {
            last.push_part(job.part_of(transfer), bytes, places);
        }
    }

    /// Adds the copies for that many bytes of a transfer. Returns where the worker finds each column, and the slots from
    /// which results are copied out.
    fn stage(&mut self, task: &Task, transfer: usize, bytes: usize) -> (Places, Places) {
        let job = &self.jobs[task.job].0;
        let (mut places, mut results, mut first_slots) = (Places::new(), Places::new(), [None; 2]);
        for (column, place) in job.transfer(transfer).places.iter().enumerate() {
            if bytes == 0 {
                places.push(Place { rank: place.rank, ..Place::default() });
                continue;
            }
            let place = place.plus(task.bytes.start);
            let Some(holder) = self.holder(task, &place) else {
                places.push(place);
                continue;
            };
            let (is_source, is_target) = (column < job.shape.sources, job.shape.target_columns().contains(&column));
            let slot = match first_slots[holder.memory as usize] {
                Some(first) if self.is_sliced() && !is_source => first,
                _ => self.new_slot(holder, bytes),
            };
            let first = *first_slots[holder.memory as usize].get_or_insert(slot);
            let result = if self.is_sliced() && !self.terms.refills_slots { first } else { slot };
            if is_target && !(result == first && results.contains(&result)) {
                results.push(result);
            }
            self.stages_in |= is_source;
            if let Some(draft) = self.draft_of(self.terms.ranks.process_of(place.rank)) {
                if is_source {
                    draft.copies_in.push(bytes, [place, slot]);
                }
                if is_target {
                    draft.copies_out.push(bytes, [result, place]);
                }
            }
            places.push(slot);
        }
        (places, results)
    }

    fn new_slot(&mut self, Holder { rank, memory }: Holder, bytes: usize) -> Place {
        let filled = &mut self.filled[rank][memory as usize];
        let offset = self.buffer.start + *filled;
        *filled += bytes.next_multiple_of(ALIGNMENT);
        let used = &mut self.staging_bytes[rank][memory as usize];
        *used = (self.buffer.start + *filled).max(*used);
        Place { rank, region: Region::Staging(memory), offset }
    }
}

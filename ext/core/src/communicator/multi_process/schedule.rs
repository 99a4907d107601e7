//! Divides a call among the processes, and stages the tensors that others cannot address.
//!
//! A call is cut into windows that fit in a staging buffer. A window is copied in, worked on and copied out in three
//! phases of a program. So three buffers go round, and a call of any size takes a fixed amount of staging memory.

use crate::rank_map::RankMap;
use ignis_plan::job::{Job, Place, Region};
use ignis_plan::{Collective, Plan};
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

pub const BUFFERS: usize = 3;
const ALIGNMENT: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub enum Division {
    /// Each process folds and copies slices of its own.
    Slices,
    /// Every process gets the whole of each window, for its lanes or its units to divide.
    Shared,
    /// The first process does it all.
    First,
}

pub struct Terms<'a> {
    pub me: usize,
    pub ranks: &'a RankMap,
    pub division: Division,
    /// Whether every process can address the place where it is.
    pub is_mapped: &'a dyn Fn(&Place) -> bool,
    /// Whether a rank's tensors are on the device of its process's first rank, which does that process's work.
    pub is_near: &'a dyn Fn(usize) -> bool,
    /// Whether a rank's tensors are needed by its own process alone, and it can work on them where they are.
    pub stays: &'a dyn Fn(usize) -> bool,
    /// Of several tensors in an all-reduce, those shorter than this are staged side by side, and reduced as one.
    pub fuses_below: usize,
    /// Whether each rank has staging memory of its own, rather than each process.
    pub stages_by_rank: bool,
    /// Whether the result of a slice goes back to every slot that was a source, rather than to one for all. Between
    /// cores that is far faster: a cache line that several have read is slow to write again.
    pub refills_slots: bool,
    /// The rank whose process does all the slices, if one does.
    pub sole_worker: Option<usize>,
    /// The size of a buffer, given what the call would take in one.
    pub buffer_bytes: &'a dyn Fn(usize) -> usize,
    /// The size of a buffer and the number of pipelines, if the call is to run in several. Only a call that stages a
    /// part of every task can.
    pub pipelines: &'a dyn Fn(usize) -> Option<(usize, usize)>,
}

pub struct Window {
    pub copies_in: Job,
    pub work: Vec<(Job, Option<Arc<Plan>>)>,
    pub copies_out: Job,
}

/// This process's part of a call. All processes have as many windows.
pub struct Schedule {
    pub windows: Vec<Window>,
    /// Window `w` belongs to pipeline `w % pipelines`, which has three buffers of its own.
    pub pipelines: usize,
    /// Whether any process copies anything in.
    pub stages_in: bool,
    /// How much of each rank's staging memory is used.
    pub staging_bytes: Vec<usize>,
}

/// A range of bytes in some transfers that must stay together.
#[derive(Clone)]
struct Task {
    job: usize,
    transfers: Range<usize>,
    bytes: Range<usize>,
    /// The one process that does it, if there is one.
    worker: Option<usize>,
    is_fused: bool,
}

impl Schedule {
    pub fn new(jobs: &[(Job, Option<Arc<Plan>>)], terms: &Terms) -> Self {
        let (mut queues, size) = (divide(jobs, terms), terms.ranks.size());
        let mut packer = Packer { jobs, terms, start: 0, used: vec![0; size], stages_in: false };
        let (mut needs, mut most_slots, mut stages_all) = (vec![0; size], 0, true);
        for task in queues.iter().flatten() {
            let slots = packer.slots(task);
            stages_all &= !slots.is_empty();
            for (holder, slots) in slots {
                needs[holder] += slots * task.bytes.len().next_multiple_of(ALIGNMENT);
                most_slots = most_slots.max(slots);
            }
        }
        let whole = needs.into_iter().max().unwrap_or(0);
        let pipelined = (terms.pipelines)(whole).filter(|_| stages_all && whole > 0);
        let (room, pipelines) = pipelined.unwrap_or_else(|| ((terms.buffer_bytes)(whole), 1));
        let room = room.max(most_slots * ALIGNMENT).next_multiple_of(ALIGNMENT);

        let (mut windows, mut staging_bytes) = (vec![], vec![0; size]);
        while queues.iter().any(|queue| !queue.is_empty()) {
            packer.start = windows.len() % (BUFFERS * pipelines) * room;
            packer.used.fill(0);
            let copies = || Job::of_moves(1, 1, size, None);
            let mut window = Window { copies_in: copies(), work: vec![], copies_out: copies() };
            queues.iter_mut().for_each(|queue| packer.take(queue, room, &mut window));
            for (bytes, &used) in staging_bytes.iter_mut().zip(&packer.used).filter(|(_, used)| **used > 0) {
                *bytes = (packer.start + used).max(*bytes);
            }
            windows.push(window);
        }
        Self { windows, pipelines, stages_in: packer.stages_in, staging_bytes }
    }

    pub fn stages(&self) -> bool {
        self.staging_bytes.iter().any(|&bytes| bytes > 0)
    }

    /// The places of the jobs that copy, and if `works` also of the others.
    pub fn places(&self, works: bool) -> impl Iterator<Item = &Place> {
        let jobs = self.windows.iter().flat_map(move |Window { copies_in, work, copies_out }| {
            let work = if works { &work[..] } else { &[] };
            work.iter().map(|(job, _)| job).chain([copies_in, copies_out])
        });
        jobs.flat_map(Job::transfers).flat_map(|transfer| transfer.places)
    }
}

/// The job among `moves` that folds as `like` does, and into that many targets.
pub fn moves_like<'a>(moves: &'a mut Vec<Job>, like: &Job, targets: usize) -> &'a mut Job {
    let wanted = Job::of_moves(like.shape.sources, targets, like.ranks, like.reduction);
    let index = moves.iter().position(|job| job.is_like(&wanted)).unwrap_or_else(|| {
        moves.push(wanted);
        moves.len() - 1
    });
    &mut moves[index]
}

/// A queue for each process that takes slices, or one for all.
fn divide(jobs: &[(Job, Option<Arc<Plan>>)], terms: &Terms) -> Vec<VecDeque<Task>> {
    let sliced = terms.division == Division::Slices;
    let mut queues = vec![VecDeque::new(); if sliced { terms.ranks.processes() } else { 1 }];
    for (index, (job, plan)) in jobs.iter().enumerate() {
        let group = plan.as_ref().map_or(1, |plan| plan.parts());
        for first in (0..job.transfers().len()).step_by(group) {
            let longest = (first..first + group).map(|transfer| job.transfer(transfer).bytes).max().unwrap_or(0);
            let is_fused =
                job.collective == Collective::AllReduce && job.transfers().len() > 1 && longest < terms.fuses_below;
            let mut add = |worker: Option<usize>, bytes: Range<usize>| {
                let queue = &mut queues[worker.filter(|_| sliced).unwrap_or(0)];
                queue.extend((!bytes.is_empty()).then(|| Task {
                    job: index,
                    transfers: first..first + group,
                    bytes,
                    worker,
                    is_fused,
                }));
            };
            if !sliced {
                add((terms.division == Division::First).then_some(0), 0..longest);
            } else if let Some(rank) = terms.sole_worker {
                add(Some(terms.ranks.process_of(rank)), 0..longest);
            } else if job.collective.in_place() {
                // Small tensors are not cut, and are dealt out round-robin.
                let slice = longest.div_ceil(terms.ranks.processes()).next_multiple_of(1024);
                for slice_index in 0..terms.ranks.processes() {
                    add(
                        Some((first + slice_index) % terms.ranks.processes()),
                        (slice_index * slice).min(longest)..((slice_index + 1) * slice).min(longest),
                    );
                }
            } else {
                // That is the sender in a gather of any kind, and otherwise the receiver.
                add(Some(terms.ranks.process_of(first % job.ranks)), 0..longest);
            }
        }
    }
    if terms.fuses_below > 0 {
        queues[0].make_contiguous().sort_by_key(|task| (task.job, !task.is_fused));
    }
    // Each process visits the workers in another order, so that they do not all draw on one core at once.
    queues.rotate_left(if sliced { terms.me } else { 0 });
    queues
}

struct Packer<'a> {
    jobs: &'a [(Job, Option<Arc<Plan>>)],
    terms: &'a Terms<'a>,
    /// The offset of the window's buffer, and how much of it each holder has filled.
    start: usize,
    used: Vec<usize>,
    stages_in: bool,
}

impl Packer<'_> {
    fn is_staged(&self, task: &Task, place: &Place) -> bool {
        let is_own = task.worker == Some(self.terms.ranks.process_of(place.rank)) && (self.terms.is_near)(place.rank);
        task.is_fused || !(is_own || (self.terms.stays)(place.rank) || (self.terms.is_mapped)(place))
    }

    fn is_mine(&self, place: &Place) -> bool {
        self.terms.ranks.process_of(place.rank) == self.terms.me
    }

    /// The rank whose staging memory stands in for a place. A slice's is all with its worker.
    fn holder(&self, task: &Task, place: &Place) -> usize {
        match task.worker {
            Some(worker) if self.terms.division == Division::Slices => self.terms.ranks.first_of(worker),
            _ if self.terms.stages_by_rank => place.rank,
            _ => self.terms.ranks.first_beside(place.rank),
        }
    }

    /// How many slots each holder needs for a task.
    fn slots(&self, task: &Task) -> SmallVec<[(usize, usize); 8]> {
        let (job, mut slots) = (&self.jobs[task.job].0, SmallVec::<[(usize, usize); 8]>::new());
        for transfer in task.transfers.clone().map(|index| job.transfer(index)).filter(|transfer| transfer.bytes > 0) {
            let mut any = false;
            for (column, place) in transfer.places.iter().enumerate().filter(|(_, place)| self.is_staged(task, place)) {
                // A target of a slice needs no slot of its own.
                if std::mem::replace(&mut any, true)
                    && self.terms.division == Division::Slices
                    && column >= job.shape.sources
                {
                    continue;
                }
                let holder = self.holder(task, place);
                match slots.iter_mut().find(|(known, _)| *known == holder) {
                    Some((_, count)) => *count += 1,
                    None => slots.push((holder, 1)),
                }
            }
        }
        slots
    }

    /// Moves as much of the queue into the window as there is room for.
    fn take(&mut self, queue: &mut VecDeque<Task>, room: usize, window: &mut Window) {
        let mut moves = vec![];
        while let Some(task) = queue.front_mut() {
            let fits = |(holder, slots): (usize, usize)| (room - self.used[holder]) / slots / ALIGNMENT * ALIGNMENT;
            let end = task.bytes.end.min(
                task.bytes.start.saturating_add(self.slots(task).into_iter().map(fits).min().unwrap_or(usize::MAX)),
            );
            if end == task.bytes.start {
                break;
            }
            let part = Task { bytes: task.bytes.start..end, ..task.clone() };
            part.transfers.clone().for_each(|transfer| self.add(&part, transfer, window, &mut moves));
            task.bytes.start = end;
            if task.bytes.is_empty() {
                queue.pop_front();
            }
        }
        window.work.extend(moves.into_iter().map(|job| (job, None)));
    }

    fn add(&mut self, task: &Task, transfer: usize, window: &mut Window, moves: &mut Vec<Job>) {
        let ((job, plan), sliced) = (&self.jobs[task.job], self.terms.division == Division::Slices);
        let (shape, transfer) = (job.shape, job.transfer(transfer));
        let bytes = task.bytes.end.min(transfer.bytes).saturating_sub(task.bytes.start);
        let (mut places, mut results, mut result) =
            (SmallVec::<[Place; 16]>::new(), SmallVec::<[Place; 16]>::new(), None);
        for (column, place) in transfer.places.iter().map(|place| place.plus(task.bytes.start)).enumerate() {
            if bytes == 0 || !self.is_staged(task, &place) {
                places.push(if bytes == 0 { Place { rank: place.rank, ..Place::default() } } else { place });
                continue;
            }
            let is_source = column < shape.sources;
            let slot = result
                .filter(|_| sliced && !is_source)
                .unwrap_or_else(|| self.new_slot(self.holder(task, &place), bytes));
            let first = *result.get_or_insert(slot);
            let read_from = if sliced && !self.terms.refills_slots { first } else { slot };
            if shape.target_columns().contains(&column) && !results.contains(&read_from) {
                results.push(read_from);
            }
            self.stages_in |= is_source;
            if self.is_mine(&place) && is_source {
                window.copies_in.push(bytes, [place, slot]);
            }
            if self.is_mine(&place) && shape.target_columns().contains(&column) {
                window.copies_out.push(bytes, [read_from, place]);
            }
            places.push(slot);
        }

        if task.worker.is_some_and(|worker| worker != self.terms.me) {
            return;
        }
        if !sliced {
            if window.work.last().is_none_or(|(last, _)| !last.is_like(job)) {
                window.work.push((job.emptied(), plan.clone()));
            }
            let Some((last, _)) = window.work.last_mut() else { return };
            if !(task.is_fused && last.lengthen(ALIGNMENT, bytes, &places)) {
                last.push(bytes, places);
            }
            return;
        }
        let (sources, all) = (&places[..shape.sources], &places[shape.target_columns()]);
        let mut targets: SmallVec<[Place; 16]> =
            all.iter().copied().filter(|place| place.region != Region::Staging).collect();
        // A copy's staged source is its result already.
        let is_in_place = shape.sources == 1 && sources[0].region == Region::Staging;
        targets.extend(results.into_iter().filter(|_| !is_in_place));
        if !targets.is_empty() {
            moves_like(moves, job, targets.len()).push(bytes, sources.iter().copied().chain(targets));
        }
    }

    fn new_slot(&mut self, holder: usize, bytes: usize) -> Place {
        let offset = self.start + self.used[holder];
        self.used[holder] += bytes.next_multiple_of(ALIGNMENT);
        Place { rank: holder, region: Region::Staging, offset }
    }
}

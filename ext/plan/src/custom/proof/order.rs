//! What comes before each act under every schedule.
//!
//! Between two blocks, the nth take pairs with the nth raise. Where more blocks share a counter, a take that needs n
//! raises is sure only of what any n of them would bring, leaving out those that come after it. That is learnt in passes,
//! each of which is sound and knows more than the last.

use super::acts::{Acts, Counter, Deed, MOST_EFFORT};
use crate::clock::{Clock, Moment};
use ignis_error::{Result, bail};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

const MOST_PASSES: usize = 16;

pub struct Order<'a> {
    acts: &'a Acts<'a>,
    schedule: &'a [usize],
    is_shared: Vec<bool>,
    /// The counters that several blocks take from. Whoever hears of those takes may know more than each taker did.
    contested: Vec<usize>,
    /// The clocks of the acts on shared counters, as far as they are known.
    known: FxHashMap<usize, Clock>,
}

fn spans_blocks(acts: &Acts, list: &[usize]) -> bool {
    list.iter().any(|&act| acts.all[act].block != acts.all[list[0]].block)
}

impl<'a> Order<'a> {
    pub fn new(acts: &'a Acts, schedule: &'a [usize]) -> Result<Self> {
        let is_shared = |counter: &Counter| spans_blocks(acts, &counter.raises) || spans_blocks(acts, &counter.takes);
        let shared = || acts.counters.iter().filter(|counter| is_shared(counter));
        let pairs: usize = shared().map(|it| it.takes.len() * (it.raises.len() + it.takes.len())).sum();
        if pairs * acts.of_block.len() > MOST_EFFORT / MOST_PASSES {
            bail!(
                Plan,
                "The plan is too large: too many of its waits share a channel or semaphore among thread blocks"
            );
        }
        let is_shared = acts.counters.iter().map(is_shared).collect();
        let mut contested =
            Vec::from_iter((0..acts.counters.len()).filter(|&it| spans_blocks(acts, &acts.counters[it].takes)));
        let uses: usize =
            contested.iter().map(|&it| acts.counters[it].raises.len() + acts.counters[it].takes.len()).sum();
        // Without them the proof is still sound.
        contested.retain(|_| uses * acts.all.len() * acts.of_block.len() <= MOST_EFFORT / MOST_PASSES);
        let (mut order, mut learnt) =
            (Self { acts, schedule, is_shared, contested, known: FxHashMap::default() }, None);
        for _ in 0..if pairs == 0 { 0 } else { MOST_PASSES } {
            order.walk(|_, _| Ok(()))?;
            let times =
                order.known.values().flat_map(|clock| (0..acts.of_block.len()).map(|block| clock.time_of(block)));
            let total = Some(times.map(u64::from).sum::<u64>());
            if std::mem::replace(&mut learnt, total) == total {
                break;
            }
        }
        Ok(order)
    }

    pub fn moment(acts: &Acts, act: usize) -> Moment {
        let block = acts.all[act].block;
        Moment::at(block, (act - acts.of_block[block].start + 1) as u32)
    }

    fn is_after(&self, act: usize, earlier: usize) -> bool {
        let Moment { lane, time, .. } = Self::moment(self.acts, earlier);
        self.time_at(act, lane) >= time
    }

    fn time_at(&self, act: usize, block: usize) -> u32 {
        match (self.known.get(&act), Self::moment(self.acts, act)) {
            (Some(clock), _) => clock.time_of(block),
            (None, own) if own.lane == block => own.time,
            _ => 0,
        }
    }

    /// For each take, how many might pass no later than it. `None` if no two blocks take from one counter.
    pub fn needs(&self) -> Option<Vec<usize>> {
        let (mut needs, mut has_rivals) = (vec![0; self.acts.all.len()], false);
        for Counter { takes, .. } in &self.acts.counters {
            let is_contested = spans_blocks(self.acts, takes);
            for (index, &take) in takes.iter().enumerate() {
                let rivals = || takes.iter().filter(|&&other| other == take || !self.is_after(other, take)).count();
                needs[take] = if is_contested { rivals() } else { index + 1 };
            }
            has_rivals |= is_contested;
        }
        has_rivals.then_some(needs)
    }

    /// Shows `visit` every move with its clock. Returns what each rank knows when its call ends, if it has steps.
    pub fn walk(&mut self, mut visit: impl FnMut(usize, &Clock) -> Result<()>) -> Result<Vec<Option<Clock>>> {
        let acts = self.acts;
        let mut clocks = Clock::for_all(acts.of_block.len());
        let mut queues = vec![VecDeque::new(); acts.counters.len()];
        let mut credits = Vec::from_iter(acts.counters.iter().map(|counter| counter.initial));
        let (mut packets, mut meeting) = (FxHashMap::<usize, Clock>::default(), vec![]);
        for &act in self.schedule {
            let block = acts.all[act].block;
            match acts.all[act].deed {
                Deed::Move { ref sources, ref targets } => {
                    sources.iter().filter_map(|slot| packets.get(slot)).for_each(|sent| clocks[block].join(sent));
                    visit(act, &clocks[block])?;
                    let packed = targets.iter().filter(|&&slot| acts.slots[slot].packer.is_some());
                    packets.extend(packed.map(|&slot| (slot, clocks[block].clone())));
                }
                Deed::Raise(counter) | Deed::Take(counter) if self.is_shared[counter] => {
                    if let Deed::Take(_) = acts.all[act].deed {
                        self.infer(Some(act), &acts.counters[counter], &mut clocks[block]);
                    }
                    self.known.insert(act, clocks[block].clone());
                }
                Deed::Raise(counter) => queues[counter].push_back(clocks[block].clone()),
                Deed::Take(counter) if credits[counter] > 0 => credits[counter] -= 1,
                Deed::Take(counter) => queues[counter].pop_front().iter().for_each(|sent| clocks[block].join(sent)),
                Deed::Barrier(barrier) => {
                    if meeting.is_empty() {
                        let (members, mut all) = (&acts.barriers[barrier], clocks[block].clone());
                        members.iter().for_each(|&member| all.join(&clocks[member]));
                        meeting = vec![all; members.len()];
                    }
                    meeting.pop().iter().for_each(|all| clocks[block].join(all));
                }
            }
            self.infer_all(Some(act), &mut clocks[block]);
            clocks[block].tick();
        }
        let mut ends = vec![None; acts.layout.frame.ranks];
        for (block, last) in clocks.iter().enumerate() {
            ends[acts.rank_of(block)].get_or_insert_with(|| last.clone()).join(last);
        }
        ends.iter_mut().flatten().for_each(|end| self.infer_all(None, end));
        Ok(ends)
    }

    fn infer_all(&self, act: Option<usize>, clock: &mut Clock) {
        self.contested.iter().for_each(|&counter| self.infer(act, &self.acts.counters[counter], clock));
    }

    /// Adds to the clock of an act, or of a call's end, what the takes that it knows of have needed.
    fn infer(&self, act: Option<usize>, counter: &Counter, clock: &mut Clock) {
        let has_passed = |&&take: &&usize| {
            let Moment { lane, time, .. } = Self::moment(self.acts, take);
            clock.time_of(lane) >= time
        };
        let Some(nth) = counter.takes.iter().filter(has_passed).count().checked_sub(counter.initial + 1) else {
            return;
        };
        let possible = Vec::from_iter(
            counter
                .raises
                .iter()
                .copied()
                .filter(|&raise| act.is_none_or(|act| raise == act || !self.is_after(raise, act))),
        );
        for block in 0..self.acts.of_block.len() {
            let mut times = Vec::from_iter(possible.iter().map(|&raise| self.time_at(raise, block)));
            if nth < times.len() {
                clock.learn(block, *times.select_nth_unstable(nth).1);
            }
        }
    }
}

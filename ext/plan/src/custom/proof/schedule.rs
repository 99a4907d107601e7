//! Finds one order in which a call's acts can run, or the deadlock that there is instead.

use super::acts::{Acts, Deed};
use ignis_error::{Error, Result, bail};
use std::collections::VecDeque;

/// The links of a cycle that an error spells out.
const SHOWN: usize = 16;

struct Run<'a> {
    acts: &'a Acts<'a>,
    /// For each take, the count that it waits for, if not just one more than has been taken.
    needs: Option<&'a [usize]>,
    /// Each block's next act.
    next: Vec<usize>,
    raised: Vec<usize>,
    taken: Vec<usize>,
    /// The blocks that wait, by counter, by slot and by barrier.
    at_counter: Vec<Vec<usize>>,
    at_slot: Vec<Vec<usize>>,
    at_barrier: Vec<Vec<usize>>,
    ready: VecDeque<usize>,
    order: Vec<usize>,
}

/// The arrivals at one barrier come side by side.
pub fn find(acts: &Acts) -> Result<Vec<usize>> {
    let run = Run::new(acts, None);
    match run.stuck() {
        Some(block) => Err(Error::Plan(run.explain(block))),
        None => Ok(run.order),
    }
}

/// Blocks that take from one counter could starve each other in some other order. They cannot if the plan still ends
/// when each take `needs` enough for all that might come before it.
pub fn check_rivals(acts: &Acts, needs: &[usize]) -> Result<()> {
    let run = Run::new(acts, Some(needs));
    for act in (0..run.next.len()).filter_map(|block| run.waiting(block)) {
        let Deed::Take(counter) = acts.all[act].deed else { continue };
        let is_rival = |&&other: &&usize| acts.all[other].block != acts.all[act].block;
        if let Some(&rival) = acts.counters[counter].takes.iter().find(is_rival) {
            bail!(
                Plan,
                "The plan may deadlock: {} races with {} for one count, so what follows depends on the schedule. Give each thread block a channel or semaphore of its own.",
                acts.describe(act),
                acts.describe(rival)
            );
        }
    }
    Ok(())
}

/// Counts last from call to call.
pub fn check_balance(acts: &Acts) -> Result<()> {
    for counter in &acts.counters {
        let (raises, takes) = (counter.raises.len(), counter.takes.len());
        if let Some(&spare) = counter.raises.last().filter(|_| raises > takes) {
            bail!(
                Plan,
                "Nothing waits for {}: a call adds {raises} to its count, and takes {takes}. What is left would let a wait of the next call pass too soon.",
                acts.describe(spare)
            );
        }
        if let Some(&short) = counter.takes.last().filter(|_| raises < takes) {
            bail!(
                Plan,
                "A later call deadlocks at {}: a call takes {takes} from its count, and adds only {raises}",
                acts.describe(short)
            );
        }
    }
    Ok(())
}

impl<'a> Run<'a> {
    /// Goes as far as it can.
    fn new(acts: &'a Acts, needs: Option<&'a [usize]>) -> Self {
        let mut run = Self {
            acts,
            needs,
            next: acts.of_block.iter().map(|range| range.start).collect(),
            raised: acts.counters.iter().map(|counter| counter.initial).collect(),
            taken: vec![0; acts.counters.len()],
            at_counter: vec![vec![]; acts.counters.len()],
            at_slot: vec![vec![]; acts.slots.len()],
            at_barrier: vec![vec![]; acts.barriers.len()],
            ready: (0..acts.of_block.len()).collect(),
            order: Vec::with_capacity(acts.all.len()),
        };
        while let Some(block) = run.ready.pop_front() {
            while run.waiting(block).is_some_and(|act| run.attempt(block, act)) {
                run.pass(block);
            }
        }
        run
    }

    fn waiting(&self, block: usize) -> Option<usize> {
        Some(self.next[block]).filter(|act| self.acts.of_block[block].contains(act))
    }

    fn stuck(&self) -> Option<usize> {
        (0..self.next.len()).find(|&block| self.waiting(block).is_some())
    }

    fn pass(&mut self, block: usize) {
        self.order.push(self.next[block]);
        self.next[block] += 1;
    }

    fn is_ahead(&self, act: usize) -> bool {
        act >= self.next[self.acts.all[act].block]
    }

    /// A source whose packets are yet to come, and the act that writes them.
    fn missing(&self, sources: &[usize]) -> Option<(usize, usize)> {
        sources.iter().find_map(|&slot| Some((slot, self.acts.slots[slot].packer.filter(|&act| self.is_ahead(act))?)))
    }

    fn attempt(&mut self, block: usize, act: usize) -> bool {
        match self.acts.all[act].deed {
            Deed::Move { ref sources, ref targets } => {
                if let Some((slot, _)) = self.missing(sources) {
                    self.at_slot[slot].push(block);
                    return false;
                }
                targets.iter().for_each(|&slot| self.ready.extend(self.at_slot[slot].drain(..)));
            }
            Deed::Raise(counter) => {
                self.raised[counter] += 1;
                self.ready.extend(self.at_counter[counter].drain(..));
            }
            Deed::Take(counter) => {
                if self.raised[counter] < self.needs.map_or(self.taken[counter] + 1, |needs| needs[act]) {
                    self.at_counter[counter].push(block);
                    return false;
                }
                self.taken[counter] += 1;
            }
            Deed::Barrier(barrier) if self.at_barrier[barrier].len() + 1 < self.acts.barriers[barrier].len() => {
                self.at_barrier[barrier].push(block);
                return false;
            }
            Deed::Barrier(barrier) => {
                for other in std::mem::take(&mut self.at_barrier[barrier]) {
                    self.pass(other);
                    self.ready.push_back(other);
                }
            }
        }
        true
    }

    /// An act, yet to run, that a stuck one needs.
    fn needed_by(&self, act: usize) -> Option<usize> {
        let acts = self.acts;
        match acts.all[act].deed {
            Deed::Move { ref sources, .. } => self.missing(sources).map(|(_, packer)| packer),
            Deed::Take(counter) => acts.counters[counter].raises.iter().copied().find(|&raise| self.is_ahead(raise)),
            Deed::Barrier(barrier) => {
                let is_same_barrier =
                    |&act: &usize| matches!(acts.all[act].deed, Deed::Barrier(other) if other == barrier);
                let is_late = |&&block: &&usize| !self.waiting(block).is_some_and(|act| is_same_barrier(&act));
                let late = *acts.barriers[barrier].iter().find(is_late)?;
                (self.next[late]..acts.of_block[late].end).find(is_same_barrier)
            }
            Deed::Raise(_) => None,
        }
    }

    fn explain(&self, mut block: usize) -> String {
        let (acts, mut chain, mut places) = (self.acts, vec![], vec![None; self.next.len()]);
        let start = loop {
            if let Some(start) = places[block].replace(chain.len()) {
                break start;
            }
            let stuck = self.next[block];
            let Some(needed) = self.needed_by(stuck) else {
                let why = match acts.all[stuck].deed {
                    Deed::Take(counter) => {
                        let (raised, takes) = (self.raised[counter], acts.counters[counter].takes.len());
                        format!("a call takes {takes} from its count, which reaches only {raised}")
                    }
                    _ => "another of its thread blocks reaches it less often".into(),
                };
                return format!("The plan deadlocks: nothing releases {}, since {why}", acts.describe(stuck));
            };
            chain.push((stuck, needed));
            block = acts.all[needed].block;
        };
        let link = |&(stuck, needed): &(usize, usize)| {
            format!("\n  {} needs {}, which cannot come before", acts.describe(stuck), acts.describe(needed))
        };
        let (cycle, links) = (&chain[start..], String::from_iter(chain[start..].iter().take(SHOWN).map(link)));
        let rest =
            if cycle.len() > SHOWN { format!("{} more waits, and then ", cycle.len() - SHOWN) } else { "".into() };
        format!("The plan deadlocks, in this cycle:{links}\n  {rest}{}", acts.describe(cycle[0].0))
    }
}

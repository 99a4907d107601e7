//! When each step of a script runs, if a move takes one unit of time and all else none.

use super::proof::acts::{Acts, Deed};
use super::proof::schedule;
use super::script::{Op, Script};
use ignis_error::Result;
use std::collections::{BTreeMap, VecDeque};

#[derive(serde::Serialize)]
pub struct Event<'a> {
    rank: u32,
    tb: u32,
    time: usize,
    verb: &'static str,
    #[serde(flatten)]
    op: &'a Op,
}

impl Event<'_> {
    pub fn to_json(events: &[Self]) -> String {
        serde_json::to_string(events).unwrap_or_default()
    }
}

/// In the order of blocks and their steps.
pub fn events(script: &Script) -> Result<Vec<Event<'_>>> {
    let (acts, mut starts) = (Acts::new(script, 1)?, BTreeMap::new());
    // For each block, the time at which its current step could start, and at which that ends.
    let (mut now, mut ends) = (vec![0; script.blocks.len()], vec![0; script.blocks.len()]);
    let (mut raises, mut takes) = (vec![VecDeque::new(); acts.counters.len()], vec![0; acts.counters.len()]);
    let mut packed = vec![0; acts.slots.len()];
    for act in schedule::find(&acts)?.into_iter().map(|act| &acts.all[act]) {
        let block = act.block;
        if !starts.contains_key(&(block, act.step)) {
            now[block] = ends[block];
        }
        let start = match act.deed {
            Deed::Move { ref sources, ref targets } => {
                let start = sources.iter().map(|&slot| packed[slot]).fold(now[block], usize::max);
                targets
                    .iter()
                    .filter(|&&slot| acts.slots[slot].packer.is_some())
                    .for_each(|&it| packed[it] = start + 1);
                ends[block] = ends[block].max(start + 1);
                start
            }
            Deed::Raise(counter) => {
                raises[counter].push_back(now[block]);
                now[block]
            }
            Deed::Take(counter) => {
                takes[counter] += 1;
                let raised = (takes[counter] > acts.counters[counter].initial).then(|| raises[counter].pop_front());
                now[block].max(raised.flatten().unwrap_or(0))
            }
            Deed::Barrier(barrier) => acts.barriers[barrier].iter().map(|&member| ends[member]).max().unwrap_or(0),
        };
        ends[block] = ends[block].max(start);
        let latest = starts.entry((block, act.step)).or_insert(start);
        *latest = start.max(*latest);
    }
    let event = |((block, step), time): ((usize, usize), usize)| {
        let block = &script.blocks[block];
        let op = &block.steps[step].0;
        Event { rank: block.rank, tb: block.tb, time, verb: op.verb(block.rank), op }
    };
    Ok(starts.into_iter().map(event).collect())
}

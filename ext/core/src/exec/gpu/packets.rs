//! Where a plan's packets lie on the GPUs. A flag means something only to a reader that counts tiles as its writer does,
//! so each instance has slots of its own, in the same place in every call.

use ignis_plan::{Chunk, Plan, Step};
use rustc_hash::FxHashMap;

/// One pack for each thread of a block.
const MOST_BYTES: usize = 4096;
/// What a plan's packets may take on one GPU.
const BUDGET: usize = 8 << 20;

pub struct Slot {
    pub offset: usize,
    /// The unit that writes it.
    pub sender: usize,
}

pub struct Packets {
    pub slots: FxHashMap<Chunk, Slot>,
    /// The data that a slot holds. With its flags, it takes twice that.
    pub bytes: usize,
    /// The most slots that any unit has.
    count: usize,
}

fn moves(plan: &Plan) -> impl Iterator<Item = (usize, &[Chunk], &[Chunk])> {
    plan.lanes.iter().flat_map(|lane| {
        lane.steps.iter().filter_map(|step| match step {
            Step::Move { sources, targets, .. } => Some((lane.rank, &sources[..], &targets[..])),
            _ => None,
        })
    })
}

impl Packets {
    pub fn new(plan: &Plan, unit_of: &[usize]) -> Self {
        let (mut counts, mut slots) = (vec![0; unit_of.len()], FxHashMap::default());
        for (rank, _, targets) in moves(plan) {
            for &chunk in targets.iter().filter(|chunk| plan.packets.contains_key(chunk)) {
                slots.insert(chunk, Slot { offset: counts[unit_of[chunk.rank]], sender: unit_of[rank] });
                counts[unit_of[chunk.rank]] += 1;
            }
        }
        let count = counts.into_iter().max().unwrap_or(0);
        let bytes = 1 << (BUDGET / (4 * count).max(1)).clamp(16, MOST_BYTES).ilog2();
        slots.values_mut().for_each(|slot: &mut Slot| slot.offset *= 2 * bytes);
        Self { slots, bytes, count }
    }

    /// The size of one set of slots.
    pub fn stride(&self) -> usize {
        2 * self.bytes * self.count
    }

    pub fn most_instances(&self) -> usize {
        BUDGET.checked_div(2 * self.stride()).unwrap_or(usize::MAX)
    }

    /// Whether the launches need no barriers. A credit may come after its unit's call has ended, so its flag is safe
    /// only in a process that holds every unit's memory until all are done.
    pub fn stand_alone(plan: &Plan, unit_of: &[usize], is_one_process: bool) -> bool {
        let is_local =
            |rank: usize, chunk: &Chunk| unit_of[chunk.rank] == unit_of[rank] || plan.packets.contains_key(chunk);
        moves(plan).all(|(rank, sources, targets)| sources.iter().chain(targets).all(|chunk| is_local(rank, chunk)))
            && (is_one_process || plan.channels.iter().all(|channel| channel.credits == 0 || channel.is_implied))
    }
}

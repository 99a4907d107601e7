//! Has the prover of staged calls check a batch. To it, each stage is a step between two barriers, and each slot is staging memory
//! that holds a whole move. A multicast operand is the slots of all ranks.

use super::{MOST_RANKS, MOVES_A_STAGE, Move, Operand, Protocol, STAGES, Slot, Terms};
use crate::RankMap;
use crate::job::{Job, Memory, Place, Region};
use crate::staging::{self, Barrier, Setting, Share, Step};
use ignis_error::{Result, bail};

/// `covered` has the transfers that the moves are to carry out.
pub fn prove(covered: &Job, moves: &[Move], terms: &Terms) -> Result<()> {
    moves.iter().try_for_each(check_stages)?;
    let longest = moves.iter().map(|step| step.bytes).max().unwrap_or(0);
    let reaches = |rank: usize, place: &Place| match place.region {
        Region::Staging(Memory::Host) => true,
        Region::Staging(Memory::Gpu) => place.rank == rank || (terms.are_mapped)(rank, place.rank),
        _ => place.rank == rank,
    };
    let setting = Setting {
        ranks: &RankMap::new(vec![1; covered.ranks]),
        reaches: &reaches,
        capacity: &vec![[MOST_RANKS * MOVES_A_STAGE * longest; 2]; covered.ranks],
        calls_overlap: false,
    };
    let shares = Vec::from_iter((0..covered.ranks).map(|rank| share_of(rank, covered, moves, terms.protocol, longest)));
    staging::prove(&[covered], &shares, &setting, 0..covered.ranks)
}

/// An executor keeps a slot's bytes only until the next stage.
fn check_stages(step: &Move) -> Result<()> {
    let is_late = |slot: &Slot| slot.stage + 1 != step.stage;
    let is_foreign = |slot: &Slot| (slot.sender, slot.stage) != (step.rank, step.stage);
    if step.sources.iter().filter_map(Operand::slot).any(is_late)
        || step.targets.iter().filter_map(Operand::slot).any(is_foreign)
    {
        bail!(Plan, "Rank {} uses a slot that is not for its stage {}", step.rank, step.stage);
    }
    Ok(())
}

fn share_of(rank: usize, covered: &Job, moves: &[Move], protocol: Protocol, slot_bytes: usize) -> Share {
    let place_of = |slot: Slot, holder: usize| {
        let series = if protocol == Protocol::Eager { slot.sender } else { slot.stage };
        let offset = (series * MOVES_A_STAGE + slot.index) * slot_bytes;
        Place { rank: holder, region: Region::Staging(slot.memory), offset }
    };
    let places = |operand: &Operand| match *operand {
        Operand::Tensor(place) => vec![place],
        Operand::Slot(slot) => vec![place_of(slot, slot.holder)],
        Operand::Multicast(slot) => (0..covered.ranks).map(|holder| place_of(slot, holder)).collect(),
    };
    let job = |step: &Move| {
        let [sources, targets] =
            [&step.sources, &step.targets].map(|side| Vec::from_iter(side.iter().flat_map(places)));
        let reduction = covered.reduction.filter(|_| sources.len() > 1);
        let mut job = Job::of_moves(sources.len(), targets.len(), covered.ranks, reduction);
        job.push(step.bytes, sources.into_iter().chain(targets));
        (job, None)
    };
    let steps = (0..STAGES).flat_map(|stage| {
        let jobs = moves.iter().filter(|step| (step.rank, step.stage) == (rank, stage)).map(job).collect();
        [Step::Work { jobs, is_shared: false }, Step::Barrier { phase: stage as u64, kind: Barrier::Always }]
    });
    Share { pipelines: vec![steps.collect()] }
}

//! A small call whose inputs travel with the agreement. Each process's inline payload is its staging memory, and the agreement
//! round is the barrier.

use super::{Barrier, Planned, Share, Step, moves_like};
use crate::RankMap;
use crate::job::{Job, Memory, Place, Region};
use smallvec::SmallVec;

/// The moves with which process `me` fills its own targets from all the payloads. `payload_offset` says where the input with that
/// number starts in its process's payload.
pub fn inline_moves(jobs: &[Job], ranks: &RankMap, me: usize, payload_offset: impl Fn(usize) -> usize) -> Vec<Planned> {
    let mut moves = vec![];
    for job in jobs {
        for transfer in job.transfers().filter(|transfer| transfer.bytes > 0) {
            let targets = transfer.places[job.shape.target_columns()].iter().copied();
            let own: SmallVec<[Place; 4]> = targets.filter(|place| ranks.process_of(place.rank) == me).collect();
            if !own.is_empty() {
                let sources = transfer.places[..job.shape.sources].iter();
                let slots = sources.map(|&source| slot(source, ranks, &payload_offset));
                moves_like(&mut moves, job, own.len()).push(transfer.bytes, slots.chain(own));
            }
        }
    }
    moves
}

/// For a proof of those moves: every process's share, in which only `me` goes on after the agreement.
pub fn inline_shares(jobs: &[Job], ranks: &RankMap, me: usize, payload_offset: impl Fn(usize) -> usize) -> Vec<Share> {
    let mut copies_in = vec![Job::of_moves(1, 1, ranks.size(), None); ranks.processes()];
    for job in jobs {
        for transfer in job.transfers().filter(|transfer| transfer.bytes > 0) {
            for &source in &transfer.places[..job.shape.sources] {
                let copy = [source, slot(source, ranks, &payload_offset)];
                copies_in[ranks.process_of(source.rank)].push(transfer.bytes, copy);
            }
        }
    }
    let agreement = Step::Barrier { phase: 0, kind: Barrier::Always };
    let share = |copies| Share { pipelines: vec![vec![Step::CopyIn(copies), agreement.clone()]] };
    let mut shares = Vec::from_iter(copies_in.into_iter().map(share));
    let moves = inline_moves(jobs, ranks, me, payload_offset);
    shares[me].pipelines[0].push(Step::Work { jobs: moves.into(), is_shared: false });
    shares
}

/// Where an input lies in its process's payload.
fn slot(input: Place, ranks: &RankMap, payload_offset: impl Fn(usize) -> usize) -> Place {
    let Region::Tensor(number) = input.region else { return input };
    let offset = payload_offset(number) + input.offset;
    Place { rank: ranks.first_beside(input.rank), region: Region::Staging(Memory::Host), offset }
}

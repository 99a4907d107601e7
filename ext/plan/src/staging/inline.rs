//! A small call whose inputs travel with the agreement. Each process's inline payload is its staging memory, and the agreement
//! round is the barrier.

use super::{Barrier, Share, Step, moves_like};
use crate::RankMap;
use crate::job::{Job, Memory, Place, Region};
use smallvec::SmallVec;

/// Every process's share, in which only `me` goes on to fill its own targets from all the payloads. `payload_offset` says where
/// the input with that number starts in its process's payload.
pub fn inline_shares(jobs: &[Job], ranks: &RankMap, me: usize, payload_offset: impl Fn(usize) -> usize) -> Vec<Share> {
    let mut copies_in = vec![Job::of_moves(1, 1, ranks.size(), None); ranks.processes()];
    let mut moves = vec![];
    for job in jobs {
        for transfer in job.transfers().filter(|transfer| transfer.bytes > 0) {
            let mut sources = SmallVec::<[Place; 16]>::new();
            for &source in &transfer.places[..job.shape.sources] {
                let Region::Tensor(number) = source.region else { continue };
                let offset = payload_offset(number) + source.offset;
                let slot =
                    Place { rank: ranks.first_beside(source.rank), region: Region::Staging(Memory::Host), offset };
                copies_in[ranks.process_of(source.rank)].push(transfer.bytes, [source, slot]);
                sources.push(slot);
            }
            let targets = transfer.places[job.shape.target_columns()].iter().copied();
            let own: SmallVec<[Place; 4]> = targets.filter(|place| ranks.process_of(place.rank) == me).collect();
            if !own.is_empty() {
                moves_like(&mut moves, job, own.len()).push(transfer.bytes, sources.into_iter().chain(own));
            }
        }
    }
    let agreement = Step::Barrier { phase: 0, kind: Barrier::Always };
    let share = |copies| Share { pipelines: vec![vec![Step::CopyIn(copies), agreement.clone()]] };
    let mut shares = Vec::from_iter(copies_in.into_iter().map(share));
    shares[me].pipelines[0].push(Step::Work { jobs: moves.into(), is_shared: false });
    shares
}

//! Proves the schedules of random jobs on random links, and damages them to see that the proof can fail.

use super::*;
use crate::{Collective, DType, Op, Placement, Reduction};
use proptest::prelude::*;

#[derive(Clone, Debug)]
struct Case {
    ranks: usize,
    collective: usize,
    placement: Placement,
    lengths: Vec<usize>,
    protocol: Protocol,
    /// GPUs map each other within runs of this many.
    island: usize,
}

fn cases() -> impl Strategy<Value = Case> {
    let ranks = prop_oneof![8 => 2..9usize, 1 => 31..=MOST_RANKS];
    let lengths = prop::collection::vec(prop_oneof![Just(0), 1..3000usize, 200_000..900_000usize], 1..5);
    let protocol = prop::sample::select(&[Protocol::Eager, Protocol::Sliced, Protocol::Multicast][..]);
    let placement = prop::sample::select(&[Placement::Usual, Placement::OutOfPlace][..]);
    (ranks, 0..6usize, placement, lengths, protocol, prop::sample::select(&[1, 2, 64][..])).prop_map(
        |(ranks, collective, placement, lengths, protocol, island)| match protocol {
            // A switch links all ranks, and is of no use in an all-to-all.
            Protocol::Multicast => Case { ranks, collective: collective % 5, placement, lengths, protocol, island: 64 },
            _ => Case { ranks, collective, placement, lengths, protocol, island },
        },
    )
}

impl Case {
    fn job(&self) -> Job {
        use Collective::*;
        let (ranks, root) = (self.ranks, self.ranks / 2);
        let collective =
            [AllReduce, Reduce { root }, Broadcast { root }, AllGather, ReduceScatter, AllToAll][self.collective];
        let placement = if collective.in_place() { self.placement } else { Placement::Usual };
        let sum = Reduction { dtype: DType::UInt8, op: Op::Sum, scale: None };
        let mut job = Job::new(collective, placement, ranks, collective.folds().then_some(sum));
        let (parts, mut numbers) = (collective.parts(ranks), 0..);
        for part in 0..parts.max(self.lengths.len()) {
            let keeps_input = |&rank: &usize| (collective, placement) == (Broadcast { root: rank }, Placement::Usual);
            let targets = collective.targets(ranks, part % parts).filter(|rank| !keeps_input(rank));
            let owners = collective.sources(ranks, part % parts).chain(targets).take(job.shape.width());
            let places = Vec::from_iter(owners.zip(&mut numbers).map(|(rank, number)| Place::tensor(rank, number)));
            job.push(self.lengths[part % self.lengths.len()], places);
        }
        job
    }

    fn with_terms<T>(&self, act: impl FnOnce(&Terms) -> T) -> T {
        act(&Terms { protocol: self.protocol, are_mapped: &|one, other| one / self.island == other / self.island })
    }
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn every_schedule_is_proved_and_all_ranks_lay_it_out_alike(case in cases()) {
        let job = case.job();
        let layout = |rank| {
            let schedule = case.with_terms(|terms| Schedule::new(&job, terms, rank, rank == 0)).unwrap();
            (schedule.stages, schedule.slots, Vec::from_iter(schedule.batches.iter().map(|batch| batch.bytes)))
        };
        prop_assert_eq!(layout(0), layout(case.ranks - 1));
    }

    #[test]
    fn a_damaged_batch_is_rejected(case in cases(), victim: prop::sample::Index, damage in 0..4) {
        let (job, mut covered) = (case.job(), case.job().emptied());
        let Some(transfer) = job.transfers().find(|transfer| transfer.bytes > 0) else { return Ok(()) };
        covered.push(transfer.bytes, transfer.places.iter().copied());
        let verdict = case.with_terms(|terms| {
            let mut router = Router::new(&job, terms);
            router.add(transfer);
            let mut moves = router.finish();
            let step = victim.get_mut(&mut moves);
            match damage {
                0 => step.bytes -= 1,
                1 => step.rank = (step.rank + 1) % case.ranks,
                2 if step.sources.len() > 1 => step.sources.swap(0, 1),
                _ => _ = step.targets.pop(),
            }
            proof::prove(&covered, &moves, terms)
        });
        prop_assert!(verdict.is_err());
    }
}

#[test]
fn a_rank_of_four_sends_one_and_a_half_times_its_tensor_in_an_all_reduce_and_once_through_the_host() {
    for (island, expected) in [(4, 6 << 20), (1, 4 << 20)] {
        let (placement, protocol) = (Placement::Usual, Protocol::Sliced);
        let case = Case { ranks: 4, collective: 0, placement, lengths: vec![4 << 20], protocol, island };
        let schedule = case.with_terms(|terms| Schedule::new(&case.job(), terms, 1, true)).unwrap();
        let sent = |step: &Move| step.bytes * step.targets.iter().filter(|it| matches!(it, Operand::Slot(_))).count();
        assert_eq!(schedule.batches[0].moves.iter().map(sent).sum::<usize>(), expected);
    }
}

#[test]
fn each_rank_takes_its_slice_of_an_all_reduce_across_the_switch_and_addresses_no_peer() {
    let (placement, protocol) = (Placement::Usual, Protocol::Multicast);
    let case = Case { ranks: 8, collective: 0, placement, lengths: vec![8 << 20], protocol, island: 8 };
    let moves = &case.with_terms(|terms| Schedule::new(&case.job(), terms, 3, true)).unwrap().batches[0].moves;
    let crosses =
        |step: &&Move| matches!((step.sources[0], step.targets[0]), (Operand::Multicast(_), Operand::Multicast(_)));
    assert_eq!(Vec::from_iter(moves.iter().filter(crosses).map(|step| step.bytes)), [1 << 20]);
    let operands = moves.iter().flat_map(|step| step.sources.iter().chain(&step.targets));
    assert!(operands.filter_map(Operand::slot).all(|slot| slot.holder == 3));
}

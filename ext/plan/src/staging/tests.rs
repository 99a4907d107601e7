//! Holds the prover's verdicts on random schedules, whole and damaged, against runs on real numbers.

use super::*;
use crate::job::Region;
use crate::{Algorithm, Collective, DType, Op, Placement, Reduction};
use ignis_error::Result;
use proptest::prelude::*;
use std::collections::HashMap;

const CAPACITY: usize = 1 << 20;

#[derive(Clone, Debug)]
struct Case {
    counts: Vec<usize>,
    collective: usize,
    lengths: Vec<usize>,
    division: Division,
    /// A bit for each pair of processes that map each other, and for each tensor that is a Buffer.
    maps: u64,
    buffers: u64,
    buffer_bytes: usize,
    pipelines: usize,
    has_streams: bool,
    is_fused: bool,
}

fn cases() -> impl Strategy<Value = Case> {
    let shape = (prop::collection::vec(1..3usize, 1..5), 0..7usize, prop::collection::vec(0..1500usize, 1..4));
    let division = prop::sample::select(&[Division::Slices, Division::Slices, Division::Shared, Division::First][..]);
    (shape, division, any::<(u64, u64, bool, bool)>(), 128..2048usize, 1..4usize).prop_map(
        |((counts, collective, lengths), division, (maps, buffers, has_streams, is_fused), buffer_bytes, pipelines)| {
            Case {
                counts,
                collective,
                lengths,
                division,
                maps: if division == Division::Shared { u64::MAX } else { maps },
                buffers,
                buffer_bytes,
                pipelines: if has_streams || division != Division::Slices { 1 } else { pipelines },
                has_streams,
                is_fused: is_fused && division == Division::Shared,
            }
        },
    )
}

impl Case {
    fn ranks(&self) -> RankMap {
        RankMap::new(self.counts.iter().copied())
    }

    fn planned(&self) -> Planned {
        let ranks = self.ranks().size();
        let (collective, placement) = [
            (Collective::AllReduce, Placement::Usual),
            (Collective::AllReduce, Placement::OutOfPlace),
            (Collective::Reduce { root: ranks - 1 }, Placement::Usual),
            (Collective::Broadcast { root: 0 }, Placement::Usual),
            (Collective::AllGather, Placement::Usual),
            (Collective::ReduceScatter, Placement::Usual),
            (Collective::AllToAll, Placement::Usual),
        ][self.collective];
        let sum = Reduction { dtype: DType::UInt8, op: Op::Sum, scale: None };
        let mut job = Job::new(collective, placement, ranks, collective.folds().then_some(sum));
        let parts = collective.parts(ranks);
        let mut numbers = 0..;
        for part in 0..if collective.in_place() { self.lengths.len() } else { parts } {
            let targets = collective
                .targets(ranks, part % parts)
                .skip(usize::from(collective == Collective::Broadcast { root: 0 }));
            let owners = collective.sources(ranks, part % parts).chain(targets).take(job.shape.width());
            let places = Vec::from_iter(owners.zip(&mut numbers).map(|(rank, number)| Place::tensor(rank, number)));
            job.push(self.lengths[part % self.lengths.len()], places);
        }
        let has_plan = self.division != Division::Slices && self.buffers.is_multiple_of(2);
        (job, has_plan.then(|| Algorithm::Direct.plan(collective, &Vec::from_iter(0..ranks)).into()))
    }

    fn maps(&self, one: usize, other: usize) -> bool {
        one == other || self.maps >> (one.min(other) * 8 + one.max(other)) & 1 == 1
    }

    fn reaches(&self, process: usize, place: &Place) -> bool {
        let owner = self.ranks().process_of(place.rank);
        match place.region {
            Region::Tensor(number) => {
                owner == process || (self.maps(process, owner) && self.buffers >> (number % 64) & 1 == 1)
            }
            Region::Staging(Memory::Gpu) => self.maps(process, owner),
            _ => true,
        }
    }

    fn schedule(&self, processes: Range<usize>) -> Schedule {
        let ranks = self.ranks();
        let everyone = |worker: Option<usize>| worker.map_or(0..ranks.processes(), |worker| worker..worker + 1);
        let barriers = |stages_in: bool| match self.division {
            Division::Shared if self.has_streams => Barriers { first: None, middle: Barrier::InKernels, last: None },
            _ => Barriers {
                first: Some(if stages_in { Barrier::Always } else { Barrier::IfUnsettled }),
                middle: Barrier::Always,
                last: self.has_streams.then_some(Barrier::Always),
            },
        };
        let terms = Terms {
            ranks: &ranks,
            division: self.division,
            is_direct: &|worker, place| everyone(worker).all(|process| self.reaches(process, place)),
            memory: &|worker, rank| match everyone(worker).all(|process| self.maps(process, ranks.process_of(rank))) {
                true => Memory::Gpu,
                false => Memory::Host,
            },
            fuses_below: if self.is_fused { 700 } else { 0 },
            stages_by_rank: self.division == Division::Shared,
            refills_slots: !self.has_streams,
            sole_worker: None,
            buffer_bytes: &|_| self.buffer_bytes,
            pipelines: &|_| (self.pipelines > 1).then_some((self.buffer_bytes, self.pipelines)),
            barriers: &barriers,
        };
        Schedule::new(&[self.planned()], &terms, processes)
    }

    fn shares(&self) -> Vec<Share> {
        self.schedule(0..self.counts.len()).shares
    }

    fn prove(&self, shares: &[Share], targets: Range<usize>) -> Result<()> {
        let setting = Setting {
            ranks: &self.ranks(),
            reaches: &|process, place| self.reaches(process, place),
            capacity: &vec![[CAPACITY; 2]; self.ranks().size()],
            calls_overlap: self.has_streams,
        };
        prove(&[&self.planned().0], shares, &setting, targets)
    }

    fn prove_all(&self, shares: &[Share]) -> Result<()> {
        self.prove(shares, 0..self.ranks().size())
    }

    /// Whether the shares give the job's results if, between two barriers, the processes run in that order.
    fn runs_right(&self, shares: &[Share], order: &[usize]) -> bool {
        let (mut expected, mut found) = (Numbers::default(), Numbers::default());
        let job = self.planned().0;
        expected.run(&job);
        for pipeline in 0..shares[0].pipelines.len() {
            let in_kernels = self.division == Division::Shared && self.has_streams;
            let ends_phase = |step: &Step| match step {
                Step::Work { .. } => in_kernels,
                step => matches!(step, Step::Barrier { .. }) && !in_kernels,
            };
            let phases =
                shares.iter().map(|share| Vec::from_iter(share.pipelines[pipeline].split_inclusive(ends_phase)));
            let phases = Vec::from_iter(phases);
            for phase in 0..phases.iter().map(Vec::len).max().unwrap() {
                let steps = |process: usize| phases[process].get(phase).copied().unwrap_or_default();
                let is_shared = |step: &&Step| matches!(step, Step::Work { is_shared: true, .. });
                let own = order.iter().flat_map(|&process| steps(process)).filter(|step| !is_shared(step));
                own.chain(steps(0).iter().filter(is_shared)).flat_map(Step::jobs).for_each(|job| found.run(job));
            }
        }
        let mut bytes = job
            .transfers()
            .flat_map(|it| it.places.iter().flat_map(move |place| (0..it.bytes).map(|at| place.plus(at))));
        bytes.all(|place| found.get(place) == expected.get(place))
    }
}

/// A number for each byte, at first a hash of its place.
#[derive(Default)]
struct Numbers(HashMap<(usize, Region, usize), u64, rustc_hash::FxBuildHasher>);

impl Numbers {
    fn get(&self, Place { rank, region, offset }: Place) -> u64 {
        let first = || std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, (rank, region, offset));
        self.0.get(&(rank, region, offset)).copied().unwrap_or_else(first)
    }

    /// The fold depends on the order of its sources, as that of floats does.
    fn run(&mut self, job: &Job) {
        for transfer in job.transfers() {
            for at in 0..transfer.bytes {
                let sources = transfer.places[..job.shape.sources].iter().map(|place| self.get(place.plus(at)));
                let value = sources.reduce(|sum, next| sum.wrapping_mul(31).wrapping_add(next)).unwrap();
                for place in &transfer.places[job.shape.target_columns()] {
                    self.0.insert((place.rank, place.region, place.offset + at), value);
                }
            }
        }
    }
}

/// Drops a barrier in all processes, or drops, delays or shifts one step of one.
fn damage(shares: &mut [Share], how: usize, which: usize) {
    let is_barrier =
        |step: &Step, number: usize| matches!(*step, Step::Barrier { phase, .. } if phase == number as u64);
    if how == 0 {
        return shares.iter_mut().for_each(|share| share.pipelines[0].retain(|step| !is_barrier(step, which % 3)));
    }
    let steps = &mut shares[which % shares.len()].pipelines[0];
    let copies = Vec::from_iter((0..steps.len()).filter(|&at| matches!(steps[at], Step::CopyIn(_) | Step::CopyOut(_))));
    let Some(&at) = copies.get(which % copies.len().max(1)) else { return };
    let step = steps.remove(at);
    match (how, &step) {
        (1, _) => {}
        (2, _) => steps.insert((at + 1 + which % 4).min(steps.len()), step),
        (_, Step::CopyIn(job) | Step::CopyOut(job)) => {
            let mut shifted = job.emptied();
            for transfer in job.transfers() {
                shifted.push(
                    transfer.bytes,
                    transfer.places.iter().map(|place| place.plus(usize::from(place.is_staging()))),
                );
            }
            steps.insert(at, Step::CopyIn(shifted));
        }
        _ => {}
    }
}

fn simple() -> Case {
    Case {
        counts: vec![1, 1],
        collective: 0,
        lengths: vec![4096],
        division: Division::Slices,
        maps: 0,
        buffers: 0,
        buffer_bytes: 512,
        pipelines: 1,
        has_streams: true,
        is_fused: false,
    }
}

#[track_caller]
fn assert_refused(outcome: Result<()>, cause: &str) {
    assert!(outcome.as_ref().is_err_and(|error| error.to_string().contains(cause)), "{outcome:?}");
}

#[test]
fn refuses_a_missing_barrier_at_each_point() {
    for (phase, cause) in [(0, "wrong result"), (2, "wrong result"), (5, "after the last barrier")] {
        let mut shares = simple().shares();
        for share in &mut shares {
            share.pipelines[0].retain(|step| !matches!(*step, Step::Barrier { phase: its, .. } if its == phase));
        }
        assert_refused(simple().prove_all(&shares), cause);
    }
}

#[test]
fn refuses_a_race_that_its_own_run_would_win() {
    let mut shares = Case { collective: 2, lengths: vec![1], ..simple() }.shares();
    shares
        .iter_mut()
        .for_each(|share| share.pipelines[0].retain(|step| !matches!(step, Step::Barrier { phase: 1, .. })));
    assert_refused(Case { collective: 2, lengths: vec![1], ..simple() }.prove_all(&shares), "race");
}

#[test]
fn refuses_unequal_barriers() {
    let mut shares = simple().shares();
    shares[1].pipelines[0].pop();
    assert_refused(simple().prove_all(&shares), "deadlock");
}

#[test]
fn refuses_memory_that_a_process_cannot_address() {
    for buffers in [0, u64::MAX] {
        let mapped = Case { maps: u64::MAX, buffers, ..simple() };
        assert_refused(Case { maps: 0, ..mapped.clone() }.prove_all(&mapped.shares()), "cannot address");
    }
}

#[test]
fn refuses_buffers_that_do_not_fit() {
    let case = Case { buffer_bytes: CAPACITY, lengths: vec![4 * CAPACITY], ..simple() };
    assert_refused(case.prove_all(&case.shares()), "out of range");
}

proptest! {
    #![proptest_config(crate::seeded(150))]

    #[test]
    fn every_schedule_is_proved_and_runs_right(case in cases()) {
        let (shares, order) = (case.shares(), Vec::from_iter(0..case.counts.len()));
        prop_assert_eq!(case.prove_all(&shares), Ok(()));
        prop_assert!(case.runs_right(&shares, &order));
    }

    #[test]
    fn a_process_builds_the_same_share_alone(case in cases()) {
        for (process, share) in case.shares().iter().enumerate() {
            prop_assert_eq!(format!("{:?}", case.schedule(process..process + 1).shares[0]), format!("{share:?}"));
        }
    }

    #[test]
    fn no_damaged_schedule_that_runs_wrong_is_proved(case in cases(), how in 0..4usize, which in 0..1000usize) {
        let mut shares = case.shares();
        damage(&mut shares, how, which);
        if case.prove_all(&shares).is_ok() {
            let order = Vec::from_iter(0..case.counts.len());
            prop_assert!(case.runs_right(&shares, &order) && case.runs_right(&shares, &Vec::from_iter(order.into_iter().rev())));
        }
    }

    #[test]
    fn an_inline_call_is_proved_unless_its_inputs_overlap_in_a_payload(case in cases()) {
        let (case, ranks) = (Case { has_streams: false, ..case.clone() }, case.ranks());
        for me in 0..ranks.processes() {
            let shares = inline_shares(&[case.planned().0], &ranks, me, |number| number * 1500);
            prop_assert_eq!(case.prove(&shares, ranks.ranks_of(me)), Ok(()));
        }
        let two = Case { lengths: vec![8, 8], collective: 0, ..case };
        prop_assert!(two.prove(&inline_shares(&[two.planned().0], &ranks, 0, |_| 0), 0..1).is_err());
    }
}

//! No process of a large world has its staging proved, so these tests prove it, and compare each process's view with the whole.

use super::*;
use crate::job::{Region, Tiling};
use crate::{Algorithm, Collective, DType, MAX_RANKS, Op, Placement, Reduction, TwoLevel};

/// That of a control segment.
const STAGING_BYTES: usize = 12 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Site {
    /// With that many processes each.
    Nodes(usize),
    OneNodeByRing,
    OneNodeDirect,
}

#[derive(Debug)]
struct Case {
    counts: Vec<usize>,
    site: Site,
    collective: Collective,
    /// Of the longest part.
    bytes: usize,
    /// Every tensor whose number this divides is staged.
    staged_every: usize,
}

impl Case {
    fn ranks(&self) -> RankMap {
        RankMap::new(self.counts.iter().copied())
    }

    fn job(&self) -> Job {
        let (collective, ranks, mut numbers) = (self.collective, self.ranks().size(), 0..);
        let sum = Reduction { dtype: DType::UInt8, op: Op::Sum, scale: None };
        let mut job = Job::new(collective, Placement::Usual, ranks, collective.folds().then_some(sum));
        for part in 0..collective.parts(ranks) {
            let owners = collective.sources(ranks, part).chain(collective.targets(ranks, part)).take(job.shape.width());
            let places = Vec::from_iter(owners.zip(&mut numbers).map(|(rank, number)| Place::tensor(rank, number)));
            job.push(self.bytes * (4 - part % 5) / 4, places);
        }
        job
    }

    fn plan(&self, processes: Range<usize>) -> Option<Arc<Plan>> {
        let ranks = self.ranks();
        let all = Vec::from_iter(0..ranks.processes());
        let layout = match self.site {
            Site::Nodes(each) => {
                let node =
                    |processes: &[usize]| processes.iter().flat_map(|&process| ranks.ranks_of(process)).collect();
                TwoLevel::between_nodes(Algorithm::Ring, self.collective, &Vec::from_iter(all.chunks(each).map(node)))
            }
            Site::OneNodeByRing => {
                TwoLevel::on_one_node(Algorithm::Ring, self.collective, &Vec::from_iter(0..ranks.size()))
            }
            Site::OneNodeDirect => return None,
        };
        let share = ranks.first_of(processes.start)..ranks.ranks_of(processes.end - 1).end;
        Some(layout.plan(Placement::Usual, false, share).into())
    }

    fn capacity(&self) -> usize {
        if let Site::Nodes(_) = self.site { STAGING_BYTES / self.ranks().most() / 4096 * 4096 } else { STAGING_BYTES }
    }

    fn is_direct(&self, place: &Place) -> bool {
        matches!(place.region, Region::Tensor(number) if number % self.staged_every != 0)
    }

    fn schedule(&self, job: &Job, processes: Range<usize>) -> Schedule {
        let barriers = |stages_in: bool| Barriers {
            first: Some(if stages_in { Barrier::Always } else { Barrier::IfUnsettled }),
            middle: Barrier::Always,
            last: None,
        };
        let terms = Terms {
            ranks: &self.ranks(),
            division: if self.site == Site::OneNodeDirect { Division::Slices } else { Division::Shared },
            is_direct: &|_, place| self.is_direct(place),
            memory: &|_, _| Memory::Host,
            fuses_below: 0,
            stages_by_rank: matches!(self.site, Site::Nodes(_)),
            refills_slots: self.site == Site::OneNodeDirect,
            sole_worker: None,
            buffer_bytes: &|_| self.capacity() / BUFFERS / 4096 * 4096,
            pipelines: &|_| None,
            barriers: &barriers,
        };
        Schedule::new(&[(job.clone(), self.plan(processes.clone()))], &terms, processes)
    }

    fn assert_proved(&self) {
        let (ranks, job) = (self.ranks(), self.job());
        let whole = self.schedule(&job, 0..ranks.processes());
        let setting = Setting {
            ranks: &ranks,
            reaches: &|process, place| {
                place.is_staging() || self.is_direct(place) || ranks.process_of(place.rank) == process
            },
            capacity: &vec![[self.capacity(), 0]; ranks.size()],
            calls_overlap: false,
        };
        assert_eq!(prove(&[&job], &whole.shares, &setting, 0..ranks.size()), Ok(()), "{self:?}");
        // A plan finds each transfer by its part, which a slot in the staging memory of another rank does not show.
        let mut bytes = vec![0; self.collective.parts(ranks.size())];
        for (work, _) in whole.shares[0].work().flatten().filter(|(_, plan)| plan.is_some()) {
            work.transfers().enumerate().for_each(|(index, transfer)| bytes[work.part_of(index)] += transfer.bytes);
        }
        assert!(
            self.site == Site::OneNodeDirect || job.transfers().map(|transfer| transfer.bytes).eq(bytes),
            "{self:?}"
        );
        for process in [ranks.processes() / 3, ranks.processes() - 1] {
            let own = self.schedule(&job, process..process + 1);
            let plan = self.plan(process..process + 1);
            assert_eq!(own.windows, whole.windows, "{self:?}");
            assert!(touches(&own.shares[0], &plan) == touches(&whole.shares[process], &plan), "{self:?}");
        }
    }
}

/// Places, each with a length.
type Extents = Vec<(Place, usize)>;

/// For each of a share's steps, its barrier or the bytes that it touches. Shared work touches what the process's `plan` does.
fn touches(share: &Share, plan: &Option<Arc<Plan>>) -> Vec<(Option<Barrier>, Extents)> {
    let of_job = |job: &Job, is_shared: bool| -> Extents {
        let Some(plan) = plan.as_ref().filter(|_| is_shared) else {
            return job.transfers().flat_map(|it| it.places.iter().map(move |&place| (place, it.bytes))).collect();
        };
        let tiling = &Tiling::new(plan, job, usize::MAX / 2);
        let chunks = || plan.lanes.iter().flat_map(|lane| &lane.steps).flat_map(crate::Step::chunks);
        let of_tile = |tile| chunks().filter_map(move |&chunk| tiling.locate(tiling.tile(tile), chunk));
        (0..tiling.tiles()).flat_map(of_tile).filter(|(_, bytes)| *bytes > 0).collect()
    };
    let of_step = |step: &Step| {
        let barrier = if let Step::Barrier { kind, .. } = step { Some(*kind) } else { None };
        let is_shared = matches!(step, Step::Work { is_shared: true, .. });
        (barrier, step.jobs().flat_map(|job| of_job(job, is_shared)).collect())
    };
    share.pipelines[0].iter().map(of_step).collect()
}

#[test]
fn proves_the_staging_of_large_worlds_of_odd_shapes() {
    use Collective::*;
    for counts in [vec![3; 24], vec![1, 60, 2, 9, 1, 7]] {
        for site in [Site::Nodes(1), Site::Nodes(4), Site::OneNodeByRing, Site::OneNodeDirect] {
            for collective in [AllReduce, Reduce { root: 50 }, AllGather, ReduceScatter, AllToAll] {
                for (bytes, staged_every) in [(40, 1), (20_000, 1), (3000, 1013), (40, usize::MAX)] {
                    Case { counts: counts.clone(), site, collective, bytes, staged_every }.assert_proved();
                }
            }
        }
    }
}

#[test]
fn proves_the_staging_of_1024_ranks() {
    let cases = [
        (vec![8; 128], Site::Nodes(8), Collective::AllReduce, 3 << 20),
        (vec![8; 128], Site::Nodes(1), Collective::ReduceScatter, 1000),
        (vec![8; 128], Site::OneNodeDirect, Collective::AllReduce, 1 << 20),
        // Here one slot for every part would not fit in a rank's staging memory.
        (vec![128; 8], Site::Nodes(2), Collective::AllGather, 40),
        (vec![MAX_RANKS - 1, 1], Site::Nodes(1), Collective::AllReduce, 20_000),
    ];
    for (counts, site, collective, bytes) in cases {
        Case { counts, site, collective, bytes, staged_every: 1 }.assert_proved();
    }
}

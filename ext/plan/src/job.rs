//! A checked call, as every executor sees it: a list of transfers of one shape. A job has no addresses, so one serves
//! every call on tensors of its sizes.

use crate::{Chunk, Collective, Piece, Placement, Plan, Reduction, Shape, is_large};
use smallvec::SmallVec;
use std::cmp::Ordering;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// Where staging memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Memory {
    /// In shared memory, which every process of the node can address, and its GPUs too.
    Host,
    Gpu,
}

/// Memory whose address an executor is given along with the job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Region {
    /// For a transfer of no bytes.
    #[default]
    Nowhere,
    /// By its number in the call: the inputs first, and then the outputs.
    Tensor(usize),
    /// A staging memory of the place's rank.
    Staging(Memory),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub rank: usize,
    pub region: Region,
    pub offset: usize,
}

impl Place {
    /// The start of the call's tensor with that number.
    pub fn tensor(rank: usize, number: usize) -> Self {
        Self { rank, region: Region::Tensor(number), offset: 0 }
    }

    pub fn plus(self, offset: usize) -> Self {
        Self { offset: self.offset + offset, ..self }
    }

    pub fn is_staging(&self) -> bool {
        matches!(self.region, Region::Staging(_))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "byte {} of rank {}'s {:?}", self.offset, self.rank, self.region)
    }
}

/// Bytes that are folded or copied from the sources to every target.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub bytes: usize,
    /// Laid out by the job's [`Shape`].
    pub places: &'a [Place],
}

/// Executors trust that its places lie within their regions, and that no target overlaps another place.
#[derive(Clone, Debug)]
pub struct Job {
    pub collective: Collective,
    pub placement: Placement,
    pub ranks: usize,
    pub shape: Shape,
    pub reduction: Option<Reduction>,
    bytes: SmallVec<[usize; 8]>,
    places: SmallVec<[Place; 8]>,
    /// The part that each transfer stands for, if the ranks of its places do not tell.
    parts: Vec<usize>,
    /// If the job has been cropped, the column that stands for each of its collective's own.
    columns: Option<Arc<[usize]>>,
}

impl Job {
    pub fn new(collective: Collective, placement: Placement, ranks: usize, reduction: Option<Reduction>) -> Self {
        // Unless it scales, one rank's reduction is a copy, which leaves even a NaN's bits alone.
        let reduction = reduction.filter(|reduction| ranks > 1 || reduction.scale.is_some());
        Self {
            collective,
            placement,
            ranks,
            shape: collective.shape(ranks, placement),
            reduction,
            bytes: SmallVec::new(),
            places: SmallVec::new(),
            parts: vec![],
            columns: None,
        }
    }

    /// A job for the direct algorithm alone, whose transfers list their sources and then their targets.
    pub fn of_moves(sources: usize, targets: usize, ranks: usize, reduction: Option<Reduction>) -> Self {
        Self {
            shape: Shape { sources, targets, first_target: sources },
            ..Self::new(Collective::AllToAll, Placement::Usual, ranks, reduction)
        }
    }

    /// A job of the same kind with no transfers.
    pub fn emptied(&self) -> Self {
        Self { bytes: SmallVec::new(), places: SmallVec::new(), parts: vec![], columns: self.columns.clone(), ..*self }
    }

    /// Whether the two could be one job.
    pub fn is_like(&self, other: &Self) -> bool {
        let key = |job: &Self| (job.collective, job.placement, job.shape, job.reduction);
        key(self) == key(other)
    }

    /// Takes on the transfers of a job that is like it.
    pub fn append(&mut self, other: Self) {
        self.bytes.extend(other.bytes);
        self.places.extend(other.places);
    }

    pub fn push(&mut self, bytes: usize, places: impl IntoIterator<Item = Place>) {
        self.bytes.push(bytes);
        self.places.extend(places);
        assert_eq!(self.places.len(), self.bytes.len() * self.shape.width());
    }

    /// For a job whose places may be in another rank's staging memory. All its transfers must be added so.
    pub fn push_part(&mut self, part: usize, bytes: usize, places: impl IntoIterator<Item = Place>) {
        self.parts.push(part);
        self.push(bytes, places);
    }

    /// Moves the first `count` transfers to the end.
    pub fn rotate(&mut self, count: usize) {
        self.bytes.rotate_left(count);
        self.places.rotate_left(count * self.shape.width());
    }

    /// Has the last transfer go on into these places, if they follow it at the next multiple of `alignment`.
    /// Returns whether they do.
    pub fn lengthen(&mut self, alignment: usize, bytes: usize, places: &[Place]) -> bool {
        let (Some(last), first) = (self.bytes.last_mut(), self.places.len().saturating_sub(places.len())) else {
            return false;
        };
        let gap = last.next_multiple_of(alignment);
        let follows = |(old, new): (&Place, &Place)| old.plus(gap) == *new;
        let fits = self.places[first..].iter().zip(places).all(follows);
        if fits {
            *last = gap + bytes;
        }
        fits
    }

    pub fn transfer(&self, index: usize) -> Transfer<'_> {
        let width = self.shape.width();
        Transfer { bytes: self.bytes[index], places: &self.places[index * width..][..width] }
    }

    pub fn transfers(&self) -> impl ExactSizeIterator<Item = Transfer<'_>> {
        (0..self.bytes.len()).map(|index| self.transfer(index))
    }

    pub fn bytes(&self) -> usize {
        self.bytes.iter().sum()
    }

    /// The size of one of the collective's parts.
    pub fn part_bytes(&self) -> usize {
        self.bytes() / self.collective.parts(self.ranks)
    }

    /// Roughly the memory that it takes.
    pub fn footprint(&self) -> usize {
        self.places.len() * size_of::<Place>()
    }

    /// The fewest bytes that must be read and written.
    pub fn traffic(&self) -> usize {
        self.bytes().saturating_mul(self.shape.sources + self.shape.targets)
    }

    pub fn is_idle(&self) -> bool {
        let is_in_place = self.collective.in_place() && self.placement == Placement::Usual;
        self.bytes() == 0 || (self.ranks == 1 && is_in_place && self.reduction.is_none())
    }

    /// The part of the collective that a transfer stands for.
    pub fn part_of(&self, index: usize) -> usize {
        if let Some(&part) = self.parts.get(index) {
            return part;
        }
        let places = self.transfer(index).places;
        match self.collective {
            Collective::AllGather => places[0].rank,
            Collective::ReduceScatter => places[self.shape.first_target].rank,
            Collective::AllToAll => places[0].rank * self.ranks + places[1].rank,
            _ => 0,
        }
    }

    /// The transfers that each run of a plan covers. They stand for its parts in rising order, and may lack some.
    pub fn groups(&self) -> impl Iterator<Item = Range<usize>> {
        let (count, mut next) = (self.bytes.len(), 0);
        std::iter::from_fn(move || {
            let first = next;
            next = (first + 1..count).find(|&at| self.part_of(at) <= self.part_of(at - 1)).unwrap_or(count);
            (first < count).then_some(first..next)
        })
    }

    /// The job with a transfer for every part of every group, as a kernel needs it. A list of pairs may lack some and repeat
    /// others, so it is padded with empty transfers into as many whole rounds as it needs. A large world has too many pairs for
    /// that, and no kernel runs its plans.
    pub fn in_plan_order(self) -> Self {
        if self.collective != Collective::AllToAll || is_large(self.ranks) {
            return self;
        }
        let parts = self.ranks * self.ranks;
        let mut dense = self.emptied();
        let mut rounds_used = vec![0; parts];
        for (index, transfer) in self.transfers().enumerate() {
            let part = self.part_of(index);
            let row = rounds_used[part] * parts + part;
            rounds_used[part] += 1;
            if row >= dense.bytes.len() {
                (0..parts).for_each(|part| dense.push_part(part, 0, [Place::default(); 2]));
            }
            dense.bytes[row] = transfer.bytes;
            dense.places[2 * row..][..2].copy_from_slice(transfer.places);
        }
        dense
    }

    /// Whether it has a place for every pair of ranks: each part has one owner, and a column for every rank.
    pub fn is_square(&self) -> bool {
        matches!(self.collective, Collective::AllGather | Collective::ReduceScatter)
    }

    /// A square job with only the owners' column, and those of the ranks that it `keeps`. It serves a share of a plan that touches
    /// no others.
    pub fn cropped(&self, keeps: impl Fn(usize) -> bool) -> Self {
        let ranks = (0..self.ranks).filter(|&rank| keeps(rank));
        let kept: Vec<usize> = match self.collective {
            Collective::AllGather => [0].into_iter().chain(ranks.map(|rank| 1 + rank)).collect(),
            _ => ranks.chain([self.ranks]).collect(),
        };
        let mut columns = vec![usize::MAX; self.shape.width()];
        kept.iter().enumerate().for_each(|(new, &old)| columns[old] = new);
        let shape = self.collective.shape(kept.len() - 1, self.placement);
        let mut cropped = Self { shape, columns: Some(columns.into()), ..self.emptied() };
        for transfer in self.transfers() {
            cropped.push(transfer.bytes, kept.iter().map(|&column| transfer.places[column]));
        }
        cropped
    }
}

/// How a plan covers a job. Each transfer is cut into the plan's chunks, and one tile is the same range of
/// bytes in every chunk of one group: the transfers that the plan's parts stand for.
#[derive(Clone)]
pub struct Tiling<'a> {
    pub plan: &'a Plan,
    pub job: &'a Job,
    pub tile_bytes: usize,
    groups: Vec<Group>,
}

#[derive(Clone)]
struct Group {
    transfers: Range<usize>,
    tiles: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Tile {
    group: usize,
    offset: usize,
}

impl<'a> Tiling<'a> {
    pub fn new(plan: &'a Plan, job: &'a Job, tile_bytes: usize) -> Self {
        let mut end = 0;
        let groups = job.groups().map(|transfers| {
            let start = end;
            end += Self::longest(plan, &job.bytes[transfers.clone()]).div_ceil(tile_bytes);
            Group { transfers, tiles: start..end }
        });
        Self { plan, job, tile_bytes, groups: groups.collect() }
    }

    /// Chunks start a whole number of cache lines apart, or of vectors if they are short.
    pub fn chunk_bytes(plan: &Plan, bytes: usize) -> usize {
        let share = bytes.div_ceil(plan.chunks);
        share.next_multiple_of(if share >= 4096 { 512 } else { 16 })
    }

    pub fn longest_chunk(plan: &Plan, job: &Job) -> usize {
        Self::longest(plan, &job.bytes)
    }

    /// The largest tile that the plan's author allows.
    pub fn limit(plan: &Plan, job: &Job) -> usize {
        Self::longest_chunk(plan, job).div_ceil(plan.instances).next_multiple_of(512).min(plan.unit)
    }

    fn longest(plan: &Plan, transfers: &[usize]) -> usize {
        Self::chunk_bytes(plan, transfers.iter().copied().max().unwrap_or(0))
    }

    /// The scratch that one chunk takes: a tile, with room for partial results that are wider.
    pub fn scratch_bytes(&self) -> usize {
        self.tile_bytes * self.plan.widening(self.job)
    }

    pub fn tiles(&self) -> usize {
        self.groups.last().map_or(0, |group| group.tiles.end)
    }

    pub fn tiles_of(&self, group: usize) -> Range<usize> {
        self.groups[group].tiles.clone()
    }

    pub fn tile(&self, index: usize) -> Tile {
        let group = self.groups.partition_point(|group| group.tiles.end <= index);
        Tile { group, offset: (index - self.groups[group].tiles.start) * self.tile_bytes }
    }

    /// `None` if the tile's group lacks that part.
    fn transfer(&self, tile: Tile, part: usize) -> Option<Transfer<'a>> {
        let Range { mut start, mut end } = self.groups[tile.group].transfers;
        if end - start == self.plan.parts() {
            return Some(self.job.transfer(start + part));
        }
        while start < end {
            let middle = start.midpoint(end);
            match self.job.part_of(middle).cmp(&part) {
                Ordering::Equal => return Some(self.job.transfer(middle)),
                Ordering::Less => start = middle + 1,
                Ordering::Greater => end = middle,
            }
        }
        None
    }

    /// Where a tile of a piece starts in a transfer of that many bytes, and its length.
    fn extent(&self, tile: Tile, piece: Piece, bytes: usize) -> (usize, usize) {
        let chunk_bytes = Self::chunk_bytes(self.plan, bytes);
        let (start, end) = (piece.index * chunk_bytes + tile.offset, ((piece.index + 1) * chunk_bytes).min(bytes));
        (start, end.saturating_sub(start).min(self.tile_bytes))
    }

    pub fn length(&self, tile: Tile, piece: Piece) -> usize {
        self.transfer(tile, piece.part).map_or(0, |transfer| self.extent(tile, piece, transfer.bytes).1)
    }

    /// The place and length of a tile of a tensor's chunk. `None` for scratch, which executors place.
    pub fn locate(&self, tile: Tile, chunk: Chunk) -> Option<(Place, usize)> {
        let piece = self.plan.piece_of(chunk)?;
        let Some(transfer) = self.transfer(tile, piece.part) else { return Some((Place::default(), 0)) };
        let (start, length) = self.extent(tile, piece, transfer.bytes);
        let column = self.plan.column_of(chunk);
        let column = self.job.columns.as_ref().map_or(column, |columns| columns[column]);
        Some((transfer.places[column].plus(start), length))
    }
}

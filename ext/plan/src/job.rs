//! A checked call, as every executor sees it: a list of transfers of one shape. A job has no addresses, so one serves
//! every call on tensors of its sizes.

use crate::{Chunk, Collective, Piece, Placement, Plan, Reduction, Shape};
use smallvec::SmallVec;
use std::fmt;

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
        Self { bytes: SmallVec::new(), places: SmallVec::new(), ..*self }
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

    /// The fewest bytes that must be read and written.
    pub fn traffic(&self) -> usize {
        self.bytes().saturating_mul(self.shape.sources + self.shape.targets)
    }

    pub fn is_idle(&self) -> bool {
        let is_in_place = self.collective.in_place() && self.placement == Placement::Usual;
        self.bytes() == 0 || (self.ranks == 1 && is_in_place && self.reduction.is_none())
    }

    /// The job with its transfers in the order of a plan's parts. A list of pairs may lack some and repeat
    /// others, so it is padded with empty transfers into as many whole rounds as it needs.
    pub fn in_plan_order(&self) -> Self {
        if self.collective != Collective::AllToAll {
            return self.clone();
        }
        let parts = self.ranks * self.ranks;
        let mut dense = self.emptied();
        let mut rounds_used = vec![0; parts];
        for transfer in self.transfers() {
            let part = transfer.places[0].rank * self.ranks + transfer.places[1].rank;
            let row = rounds_used[part] * parts + part;
            rounds_used[part] += 1;
            if row >= dense.bytes.len() {
                (0..parts).for_each(|_| dense.push(0, [Place::default(); 2]));
            }
            dense.bytes[row] = transfer.bytes;
            dense.places[2 * row..][..2].copy_from_slice(transfer.places);
        }
        dense
    }
}

/// How a plan covers a job. Each transfer is cut into the plan's chunks, and one tile is the same range of
/// bytes in every chunk of one group: the transfers that the plan's parts stand for.
#[derive(Clone)]
pub struct Tiling<'a> {
    pub plan: &'a Plan,
    pub job: &'a Job,
    pub tile_bytes: usize,
    /// For each group, the number of tiles in it and all before it.
    ends: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Tile {
    first_transfer: usize,
    offset: usize,
}

impl<'a> Tiling<'a> {
    pub fn new(plan: &'a Plan, job: &'a Job, tile_bytes: usize) -> Self {
        let mut tiles = 0;
        let ends = job.bytes.chunks(plan.parts()).map(|group| {
            tiles += Self::longest(plan, group).div_ceil(tile_bytes);
            tiles
        });
        Self { plan, job, tile_bytes, ends: ends.collect() }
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
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn tiles_of(&self, group: usize) -> std::ops::Range<usize> {
        group.checked_sub(1).map_or(0, |previous| self.ends[previous])..self.ends[group]
    }

    pub fn tile(&self, index: usize) -> Tile {
        let group = self.ends.partition_point(|&end| end <= index);
        Tile {
            first_transfer: group * self.plan.parts(),
            offset: (index - self.tiles_of(group).start) * self.tile_bytes,
        }
    }

    /// Where a tile of a piece starts in its transfer, and its length.
    fn extent(&self, tile: Tile, piece: Piece) -> (usize, usize) {
        let bytes = self.job.bytes[tile.first_transfer + piece.part];
        let chunk_bytes = Self::chunk_bytes(self.plan, bytes);
        let (start, end) = (piece.index * chunk_bytes + tile.offset, ((piece.index + 1) * chunk_bytes).min(bytes));
        (start, end.saturating_sub(start).min(self.tile_bytes))
    }

    pub fn length(&self, tile: Tile, piece: Piece) -> usize {
        self.extent(tile, piece).1
    }

    /// The place and length of a tile of a tensor's chunk. `None` for scratch, which executors place.
    pub fn locate(&self, tile: Tile, chunk: Chunk) -> Option<(Place, usize)> {
        let piece = self.plan.piece_of(chunk)?;
        let (transfer, (start, length)) =
            (self.job.transfer(tile.first_transfer + piece.part), self.extent(tile, piece));
        Some((transfer.places[self.plan.column_of(chunk)].plus(start), length))
    }
}

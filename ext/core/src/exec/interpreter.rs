//! The one interpreter of plans on the CPU. It turns each step's chunks into addresses, and hands the step to a backend.

use super::Bindings;
use ignis_error::Result;
use ignis_plan::job::{Tile, Tiling};
use ignis_plan::{Chunk, Machine, Position, Step};
use ignis_reduce::{Move, Widths};
use smallvec::SmallVec;

/// Carries out steps on host memory, on a GPU's stream or over a network. A method that returns false is not ready, and is
/// called again with the same arguments, unless the backend resumes the step.
pub trait Backend {
    /// Whether the step that a lane has under way has ended. `None` if it has begun none.
    fn try_resume(&mut self, _lane: usize) -> Result<Option<bool>> {
        Ok(None)
    }

    /// `widths` is `None` unless some operand is a partial result in float32.
    ///
    /// # Safety
    /// The move's addresses must be valid until it has run, and it must race with no other.
    unsafe fn try_move(&mut self, lane: usize, work: &Move, widths: Option<Widths>) -> Result<bool>;

    fn signal(&mut self, lane: usize, channel: usize) -> Result<()>;

    fn try_wait(&mut self, lane: usize, channel: usize) -> Result<bool>;

    /// # Safety
    /// As for [`Self::try_move`].
    unsafe fn try_send(&mut self, lane: usize, link: usize, source: Extent) -> Result<bool>;

    /// # Safety
    /// As for [`Self::try_move`].
    unsafe fn try_recv(&mut self, lane: usize, link: usize, target: Extent) -> Result<bool>;
}

#[derive(Clone, Copy)]
pub struct Extent {
    pub address: u64,
    pub bytes: usize,
}

/// Where the chunks are, for one instance of a verified plan.
pub struct ChunkMap<'a> {
    pub tiling: Tiling<'a>,
    pub bindings: Bindings<'a>,
    /// The instance runs this tile of the tiling, and every `tile_step`th after it.
    pub first_tile: usize,
    pub tile_step: usize,
    /// The address of each rank's first chunk of scratch.
    pub scratch: Vec<u64>,
    /// The bytes from one chunk of scratch to the next.
    pub scratch_step: usize,
}

pub struct Interpreter<'a, B> {
    chunks: &'a ChunkMap<'a>,
    backend: &'a mut B,
}

impl<'a> ChunkMap<'a> {
    /// For an instance that runs every tile, with its chunks of scratch side by side.
    pub fn new(tiling: Tiling<'a>, bindings: Bindings<'a>, scratch: Vec<u64>) -> Self {
        let scratch_step = tiling.scratch_bytes();
        Self { tiling, bindings, first_tile: 0, tile_step: 1, scratch, scratch_step }
    }

    /// The number of tiles from the instance's first to the end of the job.
    pub fn tiles(&self) -> usize {
        self.tiling.tiles().saturating_sub(self.first_tile).div_ceil(self.tile_step)
    }

    pub fn interpreter<B>(&'a self, backend: &'a mut B) -> Interpreter<'a, B> {
        Interpreter { chunks: self, backend }
    }

    fn tile(&self, at: Position) -> Tile {
        self.tiling.tile(self.first_tile + at.tile * self.tile_step)
    }

    fn locate(&self, tile: Tile, chunk: Chunk) -> Extent {
        match self.tiling.locate(tile, chunk) {
            Some((place, bytes)) => Extent { address: self.bindings.address(place), bytes },
            None => Extent {
                address: self.scratch[chunk.rank] + (chunk.index * self.scratch_step) as u64,
                bytes: self.tiling.tile_bytes,
            },
        }
    }

    /// What a send or a receive carries. Both ends of a link between nodes must know its exact length.
    fn message(&self, at: Position, link: usize, chunk: Chunk) -> Extent {
        let Tiling { plan, job, .. } = self.tiling;
        let tile = self.tile(at);
        let extent = self.locate(tile, chunk);
        let Some(piece) = plan.links[link].piece else { return extent };
        let widening = if plan.wide.contains(&chunk) { plan.widening(job) } else { 1 };
        Extent { bytes: self.tiling.length(tile, piece) * widening, ..extent }
    }

    fn widths(&self, sources: &[Chunk], targets: &[Chunk]) -> Option<Widths> {
        let wide = &self.tiling.plan.wide;
        if wide.is_empty() {
            return None;
        }
        let wide_sources = sources.iter().rev().fold(0, |bits, chunk| bits << 1 | u64::from(wide.contains(chunk)));
        Some(Widths { sources: wide_sources, targets: wide.contains(&targets[0]) })
            .filter(|&widths| widths != Widths::default())
    }
}

impl<B: Backend> Interpreter<'_, B> {
    fn try_move(&mut self, at: Position, sources: &[Chunk], targets: &[Chunk], completes: bool) -> Result<bool> {
        let (tile, job) = (self.chunks.tile(at), self.chunks.tiling.job);
        let mut addresses = SmallVec::<[u64; 16]>::new();
        let mut bytes = usize::MAX;
        for &chunk in sources.iter().chain(targets) {
            let extent = self.chunks.locate(tile, chunk);
            addresses.push(extent.address);
            bytes = bytes.min(extent.bytes);
        }
        if bytes == 0 {
            return Ok(true);
        }
        let widths = self.chunks.widths(sources, targets);
        let (sources, targets) = addresses.split_at(sources.len());
        let completes = completes.then_some(job.ranks as u32);
        let work = Move { sources, targets, bytes, reduction: job.reduction, completes };
        // SAFETY: the bindings are valid, `bytes` fits every chunk, and the verifier has ruled out races.
        unsafe { self.backend.try_move(at.lane, &work, widths) }
    }
}

impl<B: Backend> Machine for Interpreter<'_, B> {
    fn try_step(&mut self, at: Position, step: &Step) -> Result<bool> {
        if let Some(has_ended) = self.backend.try_resume(at.lane)? {
            return Ok(has_ended);
        }
        match *step {
            Step::Move { ref sources, ref targets, completes } => self.try_move(at, sources, targets, completes),
            Step::Signal(channel) => self.backend.signal(at.lane, channel).map(|()| true),
            Step::Wait(channel) => self.backend.try_wait(at.lane, channel),
            // SAFETY: the bindings are valid, and the verifier has ruled out races.
            Step::Send { link, chunk } => unsafe {
                self.backend.try_send(at.lane, link, self.chunks.message(at, link, chunk))
            },
            // SAFETY: as above.
            Step::Recv { link, chunk } => unsafe {
                self.backend.try_recv(at.lane, link, self.chunks.message(at, link, chunk))
            },
        }
    }
}

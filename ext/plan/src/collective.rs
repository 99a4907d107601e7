//! What each collective must achieve, and how its tensors are numbered in chunks.
//!
//! A collective is made of parts: bytes that are folded or copied from some ranks to some ranks. An
//! all-reduce has one part, an all-gather one for each sender, an all-to-all one for each pair.

use crate::{Buffer, Chunk, Plan};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Collective {
    AllReduce,
    Broadcast {
        root: usize,
    },
    Reduce {
        root: usize,
    },
    AllGather,
    ReduceScatter,
    /// Also gather, scatter and point-to-point calls, which leave most pairs empty.
    AllToAll,
}

/// Where a collective that is usually in place puts its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Placement {
    Usual,
    /// In outputs of its own. Any of them may still be the same memory as its rank's input.
    OutOfPlace,
}

/// One chunk's worth of one part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    pub part: usize,
    pub index: usize,
}

/// The columns of a part's addresses: first the sources, and the targets from `first_target` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub sources: usize,
    pub targets: usize,
    pub first_target: usize,
}

impl Shape {
    pub fn width(self) -> usize {
        self.sources.max(self.first_target + self.targets)
    }

    pub fn target_columns(self) -> Range<usize> {
        self.first_target..self.first_target + self.targets
    }
}

impl Collective {
    /// Whether input and output are usually the same memory.
    pub fn in_place(self) -> bool {
        matches!(self, Self::AllReduce | Self::Broadcast { .. } | Self::Reduce { .. })
    }

    pub fn folds(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce { .. } | Self::ReduceScatter)
    }

    /// Whether every rank ends with every part.
    pub fn spreads(self) -> bool {
        matches!(self, Self::AllReduce | Self::Broadcast { .. } | Self::AllGather)
    }

    pub fn parts(self, ranks: usize) -> usize {
        match self {
            Self::AllGather | Self::ReduceScatter => ranks,
            Self::AllToAll => ranks * ranks,
            _ => 1,
        }
    }

    pub fn shape(self, ranks: usize, placement: Placement) -> Shape {
        let is_apart = placement == Placement::OutOfPlace;
        let (sources, targets, first_target) = match self {
            Self::AllReduce if is_apart => (ranks, ranks, ranks),
            Self::Broadcast { .. } if is_apart => (1, ranks, 1),
            Self::Reduce { .. } if is_apart => (ranks, 1, ranks),
            Self::AllReduce => (ranks, ranks, 0),
            Self::Broadcast { .. } => (1, ranks - 1, 1),
            Self::Reduce { root } => (ranks, 1, root),
            Self::AllGather => (1, ranks, 1),
            Self::ReduceScatter => (ranks, 1, ranks),
            Self::AllToAll => (1, 1, 1),
        };
        Shape { sources, targets, first_target }
    }

    /// The ranks whose inputs make up a part.
    pub fn sources(self, ranks: usize, part: usize) -> Range<usize> {
        match self {
            Self::Broadcast { root } => root..root + 1,
            Self::AllGather => part..part + 1,
            Self::AllToAll => part / ranks..part / ranks + 1,
            _ => 0..ranks,
        }
    }

    /// The ranks that must end with a part.
    pub fn targets(self, ranks: usize, part: usize) -> Range<usize> {
        match self {
            Self::Reduce { root } => root..root + 1,
            Self::ReduceScatter | Self::AllToAll => part % ranks..part % ranks + 1,
            _ => 0..ranks,
        }
    }
}

impl Plan {
    pub fn is_out_of_place(&self) -> bool {
        self.placement == Placement::OutOfPlace
    }

    pub fn parts(&self) -> usize {
        self.collective.parts(self.ranks)
    }

    pub fn pieces(&self) -> impl Iterator<Item = Piece> + use<> {
        let chunks = self.chunks;
        (0..self.parts() * chunks).map(move |at| Piece { part: at / chunks, index: at % chunks })
    }

    /// The number of chunks in one of a rank's buffers.
    pub fn chunks_in(&self, rank: usize, buffer: Buffer) -> usize {
        match (buffer, self.collective) {
            (Buffer::Scratch, _) => self.scratch[rank],
            (Buffer::Output, collective) if collective.in_place() && !self.is_out_of_place() => 0,
            (_, Collective::AllToAll)
            | (Buffer::Input, Collective::ReduceScatter)
            | (Buffer::Output, Collective::AllGather) => self.ranks * self.chunks,
            _ => self.chunks,
        }
    }

    /// Where a source of `piece` holds its share.
    pub fn input(&self, rank: usize, piece: Piece) -> Chunk {
        let block = match self.collective {
            Collective::ReduceScatter | Collective::AllToAll => piece.part % self.ranks,
            _ => 0,
        };
        Chunk { rank, buffer: Buffer::Input, index: block * self.chunks + piece.index }
    }

    /// Where a target of `piece` must end with it.
    pub fn output(&self, rank: usize, piece: Piece) -> Chunk {
        let block = match self.collective {
            Collective::AllGather => piece.part,
            Collective::AllToAll => piece.part / self.ranks,
            Collective::ReduceScatter => 0,
            _ if self.is_out_of_place() => 0,
            _ => return self.input(rank, piece),
        };
        Chunk { rank, buffer: Buffer::Output, index: block * self.chunks + piece.index }
    }

    /// The piece that a tensor's chunk stands for. `None` for scratch.
    pub fn piece_of(&self, chunk: Chunk) -> Option<Piece> {
        let block = chunk.index / self.chunks;
        let part = match (self.collective, chunk.buffer) {
            (_, Buffer::Scratch) => return None,
            (Collective::AllGather, Buffer::Input) | (Collective::ReduceScatter, Buffer::Output) => chunk.rank,
            (Collective::AllToAll, Buffer::Input) => chunk.rank * self.ranks + block,
            (Collective::AllToAll, Buffer::Output) => block * self.ranks + chunk.rank,
            _ => block,
        };
        Some(Piece { part, index: chunk.index % self.chunks })
    }

    /// The memory of a chunk, if the caller gives a rank's own slice of the whole as its shard, or its input as its output.
    pub fn aliased(&self, chunk: Chunk) -> Chunk {
        let has_shards = matches!(self.collective, Collective::AllGather | Collective::ReduceScatter);
        match self.piece_of(chunk) {
            Some(piece) if has_shards && piece.part == chunk.rank => self.input(chunk.rank, piece),
            Some(piece) if self.is_out_of_place() => self.input(chunk.rank, piece),
            _ => chunk,
        }
    }

    /// The column of its part's [`Shape`] that holds the address of a tensor's chunk.
    pub fn column_of(&self, Chunk { rank, buffer, .. }: Chunk) -> usize {
        match (self.collective, buffer) {
            (Collective::AllReduce, Buffer::Output) => self.ranks + rank,
            (Collective::Reduce { .. }, Buffer::Output) => self.ranks,
            (Collective::Broadcast { .. }, Buffer::Output) => 1 + rank,
            (Collective::Broadcast { root }, _) if rank == root => 0,
            (Collective::Broadcast { root }, _) => rank + usize::from(rank < root),
            (Collective::AllGather | Collective::AllToAll, Buffer::Input) => 0,
            (Collective::AllGather, _) => 1 + rank,
            (Collective::AllToAll, _) => 1,
            (Collective::ReduceScatter, Buffer::Output) => self.ranks,
            _ => rank,
        }
    }
}

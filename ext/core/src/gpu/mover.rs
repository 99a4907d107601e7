//! Single folds and copies, for a plan that the host steps through.

use super::direct::{self, THREADS};
use super::launch::Launch;
use super::table::Table;
use crate::Result;
use crate::device::{Kernel, Stream};
use crate::host::Move;
use crate::plan::Shape;

/// The kernels of one dtype on one GPU.
#[derive(Clone, Copy)]
pub struct Mover {
    pub(super) folds: Kernel,
    pub(super) copies: Kernel,
}

impl Mover {
    /// # Safety
    /// Every address must be valid for the move's bytes until the stream has run it.
    pub unsafe fn queue(self, stream: Stream, work: &Move) -> Result<()> {
        let Move { sources, targets, bytes, reduction, completes } = *work;
        if bytes == 0 {
            return Ok(());
        }
        let shape = Shape { sources: sources.len(), targets: targets.len(), first_target: sources.len() };
        let mut table = Table::new(shape, direct::TILE_BYTES);
        direct::push_row(&mut table, bytes, sources.iter().chain(targets).copied());
        let reduction = reduction.filter(|_| sources.len() > 1);
        let reduction = reduction.map(|whole| if completes.is_some() { whole } else { whole.partial() });
        let kernel = if reduction.is_some() { self.folds } else { self.copies };
        let launch = Launch::new(kernel, (table.tiles, THREADS), &table, reduction, completes.unwrap_or(1) as usize);
        // SAFETY: the caller's promise. One row always travels with its launch.
        unsafe { launch.start(stream) }
    }
}

//! Single folds and copies, for a plan that the host steps through.

use super::abi::{MIXED_A_BLOCK, Mixed};
use super::direct::{self, THREADS};
use super::launch::Launch;
use super::table::Table;
use bytemuck::Zeroable;
use ignis_error::{Result, bail};
use ignis_plan::Shape;
use ignis_reduce::{Move, Widths};
use ignis_sys::gpu::{Kernel, Stream};

/// The kernels of one dtype on one GPU.
#[derive(Clone, Copy)]
pub struct Mover {
    pub(crate) folds: Kernel,
    pub(crate) copies: Kernel,
    pub(crate) mixes: Option<Kernel>,
}

impl Mover {
    /// # Safety
    /// Every address must be valid for the move's bytes until the stream has run it, and a wide operand for as many
    /// float32 elements as the move has.
    pub unsafe fn queue(self, stream: Stream, work: &Move, widths: Option<Widths>) -> Result<()> {
        if let Some(widths) = widths {
            // SAFETY: the caller's promise.
            return unsafe { self.queue_mixed(stream, work, widths) };
        }
        let Move { sources, targets, bytes, reduction, completes } = *work;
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

    /// # Safety
    /// As for [`Self::queue`].
    unsafe fn queue_mixed(self, stream: Stream, work: &Move, widths: Widths) -> Result<()> {
        let Some(kernel) = self.mixes else { bail!(Plan, "Only a fold of narrow floats has wide partial results") };
        let mixed = describe_mixed(work, widths);
        // SAFETY: the caller's promise, and `Mixed` is that kernel's parameter.
        unsafe { kernel.launch(stream, (mixed.count as usize).div_ceil(MIXED_A_BLOCK), THREADS, &mixed) }
    }
}

pub(super) fn describe_mixed(work: &Move, widths: Widths) -> Mixed {
    let factor = work.factor();
    let mut mixed = Mixed {
        wide_sources: widths.sources,
        source_count: work.sources.len() as u32,
        target_count: work.targets.len() as u32,
        wide_targets: widths.targets.into(),
        count: work.reduction.map_or(0, |reduction| (work.bytes / reduction.dtype.part().bytes()) as u32),
        op: work.reduction.map_or(0, |reduction| reduction.op as u32),
        divisor: work.divisor().unwrap_or(0),
        scales: factor.is_some().into(),
        scale: factor.unwrap_or(1.0) as f32,
        ..Mixed::zeroed()
    };
    mixed.sources[..work.sources.len()].copy_from_slice(work.sources);
    mixed.targets[..work.targets.len()].copy_from_slice(work.targets);
    mixed
}

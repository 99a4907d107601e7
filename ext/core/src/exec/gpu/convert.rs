//! float32 to and from bfloat16 on a GPU.

use super::abi::{self, CONVERSIONS, CONVERTED_A_BLOCK};
use super::kernels::Module;
use bytemuck::Zeroable;
use ignis_error::Result;
use ignis_reduce::{Conversion, Direction};
use ignis_sys::gpu::Stream;

/// Returns when the stream has run it.
///
/// # Safety
/// Every conversion's ranges must be valid, aligned and on the stream's GPU, and none may be empty.
pub unsafe fn convert(direction: Direction, conversions: &[Conversion], stream: Stream) -> Result<()> {
    let kernel = Module::Convert.load(stream.context, true)?;
    let queued = conversions.chunks(CONVERSIONS).try_for_each(|batch| {
        let (mut all, mut blocks) = (abi::Conversions::zeroed(), 0);
        (all.count, all.narrows) = (batch.len() as u32, (direction == Direction::Narrow).into());
        for (entry, &Conversion { wide, narrow, count }) in all.entries.iter_mut().zip(batch) {
            *entry = abi::Conversion { wide, narrow, count: count as u64, first_block: blocks as u64 };
            blocks += count.div_ceil(CONVERTED_A_BLOCK);
        }
        // SAFETY: the caller's promise, and `Conversions` is that kernel's parameter.
        unsafe { kernel.launch(stream, blocks, 256, &all) }
    });
    queued.and(stream.block())
}

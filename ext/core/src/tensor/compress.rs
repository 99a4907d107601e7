//! Many float32 tensors to and from one bfloat16 tensor that holds them end to end. Like a copy, this comes after
//! the default stream and is done when it returns.

use super::transfer::idle_stream;
use crate::exec::{gpu, host};
use crate::memory::Span;
use ignis_error::{Result, bail};
use ignis_plan::DType;
use ignis_reduce::{Conversion, Direction};
use ignis_sys::Caller;

pub fn convert(direction: Direction, packed: Span, tensors: &[Span], caller: &mut dyn Caller) -> Result<()> {
    let (mut conversions, mut narrow) = (vec![], packed.address());
    for tensor in tensors.iter().filter(|tensor| tensor.bytes() > 0) {
        if tensor.device() != packed.device() {
            bail!(Argument, "Wrong device: a tensor is on {}, but its rank is on {}", tensor.device(), packed.device());
        }
        if tensor.dtype != Some(DType::Float32) || tensor.address() % 4 != 0 || tensor.overlaps(&packed) {
            bail!(Argument, "Only aligned float32 tensors can be compressed");
        }
        conversions.push(Conversion { wide: tensor.address(), narrow, count: tensor.bytes() / 4 });
        narrow += tensor.bytes() as u64 / 2;
    }
    if narrow != packed.address() + packed.bytes() as u64 || !packed.address().is_multiple_of(2) {
        bail!(Argument, "Unequal sizes: the tensors do not fill their {} compressed bytes", packed.bytes());
    }
    // SAFETY: the spans are valid for this call, and each conversion lies within two of them.
    unsafe {
        match idle_stream([packed.device()], caller)? {
            Some(stream) => caller.once(|| gpu::convert(direction, &conversions, stream)),
            None => host::convert(direction, &conversions, caller),
        }
    }
}

//! Passes over one tensor that give a reduction NCCL's arithmetic.

use super::abi::{self, TRANSFORMED_A_BLOCK, TransformKind};
use super::launch::Arithmetic;
use bytemuck::Zeroable;
use ignis_error::Result;
use ignis_plan::DType;
use ignis_sys::gpu::{Kernel, Stream};

const THREADS: usize = 256;

/// One element of a tensor's dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Factor {
    Bits(u64),
    /// It is read when the stream gets there.
    At(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transform {
    Multiply(Factor),
    /// For integers, towards zero. The divisor must be 2 or more.
    Divide(usize),
    /// From floats to unsigned integers of the same order, among which a NaN loses to every number.
    ToKeys {
        is_for_max: bool,
    },
    FromKeys,
}

impl Transform {
    /// `kernel` is that of [`super::Module::Transform`].
    ///
    /// # Safety
    /// The ranges, and a factor's address, must be valid until the stream has run it. They may be the same, but not overlap in part.
    pub unsafe fn queue(
        self,
        kernel: Kernel,
        dtype: DType,
        (target, source, bytes): (u64, u64, usize),
        stream: Stream,
    ) -> Result<()> {
        let element = dtype.part() as u32;
        let mut call = abi::Transform { source, target, bytes: bytes as u64, element, ..Zeroable::zeroed() };
        call.kind = match self {
            Self::Multiply(Factor::Bits(bits)) => {
                call.factor = bits;
                TransformKind::Multiply
            }
            Self::Multiply(Factor::At(address)) => {
                (call.factor, call.factor_bytes) = (address, dtype.bytes() as u32);
                TransformKind::Multiply
            }
            Self::Divide(by) => {
                Arithmetic { divisor: call.divisor, reciprocal: call.reciprocal, .. } = Arithmetic::new(None, by);
                TransformKind::Divide
            }
            Self::ToKeys { is_for_max: false } => TransformKind::ToKeysForMin,
            Self::ToKeys { is_for_max: true } => TransformKind::ToKeysForMax,
            Self::FromKeys => TransformKind::FromKeys,
        } as u32;
        // SAFETY: the caller's promise, and this is that kernel's parameter.
        unsafe { kernel.launch(stream, bytes.div_ceil(TRANSFORMED_A_BLOCK), THREADS, &call) }
    }
}

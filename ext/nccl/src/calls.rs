//! Collectives, messages and ops.

use crate::abi::{self, Handle, Out, SCALAR_ON_DEVICE, SCALAR_ON_HOST, natural, required};
use crate::{group, handles};
use ignis_core::communicator::stream_rank::{Action, Call, Shape};
use ignis_core::exec::gpu::Factor;
use ignis_error::{Result, bail};
use ignis_plan::Op;
use std::ffi::c_int;

/// What every call has: the input, the output, the count, the dtype, the communicator and the stream.
pub type Common = (u64, u64, usize, c_int, Handle, usize);

/// `rank` is the root or the peer. A call that lacks it, or an op, gives 0.
///
/// # Safety
/// As for [`group::add_call`].
pub unsafe fn make(action: fn(Op, usize) -> Action, op: c_int, rank: c_int, common: Common) -> Result<()> {
    let (input, output, count, dtype, comm, stream) = common;
    let check = || {
        let (comm, dtype) = (handles::find(comm)?, abi::dtype(dtype)?);
        let (op, factor) = comm.op(op, dtype)?;
        let shape = Shape { action: action(op, natural("root or peer", rank)?), dtype, count };
        let call = Call { shape, factor, input, output, stream };
        // SAFETY: the caller's promise.
        unsafe { comm.rank.check(&call) }.map(|()| (comm, call))
    };
    // SAFETY: the caller's promise.
    unsafe { group::add_call(check()) }
}

/// # Safety
/// A scalar on the host must be readable.
pub unsafe fn create_op(op: Out<c_int>, scalar: *const u8, dtype: c_int, residence: c_int, comm: Handle) -> Result<()> {
    let (op, comm, dtype) = (required("the op", op)?, handles::find(comm)?, abi::dtype(dtype)?);
    required("the scalar", (!scalar.is_null()).then_some(()))?;
    let factor = match residence {
        SCALAR_ON_DEVICE => Factor::At(scalar as u64),
        SCALAR_ON_HOST if ignis_sys::gpu::locate(scalar as u64).is_some() => {
            bail!(Argument, "The scalar is on a GPU, but its residence is ncclScalarHostImmediate")
        }
        SCALAR_ON_HOST => {
            let mut bits = [0; 8];
            // SAFETY: the caller's promise, and no element is longer.
            unsafe { scalar.copy_to(bits.as_mut_ptr(), dtype.bytes()) };
            Factor::Bits(u64::from_le_bytes(bits))
        }
        _ => bail!(Argument, "The residence is {residence}, which is no ncclScalarResidence_t"),
    };
    *op = comm.add_op(dtype, factor);
    Ok(())
}

//! The types and numbers of `nccl.h`.

use ignis_error::{Result, bail};
use ignis_plan::{DType, Op};
use std::ffi::{c_int, c_uint};

/// Callers choose their features by it.
pub const VERSION: c_int = 22809;
pub const NO_COLOR: c_int = -1;
pub const SHRINK_ABORT: c_int = 1;
pub const SCALAR_ON_DEVICE: c_int = 0;
pub const SCALAR_ON_HOST: c_int = 1;
/// By `ncclRedOp_t`. A program's own ops have higher numbers.
pub const OPS: [Op; 5] = [Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg];
const UNSET: c_int = c_int::MIN;

/// An `ncclComm_t`.
pub type Handle = usize;
/// Where a function leaves a result.
pub type Out<'a, T> = Option<&'a mut T>;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// An `ncclResult_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Code {
    Success,
    UnhandledCudaError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
}

/// The start of an `ncclConfig_t`, which every version of it has. The rest is for NVIDIA's transports.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
}

impl Config {
    pub fn max_blocks(&self) -> Result<Option<usize>> {
        if self.magic != 0xcafe_beef || self.size < size_of::<Self>() {
            bail!(Argument, "The config has not been set to NCCL_CONFIG_INITIALIZER");
        }
        match (self.blocking, self.max_ctas) {
            (UNSET | 0 | 1, UNSET) => Ok(None),
            (UNSET | 0 | 1, blocks @ 1..) => Ok(Some(blocks as usize)),
            (UNSET | 0 | 1, blocks) => bail!(Argument, "The config's maxCTAs is {blocks}, but must be positive"),
            (blocking, _) => bail!(Argument, "The config's blocking is {blocking}, but must be 0 or 1"),
        }
    }
}

pub fn dtype(number: c_int) -> Result<DType> {
    use DType::*;
    let all = [Int8, UInt8, Int32, UInt32, Int64, UInt64, Float16, Float32, Float64, BFloat16, Float8E4M3, Float8E5M2];
    match all.get(number as usize) {
        Some(&dtype) => Ok(dtype),
        None => bail!(Argument, "The datatype is {number}, which is no ncclDataType_t"),
    }
}

/// A rank or a count.
pub fn natural(name: &str, number: c_int) -> Result<usize> {
    if number < 0 {
        bail!(Argument, "The {name} is {number}, but must not be negative");
    }
    Ok(number as usize)
}

pub fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    let Some(pointer) = pointer else { bail!(Argument, "The pointer to {name} is null") };
    Ok(pointer)
}

/// # Safety
/// Unless it is null, `start` must point to that many values.
pub unsafe fn list<'a, T>(name: &str, start: *const T, count: c_int) -> Result<&'a [T]> {
    match natural(&format!("number of {name}"), count)? {
        0 => Ok(&[]),
        // SAFETY: the caller's promise.
        count => required(name, (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, count) })),
    }
}

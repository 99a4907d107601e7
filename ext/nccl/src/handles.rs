//! What a program's handles stand for. A handle is a number that is never used again, so a stale one is an error.

use crate::abi::{Handle, OPS};
use ignis_core::communicator::stream_rank::StreamRank;
use ignis_core::exec::gpu::Factor;
use ignis_error::{Result, bail};
use ignis_plan::{DType, Op};
use ignis_sys::os::process::{PerProcess, lock};
use rustc_hash::FxHashMap;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

/// No small number, and no address, is a handle.
const FIRST_HANDLE: Handle = 0x1c << 48;

static COMMUNICATORS: PerProcess<Mutex<FxHashMap<Handle, Arc<Comm>>>> = PerProcess::new();

pub struct Comm {
    pub rank: StreamRank,
    /// The program's PreMulSum ops.
    ops: Mutex<FxHashMap<c_int, (DType, Factor)>>,
}

/// It stands for nothing until [`add`].
pub fn issue() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(FIRST_HANDLE);
    NEXT.fetch_add(16, Relaxed)
}

pub fn add(handle: Handle, rank: StreamRank) {
    lock(COMMUNICATORS.get()).insert(handle, Comm { rank, ops: Mutex::default() }.into());
}

pub fn find(handle: Handle) -> Result<Arc<Comm>> {
    match lock(COMMUNICATORS.get()).get(&handle) {
        Some(comm) => Ok(comm.clone()),
        None if handle == 0 => bail!(Argument, "The communicator is null"),
        None => bail!(
            Argument,
            "{handle:#x} is no communicator of this process. It may have been destroyed, or the group that starts it has not ended."
        ),
    }
}

pub fn remove(handle: Handle) {
    let _comm = lock(COMMUNICATORS.get()).remove(&handle);
}

impl Comm {
    pub fn add_op(&self, dtype: DType, factor: Factor) -> c_int {
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        let first = OPS.len() as c_int;
        let number = first + (ISSUED.fetch_add(1, Relaxed) % (c_int::MAX - first) as u64) as c_int;
        lock(&self.ops).insert(number, (dtype, factor));
        number
    }

    pub fn remove_op(&self, number: c_int) -> Result<()> {
        match lock(&self.ops).remove(&number) {
            Some(_) => Ok(()),
            None => bail!(Argument, "The op is {number}, which is none that has been created for this communicator"),
        }
    }

    pub fn op(&self, number: c_int, dtype: DType) -> Result<(Op, Option<Factor>)> {
        if let Some(&op) = OPS.get(number as usize) {
            return Ok((op, None));
        }
        match lock(&self.ops).get(&number) {
            Some(&(own, factor)) if own == dtype => Ok((Op::Sum, Some(factor))),
            Some((own, _)) => bail!(Argument, "The op has been created for {own}, but the call is on {dtype}"),
            None => bail!(Argument, "The op is {number}, which is neither built in nor one of this communicator's"),
        }
    }
}

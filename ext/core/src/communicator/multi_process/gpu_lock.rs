//! A process-wide lock that keeps the GPU work of different communicators in one order in every process.
//!
//! If two processes queued two calls in opposite orders, each GPU would wait in the first for a call that is stuck
//! behind the other's. So a call is queued only while all its processes hold their locks at once. If one cannot get its
//! lock, all release theirs and try again.

use crate::control::{self, Group};
use ignis_error::Result;
use ignis_sys::Caller;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::process::{PerProcess, random_bytes};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

static TAKEN: PerProcess<AtomicBool> = PerProcess::new();
static SIGNATURE: LazyLock<Vec<u8>> =
    LazyLock::new(|| control::signature("the lock on the GPUs", "", &()).unwrap_or_default());

pub struct GpuLock(());

impl Drop for GpuLock {
    fn drop(&mut self) {
        TAKEN.get().store(false, Ordering::Release);
    }
}

/// Returns once every process of the group holds its lock. The call must have been agreed on.
pub fn take(group: &mut Group, caller: &mut dyn Caller) -> Result<GpuLock> {
    let mut first_miss = None;
    loop {
        let guard = (!TAKEN.get().swap(true, Ordering::Acquire)).then(|| GpuLock(()));
        if let (true, Some(guard)) = (group.agree(guard.is_some().into(), true, &SIGNATURE, |_| 0, caller)?, guard) {
            return Ok(guard);
        }
        let waited = first_miss.get_or_insert_with(Instant::now).elapsed();
        if waited > group.members.timeout {
            return Err(group.members.time_out(1 << group.members.me));
        }
        let pause = Duration::from_micros(random_bytes()?[0].into()) + (waited / 16).min(Duration::from_millis(10));
        caller.once(|| {
            std::thread::sleep(pause);
            Ok(())
        })?;
    }
}

//! The threads that share a large host call. They start on first use.

pub mod team;

use ignis_error::Result;
use ignis_sys::os::process::PerProcess;
use rayon::prelude::*;
use std::ops::Range;
use std::sync::OnceLock;

/// Memory is saturated well before this, and it bounds scratch.
const MOST: usize = 32;
/// Waking the pool takes about as long as one thread takes over this much.
const WORTHWHILE_TRAFFIC: usize = 4 << 20;

static POOL: PerProcess<OnceLock<Option<rayon::ThreadPool>>> = PerProcess::new();

pub fn count() -> usize {
    static COUNT: OnceLock<usize> = OnceLock::new();
    *COUNT.get_or_init(|| std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST)))
}

pub fn for_traffic(bytes: usize) -> usize {
    if bytes < WORTHWHILE_TRAFFIC { 1 } else { count() }
}

/// Does every item, on that many threads of the pool if the system will start threads.
pub fn each(threads: usize, items: Range<usize>, work: impl Fn(usize) -> Result<()> + Send + Sync) -> Result<()> {
    let start = || {
        rayon::ThreadPoolBuilder::new().num_threads(count()).thread_name(|index| format!("ignis-{index}")).build().ok()
    };
    match (threads > 1).then(|| POOL.get().get_or_init(start)) {
        Some(Some(pool)) if threads >= count() => pool.install(|| items.into_par_iter().try_for_each(work)),
        Some(Some(pool)) => {
            let share = |thread: usize| items.start + items.len() * thread / threads;
            let run = |thread| (share(thread)..share(thread + 1)).try_for_each(&work);
            pool.install(|| (0..threads).into_par_iter().try_for_each(run))
        }
        _ => items.into_iter().try_for_each(work),
    }
}

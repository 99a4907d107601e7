//! Counts of a communicator's calls. They are always kept, so they use no system clock and no locked instruction.

use super::Call;
use ignis_sys::os::clock::ticks;
use ignis_sys::os::process::lock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

const KINDS: usize = Call::ALL.len();

static ORIGIN: LazyLock<(Instant, u64)> = LazyLock::new(|| (Instant::now(), ticks()));

/// Measured once, over a time against which the two readings are as good as simultaneous.
static SECONDS_A_TICK: LazyLock<f64> = LazyLock::new(|| {
    std::thread::sleep(Duration::from_millis(5).saturating_sub(ORIGIN.0.elapsed()));
    ORIGIN.0.elapsed().as_secs_f64() / ticks().wrapping_sub(ORIGIN.1).max(1) as f64
});

pub struct Totals {
    pub calls: u64,
    pub bytes: u64,
    pub seconds: f64,
}

/// Calls, bytes and ticks, for each kind of call.
#[derive(Default)]
pub struct Stats {
    counts: [[AtomicU64; 3]; KINDS],
    at_reset: Mutex<[[u64; 3]; KINDS]>,
}

impl Stats {
    pub fn new() -> Self {
        LazyLock::force(&ORIGIN);
        Self::default()
    }

    /// Counts the call if it succeeds. Only one thread at a time may do so.
    pub fn count<T, E>(&self, call: Call, bytes: usize, run: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let start = ticks();
        run().inspect(|_| {
            for (count, more) in self.counts[call as usize].iter().zip([1, bytes as u64, ticks().saturating_sub(start)])
            {
                count.store(count.load(Relaxed).wrapping_add(more), Relaxed);
            }
        })
    }

    pub fn reset(&self) {
        *lock(&self.at_reset) = self.counts.each_ref().map(|counts| counts.each_ref().map(|count| count.load(Relaxed)));
    }

    pub fn totals(&self, call: Call) -> Totals {
        let (counts, before) = (&self.counts[call as usize], lock(&self.at_reset)[call as usize]);
        let [calls, bytes, ticks] =
            std::array::from_fn(|index| counts[index].load(Relaxed).wrapping_sub(before[index]));
        Totals { calls, bytes, seconds: ticks as f64 * *SECONDS_A_TICK }
    }
}

//! The clock for deadlines. It stands still while the process is stopped, since that is not time that it has waited.
//!
//! A process cannot tell that it was stopped by a debugger or a container's freezer. But whoever waits looks at the clock
//! many times a second, so a long gap between two looks is either a stop or a time in which nobody waited.

use crate::os::process::{PerProcess, lock};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

/// The most that a gap between two looks counts for. Every wait must look more often.
const LONGEST_GAP: Duration = Duration::from_millis(250);
/// Looks that come closer together than this write nothing, so that threads which spin do not contend.
const RESOLUTION: Duration = Duration::from_millis(1);

/// Times are nanoseconds of the system's monotonic clock.
#[derive(Default)]
struct Clock {
    last_look: AtomicU64,
    skipped: AtomicU64,
    updating: Mutex<()>,
}

impl Clock {
    fn read(&self, system_time: u64) -> Duration {
        let gap = || Duration::from_nanos(system_time.saturating_sub(self.last_look.load(Acquire)));
        if gap() > RESOLUTION {
            let _updating = lock(&self.updating);
            self.skipped.fetch_add(gap().saturating_sub(LONGEST_GAP).as_nanos() as u64, Relaxed);
            self.last_look.fetch_max(system_time, Release);
        }
        Duration::from_nanos(system_time.saturating_sub(self.skipped.load(Relaxed)))
    }
}

/// The system's monotonic clock, which is the same in every process and never stands still.
pub fn system_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

/// The processor's own counter, which is the cheapest to read. Its rate is steady, but has to be measured.
#[inline]
pub fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: Linux lets every process read this register.
    return unsafe {
        let count;
        std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nostack, preserves_flags));
        count
    };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    return system_time().as_nanos() as u64;
}

/// For how long the process has been running, from an arbitrary start.
pub fn running_time() -> Duration {
    static CLOCK: PerProcess<Clock> = PerProcess::new();
    CLOCK.get().read(system_time().as_nanos() as u64)
}

/// Like the standard library's, on this clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

impl Instant {
    pub fn now() -> Self {
        Self(running_time())
    }

    pub fn elapsed(self) -> Duration {
        running_time().saturating_sub(self.0)
    }
}

impl std::ops::Add<Duration> for Instant {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_short_gaps_whole_and_a_stop_as_one_of_them() {
        let clock = Clock::default();
        let read = |milliseconds: u64| clock.read(milliseconds * 1_000_000);
        let start = read(5_000);
        let elapsed = [5_100, 5_300, 65_300, 65_310].map(|time| (read(time) - start).as_millis());
        assert_eq!(elapsed, [100, 300, 550, 560]);
    }
}

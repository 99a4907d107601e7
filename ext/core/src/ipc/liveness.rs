//! The page of a process's arena from which its peers read, with no system call, whether it lives.

use ignis_sys::os::futex::LivenessWord;
use ignis_sys::os::memory::LARGEST_PAGE;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

pub const BYTES: usize = LARGEST_PAGE;
const REMEMBERED: usize = 1024;

#[repr(C)]
pub struct LivenessPage {
    pub word: LivenessWord,
    releases: AtomicU64,
    /// The GPU slabs that the process has last given back.
    released: [AtomicU64; REMEMBERED],
}

impl LivenessPage {
    /// One thread at a time may call this.
    pub fn announce_release(&self, id: NonZeroU64) {
        let count = self.releases.load(Ordering::Relaxed);
        // A reader that sees this id in place of an older one must also see the count that says so.
        self.released[count as usize % REMEMBERED].store(id.get(), Ordering::Release);
        self.releases.store(count + 1, Ordering::Release);
    }

    /// The ids released since `seen`, which moves on. `None` if there were too many to remember.
    pub fn released_since(&self, seen: &mut u64) -> Option<Vec<u64>> {
        let (first, end) = (*seen, self.releases.load(Ordering::Acquire));
        *seen = end;
        let ids = (first..end)
            .take(REMEMBERED)
            .map(|count| self.released[count as usize % REMEMBERED].load(Ordering::Acquire));
        Some(ids.collect()).filter(|_| self.releases.load(Ordering::Acquire) - first < REMEMBERED as u64)
    }
}

//! The page of a process's arena from which its peers read, with no system call, whether it lives.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// A whole number of pages of any size.
pub const BYTES: usize = 64 << 10;
const REMEMBERED: usize = 1024;

#[repr(C)]
pub struct LivenessPage {
    /// A robust futex. The kernel marks it as soon as its thread dies, whereas the process's descriptors
    /// close only once its memory is torn down, and not even then if a forked child has them.
    holder: AtomicU32,
    releases: AtomicU64,
    /// The GPU slabs that the process has last given back.
    released: [AtomicU64; REMEMBERED],
}

impl LivenessPage {
    /// Ties the pulse to this thread, which must last as long as the process and lock no robust mutex.
    pub fn hold(&'static self) {
        #[repr(C)]
        struct List {
            first: usize,
            futex_offset: isize,
            pending: usize,
            only_entry: usize,
        }
        let list = Box::leak(Box::new(List { first: 0, futex_offset: 0, pending: 0, only_entry: 0 }));
        (list.first, list.only_entry) = (&raw const list.only_entry as usize, &raw const *list as usize);
        list.futex_offset = (self.holder.as_ptr() as isize).wrapping_sub(list.first as isize);
        // SAFETY: the first three fields are the kernel's `robust_list_head`, and the list is never freed.
        if unsafe { libc::syscall(libc::SYS_set_robust_list, &raw const *list, 3 * size_of::<usize>()) } == 0 {
            self.holder.store(rustix::thread::gettid().as_raw_nonzero().get() as u32, Ordering::Release);
        }
    }

    /// `None` on a system without robust futexes.
    pub fn has_stopped(&self) -> Option<bool> {
        let word = self.holder.load(Ordering::Acquire);
        (word != 0).then_some(word & libc::FUTEX_OWNER_DIED != 0)
    }

    /// One thread at a time may call this.
    pub fn announce_release(&self, id: NonZeroU64) {
        let count = self.releases.load(Ordering::Relaxed);
        self.released[count as usize % REMEMBERED].store(id.get(), Ordering::Relaxed);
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

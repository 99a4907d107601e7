//! Futexes in memory that processes share.

use rustix::thread::futex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

pub fn wake_all(word: &AtomicU32) {
    _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

/// Sleeps while the word holds `expected`, until a wake-up, a signal or the timeout.
pub fn wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    _ = futex::wait(word, futex::Flags::empty(), expected, timeout.try_into().ok().as_ref());
}

/// A robust futex. The kernel marks it as soon as its thread dies, whereas the process's descriptors close only once its
/// memory is torn down, and not even then if a forked child has them. Zero is a word that no thread holds.
#[repr(transparent)]
pub struct LivenessWord(AtomicU32);

impl LivenessWord {
    /// Ties the word to this thread, which must last as long as the process and lock no robust mutex.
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
        list.futex_offset = (self.0.as_ptr() as isize).wrapping_sub(list.first as isize);
        // SAFETY: the first three fields are the kernel's `robust_list_head`, and the list is never freed.
        if unsafe { libc::syscall(libc::SYS_set_robust_list, &raw const *list, 3 * size_of::<usize>()) } == 0 {
            self.0.store(rustix::thread::gettid().as_raw_nonzero().get() as u32, Ordering::Release);
        }
    }

    /// `None` on a system without robust futexes.
    pub fn has_stopped(&self) -> Option<bool> {
        let word = self.0.load(Ordering::Acquire);
        (word != 0).then_some(word & libc::FUTEX_OWNER_DIED != 0)
    }
}

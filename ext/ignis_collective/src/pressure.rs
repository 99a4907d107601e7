//! Tells Ruby's garbage collector how much memory Buffers have. It hears of the newest only when more are made: told at
//! once, it would collect for every large result, even in a loop that frees each before the next.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// It changes only under the GVL.
static UNTOLD: AtomicUsize = AtomicUsize::new(0);

/// Comes before each batch of new Buffers. Ruby acts on it at its next malloc.
pub fn tell() {
    adjust(UNTOLD.swap(0, Relaxed) as isize);
}

pub fn add(bytes: usize) {
    UNTOLD.fetch_add(bytes, Relaxed);
}

pub fn subtract(bytes: usize) {
    let untold = UNTOLD.load(Relaxed);
    UNTOLD.store(untold.saturating_sub(bytes), Relaxed);
    adjust(-(bytes.saturating_sub(untold) as isize));
}

fn adjust(bytes: isize) {
    // SAFETY: only changes a counter, which is allowed even during a collection.
    unsafe { rb_sys::rb_gc_adjust_memory_usage(bytes as _) };
}

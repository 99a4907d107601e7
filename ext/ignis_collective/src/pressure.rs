//! Tells Ruby's garbage collector how much memory Buffers have. It hears of the newest only when more are made: told at
//! once, it would collect for every large result, even in a loop that frees each before the next.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// It changes only under the GVL.
static UNTOLD: AtomicUsize = AtomicUsize::new(0);

/// Comes before a pool grows. Has Ruby collect if it is due to, and returns once it has freed the Buffers that it found dead.
pub fn collect_if_due() -> Result<(), magnus::Error> {
    tell();
    // SAFETY: frees what it has just allocated, and leaves the collector as it was.
    magnus::rb_sys::protect(|| unsafe {
        // Ruby decides only in a malloc, and a loop that makes nothing but Buffers has none of its own.
        rb_sys::ruby_xfree(rb_sys::ruby_xmalloc(1));
        // It sweeps lazily, unless it is being turned off.
        if rb_sys::rb_gc_disable() == rb_sys::Qfalse as rb_sys::VALUE {
            rb_sys::rb_gc_enable();
        }
        rb_sys::Qnil.into()
    })
    .map(drop)
}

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

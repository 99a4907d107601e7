//! Memory that this process is done with while another may still use it. It must not be reused until then.

use ignis_sys::caller::KeepAlive;
use ignis_sys::os::process::{PerProcess, lock};
use std::sync::Mutex;

type Entry = (Box<dyn Fn() -> bool + Send>, KeepAlive);

static ENTRIES: PerProcess<Mutex<Vec<Entry>>> = PerProcess::new();

pub fn hold_until(is_free: impl Fn() -> bool + Send + 'static, held: KeepAlive) {
    if !is_free() {
        lock(ENTRIES.get()).push((Box::new(is_free), held));
    }
}

/// Lets go of what has become free.
pub fn sweep() {
    // Dropping one entry may add another, so the lock is not held meanwhile.
    let mut entries = std::mem::take(&mut *lock(ENTRIES.get()));
    entries.retain(|(is_free, _)| !is_free());
    lock(ENTRIES.get()).append(&mut entries);
}

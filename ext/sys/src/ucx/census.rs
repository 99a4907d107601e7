//! The workers that are open, in this process or in the parent that it was forked from.

use crate::os::process::{Process, lock};
use ignis_error::{Result, bail};
use std::sync::Mutex;

/// The process of each open worker.
static OPEN: Mutex<Vec<Process>> = Mutex::new(vec![]);

pub(super) fn add_worker() {
    lock(&OPEN).push(Process::current());
}

pub(super) fn remove_worker() {
    lock(&OPEN).pop();
}

pub(super) fn open_workers() -> usize {
    lock(&OPEN).len()
}

/// UCX has one thread for all its workers, which a forked child lacks.
pub(super) fn refuse_forked_child() -> Result<()> {
    if lock(&OPEN).iter().any(|process| !process.is_current()) {
        bail!(Transport, "UCX cannot be used in a child forked while its parent used it; fork first, or spawn");
    }
    Ok(())
}

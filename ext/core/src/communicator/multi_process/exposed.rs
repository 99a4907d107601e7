//! The Buffers that other processes' kernels write in calls on streams. Such a call may fail long after it has returned.

use crate::control::Members;
use crate::memory::{self, Span};
use ignis_sys::os::process::lock;
use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Acquire;

/// The spans, each with the last sequence number of its call.
#[derive(Default)]
pub struct Exposed(Mutex<VecDeque<(u64, Span)>>);

impl Exposed {
    pub fn add<'a>(&self, members: &Members, last_seq: u64, written: impl Iterator<Item = &'a Span>) {
        let progress = members.mine().progress.load(Acquire);
        let has_succeeded = |seq: u64| seq <= progress && members.check_not_aborted(seq).is_ok();
        let mut buffers = lock(&self.0);
        while buffers.front().is_some_and(|&(seq, _)| has_succeeded(seq)) {
            buffers.pop_front();
        }
        buffers.extend(written.filter(|span| span.home.is_some()).map(|span| (last_seq, *span)));
    }

    /// After the group has failed, takes the Buffers of the aborted calls away from the peers.
    pub fn revoke(&self, members: &Members) {
        let mut buffers = lock(&self.0);
        if members.others_where(|process| members.is_busy(process)).any() {
            for (_, span) in buffers.drain(..).filter(|&(seq, _)| members.check_not_aborted(seq).is_err()) {
                memory::revoke(&span);
            }
        }
    }
}

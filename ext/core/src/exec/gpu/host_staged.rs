//! Between GPUs without peer access: out to a pinned slot on the sender's stream, and in from it on the
//! receiver's. Events order the two, so nothing spins and the host does not wait.

use crate::exec::Slots;
use ignis_error::Result;
use ignis_sys::gpu::{Event, Stream};

impl Slots<Event> {
    /// # Safety
    /// The source and the slots must be valid until the stream has run the copy.
    pub unsafe fn stage_out(&mut self, link: usize, stream: Stream, source: u64, bytes: usize) -> Result<bool> {
        // SAFETY: the caller's promise.
        self.try_send(link, bytes, |slot, drained| unsafe { copy_after(stream, drained, slot, source, bytes) })
    }

    /// # Safety
    /// The target and the slots must be valid until the stream has run the copy.
    pub unsafe fn stage_in(&mut self, link: usize, stream: Stream, target: u64, room: usize) -> Result<bool> {
        // SAFETY: the caller's promise.
        self.try_recv(link, |slot, bytes, filled| unsafe { copy_after(stream, filled, target, slot, bytes.min(room)) })
    }
}

unsafe fn copy_after(
    stream: Stream,
    fence: Option<Event>,
    target: u64,
    source: u64,
    bytes: usize,
) -> Result<Option<Event>> {
    if let Some(event) = fence {
        stream.wait_for(&event)?;
    }
    if bytes > 0 {
        // SAFETY: the caller's promise.
        unsafe { stream.copy(target, source, bytes)? };
    }
    stream.record().map(Some)
}

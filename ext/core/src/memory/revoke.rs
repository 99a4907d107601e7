//! Takes a Buffer away from the other processes after a call on it has failed. One that was paused in the middle of the call
//! would otherwise write to it when it goes on.
//!
//! Host memory gets new pages at the same address. GPU memory is mapped in pieces that many Buffers share, so there the
//! Buffer moves, when it is next used. The old memory stays out of use until the other processes are done with it.

use super::Pool;
use crate::memory::{Device, Span};
use ignis_sys::os::mapping::make_private;
use ignis_sys::os::memory::page_size;
use ignis_sys::ucx::drop_registrations;

pub fn revoke(span: &Span) {
    let pool = Pool::existing(span.device().into()).filter(|_| span.home.is_some() && span.bytes() > 0);
    let Some(allocation) = pool.and_then(|pool| pool.owner(span.address())).flatten() else { return };
    if span.device() == Device::Host {
        let page = page_size() as u64;
        let start = span.address() / page * page;
        let bytes = ((span.address() + span.bytes() as u64).next_multiple_of(page) - start) as usize;
        // SAFETY: an allocation in host memory has its pages to itself, and is held.
        if unsafe { make_private(start, bytes) }.is_ok() {
            drop_registrations(start, bytes);
            return allocation.mark_private();
        }
    }
    allocation.ask_to_move();
}

//! Between any two ranks of a node, through host memory that their GPUs have pinned. Between processes that is the staging memory
//! and the slot areas of the control segments. Within one, it is the slots of a lowered plan.

use super::Transport;
use crate::control::Members;
use crate::control::segment::STAGING_BYTES;
use crate::exec::gpu::slots::HOST_AREA_BYTES;
use crate::topology::{Ends, Link};
use ignis_error::Result;
use ignis_sys::gpu::{Context, Registered};

pub static LINKS: [Link; 1] = [Link {
    name: "host_staged",
    is_mapped: false,
    reason: "their GPUs lack peer access or are on different sockets, or IGNIS_ISOLATE is contexts",
}];

pub struct Pinned;

impl Transport for Pinned {
    fn links(&self) -> &'static [Link] {
        &LINKS
    }

    fn connect(&self, ends: &Ends) -> Option<&'static Link> {
        ends.on_one_node.then_some(&LINKS[0])
    }
}

/// Lets this process's GPUs address the staging memory of every process on the node, and their slot areas if there are any.
///
/// # Safety
/// `members` must outlive the result.
pub unsafe fn pin(members: &Members, context: &'static Context, has_slots: bool) -> Result<Vec<Registered>> {
    let staging = members.near().iter().map(|process| (members.segment(process).staging.0.address(), STAGING_BYTES));
    let areas =
        members.near().iter().filter(|_| has_slots).map(|process| (slot_area(members, process), HOST_AREA_BYTES));
    // SAFETY: the caller's promise.
    staging.chain(areas).map(|(address, bytes)| unsafe { Registered::new(context, address, bytes) }).collect()
}

pub fn slot_area(members: &Members, process: usize) -> u64 {
    const { assert!(HOST_AREA_BYTES <= crate::SCRATCH_BUDGET) };
    members.segment(process).scratch.0.address()
}

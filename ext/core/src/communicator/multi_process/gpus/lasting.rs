//! What must outlast a communicator for as long as any of its GPU work is queued.

use crate::communicator::multi_process::links::Links;
use crate::control::Members;
use crate::control::segment::ControlSegment;
use crate::ipc::Import;
use crate::transport::pinned;
use ignis_error::Result;
use ignis_sys::gpu::{Context, OwnedStream, Registered, Retired};
use ignis_sys::os::process::lock;
use std::sync::{Arc, Mutex};

/// The mappings and registrations that queued GPU work may use at any time.
pub struct Lasting {
    imports: Mutex<Vec<Import>>,
    /// In this order: the control segments are unregistered while they are still mapped.
    segments: Retired<(Vec<Registered>, Arc<Members>)>,
    /// It has no work, so asking about it only shows whether the GPU has faulted.
    idle_stream: OwnedStream,
}

impl Lasting {
    /// Lets the GPUs address the control segments' counters, and their other memory if any link goes through the host.
    pub fn new(members: &Arc<Members>, gpu: usize, links: &Links) -> Result<Self> {
        let (context, near) = (Context::primary(gpu)?, members.near());
        let counters = near.iter().map(|process| members.segment(process).for_gpus(near.len()));
        // SAFETY: `members` keeps the control segments mapped, and is dropped last.
        let mut registered = counters
            .map(|(start, bytes)| unsafe { Registered::new(context, start, bytes) })
            .collect::<Result<Vec<_>>>()?;
        if links.shared_launch.is_none() {
            // SAFETY: as above.
            registered.extend(unsafe { pinned::pin(members, context, links.has_slots)? });
        }
        let segments = Retired::new((registered, members.clone()));
        Ok(Self { imports: Mutex::default(), segments, idle_stream: OwnedStream::new(context, false)? })
    }

    pub(super) fn own_segment(&self) -> &ControlSegment {
        self.segments.1.mine()
    }

    /// Fails if the GPU has faulted.
    pub(super) fn check_gpu(&self) -> Result<()> {
        self.idle_stream.get().is_idle().map(drop)
    }

    /// Returns the mapping's address.
    pub fn keep(&self, import: Import) -> u64 {
        let (mut kept, address) = (lock(&self.imports), import.address());
        if !kept.iter().any(|known| Arc::ptr_eq(known, &import)) {
            kept.push(import);
        }
        address
    }
}

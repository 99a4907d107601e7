//! Where kernels may wait for each other, one launch moves a call's only message out and its only message in, if they are short.

use super::MultiProcess;
use crate::communicator::request::Request;
use crate::exec::gpu::abi::{Leg, Messages};
use crate::exec::gpu::message;
use crate::ipc::Import;
use crate::memory::{Allocation, Span};
use ignis_error::Result;
use ignis_sys::Caller;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A message that a GPU copies from or to a local rank's tensor.
pub struct OnGpu {
    pub rank: usize,
    pub tensor: Span,
    pub peer: usize,
    /// Its number in its sender's ring, and the address of its copy.
    pub number: u64,
    pub copy: u64,
}

/// A message whose receiver has been told of it. It must be launched before this process waits for anything.
pub struct Unfilled {
    pub message: OnGpu,
    pub memory: Option<Arc<Allocation>>,
}

impl MultiProcess {
    pub(super) fn has_short_messages(&self, request: &Request) -> bool {
        let (sends, recvs) = request.pairs();
        let is_mapped = |rank: usize| !self.ranks.holds(rank) && self.setup.links.keeps_messages_on_gpus(rank);
        self.setup.links.has_slots
            && sends.len().max(recvs.len()) == 1
            && sends.iter().map(|pair| pair.to).chain(recvs.iter().map(|pair| pair.from)).all(is_mapped)
            && request.tensors().all(|span| span.bytes() <= message::MOST_BYTES)
    }

    pub(super) fn launch_messages(
        &mut self,
        request: &Request,
        outgoing: Option<Unfilled>,
        incoming: Option<(OnGpu, Option<Import>)>,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let (Some(gpus), Some(own)) = (&mut self.setup.gpus, &self.setup.slots) else { return Ok(()) };
        let (members, context) = (&self.group.members, gpus.own_stream().context);
        let on_gpu = |word: &AtomicU64| context.address_of(word.as_ptr() as u64);
        let mut call = Messages::default();
        if let Some(Unfilled { message: OnGpu { tensor, peer, number, copy, .. }, .. }) = outgoing {
            let filled = on_gpu(&members.mine().rings[peer].message(number).filled)?;
            call.outgoing =
                Leg { source: tensor.address(), target: copy, bytes: tensor.bytes() as u64, filled, number };
        }
        if let Some((OnGpu { tensor, peer, number, copy, .. }, _)) = incoming {
            let entry = members.segment(peer).rings[members.me].message(number);
            gpus.watchdog.is_receiving.store(true, Release);
            if entry.filled.load(Acquire) != number {
                gpus.watchdog.expect_message(peer, number);
            }
            let filled = on_gpu(&entry.filled)?;
            call.incoming =
                Leg { source: copy, target: tensor.address(), bytes: tensor.bytes() as u64, filled, number };
            call.taken = on_gpu(&entry.taken)?;
        }
        let held = Box::new((caller.keep_alive(), outgoing.map(|it| it.memory), incoming.map(|(_, import)| import)));
        // SAFETY: the tensors, the copy, the mapping and the control segments are held until the launch is over.
        unsafe { gpus.run_messages(own.message_kernel, call, &request.order, held, caller) }
    }
}

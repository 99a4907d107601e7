//! Short messages between processes whose kernels may wait for each other.

use super::Engine;
use super::abi::{Leg, Messages};
use super::kernels::Module;
use ignis_error::Result;
use ignis_sys::Caller;
use ignis_sys::gpu::{Kernel, Stream};

/// Up to this size one block is faster than the driver's copies and the stream's own flags.
pub const MOST_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct MessageKernel(Kernel);

impl Engine {
    pub fn message_kernel(&mut self, caller: &mut dyn Caller) -> Result<MessageKernel> {
        Ok(MessageKernel(self.resources.kernels(Module::Message, caller)?[0].kernel))
    }
}

impl MessageKernel {
    /// # Safety
    /// Every address must be valid until the launch has stored its receipt.
    pub unsafe fn launch(self, stream: Stream, messages: &Messages) -> Result<()> {
        let packs = |leg: Leg| (leg.bytes as usize).div_ceil(16);
        let threads = packs(messages.outgoing).max(packs(messages.incoming)).next_multiple_of(32).clamp(64, 1024);
        // SAFETY: the caller's promise, and `Messages` is the kernel's parameter.
        unsafe { self.0.launch(stream, 1, threads, messages) }
    }
}

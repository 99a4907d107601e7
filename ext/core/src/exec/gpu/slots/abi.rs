//! What the slot kernels are handed. Mirrors kernels/slot_call.cuh, where the fields are explained.

use crate::exec::gpu::abi::INLINE_WORDS;
use bytemuck::{Pod, Zeroable};
use ignis_plan::slots::STAGES;

pub const WARP: usize = 32;
pub const MAILBOX_STRIDE: usize = 64;
pub const PACKET_SET_BYTES: usize = 1 << 20;
pub const BATCH_WORDS: usize = 1 + STAGES;
pub const NUMBER_SHIFT: u32 = 43;
pub const SENDER_SHIFT: u32 = 57;
pub const IS_SLOT: u64 = 1 << 63;
/// As in kernels/slots.cu.
pub const BUFFERS: usize = 4;
pub const SERVICE_WARPS: usize = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SlotCall {
    pub state: u64,
    pub status: u64,
    pub timeout_ns: u64,
    pub receipt: u64,
    pub sequence: u64,
    pub spilled_tensors: u64,
    pub spilled_table: u64,
    pub tiles: u64,
    pub reciprocal: u64,
    pub scale: u64,
    pub op: u32,
    pub divisor: u32,
    pub scales: u32,
    pub signature: u32,
    pub ranks: u32,
    pub me: u32,
    pub table_start: u32,
    pub batches: u32,
    pub stages: u32,
    pub tile_bytes: u32,
    pub buffer_bytes: u32,
    pub padding: u32,
    pub words: [u64; INLINE_WORDS],
}

const _: () = assert!(size_of::<SlotCall>() == 1408);

//! What the slot kernels are handed. Mirrors kernels/slot_call.cuh, where the fields are explained.

use crate::exec::gpu::abi::INLINE_WORDS;
use bytemuck::{Pod, Zeroable};

pub const WARP: usize = 32;
pub const MAILBOX_STRIDE: usize = 64;
pub const MOST_LANES: usize = 16;
pub const LANE_FLAGS_START: usize = 8448;
pub const MAILBOX_HEAD_BYTES: usize = LANE_FLAGS_START + MOST_LANES * MAILBOX_STRIDE;
/// As in kernels/message.cu.
pub const SLOTS_A_LANE: usize = 4;
pub const SLOT_BYTES: usize = 56 << 10;
/// The words that kernels/eager.cu has. The driver copies no more of the parameter than a kernel declares.
pub const EAGER_WORDS: usize = 48;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SlotCall {
    pub state: u64,
    pub status: u64,
    pub timeout_ns: u64,
    pub receipt: u64,
    pub sequence: u64,
    pub reciprocal: u64,
    pub scale: u64,
    pub op: u32,
    pub divisor: u32,
    pub scales: u32,
    pub signature: u32,
    pub ranks: u32,
    pub me: u32,
    pub table_start: u32,
    pub buffer_bytes: u32,
    pub sends: u32,
    pub receives: u32,
    pub tile_shift: u32,
    pub legs: u32,
    pub spreads: u32,
    pub batches: u32,
    pub stages: u32,
    pub tile_bytes: u32,
    pub tiles: u64,
    pub spilled_tensors: u64,
    pub spilled_table: u64,
    pub words: [u64; INLINE_WORDS],
}

const _: () = assert!(size_of::<SlotCall>() == 144 + 8 * INLINE_WORDS);

//! What a kernel is handed. Mirrors kernels/abi.cuh, apart from the engine's own mirror.

use crate::memory::plain;

pub const MAX_RANKS: usize = 64;
pub const RECEIPTS: u32 = 16;
pub const BYTES: u32 = 0;
pub const FIRST_TILE: u32 = 1;
pub const DETAIL: u32 = 2;
pub const PLACES: u32 = 3;
pub const NO_PART: u32 = u32::MAX;
pub const IN_PACKETS: i32 = -2;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Call {
    pub spilled: u64,
    pub tiles: u64,
    pub meeting: u64,
    pub receipt: u64,
    pub status: u64,
    pub patience_ns: u64,
    pub reciprocal: u64,
    pub program: u64,
    pub scale: u64,
    pub op: u32,
    pub divisor: u32,
    pub rows: u32,
    pub row_words: u32,
    pub sources: u32,
    pub targets: u32,
    pub first_target: u32,
    pub tile_bytes: u32,
    pub nodes: u32,
    pub guide: u32,
    pub guide_shift: u32,
    pub scales: u32,
    pub packet_bytes: u32,
    pub stands_alone: u32,
    pub words: [u64; 160],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Spill {
    pub address: u64,
    pub count: u64,
    pub words: [u64; 496],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Meeting {
    pub epoch: u64,
    pub finished: u64,
    pub me: u64,
    pub nodes: u64,
    pub inbox: [u64; MAX_RANKS],
    pub outbox: [u64; MAX_RANKS],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Program {
    pub starts: u64,
    pub instructions: u64,
    pub operands: u64,
    pub epochs: u64,
    pub packet_stride: u64,
    pub lanes: u32,
    pub channels: u32,
    pub parts: u32,
    pub padding: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Instruction {
    pub first_operand: u32,
    pub part: u32,
    pub chunk: u32,
    pub waits: u16,
    pub sources: u16,
    pub targets: u16,
    pub signals: u16,
    pub completes: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Operand {
    pub at: u64,
    pub index: i32,
    pub per_tile: u16,
    pub peer: u16,
}

plain!(Meeting, Program, Instruction, Operand);

const _: () = assert!(size_of::<Call>() == 1408 && size_of::<Spill>() == 3984 && size_of::<Meeting>() == 1056);
const _: () = assert!(size_of::<Program>() == 56 && size_of::<Instruction>() == 24 && size_of::<Operand>() == 16);

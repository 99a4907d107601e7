//! What a kernel is handed. Mirrors kernels/abi.cuh, where the fields are explained.

use bytemuck::{Pod, Zeroable};
use ignis_plan::KERNEL_RANKS;

pub const INLINE_WORDS: usize = 160;
pub const RECEIPTS: usize = 16;
pub const SPILL_WORDS: usize = 496;
/// The words of a row before its addresses.
pub const PLACES: usize = 3;
pub const CONVERSIONS: usize = 124;
pub const CONVERTED_A_BLOCK: usize = 2048;
pub const EXTENTS: usize = 160;
pub const HASHED_A_BLOCK: usize = 256 << 10;
pub const MIXED_A_BLOCK: usize = 2048;
pub const TRANSFORMED_A_BLOCK: usize = 16 << 10;
pub const COMMANDS: usize = 64;
pub const NO_PART: u32 = u32::MAX;
pub const IN_PACKETS: i32 = -2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    pub spilled: u64,
    pub tiles: u64,
    pub barrier: u64,
    pub receipt: u64,
    pub status: u64,
    pub timeout_ns: u64,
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
    pub units: u32,
    pub guide: u32,
    pub guide_shift: u32,
    pub scales: u32,
    pub packet_bytes: u32,
    pub stands_alone: u32,
    pub words: [u64; INLINE_WORDS],
}

#[repr(C)]
pub struct Spill {
    pub address: u64,
    pub count: u64,
    pub words: [u64; SPILL_WORDS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Conversion {
    pub wide: u64,
    pub narrow: u64,
    pub count: u64,
    pub first_block: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Conversions {
    pub count: u32,
    pub narrows: u32,
    pub entries: [Conversion; CONVERSIONS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Extent {
    pub address: u64,
    pub bytes: u64,
    pub first_block: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Extents {
    pub hashes: u64,
    pub count: u64,
    pub entries: [Extent; EXTENTS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Barrier {
    pub epoch: u64,
    pub finished: u64,
    pub me: u64,
    pub units: u64,
    pub inbox: [u64; KERNEL_RANKS],
    pub outbox: [u64; KERNEL_RANKS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Mixed {
    pub sources: [u64; KERNEL_RANKS],
    pub targets: [u64; KERNEL_RANKS],
    pub wide_sources: u64,
    pub source_count: u32,
    pub target_count: u32,
    pub wide_targets: u32,
    pub count: u32,
    pub op: u32,
    pub divisor: u32,
    pub scales: u32,
    pub scale: f32,
}

pub enum TransformKind {
    Multiply,
    Divide,
    ToKeysForMin,
    ToKeysForMax,
    FromKeys,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Transform {
    pub source: u64,
    pub target: u64,
    pub bytes: u64,
    pub factor: u64,
    pub reciprocal: u64,
    pub factor_bytes: u32,
    pub divisor: u32,
    pub kind: u32,
    pub element: u32,
}

pub enum CommandKind {
    Copy,
    Fold,
    MixedFold,
    End,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Command {
    pub kind: u32,
    pub element: u32,
    pub width: u32,
    pub padding: u32,
    pub bytes: u64,
    pub reciprocal: u64,
    pub scale: u64,
    pub operands: Mixed,
}

#[repr(C)]
pub struct Served {
    pub status: u64,
    pub posted: u64,
    pub done: u64,
    pub commands: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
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

#[derive(Clone, Copy, Pod, Zeroable)]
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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Operand {
    pub at: u64,
    pub index: i32,
    pub per_tile: u16,
    pub peer: u16,
}

const _: () = assert!(size_of::<Call>() == 1408 && size_of::<Spill>() == 3984 && size_of::<Barrier>() == 1056);
const _: () = assert!(size_of::<Program>() == 56 && size_of::<Instruction>() == 24 && size_of::<Operand>() == 16);
const _: () = assert!(size_of::<Conversions>() == 3976 && size_of::<Extents>() == 3856 && size_of::<Mixed>() == 1064);
const _: () = assert!(size_of::<Command>() == 1104 && size_of::<Transform>() == 56);

//! Lays a call's sends and receives out for kernels/message.cu, which streams them through the slots of their channels.

use super::abi::{SLOT_BYTES, WARP};
use super::{SlotLaunch, SlotLaunches, Slots};
use crate::exec::gpu::Engine;
use crate::exec::gpu::abi::INLINE_WORDS;
use ignis_plan::slots::MOST_RANKS;

const LEG_WORDS: usize = 4;
const TILE_SHIFT: u32 = 43;
const SERVICE_THREADS: usize = 2 * WARP;
const DATA_THREADS: usize = 14 * WARP;
const PACK_BYTES: usize = 16;
/// The messages that one launch can take.
pub const MOST_LEGS: usize = (INLINE_WORDS - 2 * MOST_RANKS) / LEG_WORDS;

/// One message, as one of its ends sees it.
#[derive(Clone, Copy)]
pub struct Leg {
    pub peer: usize,
    pub sends: bool,
    pub address: u64,
    pub bytes: usize,
    /// Ends whose signatures differ refuse each other.
    pub signature: u32,
}

impl Slots {
    /// A short message is spread over the lanes too. Both ends come to the same answer.
    fn tile_bytes(&self, leg: &Leg) -> usize {
        let a_lane = leg.bytes.div_ceil(self.areas.lanes(leg.peer)).max(1);
        a_lane.next_multiple_of(DATA_THREADS * PACK_BYTES).min(SLOT_BYTES).min(self.most_tile_bytes)
    }
}

impl Engine {
    /// The legs of one channel must follow each other. There must be a block for each channel, and at most [`MOST_LEGS`].
    pub fn lay_out_messages(&self, slots: &Slots, legs: &[Leg]) -> SlotLaunches {
        let (areas, mut call) = (&slots.areas, self.slot_call(&slots.areas, None));
        call.legs = legs.len() as u32;
        let channels = || legs.chunk_by(|one, other| (one.peer, one.sends) == (other.peer, other.sends));
        let most_blocks = slots.blocks / channels().count();
        let mut rows = call.words[call.table_start as usize..].chunks_exact_mut(LEG_WORDS);
        let (mut first_block, mut longest_tile) = (0, 1);
        for channel in channels() {
            let Leg { peer, sends, .. } = channel[0];
            let tiles = channel.iter().map(|leg| leg.bytes.div_ceil(slots.tile_bytes(leg))).max().unwrap_or(0);
            let (lanes, ring) = (areas.lanes(peer), areas.ring(peer, sends));
            let blocks = tiles.clamp(1, most_blocks.min(lanes));
            let place = [peer | usize::from(sends) << 7, lanes, first_block, blocks];
            let place = u64::from(u32::from_le_bytes(place.map(|number| number as u8)));
            for (leg, row) in channel.iter().zip(&mut rows) {
                let tile_bytes = slots.tile_bytes(leg);
                let size = (leg.bytes | tile_bytes << TILE_SHIFT) as u64;
                row.copy_from_slice(&[leg.address, size, ring, place << 32 | u64::from(leg.signature)]);
                longest_tile = longest_tile.max(tile_bytes.min(leg.bytes));
            }
            first_block += blocks;
        }
        let threads = SERVICE_THREADS + longest_tile.div_ceil(PACK_BYTES).next_multiple_of(WARP).min(DATA_THREADS);
        let launch = SlotLaunch { kernel: slots.message_kernel, blocks: first_block, threads, call, addresses: vec![] };
        SlotLaunches { launches: vec![launch], ..SlotLaunches::default() }
    }
}

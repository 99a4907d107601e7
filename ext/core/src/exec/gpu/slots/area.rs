//! A rank's slot area, which its peers map once. It has one on its GPU, and one in pinned host memory if any link is not mapped.
//! Both have a mailbox for each rank, then the slots for the tiles of collectives, and then those for messages.
//! Zeros are a fresh area.

use super::abi::{LANE_FLAGS_START, MAILBOX_HEAD_BYTES, MAILBOX_STRIDE, MOST_LANES, SLOT_BYTES, SLOTS_A_LANE};
use crate::memory::{self, Allocation, Kind};
use crate::settings::MOST_BLOCKS;
use ignis_error::Result;
use ignis_plan::job::{Job, Memory};
use ignis_plan::slots::{MOST_RANKS, Protocol, Schedule, Slot, Terms};
use ignis_sys::Caller;
use ignis_sys::gpu::Context;
use std::sync::Arc;

const _: () = assert!((2 + MOST_BLOCKS) * MAILBOX_STRIDE <= LANE_FLAGS_START);
/// The mailboxes share this much for their packets.
const PACKETS_BYTES: usize = 2 << 20;
pub const TILES_START: usize = MOST_RANKS * MAILBOX_HEAD_BYTES + PACKETS_BYTES;
/// Enough for tiles of 8 KiB among eight ranks.
pub const TILES_BYTES: usize = 14 << 20;
const RINGS_START: usize = TILES_START + TILES_BYTES;
/// The first has room for as many lanes among eight ranks as NVLink needs, and the second for as many as PCIe does.
pub const GPU_AREA_BYTES: usize = 38 << 20;
pub const HOST_AREA_BYTES: usize = 24 << 20;
const LANE_BYTES: usize = SLOTS_A_LANE * SLOT_BYTES;
const _: () = assert!(RINGS_START + (MOST_RANKS - 1) * LANE_BYTES <= HOST_AREA_BYTES);

/// The first bytes of a fresh area on the context's GPU.
pub fn allocate(context: &'static Context, bytes: usize, caller: &mut dyn Caller) -> Result<Arc<Allocation>> {
    let memory = memory::allocate(Kind::for_flags(context), bytes, caller)?;
    caller.once(|| memory.upload(context, &vec![0; bytes.min(TILES_START)]))?;
    Ok(memory)
}

/// Every rank's areas, as one rank's GPU addresses them.
#[derive(Clone)]
pub struct Areas {
    pub me: usize,
    /// By rank and by [`Memory`]. One that this rank never touches is 0.
    pub addresses: Vec<[u64; 2]>,
    /// For each rank, a bit for every other whose GPU memory it can address.
    pub mapped: Vec<u64>,
}

impl Areas {
    pub fn ranks(&self) -> usize {
        self.addresses.len()
    }

    pub fn are_mapped(&self, one: usize, other: usize) -> bool {
        one == other || self.mapped[one] >> other & 1 == 1
    }

    pub fn are_all_mapped(&self) -> bool {
        (0..self.ranks()).all(|one| (0..self.ranks()).all(|other| self.are_mapped(one, other)))
    }

    /// This rank's share of a job. The first rank proves the whole.
    pub(super) fn schedule(&self, job: &Job, protocol: Protocol) -> Result<Schedule> {
        let are_mapped = &|one, other| self.are_mapped(one, other);
        Schedule::new(job, &Terms { protocol, are_mapped }, self.me, self.me == 0)
    }

    /// The size of each of a mailbox's two sets of packets.
    pub fn packet_set_bytes(&self) -> usize {
        PACKETS_BYTES / 2 / self.ranks().next_power_of_two()
    }

    /// The lanes of a channel of messages between this rank and that one.
    pub fn lanes(&self, peer: usize) -> usize {
        let area_bytes = if self.are_mapped(self.me, peer) { GPU_AREA_BYTES } else { HOST_AREA_BYTES };
        ((area_bytes - RINGS_START) / (self.ranks() - 1) / LANE_BYTES).min(MOST_LANES)
    }

    /// The area of `holder` that `sender` writes to.
    fn area(&self, holder: usize, sender: usize) -> u64 {
        let memory = if self.are_mapped(holder, sender) { Memory::Gpu } else { Memory::Host };
        self.addresses[holder][memory as usize]
    }

    /// Where `sender` leaves its headers, flags and packets for `holder`. A rank's mailbox for itself starts with its `SlotState`.
    pub fn mailbox(&self, holder: usize, sender: usize) -> u64 {
        self.area(holder, sender) + (sender * (MAILBOX_HEAD_BYTES + 2 * self.packet_set_bytes())) as u64
    }

    /// The slots of the channel on which this rank sends to that one, or receives from it.
    pub fn ring(&self, peer: usize, sends: bool) -> u64 {
        let (holder, sender) = if sends { (peer, self.me) } else { (self.me, peer) };
        let index = sender - usize::from(sender > holder);
        self.area(holder, sender) + (RINGS_START + index * self.lanes(peer) * LANE_BYTES) as u64
    }

    pub fn holding(&self, slot: Slot) -> u64 {
        self.addresses[slot.holder][slot.memory as usize]
    }
}

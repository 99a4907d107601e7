//! A rank's slot area, which its peers map once. It has one on its GPU, and one in pinned host memory if any link is not mapped.
//! Both have a mailbox for each rank, two sets of packets, and the slots for tiles. Zeros are a fresh area.

use super::abi::{MAILBOX_STRIDE, PACKET_SET_BYTES};
use crate::settings::MOST_BLOCKS;
use ignis_plan::job::Memory;
use ignis_plan::slots::{MOST_RANKS, Slot};

const MAILBOX_BYTES: usize = (2 + MOST_BLOCKS) * MAILBOX_STRIDE;
pub const PACKETS_START: usize = MOST_RANKS * MAILBOX_BYTES;
pub const TILES_START: usize = PACKETS_START + 2 * PACKET_SET_BYTES;
/// Enough for tiles of 8 KiB among eight ranks, and little enough to stay in L2.
pub const TILES_BYTES: usize = 14 << 20;
pub const AREA_BYTES: usize = TILES_START + TILES_BYTES;

/// Every rank's areas, as one rank's GPU addresses them.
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

    /// Where `sender` leaves its headers and flags for `holder`. A rank's mailbox for itself holds its `SlotState`.
    pub fn mailbox(&self, holder: usize, sender: usize) -> u64 {
        let memory = if self.are_mapped(holder, sender) { Memory::Gpu } else { Memory::Host };
        self.addresses[holder][memory as usize] + (sender * MAILBOX_BYTES) as u64
    }

    pub fn holding(&self, slot: Slot) -> u64 {
        self.addresses[slot.holder][slot.memory as usize]
    }
}

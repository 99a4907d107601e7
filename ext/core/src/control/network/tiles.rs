//! The data of plans. Where it is encrypted, UCX gets a sealed copy of each tile, and a tile that arrives reaches its place only
//! once it has been found sound.

use super::traffic::{Fault, Traffic};
use crate::ipc::cipher::Seal;
use crate::memory::{Allocation, Kind, Pool};
use ignis_reduce::copy_bytes;
use ignis_sys::ucx::{Memory, Ticket};
use std::sync::Arc;

/// A worker keeps this many copies for the next tiles, which then find them in its own core's cache.
const SPARE_COPIES: usize = 16;

/// One end of a send and its receive.
#[derive(Clone, Copy)]
pub struct Tile {
    pub peer: usize,
    pub sends: bool,
    /// The same at both ends, and unlike that of any other transfer between them that is under way.
    pub label: u64,
    /// The same at both ends, and unlike that of any other transfer between them, ever.
    pub occasion: [u64; 4],
    pub memory: Memory,
}

/// A tile under way, and the memory for it and its seal that UCX has been given.
pub(super) struct SealedTile {
    tile: Tile,
    copy: Arc<Allocation>,
}

impl SealedTile {
    fn memory(&self) -> Memory {
        Memory { address: self.copy.address(), bytes: self.tile.memory.bytes + Seal::BYTES, on_gpu: false }
    }

    /// # Safety
    /// UCX must not be using the copy.
    unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the copy is host memory that no one else has.
        unsafe { std::slice::from_raw_parts_mut(self.copy.address() as *mut u8, self.memory().bytes) }
    }
}

impl Traffic {
    /// # Safety
    /// The memory must be valid until the ticket is no longer pending, or the worker has halted.
    pub unsafe fn start_tile(&mut self, tile: Tile) -> Ticket {
        let Tile { peer, sends, label, occasion, memory } = tile;
        if !self.seals_data_with(peer) {
            // SAFETY: the caller's promise.
            return unsafe { self.transfer(peer, sends, label, memory) };
        }
        let Some(mut sealed) = self.make_room_for(tile) else { return Ticket::Failed };
        if sends {
            // SAFETY: the caller's promise. UCX has yet to be given the copy.
            let (content, copy) =
                unsafe { (std::slice::from_raw_parts(memory.address as *const u8, memory.bytes), sealed.bytes()) };
            self.sealing.seal_data_into(peer, &occasion, content, copy);
        }
        // SAFETY: the copy is kept until the ticket has ended, and outlasts the worker otherwise.
        let ticket = unsafe { self.transfer(peer, sends, label, sealed.memory()) };
        self.settle(ticket, sealed)
    }

    /// What has become of a tile. The old ticket is spent.
    pub fn check_tile(&mut self, ticket: Ticket) -> Ticket {
        let (Ticket::Pending(number), now) = (ticket, self.check(ticket)) else { return ticket };
        match now {
            Ticket::Done => self.sealed_tiles.remove(&number).map_or(now, |sealed| self.settle(now, sealed)),
            // After a halt, only the end of the worker frees the copy of a transfer that has failed.
            Ticket::Pending(_) | Ticket::Failed => now,
        }
    }

    fn make_room_for(&mut self, tile: Tile) -> Option<SealedTile> {
        let bytes = tile.memory.bytes + Seal::BYTES;
        let copy = match self.spare_copies.iter().rposition(|copy| copy.bytes() >= bytes) {
            _ if tile.memory.on_gpu => {
                Err("They have no RDMA in common, and GPU memory cannot be encrypted. Set IGNIS_GPU_DIRECT=off.".into())
            }
            Some(index) => Ok(self.spare_copies.remove(index)),
            None => Pool::of(Kind::Host).and_then(|pool| pool.allocate(bytes)).map_err(|error| error.to_string()),
        };
        copy.map(|copy| SealedTile { tile, copy }).map_err(|cause| self.fail(Fault::Unusable(tile.peer, cause))).ok()
    }

    fn settle(&mut self, ticket: Ticket, mut sealed: SealedTile) -> Ticket {
        let Tile { peer, sends, occasion, memory, .. } = sealed.tile;
        match ticket {
            Ticket::Pending(number) => {
                self.sealed_tiles.insert(number, sealed);
                return ticket;
            }
            Ticket::Done if !sends => {
                // SAFETY: the receive has ended.
                let opened = Seal::split_off(unsafe { sealed.bytes() })
                    .is_some_and(|(content, seal)| self.sealing.open_data(peer, &occasion, content, seal));
                if !opened {
                    self.fail(Fault::Tampered(Some(peer)));
                    return Ticket::Failed;
                }
                // SAFETY: the tile's memory is valid for as long as its ticket is pending.
                unsafe { copy_bytes(memory.address, sealed.copy.address(), memory.bytes) };
            }
            Ticket::Done | Ticket::Failed => {}
        }
        if self.spare_copies.len() == SPARE_COPIES {
            self.spare_copies.remove(0);
        }
        self.spare_copies.push(sealed.copy);
        ticket
    }
}

//! The fixed slots of a plan's proxied links. An empty slot is a credit: without one, a sender waits.

use ignis_error::Result;
use ignis_plan::{Plan, SLOTS};

/// `Fence` is what the last user of a slot leaves for the next, if its copy may still be under way.
pub struct Slots<Fence> {
    address: u64,
    tile_bytes: usize,
    links: Vec<Queue<Fence>>,
}

struct Queue<Fence> {
    sent: usize,
    received: usize,
    lengths: [usize; SLOTS],
    fences: [Option<Fence>; SLOTS],
}

impl<Fence> Slots<Fence> {
    pub fn bytes(plan: &Plan, tile_bytes: usize) -> usize {
        plan.links.len() * SLOTS * tile_bytes
    }

    /// `address` is the start of [`Self::bytes`] of memory that both ends of every link can reach.
    pub fn new(plan: &Plan, address: u64, tile_bytes: usize) -> Self {
        let queue = |_| Queue { sent: 0, received: 0, lengths: [0; SLOTS], fences: [const { None }; SLOTS] };
        Self { address, tile_bytes, links: (0..plan.links.len()).map(queue).collect() }
    }

    /// Has `fill` write the next slot, unless all are full. An empty message takes a slot, but writes nothing.
    pub fn try_send(
        &mut self,
        link: usize,
        bytes: usize,
        fill: impl FnOnce(u64, Option<Fence>) -> Result<Option<Fence>>,
    ) -> Result<bool> {
        let queue = &mut self.links[link];
        if queue.sent - queue.received == SLOTS {
            return Ok(false);
        }
        let slot = queue.sent % SLOTS;
        let address = self.address + ((link * SLOTS + slot) * self.tile_bytes) as u64;
        if bytes > 0 {
            queue.fences[slot] = fill(address, queue.fences[slot].take())?;
        }
        queue.lengths[slot] = bytes;
        queue.sent += 1;
        Ok(true)
    }

    /// Has `drain` read the oldest full slot, if there is one.
    pub fn try_recv(
        &mut self,
        link: usize,
        drain: impl FnOnce(u64, usize, Option<Fence>) -> Result<Option<Fence>>,
    ) -> Result<bool> {
        let queue = &mut self.links[link];
        if queue.sent == queue.received {
            return Ok(false);
        }
        let slot = queue.received % SLOTS;
        let address = self.address + ((link * SLOTS + slot) * self.tile_bytes) as u64;
        if queue.lengths[slot] > 0 {
            queue.fences[slot] = drain(address, queue.lengths[slot], queue.fences[slot].take())?;
        }
        queue.received += 1;
        Ok(true)
    }
}

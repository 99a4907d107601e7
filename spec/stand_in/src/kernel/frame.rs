//! What all blocks of a launch share: its table, and its flags. Follows abi.cuh and meet.cuh.

use super::abi::{Call, FIRST_TILE, Meeting, RECEIPTS};
use crate::memory::View;
use crate::report::{Result, violation};
use std::cell::Cell;
use std::mem::offset_of;

pub struct Frame<'a> {
    pub view: View<'a>,
    pub call: &'a Call,
    pub element: &'a str,
    pub blocks: u32,
    /// The node that a block last waited for in vain.
    pub late: Cell<u64>,
    /// The GPUs whose memory the moves have touched, a bit each.
    pub touched: Cell<u8>,
}

impl Frame<'_> {
    pub fn word(&self, index: u32) -> Result<u64> {
        match self.call.words.get(index as usize) {
            _ if self.call.spilled != 0 => self.view.load(self.call.spilled, index.into()),
            Some(&word) => Ok(word),
            None => violation!(IllegalAddress, "word {index} is past the end of the table"),
        }
    }

    /// The first word of the `group` rows that hold a tile, and the tile's number within them.
    pub fn find_rows(&self, group: u32, tile: u64) -> Result<(u32, u64)> {
        if self.call.rows == group {
            return Ok((0, tile));
        }
        let bounds = self.word(self.call.guide + (tile >> self.call.guide_shift) as u32)?;
        let (stride, mut low) = (group * self.call.row_words, bounds as u32);
        while low < (bounds >> 32) as u32 && self.word((low + 1) * stride + FIRST_TILE)? <= tile {
            low += 1;
        }
        Ok((low * stride, tile - self.word(low * stride + FIRST_TILE)?))
    }

    pub fn touch(&self, address: u64) {
        let device = self.view.memory.live(address).and_then(|region| region.device());
        self.touched.set(self.touched.get() | device.map_or(0, |device| 1 << device));
    }

    /// A word that a block spins on for `peer`. A GPU polls only its own memory.
    pub fn poll(&self, address: u64, peer: u64) -> Result<u64> {
        let (word, context) = (self.view.load(address, 0)?, self.view.context);
        if self.view.memory.live(address).and_then(|region| region.device()) != Some(context.device) {
            violation!(IllegalAddress, "{context} polls {address:#x}, which is not in its own memory");
        }
        self.late.set(peer);
        Ok(word)
    }

    fn meeting(&self) -> Result<(Meeting, impl Iterator<Item = u64>)> {
        let meeting: Meeting = self.view.load(self.call.meeting, 0)?;
        Ok((meeting, (0..meeting.nodes).filter(move |&peer| peer != meeting.me)))
    }

    /// `barrier` is 1 at the entry and 2 at the exit.
    pub fn announce(&self, barrier: u64) -> Result {
        let (meeting, mut peers) = self.meeting()?;
        peers.try_for_each(|peer| self.view.store(meeting.outbox[peer as usize], 2 * meeting.epoch + barrier))
    }

    pub fn have_met(&self, barrier: u64) -> Result<bool> {
        let (meeting, peers) = self.meeting()?;
        for peer in peers {
            let flag = self.call.meeting + offset_of!(Meeting, inbox) as u64 + 8 * peer;
            if self.poll(flag, peer)? < 2 * meeting.epoch + barrier {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn advance_epoch(&self) -> Result {
        self.view.store(self.call.meeting, self.meeting()?.0.epoch + 1)
    }

    pub fn hand_in(&self) -> Result {
        if self.call.receipt == 0 {
            return Ok(());
        }
        if self.blocks > RECEIPTS {
            self.view.check(self.call.meeting, size_of::<Meeting>())?;
        }
        let receipts = if self.call.nodes == 1 && self.blocks <= RECEIPTS { self.blocks } else { 1 };
        (0..receipts.into()).try_for_each(|index: u64| self.view.store(self.call.receipt + 8 * index, 1))
    }
}

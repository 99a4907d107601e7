//! All that a group sends through one UCX worker: records, messages, heartbeats and the data of plans.

use super::messages::PeerMessages;
use super::sealing::Sealing;
use super::tiles::SealedTile;
use crate::control::relay::Summary;
use crate::ipc::cipher::Seal;
use crate::memory::Allocation;
use crate::settings::Encrypt;
use ignis_plan::MAX_RANKS;
use ignis_sys::ucx::{Memory, Ticket, Worker};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

/// An active message starts with its sender's number, which is all of it that stays in the clear.
const SENDER_BYTES: usize = size_of::<u16>();

/// The head of an active message. Active messages may overtake each other, so each is
/// numbered.
#[derive(Serialize, Deserialize)]
pub(super) enum ActiveMessage<'a> {
    /// The entries follow.
    Records {
        round: u64,
        summary: Summary,
    },
    /// A short message's content follows, and a long one's goes by tag.
    Message {
        number: u64,
        envelope: &'a [u8],
        bytes: usize,
        /// For each piece of a long one, if it is encrypted.
        seals: Vec<Seal>,
    },
    /// How many messages and bytes have been taken in all.
    Taken(u64, u64),
    Heartbeat,
}

/// Agreement records that have come.
struct Records {
    round: u64,
    from: usize,
    summary: Summary,
    /// The active message, and where the entries are in it.
    encoded: Vec<u8>,
    start: usize,
}

/// What keeps a worker from going on.
#[derive(Clone)]
pub(super) enum Fault {
    /// UCX knows no way to that peer, or lacks the resources for it, with the cause.
    Unusable(usize, String),
    /// Something has come that no peer has sent so. It names the one that it claims to be from.
    Tampered(Option<usize>),
}

pub struct Traffic {
    /// First, so that it ends before the memory that it has been given.
    worker: Option<Worker>,
    is_halted: bool,
    pub(super) me: usize,
    /// The address of every process's worker.
    addresses: Vec<Vec<u8>>,
    records: Vec<Records>,
    pub(super) by_peer: BTreeMap<usize, PeerMessages>,
    heartbeats: BTreeMap<usize, u64>,
    pub(super) sealing: Sealing,
    /// By peer: see [`Self::seals_data_with`].
    seals_data: FxHashMap<usize, bool>,
    /// By the numbers of their tickets.
    pub(super) sealed_tiles: FxHashMap<u64, SealedTile>,
    pub(super) spare_copies: Vec<Arc<Allocation>>,
    pub(super) fault: Option<Fault>,
    /// How often progress has found bulk data to move.
    pub(super) bulk_moves: u64,
}

/// A tag is a sender's number, and a label that tells its transfers apart. Its top bit is for the worker's own use.
pub const LABEL_BITS: u32 = 63 - MAX_RANKS.ilog2();

fn tag(from: usize, label: u64) -> u64 {
    (from as u64) << LABEL_BITS | label
}

impl Traffic {
    pub(super) fn new(mut worker: Worker, me: usize, addresses: Vec<Vec<u8>>, sealing: Sealing) -> Self {
        worker.set_number(me);
        let (is_halted, records, by_peer, heartbeats, seals_data, sealed_tiles, fault, bulk_moves) = Default::default();
        let worker = Some(worker);
        Self {
            worker,
            is_halted,
            me,
            addresses,
            records,
            by_peer,
            heartbeats,
            sealing,
            seals_data,
            sealed_tiles,
            spare_copies: vec![],
            fault,
            bulk_moves,
        }
    }

    /// The progress thread then fails the group.
    pub(super) fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    /// The worker, with an endpoint for `peer`. A receiver has one too, since closing it is what stops a transfer.
    fn towards(&mut self, peer: usize) -> Option<&mut Worker> {
        let worker = self.worker.as_mut().filter(|_| !self.is_halted && self.fault.is_none())?;
        // SAFETY: the address is from a member of the group.
        let outcome = unsafe { worker.connect(peer, &self.addresses[peer]) };
        outcome.map_err(|error| self.fault = Some(Fault::Unusable(peer, error.to_string()))).ok().map(|()| worker)
    }

    /// Whether the bulk data to and from that peer is encrypted. Even in a job on RDMA, some pairs may have only TCP.
    pub(super) fn seals_data_with(&mut self, peer: usize) -> bool {
        if self.sealing.encrypt != Encrypt::Auto {
            return self.sealing.encrypt == Encrypt::All;
        }
        if !self.seals_data.contains_key(&peer) {
            let has_rdma = self.towards(peer).is_some_and(|worker| worker.has_rdma_to(peer));
            self.seals_data.insert(peer, !has_rdma);
        }
        self.seals_data[&peer]
    }

    pub(super) fn post(&mut self, peer: usize, active_message: &ActiveMessage, rest: &[u8]) {
        let Some(mut encoded) = self.towards(peer).map(Worker::blank) else { return };
        encoded.extend_from_slice(&(self.me as u16).to_le_bytes());
        encoded = postcard::to_extend(active_message, encoded).unwrap_or_default();
        encoded.extend_from_slice(rest);
        self.sealing.seal_active_message(peer, &mut encoded, SENDER_BYTES);
        if let Some(worker) = &mut self.worker {
            worker.post(peer, encoded);
        }
    }

    /// Sends or receives the memory as it is.
    ///
    /// # Safety
    /// As for [`Worker::send`] and [`Worker::receive`].
    pub(super) unsafe fn transfer(&mut self, peer: usize, sends: bool, label: u64, memory: Memory) -> Ticket {
        let me = self.me;
        let Some(worker) = self.towards(peer) else { return Ticket::Failed };
        if sends {
            // SAFETY: the caller's promise.
            return unsafe { worker.send(peer, tag(me, label), memory) };
        }
        if let Err(error) = worker.check_room_to_receive(memory) {
            self.fail(Fault::Unusable(peer, error.to_string()));
            return Ticket::Failed;
        }
        // SAFETY: the caller's promise.
        unsafe { worker.receive(tag(peer, label), memory) }
    }

    pub(super) fn check(&mut self, ticket: Ticket) -> Ticket {
        self.worker.as_mut().map_or(Ticket::Failed, |worker| worker.check(ticket))
    }

    pub(super) fn flush(&mut self) -> Vec<(usize, Ticket)> {
        self.worker.as_mut().map(Worker::flush).unwrap_or_default()
    }

    pub(super) fn progress(&mut self) -> bool {
        let mut moved = self.worker.as_mut().is_some_and(Worker::progress);
        let mut is_bulk = moved;
        while let Some(caller) = self.worker.as_mut().and_then(Worker::take_caller) {
            if caller < self.addresses.len() {
                self.towards(caller);
            }
        }
        while let Some(active_message) = self.worker.as_mut().and_then(Worker::take_active_message) {
            self.sort(active_message);
            (moved, is_bulk) = (true, false);
        }
        self.bulk_moves += u64::from(is_bulk);
        if !self.by_peer.is_empty() {
            moved |= self.move_messages();
        }
        moved
    }

    fn sort(&mut self, mut encoded: Vec<u8>) {
        let sender = encoded.first_chunk().map(|bytes| usize::from(u16::from_le_bytes(*bytes)));
        let Some(from) = sender.filter(|&from| from < self.addresses.len()) else {
            return self.fail(Fault::Tampered(None));
        };
        let is_sound = self.sealing.open_active_message(from, &mut encoded, SENDER_BYTES);
        let read = is_sound.then(|| postcard::take_from_bytes(&encoded[SENDER_BYTES..]).ok());
        let Some((active_message, rest)) = read.flatten() else { return self.fail(Fault::Tampered(sender)) };
        match active_message {
            ActiveMessage::Records { round, summary } => {
                return self.records.push(Records { round, from, summary, start: encoded.len() - rest.len(), encoded });
            }
            ActiveMessage::Message { number, envelope, bytes, seals } => {
                self.accept_message(from, number, envelope, (bytes, seals), rest)
            }
            ActiveMessage::Taken(messages, bytes) => self.by_peer.entry(from).or_default().note_taken(messages, bytes),
            ActiveMessage::Heartbeat => *self.heartbeats.entry(from).or_default() += 1,
        }
        self.recycle(encoded);
    }

    fn recycle(&mut self, encoded: Vec<u8>) {
        if let Some(worker) = &mut self.worker {
            worker.recycle(encoded);
        }
    }

    pub(super) fn arm(&mut self) -> Option<bool> {
        self.worker.as_mut()?.arm()
    }

    pub(in crate::control) fn send_records(&mut self, peer: usize, round: u64, summary: Summary, entries: &[u8]) {
        self.post(peer, &ActiveMessage::Records { round, summary }, entries);
    }

    /// Adds a peer's entries to `all`, if its records have come. Those of earlier rounds, which a refusal has cut short, are
    /// dropped.
    pub(in crate::control) fn take_records(&mut self, peer: usize, round: u64, all: &mut Vec<u8>) -> Option<Summary> {
        self.records.retain(|theirs| theirs.round >= round);
        let index = self.records.iter().position(|theirs| (theirs.round, theirs.from) == (round, peer))?;
        let Records { summary, encoded, start, .. } = self.records.swap_remove(index);
        all.extend_from_slice(&encoded[start..]);
        self.recycle(encoded);
        Some(summary)
    }

    /// Returns false if there is no worker to send it.
    pub(super) fn heartbeat(&mut self, peer: usize) -> bool {
        self.post(peer, &ActiveMessage::Heartbeat, &[]);
        !self.is_halted
    }

    pub(super) fn heartbeats_from(&self, peer: usize) -> u64 {
        self.heartbeats.get(&peer).copied().unwrap_or(0)
    }

    /// The peers whose endpoints have broken since the last time, and how.
    pub(super) fn take_failures(&mut self) -> Vec<(usize, String)> {
        self.worker.as_mut().map(Worker::take_failures).unwrap_or_default()
    }

    pub fn transports(&self) -> Vec<String> {
        self.worker.as_ref().map(Worker::transports).unwrap_or_default()
    }

    pub(super) fn is_halted(&self) -> bool {
        self.is_halted
    }

    pub(super) fn halt(&mut self) {
        self.is_halted = true;
        self.worker.iter_mut().for_each(Worker::halt);
    }

    /// The worker is the caller's to drop, which may take long.
    pub(super) fn close(&mut self) -> Option<Worker> {
        self.halt();
        self.spare_copies.clear();
        self.worker.take()
    }
}

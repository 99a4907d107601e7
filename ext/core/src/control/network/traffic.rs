//! All that a group sends through one UCX worker: records, messages, heartbeats and the data of plans.

use super::messages::PeerMessages;
use ignis_sys::ucx::{Memory, Ticket, Worker};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The head of an active message, after its sender's number. Active messages may overtake each other, so each is
/// numbered.
#[derive(Serialize, Deserialize)]
pub(super) enum ActiveMessage<'a> {
    /// The records follow.
    Records {
        round: u64,
    },
    /// A short message's content follows, and a long one's goes by tag.
    Message {
        number: u64,
        envelope: &'a [u8],
        bytes: usize,
    },
    /// How many messages and bytes have been taken in all.
    Taken(u64, u64),
    Heartbeat,
}

pub struct Traffic {
    worker: Option<Worker>,
    is_halted: bool,
    pub(super) me: usize,
    /// The address of every process's worker.
    addresses: Vec<Vec<u8>>,
    /// The records that have come: their round, their sender, where they start in the active message, and that message.
    records: Vec<(u64, usize, usize, Vec<u8>)>,
    pub(super) by_peer: BTreeMap<usize, PeerMessages>,
    heartbeats: BTreeMap<usize, u64>,
    /// A peer that UCX knows no way to, or lacks the resources for, and the cause.
    pub(super) unusable: Option<(usize, String)>,
    /// How often progress has found bulk data to move.
    pub(super) bulk_moves: u64,
}

/// A sender's number, with 57 bits that tell its messages apart.
fn tag(from: usize, label: u64) -> u64 {
    label << 7 | from as u64
}

impl Traffic {
    pub(super) fn new(mut worker: Worker, me: usize, addresses: Vec<Vec<u8>>) -> Self {
        worker.set_number(me);
        let (is_halted, records, by_peer, heartbeats, unusable, bulk_moves) = Default::default();
        Self { worker: Some(worker), is_halted, me, addresses, records, by_peer, heartbeats, unusable, bulk_moves }
    }

    /// The worker, with an endpoint for `peer`. A receiver has one too, since closing it is what stops a transfer.
    fn towards(&mut self, peer: usize) -> Option<&mut Worker> {
        let worker = self.worker.as_mut().filter(|_| !self.is_halted && self.unusable.is_none())?;
        // SAFETY: the address is from a member of the group.
        let outcome = unsafe { worker.connect(peer, &self.addresses[peer]) };
        outcome.map_err(|error| self.unusable = Some((peer, error.to_string()))).ok().map(|()| worker)
    }

    pub(super) fn post(&mut self, peer: usize, active_message: &ActiveMessage, rest: &[u8]) {
        let head = (self.me, active_message);
        let Some(worker) = self.towards(peer) else { return };
        let mut encoded = postcard::to_extend(&head, worker.blank()).unwrap_or_default();
        encoded.extend_from_slice(rest);
        worker.post(peer, encoded);
    }

    /// # Safety
    /// As for [`Worker::send`].
    pub unsafe fn send(&mut self, peer: usize, label: u64, memory: Memory) -> Ticket {
        let tag = tag(self.me, label);
        // SAFETY: the caller's promise.
        self.towards(peer).map_or(Ticket::Failed, |worker| unsafe { worker.send(peer, tag, memory) })
    }

    /// # Safety
    /// As for [`Worker::receive`].
    pub unsafe fn receive(&mut self, peer: usize, label: u64, memory: Memory) -> Ticket {
        let Some(worker) = self.towards(peer) else { return Ticket::Failed };
        if let Err(error) = worker.check_room_to_receive(memory) {
            self.unusable = Some((peer, error.to_string()));
            return Ticket::Failed;
        }
        // SAFETY: the caller's promise.
        unsafe { worker.receive(tag(peer, label), memory) }
    }

    pub fn check(&mut self, ticket: Ticket) -> Ticket {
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

    fn sort(&mut self, encoded: Vec<u8>) {
        let read = postcard::take_from_bytes::<(usize, ActiveMessage)>(&encoded).ok();
        let Some(((from, active_message), rest)) = read.filter(|((from, _), _)| *from < self.addresses.len()) else {
            return;
        };
        match active_message {
            ActiveMessage::Records { round } => {
                return self.records.push((round, from, encoded.len() - rest.len(), encoded));
            }
            ActiveMessage::Message { number, envelope, bytes } => {
                self.accept_message(from, number, envelope, bytes, rest)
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

    pub fn send_records(&mut self, peer: usize, round: u64, records: &[u8]) {
        self.post(peer, &ActiveMessage::Records { round }, records);
    }

    /// Adds a peer's records to `all`, if they have come. Those of earlier rounds, which a refusal has cut short, are
    /// dropped.
    pub fn take_records(&mut self, peer: usize, round: u64, all: &mut Vec<u8>) -> bool {
        self.records.retain(|(theirs, ..)| *theirs >= round);
        let Some(index) = self.records.iter().position(|(theirs, from, ..)| (*theirs, *from) == (round, peer)) else {
            return false;
        };
        let (.., start, encoded) = self.records.swap_remove(index);
        all.extend_from_slice(&encoded[start..]);
        self.recycle(encoded);
        true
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

    pub fn transports(&mut self) -> Vec<String> {
        self.worker.as_mut().map(Worker::transports).unwrap_or_default()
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
        self.worker.take()
    }
}

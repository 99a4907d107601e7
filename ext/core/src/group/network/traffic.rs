//! All that a group sends through one UCX worker: votes, letters, echoes and the data of plans.

use super::letters::Correspondence;
use crate::transport::ucx::{Memory, Ticket, Worker};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The head of an active message, after its sender's number. Those may overtake each other, so each is numbered.
#[derive(Serialize, Deserialize)]
pub(super) enum Note<'a> {
    /// The votes follow.
    Votes {
        round: u64,
    },
    /// A short letter's content follows, and a long one's goes by tag.
    Letter {
        number: u64,
        envelope: &'a [u8],
        bytes: usize,
    },
    /// How many letters and bytes have been taken in all.
    Taken(u64, u64),
    Echo,
}

pub struct Traffic {
    worker: Option<Worker>,
    is_halted: bool,
    pub(super) me: usize,
    /// Those of every process's worker.
    addresses: Vec<Vec<u8>>,
    /// Notes, each with its round, its sender, and where in it the votes start.
    votes: Vec<(u64, usize, usize, Vec<u8>)>,
    pub(super) mail: BTreeMap<usize, Correspondence>,
    echoes: BTreeMap<usize, u64>,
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
        let (is_halted, votes, mail, echoes, unusable, bulk_moves) = Default::default();
        Self { worker: Some(worker), is_halted, me, addresses, votes, mail, echoes, unusable, bulk_moves }
    }

    /// The worker, with an endpoint for `peer`. A receiver has one too, since closing it is what stops a transfer.
    fn towards(&mut self, peer: usize) -> Option<&mut Worker> {
        let worker = self.worker.as_mut().filter(|_| !self.is_halted && self.unusable.is_none())?;
        // SAFETY: the address is from a member of the group.
        let outcome = unsafe { worker.connect(peer, &self.addresses[peer]) };
        outcome.map_err(|error| self.unusable = Some((peer, error.to_string()))).ok().map(|()| worker)
    }

    pub(super) fn post(&mut self, peer: usize, note: &Note, rest: &[u8]) {
        let head = (self.me, note);
        let Some(worker) = self.towards(peer) else { return };
        let mut message = postcard::to_extend(&head, worker.blank()).unwrap_or_default();
        message.extend_from_slice(rest);
        worker.post(peer, message);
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
        while let Some(note) = self.worker.as_mut().and_then(Worker::take_note) {
            self.sort(note);
            (moved, is_bulk) = (true, false);
        }
        self.bulk_moves += u64::from(is_bulk);
        if !self.mail.is_empty() {
            moved |= self.move_letters();
        }
        moved
    }

    fn sort(&mut self, message: Vec<u8>) {
        let read = postcard::take_from_bytes::<(usize, Note)>(&message).ok();
        let Some(((from, note), rest)) = read.filter(|((from, _), _)| *from < self.addresses.len()) else { return };
        match note {
            Note::Votes { round } => return self.votes.push((round, from, message.len() - rest.len(), message)),
            Note::Letter { number, envelope, bytes } => self.accept_letter(from, number, envelope, bytes, rest),
            Note::Taken(letters, bytes) => self.mail.entry(from).or_default().note_taken(letters, bytes),
            Note::Echo => *self.echoes.entry(from).or_default() += 1,
        }
        self.recycle(message);
    }

    fn recycle(&mut self, message: Vec<u8>) {
        if let Some(worker) = &mut self.worker {
            worker.recycle(message);
        }
    }

    pub(super) fn arm(&mut self) -> Option<bool> {
        self.worker.as_mut()?.arm()
    }

    pub fn send_votes(&mut self, peer: usize, round: u64, votes: &[u8]) {
        self.post(peer, &Note::Votes { round }, votes);
    }

    /// Adds a peer's votes to `all`, if they have come. Those of earlier rounds, which a refusal has cut short, are
    /// dropped.
    pub fn take_votes(&mut self, peer: usize, round: u64, all: &mut Vec<u8>) -> bool {
        self.votes.retain(|(theirs, ..)| *theirs >= round);
        let Some(index) = self.votes.iter().position(|(theirs, from, ..)| (*theirs, *from) == (round, peer)) else {
            return false;
        };
        let (.., start, message) = self.votes.swap_remove(index);
        all.extend_from_slice(&message[start..]);
        self.recycle(message);
        true
    }

    /// Returns false if there is no worker to send it.
    pub(super) fn echo(&mut self, peer: usize) -> bool {
        self.post(peer, &Note::Echo, &[]);
        !self.is_halted
    }

    pub(super) fn echoes_from(&self, peer: usize) -> u64 {
        self.echoes.get(&peer).copied().unwrap_or(0)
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

//! Messages between nodes. The receiver fetches each into memory of its own as soon as it hears of it, whatever its
//! program is doing, so that a message outlives its sender. Its sender holds back while too many lie there.

use super::traffic::{ActiveMessage, Fault, LABEL_BITS, Traffic};
use crate::ipc::cipher::{MOST_SEALED_BYTES, Seal};
use crate::memory::{Allocation, Kind, Pool};
use crate::set::Set;
use ignis_error::Result;
use ignis_reduce::copy_bytes;
use ignis_sys::ucx::{Memory, Ticket};
use std::collections::BTreeMap;
use std::sync::Arc;

/// Up to this much goes in one piece with its envelope.
const SHORT_BYTES: usize = 8 << 10;
/// The receiver says what it has taken once that is this many messages, or bytes.
const RECEIPT_AFTER: (u64, u64) = (64, 16 << 20);
/// Sets their labels apart from those of plans.
const MESSAGE_LABELS: u64 = 1 << (LABEL_BITS - 1);

pub struct Message {
    pub envelope: Vec<u8>,
    pub content: Result<Arc<Allocation>>,
    bytes: usize,
    ticket: Ticket,
    seals: Vec<Seal>,
}

/// The messages to and from one other process. Each pair of numbers counts messages and bytes.
#[derive(Default)]
pub(super) struct PeerMessages {
    sent: (u64, u64),
    sent_and_taken: (u64, u64),
    leaving: Vec<(Ticket, Arc<Allocation>)>,
    arriving: BTreeMap<u64, Message>,
    collected: u64,
    taken: (u64, u64),
    taken_and_told: (u64, u64),
}

impl PeerMessages {
    pub fn note_taken(&mut self, messages: u64, bytes: u64) {
        self.sent_and_taken = self.sent_and_taken.max((messages, bytes));
    }
}

fn memory_of(allocation: &Allocation) -> Memory {
    Memory { address: allocation.address(), bytes: allocation.bytes(), on_gpu: false }
}

/// The pieces that are sealed one by one, each with its occasion. No plan's tile has one of that length.
///
/// # Safety
/// The allocation must be host memory that nothing else uses, and outlive the pieces.
unsafe fn pieces_of<'a>(content: &Allocation, number: u64) -> impl Iterator<Item = ([u64; 2], &'a mut [u8])> + use<'a> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts_mut(content.address() as *mut u8, content.bytes()) };
    (0..).map(move |index| [number, index]).zip(bytes.chunks_mut(MOST_SEALED_BYTES))
}

impl Traffic {
    /// `content` is host memory that no one else uses any more. Returns whether it has yet to be fetched.
    pub fn send_message(&mut self, to: usize, envelope: &[u8], content: Option<Arc<Allocation>>) -> bool {
        let (bytes, with) =
            (content.as_ref().map_or(0, |content| content.bytes()), self.by_peer.entry(to).or_default());
        with.sent = (with.sent.0 + 1, with.sent.1 + bytes as u64);
        let (number, mut seals) = (with.sent.0, vec![]);
        let Some(long) = content.clone().filter(|_| bytes > SHORT_BYTES) else {
            // SAFETY: the allocation is held, and is host memory.
            let short =
                content.as_ref().map(|it| unsafe { std::slice::from_raw_parts(it.address() as *const u8, bytes) });
            self.post(to, &ActiveMessage::Message { number, envelope, bytes, seals }, short.unwrap_or_default());
            return false;
        };
        if self.seals_data_with(to) {
            // SAFETY: as this function requires.
            let pieces = unsafe { pieces_of(&long, number) };
            seals.extend(pieces.map(|(occasion, piece)| self.sealing.seal_data(to, &occasion, piece)));
        }
        self.post(to, &ActiveMessage::Message { number, envelope, bytes, seals }, &[]);
        // SAFETY: the allocation is kept until the ticket has ended, and outlasts the worker otherwise.
        let ticket = unsafe { self.transfer(to, true, MESSAGE_LABELS | number, memory_of(&long)) };
        self.by_peer.entry(to).or_default().leaving.push((ticket, long));
        true
    }

    pub(super) fn accept_message(
        &mut self,
        from: usize,
        number: u64,
        envelope: &[u8],
        (bytes, seals): (usize, Vec<Seal>),
        short: &[u8],
    ) {
        let label = MESSAGE_LABELS | number;
        let content = Pool::of(Kind::Host).and_then(|pool| pool.allocate(bytes));
        // SAFETY: as in `send_message`. Without memory, the content is received into none, which fails at both ends.
        let ticket = unsafe {
            match &content {
                Ok(content) if bytes > SHORT_BYTES => self.transfer(from, false, label, memory_of(content)),
                Ok(content) => {
                    copy_bytes(content.address(), short.as_ptr() as u64, short.len().min(bytes));
                    Ticket::Done
                }
                Err(_) => {
                    self.transfer(from, false, label, Memory { address: 0, bytes: 0, on_gpu: false });
                    Ticket::Done
                }
            }
        };
        let message = Message { envelope: envelope.into(), content, bytes, ticket, seals };
        self.by_peer.entry(from).or_default().arriving.entry(number).or_insert(message);
    }

    /// Returns whether a message has left or arrived.
    pub(super) fn move_messages(&mut self) -> bool {
        let (mut by_peer, mut moved) = (std::mem::take(&mut self.by_peer), false);
        let mut is_pending = |ticket: &mut Ticket| {
            if let Ticket::Pending(_) = ticket {
                *ticket = self.check(*ticket);
                moved |= !matches!(ticket, Ticket::Pending(_));
            }
            matches!(ticket, Ticket::Pending(_))
        };
        for with in by_peer.values_mut() {
            with.leaving.retain_mut(|(ticket, _)| is_pending(ticket));
            with.arriving.values_mut().any(|message| is_pending(&mut message.ticket));
        }
        self.by_peer = by_peer;
        moved
    }

    /// The next message from that process, if all of it is here.
    pub fn collect_message(&mut self, from: usize) -> Option<Message> {
        let with = self.by_peer.get_mut(&from)?;
        let next = with.arriving.first_entry().filter(|entry| *entry.key() == with.collected + 1)?;
        let message = matches!(next.get().ticket, Ticket::Done).then(|| next.remove())?;
        if let Ok(content) = &message.content {
            // SAFETY: the receive has ended, and no one else has the message yet.
            let mut pieces = unsafe { pieces_of(content, with.collected + 1) }.zip(&message.seals);
            if !pieces.all(|((occasion, piece), &seal)| self.sealing.open_data(from, &occasion, piece, seal)) {
                self.fail(Fault::Tampered(Some(from)));
                return None;
            }
        }
        with.collected += 1;
        Some(message)
    }

    /// Frees the message, and returns its credit to the sender.
    pub fn take_message(&mut self, from: usize, message: Message) {
        let with = self.by_peer.entry(from).or_default();
        with.taken = (with.taken.0 + 1, with.taken.1 + message.bytes as u64);
        let (taken, told) = (with.taken, with.taken_and_told);
        if taken.0 - told.0 >= RECEIPT_AFTER.0 || taken.1 - told.1 >= RECEIPT_AFTER.1 {
            with.taken_and_told = taken;
            self.post(from, &ActiveMessage::Taken(taken.0, taken.1), &[]);
        }
    }

    /// The messages, and their bytes, that the process is not known to have taken.
    pub fn messages_pending(&self, to: usize) -> (usize, usize) {
        let pending = |with: &PeerMessages| {
            let (sent, taken) = (with.sent, with.sent_and_taken);
            (sent.0.saturating_sub(taken.0) as usize, sent.1.saturating_sub(taken.1) as usize)
        };
        self.by_peer.get(&to).map_or((0, 0), pending)
    }

    pub(super) fn messages_sent(&self, to: usize) -> u64 {
        self.by_peer.get(&to).map_or(0, |with| with.sent.0)
    }

    pub fn messages_collected(&self, from: usize) -> u64 {
        self.by_peer.get(&from).map_or(0, |with| with.collected)
    }

    /// The processes that are still there, and have yet to fetch a message.
    pub fn receivers(&self, gone: Set) -> Set {
        let fetching = self.by_peer.iter().filter(|(_, with)| !with.leaving.is_empty());
        Set::from_iter(fetching.map(|(&to, _)| to)) & !gone
    }
}

//! The ciphers of what one UCX worker sends and receives.

use crate::ipc::cipher::{Cipher, Seal, Secret};
use crate::settings::Encrypt;
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::collections::BTreeMap;
use std::sync::Arc;

/// What a cipher between two processes of a group is for.
#[derive(Clone, Copy, Serialize)]
pub(super) enum Purpose {
    /// With the number of the worker.
    ActiveMessages(usize),
    Data(usize),
    /// With the process that has dialled, and how many connections it had made before.
    Connection(usize, u64),
}

/// The secret of each process of a group. Each draws a new one for every group, and it travels only encrypted.
#[derive(Clone)]
pub(super) struct Secrets(pub Arc<[Secret]>);

impl Secrets {
    /// The ciphers to that peer, and from it.
    pub fn ciphers(&self, me: usize, peer: usize, purpose: Purpose) -> [Cipher; 2] {
        [(me, peer), (peer, me)].map(|(from, to)| Cipher::new(&[&self.0[from], &self.0[to]], &purpose))
    }
}

/// The positions of the active messages that have come from one peer. They may overtake each other.
#[derive(Default)]
struct Seen {
    /// All before this one have come.
    next: u64,
    /// The later ones, each with the position after it.
    ahead: BTreeMap<u64, u64>,
}

impl Seen {
    /// Returns false for a replay.
    fn note(&mut self, position: u64, following: u64) -> bool {
        if position == self.next {
            self.next = following;
        } else if position < self.next || self.ahead.insert(position, following).is_some() {
            return false;
        }
        while let Some(following) = self.ahead.remove(&self.next) {
            self.next = following;
        }
        true
    }
}

/// Each pair is the cipher to the peer, and that from it.
struct PeerCiphers {
    active_messages: [Cipher; 2],
    data: [Cipher; 2],
    seen: Seen,
}

pub(super) struct Sealing {
    pub encrypt: Encrypt,
    secrets: Secrets,
    me: usize,
    worker: usize,
    by_peer: FxHashMap<usize, PeerCiphers>,
}

impl Sealing {
    pub fn new(encrypt: Encrypt, secrets: Secrets, me: usize, worker: usize) -> Self {
        Self { encrypt, secrets, me, worker, by_peer: FxHashMap::default() }
    }

    fn with(&mut self, peer: usize) -> &mut PeerCiphers {
        self.by_peer.entry(peer).or_insert_with(|| PeerCiphers {
            active_messages: self.secrets.ciphers(self.me, peer, Purpose::ActiveMessages(self.worker)),
            data: self.secrets.ciphers(self.me, peer, Purpose::Data(self.worker)),
            seen: Seen::default(),
        })
    }

    /// The message's first `start` bytes stay in the clear.
    pub fn seal_active_message(&mut self, to: usize, message: &mut Vec<u8>, start: usize) {
        if self.encrypt != Encrypt::Off {
            self.with(to).active_messages[0].seal_message(message, start);
        }
    }

    /// Returns false if the message has been changed or replayed.
    #[must_use]
    pub fn open_active_message(&mut self, from: usize, message: &mut Vec<u8>, start: usize) -> bool {
        if self.encrypt == Encrypt::Off {
            return true;
        }
        let Some((content, seal)) = Seal::split_off(&mut message[start..]) else { return false };
        let (PeerCiphers { active_messages: [_, cipher], seen, .. }, bytes) = (self.with(from), content.len());
        let is_sound = cipher.open(&[], content, seal) && seen.note(seal.position(), seal.next_position(bytes));
        message.truncate(start + bytes);
        is_sound
    }

    /// No two pieces of data to one peer may have the same `occasion`. So none can be replayed, or take another's place.
    pub fn seal_data(&mut self, to: usize, occasion: &[u64], content: &mut [u8]) -> Seal {
        self.with(to).data[0].seal(bytemuck::cast_slice(occasion), content)
    }

    pub fn seal_data_into(&mut self, to: usize, occasion: &[u64], content: &[u8], sealed: &mut [u8]) {
        self.with(to).data[0].seal_into(bytemuck::cast_slice(occasion), content, sealed)
    }

    #[must_use]
    pub fn open_data(&mut self, from: usize, occasion: &[u64], content: &mut [u8], seal: Seal) -> bool {
        self.with(from).data[1].open(bytemuck::cast_slice(occasion), content, seal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded(100))]

        #[test]
        fn active_messages_open_in_any_order_but_only_once(arrivals in prop::collection::vec(0..12usize, 0..40)) {
            let secrets = Secrets([(); 2].map(|()| Secret::random().unwrap()).into());
            let [mut sender, mut receiver] = [0, 1].map(|me| Sealing::new(Encrypt::Auto, secrets.clone(), me, 0));
            let content = |index: usize| vec![index as u8; 1 + index % 4];
            let mut sent = Vec::from_iter((0..12).map(content));
            sent.iter_mut().for_each(|message| sender.seal_active_message(1, message, 1));
            for (nth, &index) in arrivals.iter().enumerate() {
                let mut message = sent[index].clone();
                prop_assert!(!sender.open_active_message(1, &mut message.clone(), 1));
                prop_assert_eq!(receiver.open_active_message(0, &mut message, 1), !arrivals[..nth].contains(&index));
                prop_assert_eq!(message, content(index));
            }
        }
    }
}

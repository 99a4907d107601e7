//! The bootstrap's messages.
//!
//! The client opens with a nonce, and rank 0 answers with its own and a proof that it knows the secret. Only then
//! does the client prove the same, and say who it is. A proof is an HMAC of both nonces, so the secret never crosses
//! the wire, and a recorded proof is of no use.

use hmac::{Hmac, KeyInit, Mac};
use ignis_error::Error;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

pub type Connection = crate::ipc::wire::Connection<Message>;
pub type Nonce = [u8; 16];

/// The first five variants must never change: through them, any two versions learn that they differ.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Hello(Nonce),
    Challenge {
        nonce: Nonce,
        proof: Vec<u8>,
        version: String,
    },
    Proof {
        proof: Vec<u8>,
        version: String,
        rank: usize,
        entry: Vec<u8>,
    },
    /// The client's timeout has passed.
    Overdue,
    /// The start has failed, in these words.
    Refusal(String),
    Missing(Vec<usize>),
    /// Everyone's parts, or none when all have just come. A client sends only the error for which it leaves.
    Outcome(Result<Vec<Vec<u8>>, Error>),
    Part(Vec<u8>),
    /// From that process, or `None` if it has gone.
    Broadcast(usize, Option<Vec<u8>>),
    /// The client has the secret, but belongs to another job.
    OtherJob,
    /// The rank that a client gets if it has come without one.
    Rank(usize),
}

/// What both ends of one connection know, if they have the same secret.
pub struct Handshake {
    pub secret: Vec<u8>,
    pub client_nonce: Nonce,
    pub server_nonce: Nonce,
}

impl Handshake {
    fn mac(&self, subject: &str) -> Hmac<Sha256> {
        keyed(&self.secret).chain_update(subject).chain_update(self.client_nonce).chain_update(self.server_nonce)
    }

    pub fn sign(&self, subject: &str) -> Vec<u8> {
        self.mac(subject).finalize().into_bytes().to_vec()
    }

    pub fn verifies(&self, subject: &str, proof: &[u8]) -> bool {
        self.mac(subject).verify_slice(proof).is_ok()
    }
}

pub fn keyed(secret: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(secret).expect("an HMAC takes a key of any length")
}

//! The rendezvous's messages.
//!
//! The guest opens with a nonce, and the host answers with its own and a proof that it knows the secret. Only
//! then does the guest prove the same, and say who it is. A proof is an HMAC of both nonces, so the secret never
//! crosses the wire, and a recorded proof is of no use.

use crate::Error;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

pub type Connection = crate::group::wire::Connection<Message>;
pub type Nonce = [u8; 16];

/// The first five variants must never change: through them, any two versions learn that they differ.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Knock(Nonce),
    Greeting {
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
    /// The guest has stopped waiting.
    GiveUp,
    /// The start has failed, in these words.
    Refusal(String),
    Missing(Vec<usize>),
    /// Everyone's parts, or none when all have just come.
    Outcome(Result<Vec<Vec<u8>>, Error>),
    Part(Vec<u8>),
    /// From that process, or `None` if it has gone.
    News(usize, Option<Vec<u8>>),
}

pub fn prover(secret: &[u8], role: &str, guest: &Nonce, host: &Nonce) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(secret).expect("an HMAC takes a key of any length");
    mac.chain_update(role).chain_update(guest).chain_update(host)
}

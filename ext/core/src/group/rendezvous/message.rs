//! The rendezvous's messages, over sockets that never block.
//!
//! The guest opens with a nonce, and the host answers with its own and a proof that it knows the secret. Only
//! then does the guest prove the same, and say who it is. A proof is an HMAC of both nonces, so the secret never
//! crosses the wire, and a recorded proof is of no use.

use super::Entry;
use crate::Error;
use hmac::{Hmac, KeyInit, Mac};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use socket2::Socket;
use std::io::{ErrorKind, Read};
use std::time::Duration;

const MAGIC: &[u8; 4] = b"IGNS";
const MOST_BYTES: usize = 64 << 10;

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
    Outcome(Result<Vec<Entry>, Error>),
}

pub fn prover(secret: &[u8], role: &str, guest: &Nonce, host: &Nonce) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(secret).expect("an HMAC takes a key of any length");
    mac.chain_update(role).chain_update(guest).chain_update(host)
}

pub enum Arrival {
    Nothing,
    Message(Message),
    Closed,
    /// The other end does not speak this protocol.
    Garbage,
}

pub struct Connection {
    pub socket: Socket,
    unread: Vec<u8>,
    unsent: Vec<u8>,
}

impl Connection {
    pub fn new(socket: Socket) -> Self {
        _ = (socket.set_nonblocking(true), socket.set_tcp_nodelay(true));
        Self { socket, unread: vec![], unsent: vec![] }
    }

    pub fn send(&mut self, message: &Message) {
        let body = postcard::to_stdvec(message).unwrap_or_default();
        self.unsent.extend([MAGIC, &(body.len() as u32).to_le_bytes(), &body[..]].concat());
        self.flush();
    }

    /// Returns whether nothing is left to send. A broken connection shows when it is read.
    pub fn flush(&mut self) -> bool {
        while !self.unsent.is_empty() {
            match self.socket.send_with_flags(&self.unsent, libc::MSG_NOSIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return false,
                Err(_) => self.unsent.clear(),
            }
        }
        true
    }

    pub fn receive(&mut self) -> Arrival {
        self.flush();
        loop {
            if !MAGIC.starts_with(&self.unread[..self.unread.len().min(4)]) {
                return Arrival::Garbage;
            }
            if let Some(&[_, _, _, _, a, b, c, d]) = self.unread.first_chunk() {
                let end = 8 + u32::from_le_bytes([a, b, c, d]) as usize;
                if end > MOST_BYTES {
                    return Arrival::Garbage;
                }
                if self.unread.len() >= end {
                    let frame: Vec<u8> = self.unread.drain(..end).collect();
                    return postcard::from_bytes(&frame[8..]).map_or(Arrival::Garbage, Arrival::Message);
                }
            }
            let mut piece = [0; 4096];
            match (&self.socket).read(&mut piece) {
                Ok(count) if count > 0 => self.unread.extend(&piece[..count]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    return Arrival::Nothing;
                }
                _ => return Arrival::Closed,
            }
        }
    }
}

/// Sleeps until one of the sockets can be read, but only briefly.
pub fn await_any<'a>(sockets: impl Iterator<Item = &'a Socket>) {
    let mut watched: Vec<PollFd> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    _ = poll(&mut watched, Some(&Timespec { tv_sec: 0, tv_nsec: Duration::from_millis(10).as_nanos() as _ }));
}

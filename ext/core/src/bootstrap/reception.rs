//! Takes the calls at the master address through their handshakes. Whatever is wrong with a caller before that harms no one.

use super::handshake::{Handshake, Prologue, Visitor};
use super::message::{Connection, Message, Nonce};
use super::{Attempt, local_key};
use crate::ipc::wire::Arrival;
use ignis_error::{Error, Result};
use ignis_sys::os::process::{ParentOnly, random_bytes};
use socket2::Socket;
use std::collections::VecDeque;

/// Connections that have proved nothing. One more pushes out the oldest; if that was a rank, it calls again.
const MOST_UNVERIFIED: usize = 256;

#[derive(Default)]
pub struct Reception {
    listeners: Vec<Socket>,
    /// Each with its handshake, once it has said hello.
    unverified: VecDeque<(Connection, Option<Handshake>)>,
    /// Whether a caller has broken off its handshake.
    pub has_lost_caller: bool,
    /// Why the token could not be read, when a process of another node or user called.
    pub token_failure: Option<Error>,
}

impl Reception {
    pub fn new(listeners: Vec<Socket>) -> Self {
        Self { listeners, ..Self::default() }
    }

    pub fn is_listening(&self) -> bool {
        !self.listeners.is_empty()
    }

    pub fn has_callers(&self) -> bool {
        !self.unverified.is_empty()
    }

    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        self.unverified.iter().map(|(connection, _)| &connection.socket).chain(&self.listeners)
    }

    /// While the result lives, a forked child closes the listeners.
    pub fn keep_from_children(&self) -> Vec<ParentOnly> {
        self.listeners.iter().map(ParentOnly::new).collect()
    }

    /// Takes every call one message further.
    pub fn step(&mut self, attempt: &Attempt) -> Result<Vec<Visitor>> {
        let calls = self.listeners.iter().flat_map(|listener| std::iter::from_fn(|| listener.accept().ok()));
        for (socket, _) in calls.take(MOST_UNVERIFIED.saturating_sub(self.unverified.len()).max(MOST_UNVERIFIED / 16)) {
            self.unverified.truncate(MOST_UNVERIFIED - 1);
            self.unverified.push_front((Connection::new(socket), None));
        }
        let mut visitors = vec![];
        for (mut connection, handshake) in std::mem::take(&mut self.unverified) {
            match (connection.receive(), handshake) {
                (Arrival::Nothing, handshake) => self.unverified.push_back((connection, handshake)),
                (Arrival::Message(Message::Hello(nonce)), None) => {
                    let handshake = self.challenge(attempt, &mut connection, nonce)?;
                    self.unverified.push_back((connection, Some(handshake)));
                }
                (Arrival::Message(Message::Proof(proof)), Some(handshake)) => {
                    let visitor = handshake.finish(connection, &proof);
                    self.has_lost_caller |= visitor.is_none();
                    visitors.extend(visitor);
                }
                (_, handshake) => self.has_lost_caller |= handshake.is_some(),
            }
        }
        Ok(visitors)
    }

    fn challenge(&mut self, attempt: &Attempt, connection: &mut Connection, client_nonce: Nonce) -> Result<Handshake> {
        let (nonce, version) = (random_bytes()?, &attempt.settings.version);
        let prologue = Prologue { client_nonce, server_nonce: nonce, server_version: version };
        let (handshake, proof) = Handshake::begin(&self.secret_for(attempt, &client_nonce)?, &prologue)?;
        connection.send(&Message::Challenge { nonce, proof, version: version.clone() });
        Ok(handshake)
    }

    /// Without a usable token the secret is one that nobody knows, since a connection from outside must not fail the
    /// job.
    fn secret_for(&mut self, attempt: &Attempt, client_nonce: &Nonce) -> Result<Vec<u8>> {
        if let Some(host_id) = &attempt.local_key_host
            && let Some(key) = local_key::deliver(client_nonce, host_id)
        {
            return Ok(key);
        }
        attempt.token.read().or_else(|error| {
            self.token_failure = Some(error);
            Ok(random_bytes::<32>()?.into())
        })
    }
}

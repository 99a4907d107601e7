//! Every other rank's side of the rendezvous. It calls until rank 0 answers.

use super::Attempt;
use super::message::{Connection, Message, Nonce, prover};
use crate::group::wire::{Arrival, await_any};
use crate::process::random_bytes;
use crate::{Caller, Error, Result, bail};
use hmac::Mac;
use socket2::{SockAddr, Socket, Type};
use std::time::Duration;

struct Guest<'a> {
    attempt: &'a Attempt,
    calls: usize,
    connection: Option<(Connection, Nonce)>,
    /// Whom rank 0 still waits for, once it has let this process in.
    missing: Option<Vec<usize>>,
    all_have_come: bool,
}

pub fn run(attempt: &Attempt, caller: &mut dyn Caller) -> Result<Connection> {
    let mut guest = Guest { attempt, calls: 0, connection: None, missing: None, all_have_come: false };
    caller.drive(&mut || guest.step())?;
    guest.connection.map(|(connection, _)| connection).ok_or(Error::Interrupted)
}

fn dial(address: &SockAddr) -> Option<Connection> {
    let socket = Socket::new(address.domain(), Type::STREAM, None).ok()?;
    socket.connect_timeout(address, Duration::from_millis(250)).ok()?;
    // With no listener, TCP may connect a socket to itself, which would take the port from rank 0.
    if address.as_socket().is_some() && socket.local_addr().ok()? == *address {
        _ = socket.set_linger(Some(Duration::ZERO));
        return None;
    }
    Some(Connection::new(socket))
}

impl Guest<'_> {
    fn step(&mut self) -> Result<bool> {
        let attempt = self.attempt;
        await_any(self.connection.iter().map(|(connection, _)| &connection.socket));
        while self.hear()? {}
        if self.all_have_come {
            return Ok(true);
        }
        // Once this process is in, rank 0 says who is lost.
        if self.missing.is_none() {
            attempt.check_exits()?;
        }
        if attempt.start.elapsed() > attempt.timeout {
            self.connection.iter_mut().for_each(|(connection, _)| connection.send(&Message::GiveUp));
            return Err(match (&self.missing, &self.connection) {
                (Some(missing), _) if !missing.is_empty() => attempt.timed_out(missing, ""),
                (None, Some(_)) => {
                    attempt.timed_out(&[0], ". Something listens there but does not answer: is the port in use?")
                }
                _ => attempt.timed_out(&[0], ""),
            });
        }
        if self.connection.is_none() {
            self.calls += 1;
            if let Some(mut connection) =
                attempt.addresses.get(self.calls % attempt.addresses.len().max(1)).and_then(dial)
            {
                let nonce = random_bytes()?;
                connection.send(&Message::Knock(nonce));
                self.connection = Some((connection, nonce));
            }
        }
        Ok(false)
    }

    /// Returns whether there may be more to hear.
    fn hear(&mut self) -> Result<bool> {
        let (Attempt { entry, secret, .. }, invitation) = (self.attempt, &self.attempt.invitation);
        let (master, rank) = (&invitation.master, entry.rank);
        let Some((connection, ours)) = self.connection.as_mut().filter(|_| !self.all_have_come) else {
            return Ok(false);
        };
        match connection.receive() {
            Arrival::Nothing => return Ok(false),
            Arrival::Closed(_) if self.missing.is_some() => return Err(self.attempt.lost(&[0])),
            Arrival::Closed(_) => self.connection = None,
            Arrival::Message(Message::Greeting { nonce, proof, .. }) => {
                if prover(secret, "host", ours, &nonce).verify_slice(&proof).is_err() {
                    bail!(
                        Communicator,
                        "Rank {rank} cannot join at {master}: its IGNIS_TOKEN is not rank 0's, or the port is in use by another job"
                    );
                }
                let proof = prover(secret, "guest", ours, &nonce).finalize().into_bytes().to_vec();
                let entry = postcard::to_stdvec(entry).unwrap_or_default();
                connection.send(&Message::Proof { proof, version: invitation.version.clone(), rank, entry });
            }
            Arrival::Message(Message::Missing(missing)) => self.missing = Some(missing),
            Arrival::Message(Message::Refusal(text)) => return Err(Error::Mismatch(text)),
            Arrival::Message(Message::Outcome(outcome)) => self.all_have_come = outcome.map(|_| true)?,
            _ => bail!(
                Transport,
                "Rank {rank} cannot join at {master}: the port is in use by another program. Choose another MASTER_PORT."
            ),
        }
        Ok(true)
    }
}

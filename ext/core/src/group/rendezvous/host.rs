//! Rank 0's side of the rendezvous.

use super::message::{Connection, Message, Nonce, prover};
use super::{Attempt, Entry, guest};
use crate::group::wire::{Arrival, await_any, listen_at};
use crate::process::random_bytes;
use crate::{Caller, Error, Result, bail};
use hmac::Mac;
use socket2::{SockAddr, Socket};
use std::collections::VecDeque;
use std::io::{ErrorKind, Write};
use std::sync::Once;
use std::time::{Duration, Instant};

/// Connections that have proved nothing. One more pushes out the oldest; if that was a rank, it calls again.
const MOST_STRANGERS: usize = 128;
/// After a failure, ranks that are still starting get this long to call and hear of it.
const LINGER: Duration = Duration::from_millis(700);

struct Host<'a> {
    attempt: &'a Attempt,
    listener: Option<Socket>,
    /// Each with the two nonces, once it has knocked.
    strangers: VecDeque<(Connection, Option<(Nonce, Nonce)>)>,
    guests: Vec<(Connection, usize)>,
    roster: Vec<Option<Entry>>,
    failure: Option<(Error, Instant)>,
}

pub fn run(attempt: &Attempt, caller: &mut dyn Caller) -> Result<Vec<(Connection, usize)>> {
    let mut roster = vec![None; attempt.entry.world_size];
    roster[0] = Some(attempt.entry.clone());
    let listener = Some(listen(attempt, caller)?);
    let mut host = Host { attempt, listener, strangers: VecDeque::new(), guests: vec![], roster, failure: None };
    caller.drive(&mut || host.step())?;

    // Once a guest has heard that all have come, it may call again, for another communicator.
    (host.listener, host.strangers) = Default::default();
    if let Some((failure, _)) = host.failure {
        return Err(failure);
    }
    host.guests.iter_mut().for_each(|(guest, _)| guest.send(&Message::Outcome(Ok(vec![]))));
    Ok(host.guests)
}

fn warn_if_open(attempt: &Attempt, address: &SockAddr) {
    static WARNED: Once = Once::new();
    if let Some(address) = address.as_socket().filter(|address| !address.ip().is_loopback() && !attempt.has_token) {
        WARNED.call_once(|| {
            let advice = "so whoever reaches that address can join the job. Set it to one secret on every host.";
            _ = writeln!(
                std::io::stderr(),
                "ignis-collective: warning: listening at {address} without IGNIS_TOKEN, {advice}"
            );
        });
    }
}

fn listen(attempt: &Attempt, caller: &mut dyn Caller) -> Result<Socket> {
    let (master, mut last_error) = (&attempt.invitation.master, std::io::Error::from(ErrorKind::AddrNotAvailable));
    for address in &attempt.addresses {
        match listen_at(address) {
            Ok(socket) => {
                warn_if_open(attempt, address);
                return Ok(socket);
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                // It may be another rank 0 of this very job, which should hear of that too.
                let mut call = Attempt { start: Instant::now(), ..attempt.clone() };
                call.occasion.timeout = Duration::from_millis(300);
                if let Err(error @ (Error::Mismatch(_) | Error::Interrupted)) = guest::run(&call, caller) {
                    return Err(error);
                }
                bail!(
                    Transport,
                    "Rank 0 cannot listen at {master}: the port is in use by another program or job. Choose another MASTER_PORT."
                )
            }
            Err(error) => last_error = error,
        }
    }
    bail!(Transport, "Rank 0 cannot listen at {master}: {last_error}. The master address must be one of rank 0's host.")
}

impl Host<'_> {
    fn missing(&self) -> Vec<usize> {
        (0..self.roster.len()).filter(|&rank| self.roster[rank].is_none()).collect()
    }

    fn step(&mut self) -> Result<bool> {
        let connections =
            self.strangers.iter().map(|(stranger, _)| stranger).chain(self.guests.iter().map(|(guest, _)| guest));
        await_any(connections.map(|connection| &connection.socket).chain(&self.listener));
        for (socket, _) in std::iter::from_fn(|| self.listener.as_ref()?.accept().ok()).take(MOST_STRANGERS / 2) {
            self.strangers.truncate(MOST_STRANGERS - 1);
            self.strangers.push_front((Connection::new(socket), None));
        }
        for (stranger, nonces) in std::mem::take(&mut self.strangers) {
            self.vet(stranger, nonces)?;
        }
        if self.failure.is_none()
            && let Err(failure) = self.check()
        {
            self.fail(failure);
        }
        let Some((failure, since)) = &self.failure else { return Ok(self.missing().is_empty()) };
        for (mut guest, _) in self.guests.drain(..) {
            guest.send(&if let Error::Mismatch(text) = failure {
                Message::Refusal(text.clone())
            } else {
                Message::Outcome(Err(failure.clone()))
            });
        }
        let is_awaited = |rank: &usize| match failure {
            Error::PeerLost { ranks, .. } | Error::Timeout { ranks, .. } => {
                !ranks.contains(&(rank * self.attempt.entry.local_ranks))
            }
            _ => true,
        };
        Ok(since.elapsed() > LINGER || !self.missing().iter().any(is_awaited))
    }

    fn fail(&mut self, failure: Error) {
        self.failure.get_or_insert((failure, Instant::now()));
    }

    fn check(&mut self) -> Result<()> {
        let (attempt, missing) = (self.attempt, self.missing());
        for (guest, rank) in &mut self.guests {
            match guest.receive() {
                Arrival::Nothing => {}
                Arrival::Message(Message::GiveUp) if !missing.is_empty() => return Err(attempt.timed_out(&missing, "")),
                _ => return Err(attempt.lost(&[*rank])),
            }
        }
        if !missing.is_empty() && attempt.start.elapsed() > attempt.timeout {
            return Err(attempt.timed_out(&missing, ""));
        }
        attempt.check_exits()
    }

    /// Takes a connection one message further. Whatever is wrong with it before its proof harms no one else.
    fn vet(&mut self, mut stranger: Connection, nonces: Option<(Nonce, Nonce)>) -> Result<()> {
        let (secret, invitation) = (&self.attempt.secret, &self.attempt.invitation);
        match (stranger.receive(), nonces) {
            (Arrival::Nothing, _) => self.strangers.push_back((stranger, nonces)),
            (Arrival::Message(Message::Knock(theirs)), None) => {
                let nonce = random_bytes()?;
                let proof = prover(secret, "host", &theirs, &nonce).finalize().into_bytes().to_vec();
                stranger.send(&Message::Greeting { nonce, proof, version: invitation.version.clone() });
                self.strangers.push_back((stranger, Some((theirs, nonce))));
            }
            (Arrival::Message(Message::Proof { proof, version, rank, entry }), Some((theirs, ours)))
                if prover(secret, "guest", &theirs, &ours).verify_slice(&proof).is_ok() =>
            {
                self.guests.push((stranger, rank));
                if let Err(failure) = self.admit(rank, &version, &entry) {
                    self.fail(failure);
                }
                let missing = Message::Missing(self.missing());
                self.guests.iter_mut().for_each(|(guest, _)| guest.send(&missing));
            }
            _ => {}
        }
        Ok(())
    }

    fn admit(&mut self, rank: usize, version: &str, entry: &[u8]) -> Result<()> {
        let (mine, ours) = (&self.attempt.entry, &self.attempt.invitation.version);
        let Some(entry) = postcard::from_bytes::<Entry>(entry).ok().filter(|_| version == ours) else {
            bail!(Mismatch, "Rank {rank} runs version {version} of ignis-collective, but rank 0 runs version {ours}")
        };
        let Entry { world_size, local_ranks, pid, .. } = entry;
        let earlier = self.roster.get_mut(rank).and_then(|place| place.replace(entry));
        if world_size != mine.world_size {
            bail!(Mismatch, "Rank {rank} has world_size {world_size} (WORLD_SIZE), but rank 0 has {}", mine.world_size);
        }
        if let Some(earlier) = earlier {
            bail!(Mismatch, "Rank {rank} is claimed twice, by the processes {} and {pid}", earlier.pid);
        }
        if local_ranks != mine.local_ranks {
            bail!(
                Mismatch,
                "Process {rank} has {local_ranks} local ranks, but process 0 has {}. All must have as many.",
                mine.local_ranks
            );
        }
        Ok(())
    }
}

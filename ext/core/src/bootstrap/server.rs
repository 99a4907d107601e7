//! Rank 0's side of the bootstrap.

use super::master::Master;
use super::message::{Connection, Handshake, Message, Nonce};
use super::{ANY_RANK, Attempt, Entry, local_key};
use crate::ipc::wire::Arrival;
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::process::random_bytes;
use ignis_sys::os::socket::await_any;
use socket2::Socket;
use std::collections::VecDeque;
use std::time::Duration;

/// Connections that have proved nothing. One more pushes out the oldest; if that was a rank, it calls again.
const MOST_UNVERIFIED: usize = 128;
/// After a failure, ranks that are still starting get this long to call and hear of it.
const LINGER: Duration = Duration::from_millis(700);
/// Once a timeout has passed, callers get this long to finish their handshakes. Rank 0 may have kept them waiting.
const LAST_HANDSHAKES: Duration = Duration::from_millis(300);

struct Server<'a> {
    attempt: &'a Attempt,
    listeners: Vec<Socket>,
    /// The connections that have not proved the secret, each with its handshake once it has said hello.
    unverified: VecDeque<(Connection, Option<Handshake>)>,
    clients: Vec<(Connection, usize)>,
    /// The pid of each process that has come.
    roster: Vec<Option<u32>>,
    /// The likeliest reason so far why a process is missing, for a timeout's message.
    hint: String,
    /// Why the token could not be read, when a process of another node or user called.
    token_failure: Option<Error>,
    /// When this process's timeout or a client's was found to have passed.
    overdue_since: Option<Instant>,
    failure: Option<(Error, Instant)>,
}

pub fn run(
    attempt: &Attempt,
    master: &Master,
    listeners: Vec<Socket>,
    caller: &mut dyn Caller,
) -> Result<Vec<(Connection, usize)>> {
    let mut roster = vec![None; attempt.settings.world_size];
    roster[0] = Some(std::process::id());
    let hint = attempt.loopback_hint(master).into();
    let mut server = Server {
        attempt,
        listeners,
        unverified: VecDeque::new(),
        clients: vec![],
        roster,
        hint,
        token_failure: None,
        overdue_since: None,
        failure: None,
    };
    if let Err(error) = caller.drive(&mut || server.step()) {
        attempt.pass_on_exit(server.clients.iter_mut().map(|(client, _)| client));
        return Err(error);
    }

    // Once a client has heard that all have come, it may call again, for another communicator.
    server.listeners.clear();
    server.unverified.clear();
    if let Some((failure, _)) = server.failure {
        return Err(failure);
    }
    server.clients.iter_mut().for_each(|(client, _)| client.send(&Message::Outcome(Ok(vec![]))));
    Ok(server.clients)
}

impl Server<'_> {
    fn missing(&self) -> Vec<usize> {
        (0..self.roster.len()).filter(|&rank| self.roster[rank].is_none()).collect()
    }

    fn step(&mut self) -> Result<bool> {
        let connections = self
            .unverified
            .iter()
            .map(|(unverified_client, _)| unverified_client)
            .chain(self.clients.iter().map(|(client, _)| client));
        await_any(connections.map(|connection| &connection.socket).chain(&self.listeners));
        let calls = self.listeners.iter().flat_map(|listener| std::iter::from_fn(|| listener.accept().ok()));
        for (socket, _) in calls.take(MOST_UNVERIFIED / 2) {
            self.unverified.truncate(MOST_UNVERIFIED - 1);
            self.unverified.push_front((Connection::new(socket), None));
        }
        for (unverified_client, handshake) in std::mem::take(&mut self.unverified) {
            self.verify(unverified_client, handshake)?;
        }
        if self.failure.is_none()
            && let Err(failure) = self.check()
        {
            self.fail(failure);
        }
        let Some((failure, since)) = &self.failure else { return Ok(self.missing().is_empty()) };
        for (mut client, _) in self.clients.drain(..) {
            client.send(&if let Error::Mismatch(text) = failure {
                Message::Refusal(text.clone())
            } else {
                Message::Outcome(Err(failure.clone()))
            });
        }
        let is_awaited = |rank: &usize| match failure {
            Error::PeerLost { ranks, .. } | Error::Timeout { ranks, .. } => {
                !ranks.contains(&self.attempt.rank_map.first_of(*rank))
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
        let timed_out = || match &self.token_failure {
            Some(failure) => attempt.timed_out(&missing, &format!(". A process was turned away. {failure}")),
            None => attempt.timed_out(&missing, &self.hint),
        };
        let mut is_overdue = attempt.is_overdue();
        for (client, rank) in &mut self.clients {
            loop {
                match client.receive() {
                    Arrival::Nothing => break,
                    Arrival::Message(Message::Overdue) => is_overdue = true,
                    Arrival::Message(Message::Outcome(Err(cause))) => return Err(cause),
                    _ => return Err(attempt.lost(&[*rank])),
                }
            }
        }
        self.overdue_since = self.overdue_since.or(is_overdue.then(Instant::now));
        let has_waited = |since: Instant| self.unverified.is_empty() || since.elapsed() > LAST_HANDSHAKES;
        if !missing.is_empty() && self.overdue_since.is_some_and(has_waited) {
            return Err(timed_out());
        }
        attempt.check_exits()
    }

    /// Takes a connection one message further. Whatever is wrong with it before its proof harms no one else.
    fn verify(&mut self, mut unverified_client: Connection, handshake: Option<Handshake>) -> Result<()> {
        match (unverified_client.receive(), handshake) {
            (Arrival::Nothing, handshake) => self.unverified.push_back((unverified_client, handshake)),
            (Arrival::Message(Message::Hello(client_nonce)), None) => {
                let nonce = random_bytes()?;
                let handshake =
                    Handshake { secret: self.secret_for(&client_nonce)?, client_nonce, server_nonce: nonce };
                let version = self.attempt.settings.version.clone();
                unverified_client.send(&Message::Challenge { nonce, proof: handshake.sign("host"), version });
                self.unverified.push_back((unverified_client, Some(handshake)));
            }
            (Arrival::Message(Message::Proof { proof, version, rank, entry }), Some(handshake))
                if handshake.verifies("guest", &proof) =>
            {
                let entry = postcard::from_bytes::<Entry>(&entry).ok();
                let job = self.attempt.settings.job.sign(&handshake);
                if entry.as_ref().is_some_and(|entry| !entry.job.is_same(&job)) {
                    unverified_client.send(&Message::OtherJob);
                    self.hint = format!(". A process of another job was turned away. {}", super::job::ADVICE);
                } else {
                    self.welcome(unverified_client, rank, &version, entry);
                }
            }
            (_, Some(_)) => {
                self.hint = ". A process called, but ended or did not have the same token. Copy the token file \
                             from this host, or set IGNIS_TOKEN to the same secret on every node."
                    .into();
            }
            _ => {}
        }
        Ok(())
    }

    /// Without a usable token the secret is one that nobody knows, since a connection from outside must not fail the
    /// job.
    fn secret_for(&mut self, client_nonce: &Nonce) -> Result<Vec<u8>> {
        if let Some(host_id) = &self.attempt.local_key_host
            && let Some(key) = local_key::deliver(client_nonce, host_id)
        {
            return Ok(key);
        }
        self.attempt.token.read().or_else(|error| {
            self.token_failure = Some(error);
            Ok(random_bytes()?.into())
        })
    }

    fn welcome(&mut self, mut client: Connection, mut rank: usize, version: &str, entry: Option<Entry>) {
        if rank == ANY_RANK {
            let Some(&free) = self.missing().first() else { return };
            rank = free;
            client.send(&Message::Rank(rank));
        }
        self.clients.push((client, rank));
        if let Err(failure) = self.admit(rank, version, entry) {
            self.fail(failure);
        }
        let missing = Message::Missing(self.missing());
        self.clients.iter_mut().for_each(|(client, _)| client.send(&missing));
    }

    fn admit(&mut self, rank: usize, version: &str, entry: Option<Entry>) -> Result<()> {
        let ours = &self.attempt.settings;
        let Some(Entry { world_size, pid, .. }) = entry.filter(|_| version == ours.version) else {
            bail!(
                Mismatch,
                "Rank {rank} runs version {version} of ignis-collective, but rank 0 runs version {}",
                ours.version
            )
        };
        let earlier = self.roster.get_mut(rank).and_then(|place| place.replace(pid));
        if world_size != ours.world_size {
            bail!(Mismatch, "Rank {rank} has world_size {world_size} (WORLD_SIZE), but rank 0 has {}", ours.world_size);
        }
        if let Some(earlier) = earlier {
            bail!(Mismatch, "Rank {rank} is claimed twice, by the processes {earlier} and {pid}");
        }
        Ok(())
    }
}

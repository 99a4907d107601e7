//! Rank 0's side of the bootstrap.

use super::handshake::Visitor;
use super::master::Master;
use super::message::{Connection, Entry, Message, Wish};
use super::reception::Reception;
use super::{ANY_RANK, Attempt};
use crate::ipc::wire::Arrival;
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::socket::await_any;
use std::time::Duration;

/// After a failure, ranks that are still starting get this long to call and hear of it.
const LINGER: Duration = Duration::from_millis(700);
/// Once a timeout has passed, callers get this long to finish their handshakes. Rank 0 may have kept them waiting.
const LAST_HANDSHAKES: Duration = Duration::from_millis(300);

struct Server<'a> {
    attempt: &'a Attempt,
    reception: &'a mut Reception,
    clients: Vec<(Connection, usize)>,
    /// The pid of each process that has come.
    roster: Vec<Option<u32>>,
    /// The likeliest reason so far why a process is missing, for a timeout's message.
    hint: String,
    /// When this process's timeout or a client's was found to have passed.
    overdue_since: Option<Instant>,
    failure: Option<(Error, Instant)>,
}

pub fn run(
    attempt: &Attempt,
    master: &Master,
    reception: &mut Reception,
    caller: &mut dyn Caller,
) -> Result<Vec<(Connection, usize)>> {
    let mut roster = vec![None; attempt.settings.world_size];
    roster[0] = Some(std::process::id());
    let hint = attempt.loopback_hint(master).into();
    let mut server = Server { attempt, reception, clients: vec![], roster, hint, overdue_since: None, failure: None };
    if let Err(error) = caller.drive(&mut || server.step()) {
        attempt.pass_on_exit(server.clients.iter_mut().map(|(client, _)| client));
        return Err(error);
    }

    // Once a client has heard that all have come, it may call again, for another communicator.
    if !attempt.settings.keeps_address {
        *server.reception = Reception::default();
    }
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
        await_any(self.clients.iter().map(|(client, _)| &client.socket).chain(self.reception.sockets()));
        self.reception.step(self.attempt)?.into_iter().for_each(|visitor| self.receive(visitor));
        if std::mem::take(&mut self.reception.has_lost_caller) {
            self.hint = ". A process called, but ended or did not have the same token. Copy the token file from this \
                         host, or set IGNIS_TOKEN to the same secret on every node."
                .into();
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
        let timed_out = || match &self.reception.token_failure {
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
        let has_waited = |since: Instant| !self.reception.has_callers() || since.elapsed() > LAST_HANDSHAKES;
        if !missing.is_empty() && self.overdue_since.is_some_and(has_waited) {
            self.clients.iter_mut().for_each(|(client, _)| client.queue(&Message::Missing(missing.clone())));
            return Err(timed_out());
        }
        attempt.check_exits()
    }

    fn receive(&mut self, Visitor { mut connection, version, entry }: Visitor) {
        let ours = &self.attempt.settings;
        match entry {
            // It calls again, and finds a door once the job has started.
            Some(Entry { wish: Wish::Join(_), .. }) => {}
            Some(Entry { job, .. }) if !job.is_same(&ours.job) => {
                connection.send(&Message::OtherJob);
                self.hint = format!(". A process of another job was turned away. {}", super::job::ADVICE);
            }
            Some(Entry { wish: Wish::Start { mut rank, world_size, pid }, .. }) => {
                if rank == ANY_RANK {
                    let Some(&free) = self.missing().first() else { return };
                    rank = free;
                    connection.queue(&Message::Rank(rank));
                }
                if let Err(failure) = self.admit(rank, world_size, pid, &version) {
                    self.fail(failure);
                }
                connection.send(&Message::Missing(self.missing()));
                self.clients.push((connection, rank));
            }
            None => {
                let failure = other_version("A process", &version, &ours.version);
                connection.send(&Message::Refusal(failure.to_string()));
                self.fail(failure);
            }
        }
    }

    fn admit(&mut self, rank: usize, world_size: usize, pid: u32, version: &str) -> Result<()> {
        let ours = &self.attempt.settings;
        let earlier = self.roster.get_mut(rank).and_then(|place| place.replace(pid));
        if version != ours.version {
            return Err(other_version(&format!("Rank {rank}"), version, &ours.version));
        }
        if world_size != ours.world_size {
            bail!(Mismatch, "Rank {rank} has world_size {world_size} (WORLD_SIZE), but rank 0 has {}", ours.world_size);
        }
        if let Some(earlier) = earlier {
            bail!(Mismatch, "Rank {rank} is claimed twice, by the processes {earlier} and {pid}");
        }
        Ok(())
    }
}

fn other_version(who: &str, theirs: &str, ours: &str) -> Error {
    Error::Mismatch(format!("{who} runs version {theirs} of ignis-collective, but rank 0 runs version {ours}"))
}

//! The connections between rank 0 and the others once all have come, or between a door and its newcomers.

use super::message::{Connection, Message};
use super::reception::Reception;
use super::{BootstrapSettings, Meeting, Place, exit_record};
use crate::ipc::wire::Arrival;
use ignis_error::{Error, Result, name_ranks};
use ignis_plan::RankMap;
use ignis_sys::Caller;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::socket::await_any;
use std::net::IpAddr;
use std::time::Duration;

const MOST_BYTES: usize = 16 << 20;
/// Rank 0 has the same timeout, and knows better who is late.
const HEAD_START: Duration = Duration::from_millis(200);

/// The job that is starting, as its error messages name it.
#[derive(Clone)]
pub struct Context {
    pub settings: BootstrapSettings,
    /// Until the processes have met, each takes the others to have as many ranks as it has.
    pub rank_map: RankMap,
    pub timeout: Duration,
}

impl Context {
    pub fn ranks(&self, processes: &[usize]) -> Vec<usize> {
        processes.iter().flat_map(|&process| self.rank_map.ranks_of(process)).collect()
    }

    pub fn lost(&self, processes: &[usize]) -> Error {
        let ranks = self.ranks(processes);
        Error::PeerLost {
            message: format!("Lost {}, whose process ended, gave up or was late during the start", name_ranks(&ranks)),
            ranks,
        }
    }

    pub fn timed_out(&self, missing: &[usize], hint: &str) -> Error {
        let (ranks, seconds, master) = (self.ranks(missing), self.timeout.as_secs_f64(), &self.settings.master);
        Error::Timeout {
            message: format!("Timed out after {seconds} s: {} never arrived at {master}{hint}", name_ranks(&ranks)),
            ranks,
        }
    }

    /// Rank 0 may only be stopped. If it goes on, it learns why this process has left.
    pub fn give_up_on_rank_0(&self, connection: &mut Connection, hint: &str) -> Error {
        connection.send(&Message::Outcome(Err(self.timed_out(&[0], ""))));
        self.timed_out(&[0], hint)
    }

    /// A process that ends before it connects is known only to the launcher.
    pub fn check_exits(&self) -> Result<()> {
        let BootstrapSettings { exits, rank, world_size, .. } = &self.settings;
        let causes = exits.as_deref().and_then(|path| exit_record::causes(path, *rank, *world_size));
        causes.map_or(Ok(()), |causes| Err(self.lost(&causes)))
    }

    /// For a process that leaves. A launcher stops its ranks when one fails, and they must not be taken for the cause.
    pub fn pass_on_exit<'a>(&self, connections: impl Iterator<Item = &'a mut Connection>) {
        if let Err(cause) = self.check_exits() {
            let message = Message::Outcome(Err(cause));
            connections.for_each(|connection| connection.send(&message));
        }
    }
}

pub struct Bootstrap {
    context: Context,
    place: Place,
    /// See [`BootstrapSettings::keeps_address`].
    pub(super) reception: Reception,
    /// Each with the process at its other end.
    connections: Vec<(Connection, usize)>,
}

impl Drop for Bootstrap {
    fn drop(&mut self) {
        self.context.pass_on_exit(self.connections.iter_mut().map(|(connection, _)| connection));
    }
}

impl Meeting for Bootstrap {
    fn place(&self) -> Place {
        self.place
    }

    fn settings(&self) -> &BootstrapSettings {
        &self.context.settings
    }

    fn patience(&self) -> Duration {
        self.context.timeout
    }

    fn addresses(&self) -> Vec<IpAddr> {
        let own_address =
            |connection: &Connection| Some(connection.socket.local_addr().ok()?.as_socket()?.ip().to_canonical());
        let mut addresses: Vec<IpAddr> =
            self.connections.iter().filter_map(|(connection, _)| own_address(connection)).collect();
        addresses.sort_by_key(IpAddr::is_ipv6);
        addresses
    }

    fn number_ranks(&mut self, rank_map: RankMap) {
        self.context.rank_map = rank_map;
    }

    fn gather_parts(&mut self, own: Vec<u8>, caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>> {
        if self.place.rank != 0 {
            return self.contribute(own, caller);
        }
        let outcome = self.collect(caller).map(|others| [own].into_iter().chain(others).collect());
        if outcome != Err(Error::Interrupted) {
            self.distribute(outcome.clone(), caller)?;
        }
        outcome
    }
}

impl Bootstrap {
    pub(super) fn new(context: Context, place: Place, mut connections: Vec<(Connection, usize)>) -> Self {
        connections.sort_by_key(|(_, process)| *process);
        for (connection, _) in &mut connections {
            connection.most_bytes = MOST_BYTES;
            ignis_sys::os::socket::watch_for_silence(&connection.socket, context.settings.link_timeout);
        }
        Self { context, place, reception: Reception::default(), connections }
    }

    /// The part of the process at the other end of each connection.
    pub(crate) fn collect(&mut self, caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>> {
        let (Self { context, connections, .. }, start) = (self, Instant::now());
        let mut parts = vec![None; connections.len()];
        caller.drive(&mut || {
            let mut missing = vec![];
            for ((connection, process), place) in connections.iter_mut().zip(&mut parts) {
                match connection.receive() {
                    // A client may have said one of those just before it heard that its wait was over.
                    Arrival::Nothing | Arrival::Message(Message::Overdue | Message::Waiting) => {}
                    Arrival::Message(Message::Part(part)) => *place = Some(part),
                    Arrival::Message(Message::Outcome(Err(cause))) => return Err(cause),
                    _ => return Err(context.lost(&[*process])),
                }
                missing.extend(place.is_none().then_some(*process));
            }
            if !missing.is_empty() {
                if start.elapsed() > context.timeout {
                    return Err(context.timed_out(&missing, ""));
                }
                await_any(connections.iter().map(|(connection, _)| &connection.socket));
            }
            Ok(missing.is_empty())
        })?;
        Ok(parts.into_iter().flatten().collect())
    }

    /// Ends a gather for the processes at the other ends. It waits until parts have been sent, but not an error.
    pub(crate) fn distribute(&mut self, outcome: Result<Vec<Vec<u8>>>, caller: &mut dyn Caller) -> Result<()> {
        let (Self { context, connections, .. }, has_failed) = (self, outcome.is_err());
        let message = Message::Outcome(outcome);
        connections.iter_mut().for_each(|(connection, _)| connection.send(&message));
        let flush = || Ok(connections.iter_mut().fold(true, |sent, (connection, _)| connection.flush() & sent));
        if has_failed { Ok(()) } else { caller.wait(context.timeout, flush).map(drop) }
    }

    fn contribute(&mut self, part: Vec<u8>, caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>> {
        let (context, connection, start, mut parts) =
            (&self.context, &mut self.connections[0].0, Instant::now(), vec![]);
        connection.send(&Message::Part(part));
        caller.drive(&mut || {
            match connection.receive() {
                Arrival::Nothing if start.elapsed().saturating_sub(HEAD_START) > context.timeout => {
                    return Err(context.give_up_on_rank_0(connection, ""));
                }
                Arrival::Nothing => await_any(std::iter::once(&connection.socket)),
                Arrival::Message(Message::Outcome(outcome)) => parts = outcome?,
                _ => return Err(context.lost(&[0])),
            }
            Ok(!parts.is_empty())
        })?;
        Ok(parts)
    }

    /// Sends to everyone, and does not wait.
    pub fn tell(&mut self, payload: &[u8]) {
        let from = self.place.rank;
        self.connections
            .iter_mut()
            .for_each(|(connection, _)| connection.send(&Message::Broadcast(from, Some(payload.into()))));
    }

    /// What the others have told since the last time, by process. `None` says that one has gone.
    pub fn hear(&mut self) -> Vec<(usize, Option<Vec<u8>>)> {
        let mut heard = vec![];
        self.connections.retain_mut(|(connection, process)| {
            loop {
                match connection.receive() {
                    Arrival::Nothing => return true,
                    Arrival::Message(Message::Broadcast(from, payload)) => heard.push((from, payload)),
                    _ => break heard.push((*process, None)),
                }
            }
            false
        });
        for (from, payload) in heard.iter().filter(|_| self.place.rank == 0) {
            let others = self.connections.iter_mut().filter(|(_, process)| process != from);
            others.for_each(|(connection, _)| connection.send(&Message::Broadcast(*from, payload.clone())));
        }
        heard
    }
}

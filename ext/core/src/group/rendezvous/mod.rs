//! How the processes of a new communicator find each other. Rank 0 listens at the master address, the others
//! call it, and all leave with the same roster. The address is free again before any of them goes on.

mod guest;
mod host;
mod wire;

use super::board::Seat;
use super::{Group, Members};
use crate::error::name_ranks;
use crate::transport::Peer;
use crate::transport::desk::{Contact, Desk};
use crate::{Caller, Error, Result, bail};
use serde::{Deserialize, Serialize};
use socket2::SockAddr;
use std::net::ToSocketAddrs;
use std::time::{Duration, Instant};

/// A process's place in a job.
#[derive(Clone)]
pub struct Invitation {
    pub rank: usize,
    pub world_size: usize,
    /// `HOST:PORT`, or `@NAME` for an abstract Unix socket.
    pub master: String,
    /// What the launcher calls the job, if anything.
    pub job: String,
    /// A file in which the launcher numbers the ranks as they exit, in a byte each.
    pub exits: Option<String>,
    pub version: String,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    rank: usize,
    world_size: usize,
    local_ranks: usize,
    contact: Contact,
    board_offset: u64,
}

/// One process's try at meeting the others.
struct Attempt<'a> {
    invitation: &'a Invitation,
    addresses: Vec<SockAddr>,
    entry: Entry,
    /// What a process must know to join.
    secret: Vec<u8>,
    start: Instant,
    timeout: Duration,
}

impl Group {
    pub fn join(
        invitation: &Invitation,
        local_ranks: usize,
        timeout: Duration,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let Invitation { rank, world_size, .. } = *invitation;
        let (contact, seat) = (Desk::get()?.contact.clone(), Seat::new()?);
        let token = crate::settings::variable("IGNIS_TOKEN").unwrap_or_default();
        let attempt = Attempt {
            invitation,
            addresses: resolve(&invitation.master, timeout, caller)?,
            entry: Entry { rank, world_size, local_ranks, contact, board_offset: seat.offset() },
            secret: [token.as_bytes(), b"\0", invitation.job.as_bytes()].concat(),
            start: Instant::now(),
            timeout,
        };
        let roster = if rank == 0 { host::run(&attempt, caller)? } else { guest::run(&attempt, caller)? };
        let connect = |entry: &Entry| {
            Ok((Peer::connect(&entry.contact, &attempt.ranks(&[entry.rank]), timeout, caller)?, entry.board_offset))
        };
        let peers = roster.iter().map(connect).collect::<Result<_>>()?;
        Members::new(rank, local_ranks, timeout, peers, seat).map(Self::new)
    }
}

impl Attempt<'_> {
    fn ranks(&self, processes: &[usize]) -> Vec<usize> {
        let each = self.entry.local_ranks;
        processes.iter().flat_map(|process| process * each..(process + 1) * each).collect()
    }

    fn lost(&self, processes: &[usize]) -> Error {
        let ranks = self.ranks(processes);
        Error::PeerLost {
            message: format!("Lost {}, whose process ended or gave up during the start", name_ranks(&ranks)),
            ranks,
        }
    }

    fn timed_out(&self, missing: &[usize], hint: &str) -> Error {
        let (ranks, seconds, master) = (self.ranks(missing), self.timeout.as_secs_f64(), &self.invitation.master);
        Error::Timeout {
            message: format!("Timed out after {seconds} s: {} never arrived at {master}{hint}", name_ranks(&ranks)),
            ranks,
        }
    }

    /// A process that ends before it connects is known only to the launcher.
    fn check_exits(&self) -> Result<()> {
        let marks = self.invitation.exits.as_ref().and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        let exited = (0..marks.len().min(self.entry.world_size)).filter(|&rank| marks[rank] != 0);
        exited.min_by_key(|&rank| marks[rank]).map_or(Ok(()), |first| Err(self.lost(&[first])))
    }
}

/// IPv4 comes first, so that "localhost" means the same to every rank.
fn resolve(master: &str, timeout: Duration, caller: &mut dyn Caller) -> Result<Vec<SockAddr>> {
    let unusable =
        |error: std::io::Error| Error::Argument(format!("The master address {master:?} cannot be used: {error}"));
    if let Some(name) = master.strip_prefix('@') {
        return Ok(vec![SockAddr::unix(format!("\0ignis-collective/{name}")).map_err(unusable)?]);
    }
    // The resolver's wait cannot be interrupted.
    let ((sender, receiver), name) = (std::sync::mpsc::channel(), master.to_owned());
    crate::process::spawn("resolve", move || _ = sender.send(name.to_socket_addrs().map(Vec::from_iter)))?;
    let mut found = None;
    let answer = &mut found;
    caller.wait(timeout, move || {
        *answer = receiver.try_recv().ok();
        Ok(answer.is_some())
    })?;
    let Some(found) = found else { bail!(Transport, "Looking up the master address {master:?} timed out") };
    let mut addresses = found.map_err(unusable)?;
    addresses.sort_by_key(|address| address.is_ipv6());
    Ok(addresses.into_iter().map(SockAddr::from).collect())
}

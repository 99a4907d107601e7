//! How the processes of a job find each other. Rank 0 listens at the master address, and the others call it. The
//! address is free again before any of them goes on.

mod guest;
mod host;
mod meeting;
mod message;

pub use meeting::Meeting;

use crate::{Caller, Error, Result, bail};
use meeting::Occasion;
use serde::{Deserialize, Serialize};
use socket2::SockAddr;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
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
    /// Whether the launcher says that some processes are on other hosts.
    pub is_spread: bool,
    pub version: String,
    pub link_timeout: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    rank: usize,
    world_size: usize,
    local_ranks: usize,
    pid: u32,
}

/// One process's try at meeting the others.
#[derive(Clone)]
struct Attempt {
    occasion: Occasion,
    addresses: Vec<SockAddr>,
    entry: Entry,
    /// What a process must know to join.
    secret: Vec<u8>,
    has_token: bool,
    start: Instant,
}

impl std::ops::Deref for Attempt {
    type Target = Occasion;

    fn deref(&self) -> &Occasion {
        &self.occasion
    }
}

impl Meeting {
    pub fn open(
        invitation: &Invitation,
        local_ranks: usize,
        timeout: Duration,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let Invitation { rank, world_size, .. } = *invitation;
        let token = crate::settings::variable("IGNIS_TOKEN").unwrap_or_default();
        let mut addresses = resolve(&invitation.master, timeout, caller)?;
        if rank == 0 && invitation.is_spread {
            addresses = widen(&invitation.master, addresses);
        }
        let attempt = Attempt {
            occasion: Occasion { invitation: invitation.clone(), local_ranks, timeout },
            addresses,
            entry: Entry { rank, world_size, local_ranks, pid: std::process::id() },
            secret: [token.as_bytes(), b"\0", invitation.job.as_bytes()].concat(),
            has_token: !token.is_empty(),
            start: Instant::now(),
        };
        let lines = if rank == 0 { host::run(&attempt, caller)? } else { vec![(guest::run(&attempt, caller)?, 0)] };
        Ok(Self::new(attempt.occasion, lines))
    }
}

impl Attempt {
    /// A process that ends before it connects is known only to the launcher.
    fn check_exits(&self) -> Result<()> {
        let marks = self.invitation.exits.as_ref().and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        let exited = (0..marks.len().min(self.entry.world_size)).filter(|&rank| marks[rank] != 0);
        exited.min_by_key(|&rank| marks[rank]).map_or(Ok(()), |first| Err(self.lost(&[first])))
    }
}

/// Debian gives a machine's own name a loopback address, at which no other host could reach it.
fn widen(master: &str, addresses: Vec<SockAddr>) -> Vec<SockAddr> {
    let name = master.rsplit_once(':').map_or(master, |(name, _)| name).trim_matches(['[', ']']);
    let means_loopback = name.contains("localhost") || name.parse::<IpAddr>().is_ok();
    match addresses.first().and_then(SockAddr::as_socket) {
        Some(first) if first.ip().is_loopback() && !means_loopback => {
            vec![SocketAddr::from((Ipv4Addr::UNSPECIFIED, first.port())).into()]
        }
        _ => addresses,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listens_everywhere_only_for_a_name_that_hides_behind_loopback() {
        let listens_at = |master: &str, found: &str| {
            widen(master, vec![found.parse::<SocketAddr>().unwrap().into()])[0].as_socket().unwrap().to_string()
        };
        assert_eq!(listens_at("node0:7", "127.0.1.1:7"), "0.0.0.0:7");
        for (master, found) in [("node0:7", "10.0.0.1:7"), ("localhost:7", "127.0.0.1:7"), ("[::1]:7", "[::1]:7")] {
            assert_eq!(listens_at(master, found), found);
        }
    }
}

//! The connections between rank 0 and the others, once all have come.

use super::Invitation;
use super::message::{Connection, Message};
use crate::clock::Instant;
use crate::error::name_ranks;
use crate::group::wire::{Arrival, await_any};
use crate::{Caller, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::net::IpAddr;
use std::time::Duration;

const MOST_BYTES: usize = 16 << 20;
/// Rank 0 has the same patience, and knows better who is late.
const HEAD_START: Duration = Duration::from_millis(200);

/// Who is meeting where, for the words of an error.
#[derive(Clone)]
pub struct Occasion {
    pub invitation: Invitation,
    pub local_ranks: usize,
    pub timeout: Duration,
}

impl Occasion {
    pub fn ranks(&self, processes: &[usize]) -> Vec<usize> {
        processes.iter().flat_map(|process| process * self.local_ranks..(process + 1) * self.local_ranks).collect()
    }

    pub fn lost(&self, processes: &[usize]) -> Error {
        let ranks = self.ranks(processes);
        Error::PeerLost {
            message: format!("Lost {}, whose process ended or gave up during the start", name_ranks(&ranks)),
            ranks,
        }
    }

    pub fn timed_out(&self, missing: &[usize], hint: &str) -> Error {
        let (ranks, seconds, master) = (self.ranks(missing), self.timeout.as_secs_f64(), &self.invitation.master);
        Error::Timeout {
            message: format!("Timed out after {seconds} s: {} never arrived at {master}{hint}", name_ranks(&ranks)),
            ranks,
        }
    }
}

pub struct Meeting {
    pub(in crate::group) occasion: Occasion,
    /// Each with the process at its other end.
    lines: Vec<(Connection, usize)>,
}

impl Meeting {
    pub(super) fn new(occasion: Occasion, mut lines: Vec<(Connection, usize)>) -> Self {
        for (line, _) in &mut lines {
            line.most_bytes = MOST_BYTES;
            crate::group::network::watch_for_silence(&line.socket, occasion.invitation.link_timeout);
        }
        Self { occasion, lines }
    }

    pub fn rank(&self) -> usize {
        self.occasion.invitation.rank
    }

    /// This process's addresses, as the others have reached it or it them. IPv4 comes first.
    pub(in crate::group) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let own_address = |line: &Connection| Some(line.socket.local_addr().ok()?.as_socket()?.ip().to_canonical());
        let mut addresses: Vec<IpAddr> = self.lines.iter().filter_map(|(line, _)| own_address(line)).collect();
        addresses.sort_by_key(IpAddr::is_ipv6);
        addresses.into_iter()
    }

    /// Gives every process everyone's value.
    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, value: &T, caller: &mut dyn Caller) -> Result<Vec<T>> {
        let part = postcard::to_stdvec(value).unwrap_or_default();
        let parts = if self.occasion.invitation.rank == 0 {
            let outcome = self.collect(part, caller);
            if outcome != Err(Error::Interrupted) {
                self.lines.iter_mut().for_each(|(line, _)| line.send(&Message::Outcome(outcome.clone())));
            }
            let parts = outcome?;
            let (lines, timeout) = (&mut self.lines, self.occasion.timeout);
            caller.wait(timeout, || Ok(lines.iter_mut().fold(true, |sent, (line, _)| line.flush() & sent)))?;
            parts
        } else {
            self.contribute(part, caller)?
        };
        let parts = parts.iter().map(|part| postcard::from_bytes(part)).collect::<postcard::Result<_>>();
        parts.map_err(|_| Error::Mismatch("Another process has come to the master address for something else".into()))
    }

    fn collect(&mut self, own: Vec<u8>, caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>> {
        let (Self { occasion, lines }, start) = (self, Instant::now());
        let mut parts = vec![None; occasion.invitation.world_size];
        parts[0] = Some(own);
        caller.drive(&mut || {
            for (line, process) in lines.iter_mut() {
                match line.receive() {
                    Arrival::Nothing => {}
                    Arrival::Message(Message::Part(part)) => parts[*process] = Some(part),
                    _ => return Err(occasion.lost(&[*process])),
                }
            }
            let missing: Vec<usize> = (0..parts.len()).filter(|&process| parts[process].is_none()).collect();
            if !missing.is_empty() {
                if start.elapsed() > occasion.timeout {
                    return Err(occasion.timed_out(&missing, ""));
                }
                await_any(lines.iter().map(|(line, _)| &line.socket));
            }
            Ok(missing.is_empty())
        })?;
        Ok(parts.into_iter().flatten().collect())
    }

    fn contribute(&mut self, part: Vec<u8>, caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>> {
        let (occasion, line, start, mut parts) = (&self.occasion, &mut self.lines[0].0, Instant::now(), vec![]);
        line.send(&Message::Part(part));
        caller.drive(&mut || {
            match line.receive() {
                Arrival::Nothing if start.elapsed().saturating_sub(HEAD_START) > occasion.timeout => {
                    return Err(occasion.timed_out(&[0], ""));
                }
                Arrival::Nothing => await_any(std::iter::once(&line.socket)),
                Arrival::Message(Message::Outcome(outcome)) => parts = outcome?,
                _ => return Err(occasion.lost(&[0])),
            }
            Ok(parts.len() == occasion.invitation.world_size)
        })?;
        Ok(parts)
    }

    /// Sends to everyone, and does not wait.
    pub fn tell(&mut self, news: &[u8]) {
        let from = self.occasion.invitation.rank;
        self.lines.iter_mut().for_each(|(line, _)| line.send(&Message::News(from, Some(news.into()))));
    }

    /// What the others have told since the last time, by process. `None` says that one has gone.
    pub fn hear(&mut self) -> Vec<(usize, Option<Vec<u8>>)> {
        let mut heard = vec![];
        self.lines.retain_mut(|(line, process)| {
            loop {
                match line.receive() {
                    Arrival::Nothing => return true,
                    Arrival::Message(Message::News(from, news)) => heard.push((from, news)),
                    _ => break heard.push((*process, None)),
                }
            }
            false
        });
        for (from, news) in heard.iter().filter(|_| self.occasion.invitation.rank == 0) {
            let others = self.lines.iter_mut().filter(|(_, process)| process != from);
            others.for_each(|(line, _)| line.send(&Message::News(*from, news.clone())));
        }
        heard
    }
}

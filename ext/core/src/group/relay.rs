//! How the votes of a round cross hosts.
//!
//! The first process of each host, its leader, collects the votes from the boards. The leaders swap all that they
//! have with partners 1, 2, 4, ... hosts away, and each pins the result to its board for the rest of its host.

use super::board::PAYLOAD_BYTES;
use super::network::Network;
use super::{Members, Pace, each_of};
use crate::{Error, Result, host};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// One process's vote. Its payload and its ballot follow.
#[derive(Serialize, Deserialize)]
struct Head {
    process: usize,
    token: u64,
    settled: bool,
    payload: usize,
    ballot: usize,
}

#[derive(Clone, Default)]
pub struct Record {
    pub token: u64,
    pub settled: bool,
    /// Only a vote without a token brings its ballot.
    ballot: Range<usize>,
}

/// With the leader of another host.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Hop {
    Give(usize),
    Add(usize),
    /// Takes all the votes, its own among them.
    Adopt(usize),
}

pub struct Relay {
    hops: Vec<Hop>,
    /// How far the round has got: 0 before the boards have been read.
    done: usize,
    votes: Vec<u8>,
    pub records: Vec<Record>,
    /// The process whose refusal has ended the round instead, and its ballot.
    pub refusal: Option<(usize, Vec<u8>)>,
    /// A place for each process's, at addresses that never change.
    payloads: Vec<u128>,
}

/// Hosts beyond a power of two hand their votes to a partner first, and get all back at the end.
fn hops(leaders: &[usize], index: usize) -> Vec<Hop> {
    let core = 1 << leaders.len().ilog2();
    if index >= core {
        return vec![Hop::Give(leaders[index - core]), Hop::Adopt(leaders[index - core])];
    }
    let (extra, partners) =
        (leaders.get(index + core).copied(), (0..core.ilog2()).map(|bit| leaders[index ^ 1 << bit]));
    let swaps = partners.flat_map(|partner| [Hop::Give(partner), Hop::Add(partner)]);
    extra.map(Hop::Add).into_iter().chain(swaps).chain(extra.map(Hop::Give)).collect()
}

impl Relay {
    pub fn new(members: &Members) -> Self {
        let leaders: Vec<usize> = members.hosts().iter().map(|processes| processes[0]).collect();
        let hops =
            leaders.iter().position(|&leader| leader == members.me).map_or(vec![], |index| hops(&leaders, index));
        let (records, payloads) =
            (vec![Record::default(); members.count()], vec![0; members.count() * PAYLOAD_BYTES / 16]);
        Self { hops, done: 0, votes: vec![], records, refusal: None, payloads }
    }

    pub fn payload(&self, process: usize) -> u64 {
        (self.payloads.as_ptr() as usize + process * PAYLOAD_BYTES) as u64
    }

    pub fn ballot(&self, process: usize) -> &[u8] {
        &self.votes[self.records[process].ballot.clone()]
    }

    pub fn begin(&mut self) {
        self.done = 0;
        self.votes.clear();
    }

    /// For a round in which all on this host have voted, and none has refused.
    pub fn step(&mut self, members: &Members, network: &Network, round: u64) -> Result<Pace> {
        if members.me != members.leader() {
            return self.read_bulletin(members, round);
        }
        if self.done == 0 {
            each_of(members.others() | 1 << members.me).for_each(|process| self.copy_vote(members, process, round));
            self.done = 1;
        }
        let mut traffic = network.traffic();
        while let Some(&hop) = self.hops.get(self.done - 1) {
            match hop {
                Hop::Give(peer) => traffic.send_votes(peer, round, &self.votes),
                Hop::Add(peer) | Hop::Adopt(peer) => {
                    if hop == Hop::Adopt(peer) {
                        self.votes.clear();
                    }
                    if !traffic.take_votes(peer, round, &mut self.votes) {
                        return Ok(Pace::Waiting(1 << peer));
                    }
                }
            }
            self.done += 1;
        }
        drop(traffic);
        if members.others() != 0 {
            self.pin_bulletin(members, round)?;
        }
        self.unpack()
    }

    fn copy_vote(&mut self, members: &Members, process: usize, round: u64) {
        let vote = &members.board(process).votes[round as usize % 2];
        let (token, settled) = (vote.token.load(Relaxed), vote.settled.load(Relaxed));
        // SAFETY: a vote stays as it is until its process has heard how the round went.
        let (payload, ballot) = unsafe { (vote.riding(), if token == 0 { vote.ballot.get() } else { &[] }) };
        let head = Head { process, token, settled, payload: payload.len(), ballot: ballot.len() };
        self.votes = postcard::to_extend(&head, std::mem::take(&mut self.votes)).unwrap_or_default();
        self.votes.extend_from_slice(payload);
        self.votes.extend_from_slice(ballot);
    }

    fn pin_bulletin(&self, members: &Members, round: u64) -> Result<()> {
        let ((address, offset), [pinned, at, bytes]) =
            (members.seat.annex(self.votes.len())?, &*members.mine().bulletin);
        // SAFETY: the annex is long enough. All on this host have voted again, so none still reads the last bulletin.
        unsafe { host::copy_bytes(address, self.votes.as_ptr() as u64, self.votes.len()) };
        at.store(offset, Relaxed);
        bytes.store(self.votes.len() as u64, Relaxed);
        pinned.store(round, Release);
        Ok(())
    }

    fn read_bulletin(&mut self, members: &Members, round: u64) -> Result<Pace> {
        let (leader, [pinned, at, bytes]) = (members.leader(), &*members.board(members.leader()).bulletin);
        if pinned.load(Acquire) != round {
            return Ok(Pace::Waiting(1 << leader));
        }
        let bytes = bytes.load(Relaxed) as usize;
        let address = members.peer(leader).view(at.load(Relaxed), bytes)?;
        // SAFETY: the bulletin stays until this process has voted again.
        self.votes.extend_from_slice(unsafe { std::slice::from_raw_parts(address as *const u8, bytes) });
        self.unpack()
    }

    fn unpack(&mut self) -> Result<Pace> {
        let (garbled, mut rest) =
            (|| Error::Transport("The votes from another host are garbled".into()), &self.votes[..]);
        let places: &mut [u8] = bytemuck::cast_slice_mut(&mut self.payloads);
        for _ in 0..self.records.len() {
            let (Head { process, token, settled, payload, ballot }, after) =
                postcard::take_from_bytes(rest).map_err(|_| garbled())?;
            let (content, after) =
                after.split_at_checked(payload).filter(|_| payload <= PAYLOAD_BYTES).ok_or_else(garbled)?;
            let start = self.votes.len() - after.len();
            rest = after.get(ballot..).ok_or_else(garbled)?;
            *self.records.get_mut(process).ok_or_else(garbled)? =
                Record { token, settled, ballot: start..start + ballot };
            places[process * PAYLOAD_BYTES..][..payload].copy_from_slice(content);
        }
        Ok(Pace::Done)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn every_leader_ends_with_each_vote_once_and_has_few_partners() {
        for count in 2..=crate::MAX_RANKS {
            let leaders: Vec<usize> = (0..count).collect();
            let mut states: Vec<_> = leaders.iter().map(|&me| (hops(&leaders, me), 0, vec![me])).collect();
            let mut in_flight = BTreeMap::new();
            for me in leaders.iter().copied().cycle().take(20 * count) {
                let (hops, done, votes) = &mut states[me];
                match hops.get(*done) {
                    Some(&Hop::Give(to)) => assert!(in_flight.insert((me, to), votes.clone()).is_none()),
                    Some(&Hop::Add(from)) if in_flight.contains_key(&(from, me)) => {
                        votes.extend(&in_flight[&(from, me)])
                    }
                    Some(&Hop::Adopt(from)) if in_flight.contains_key(&(from, me)) => {
                        *votes = in_flight[&(from, me)].clone()
                    }
                    _ => continue,
                }
                *done += 1;
            }
            for (hops, done, mut votes) in states {
                votes.sort_unstable();
                assert!(done == hops.len() && votes == leaders && hops.len() <= 2 * count.ilog2() as usize + 2);
            }
        }
    }
}

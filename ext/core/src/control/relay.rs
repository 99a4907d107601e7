//! How the records of an agreement round cross nodes.
//!
//! Each node leader collects the records from its node's control segments. The leaders exchange all that they have by
//! recursive doubling, and each publishes the result in its control segment for the rest of its node.

use super::network::Network;
use super::segment::RELAYED_BYTES;
use super::{Members, Pace, each_of};
use ignis_error::{Error, Result};
use ignis_reduce::copy_bytes;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// One process's record. Its payload and its signature follow.
#[derive(Serialize, Deserialize)]
struct Head {
    process: usize,
    call_id: u64,
    settled: bool,
    payload: usize,
    signature: usize,
}

#[derive(Clone, Default)]
pub struct RelayedRecord {
    pub call_id: u64,
    pub settled: bool,
    payload_bytes: usize,
    /// Only a record without a call id brings its signature.
    signature: Range<usize>,
}

/// One step of the exchange, with the leader of another node.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Hop {
    Give(usize),
    Add(usize),
    /// Takes all the records, its own among them.
    Adopt(usize),
}

pub struct Relay {
    hops: Vec<Hop>,
    /// How far the round has got: 0 before the control segments have been read.
    done: usize,
    encoded: Vec<u8>,
    pub records: Vec<RelayedRecord>,
    /// The process whose refusal has ended the round instead, and its signature.
    pub refusal: Option<(usize, Vec<u8>)>,
    /// Room for each process's inline payload, at addresses that never change.
    payloads: Vec<u128>,
}

/// Nodes beyond a power of two hand their records to a partner first, and get all back at the end.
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
        let leaders: Vec<usize> = members.nodes().iter().map(|processes| processes[0]).collect();
        let hops =
            leaders.iter().position(|&leader| leader == members.me).map_or(vec![], |index| hops(&leaders, index));
        let (records, payloads) =
            (vec![RelayedRecord::default(); members.count()], vec![0; members.count() * RELAYED_BYTES / 16]);
        Self { hops, done: 0, encoded: vec![], records, refusal: None, payloads }
    }

    pub fn payload(&self, process: usize) -> u64 {
        (self.payloads.as_ptr() as usize + process * RELAYED_BYTES) as u64
    }

    pub fn inline_payload(&self, process: usize) -> &[u8] {
        &bytemuck::cast_slice(&self.payloads)[process * RELAYED_BYTES..][..self.records[process].payload_bytes]
    }

    pub fn signature(&self, process: usize) -> &[u8] {
        &self.encoded[self.records[process].signature.clone()]
    }

    pub fn begin(&mut self) {
        self.done = 0;
        self.encoded.clear();
    }

    /// Advances a round in which all on this node have posted, and none has refused.
    pub fn step(&mut self, members: &Members, network: &Network, round: u64) -> Result<Pace> {
        if members.me != members.leader() {
            return self.read_relayed(members, round);
        }
        if self.done == 0 {
            each_of(members.others() | 1 << members.me).for_each(|process| self.copy_record(members, process, round));
            self.done = 1;
        }
        let mut traffic = network.traffic();
        while let Some(&hop) = self.hops.get(self.done - 1) {
            match hop {
                Hop::Give(peer) => traffic.send_records(peer, round, &self.encoded),
                Hop::Add(peer) | Hop::Adopt(peer) => {
                    if hop == Hop::Adopt(peer) {
                        self.encoded.clear();
                    }
                    if !traffic.take_records(peer, round, &mut self.encoded) {
                        return Ok(Pace::Waiting(1 << peer));
                    }
                }
            }
            self.done += 1;
        }
        drop(traffic);
        if members.others() != 0 {
            self.publish_relayed(members, round)?;
        }
        self.unpack()
    }

    fn copy_record(&mut self, members: &Members, process: usize, round: u64) {
        let record = &members.segment(process).records[round as usize % 2];
        let (call_id, settled) = (record.call_id.load(Relaxed), record.settled.load(Relaxed));
        // SAFETY: a record stays as it is until its process has heard how the round went.
        let (payload, signature) =
            unsafe { (record.inline_payload(), if call_id == 0 { record.signature.get() } else { &[] }) };
        let head = Head { process, call_id, settled, payload: payload.len(), signature: signature.len() };
        self.encoded = postcard::to_extend(&head, std::mem::take(&mut self.encoded)).unwrap_or_default();
        self.encoded.extend_from_slice(payload);
        self.encoded.extend_from_slice(signature);
    }

    fn publish_relayed(&self, members: &Members, round: u64) -> Result<()> {
        let ((address, offset), [relayed_round, at, bytes]) =
            (members.own_segment.overflow(self.encoded.len())?, &*members.mine().relayed);
        // SAFETY: the overflow is long enough. All on this node have posted again, so none still reads the last
        // round's.
        unsafe { copy_bytes(address, self.encoded.as_ptr() as u64, self.encoded.len()) };
        at.store(offset, Relaxed);
        bytes.store(self.encoded.len() as u64, Relaxed);
        relayed_round.store(round, Release);
        Ok(())
    }

    fn read_relayed(&mut self, members: &Members, round: u64) -> Result<Pace> {
        let (leader, [relayed_round, at, bytes]) = (members.leader(), &*members.segment(members.leader()).relayed);
        if relayed_round.load(Acquire) != round {
            return Ok(Pace::Waiting(1 << leader));
        }
        let bytes = bytes.load(Relaxed) as usize;
        let address = members.peer(leader).view(at.load(Relaxed), bytes)?;
        // SAFETY: the leader keeps the records until this process has posted again.
        self.encoded.extend_from_slice(unsafe { std::slice::from_raw_parts(address as *const u8, bytes) });
        self.unpack()
    }

    fn unpack(&mut self) -> Result<Pace> {
        let (garbled, mut rest) =
            (|| Error::Transport("The agreement records from another node are garbled".into()), &self.encoded[..]);
        let places: &mut [u8] = bytemuck::cast_slice_mut(&mut self.payloads);
        for _ in 0..self.records.len() {
            let (Head { process, call_id, settled, payload, signature }, after) =
                postcard::take_from_bytes(rest).map_err(|_| garbled())?;
            let (content, after) =
                after.split_at_checked(payload).filter(|_| payload <= RELAYED_BYTES).ok_or_else(garbled)?;
            let start = self.encoded.len() - after.len();
            rest = after.get(signature..).ok_or_else(garbled)?;
            *self.records.get_mut(process).ok_or_else(garbled)? =
                RelayedRecord { call_id, settled, payload_bytes: payload, signature: start..start + signature };
            places[process * RELAYED_BYTES..][..payload].copy_from_slice(content);
        }
        Ok(Pace::Done)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn every_leader_ends_with_each_record_once_and_has_few_partners() {
        for count in 2..=ignis_plan::MAX_RANKS {
            let leaders: Vec<usize> = (0..count).collect();
            let mut states: Vec<_> = leaders.iter().map(|&me| (hops(&leaders, me), 0, vec![me])).collect();
            let mut in_flight = BTreeMap::new();
            for me in leaders.iter().copied().cycle().take(20 * count) {
                let (hops, done, encoded) = &mut states[me];
                match hops.get(*done) {
                    Some(&Hop::Give(to)) => assert!(in_flight.insert((me, to), encoded.clone()).is_none()),
                    Some(&Hop::Add(from)) if in_flight.contains_key(&(from, me)) => {
                        encoded.extend(&in_flight[&(from, me)])
                    }
                    Some(&Hop::Adopt(from)) if in_flight.contains_key(&(from, me)) => {
                        *encoded = in_flight[&(from, me)].clone()
                    }
                    _ => continue,
                }
                *done += 1;
            }
            for (hops, done, mut encoded) in states {
                encoded.sort_unstable();
                assert!(done == hops.len() && encoded == leaders && hops.len() <= 2 * count.ilog2() as usize + 2);
            }
        }
    }
}

//! How the records of an agreement round cross nodes.
//!
//! Each node leader sums up the records in its node's control segments. The leaders merge their summaries, and each publishes
//! the result in its control segment for the rest of its node. Only payloads and signatures travel one by one, so a repeated
//! call takes the same few bytes in a group of any size.

use super::network::Network;
use super::segment::RELAYED_BYTES;
use super::{Members, Pace};
use crate::set::Set;
use crate::topology::leaders::{Hop, hops};
use ignis_error::{Error, Result};

use ignis_reduce::copy_bytes;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// What the records of some processes come to. Their entries follow it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Summary {
    /// `None` if they differ.
    pub call_id: Option<u64>,
    pub settled: bool,
}

/// For a process that has a payload or a signature, which follow. Only a record without a call id brings its signature.
#[derive(Serialize, Deserialize)]
struct Entry {
    process: usize,
    payload: usize,
    signature: usize,
}

/// Where the parts of a process's entry are.
#[derive(Clone, Default)]
struct Located {
    payload_bytes: usize,
    signature: Range<usize>,
}

pub struct Relay {
    hops: Vec<Hop>,
    /// How far the round has got: 0 before the control segments have been read.
    done: usize,
    pub summary: Summary,
    entries: Vec<u8>,
    /// By process. It is empty in a round without entries.
    located: Vec<Located>,
    /// The process whose refusal has ended the round instead, and its signature.
    pub refusal: Option<(usize, Vec<u8>)>,
    /// Room for each process's inline payload, at addresses that never change.
    payloads: Vec<u128>,
}

impl Summary {
    fn merge(self, other: Self) -> Self {
        let call_id = if self.call_id == other.call_id { self.call_id } else { None };
        Self { call_id, settled: self.settled && other.settled }
    }
}

fn garbled() -> Error {
    Error::Transport("The agreement records from another node are garbled".into())
}

impl Relay {
    pub fn new(members: &Members) -> Self {
        let leaders: Vec<usize> = members.nodes().iter().map(|processes| processes[0]).collect();
        let hops =
            leaders.iter().position(|&leader| leader == members.me).map_or(vec![], |index| hops(&leaders, index));
        let payloads = vec![0; members.count() * RELAYED_BYTES / 16];
        Self { hops, done: 0, summary: Summary::default(), entries: vec![], located: vec![], refusal: None, payloads }
    }

    pub fn payload(&self, process: usize) -> u64 {
        (self.payloads.as_ptr() as usize + process * RELAYED_BYTES) as u64
    }

    pub fn inline_payload(&self, process: usize) -> &[u8] {
        let bytes = self.located.get(process).map_or(0, |located| located.payload_bytes);
        &bytemuck::cast_slice(&self.payloads)[process * RELAYED_BYTES..][..bytes]
    }

    pub fn signature(&self, process: usize) -> &[u8] {
        self.located.get(process).map_or(&[], |located| &self.entries[located.signature.clone()])
    }

    pub fn begin(&mut self) {
        self.done = 0;
        self.entries.clear();
        self.located.clear();
    }

    /// Advances a round in which all on this node have posted, and none has refused.
    pub fn step(&mut self, members: &Members, network: &Network, round: u64) -> Result<Pace> {
        if members.me != members.leader() {
            return self.read_relayed(members, round);
        }
        if self.done == 0 {
            let summaries = members.near().iter().map(|process| self.copy_record(members, process, round));
            self.summary = summaries.reduce(Summary::merge).unwrap_or_default();
            self.done = 1;
        }
        let mut traffic = network.traffic();
        while let Some(&hop) = self.hops.get(self.done - 1) {
            match hop {
                Hop::Give(peer) => traffic.send_records(peer, round, self.summary, &self.entries),
                Hop::Add(peer) | Hop::Adopt(peer) => {
                    if hop == Hop::Adopt(peer) {
                        self.entries.clear();
                    }
                    let Some(theirs) = traffic.take_records(peer, round, &mut self.entries) else {
                        return Ok(Pace::Waiting(Set::of(peer)));
                    };
                    self.summary = self.summary.merge(theirs);
                }
            }
            self.done += 1;
        }
        drop(traffic);
        if members.others().any() {
            self.publish_relayed(members, round)?;
        }
        self.unpack(members)
    }

    fn copy_record(&mut self, members: &Members, process: usize, round: u64) -> Summary {
        let record = &members.segment(process).records[round as usize % 2];
        let call_id = record.call_id.load(Relaxed);
        // SAFETY: a record stays as it is until its process has heard how the round went.
        let (payload, signature) =
            unsafe { (record.inline_payload(), if call_id == 0 { record.signature.get() } else { &[] }) };
        if !payload.is_empty() || !signature.is_empty() {
            let entry = Entry { process, payload: payload.len(), signature: signature.len() };
            self.entries = postcard::to_extend(&entry, std::mem::take(&mut self.entries)).unwrap_or_default();
            self.entries.extend_from_slice(payload);
            self.entries.extend_from_slice(signature);
        }
        Summary { call_id: Some(call_id), settled: record.settled.load(Relaxed) }
    }

    fn publish_relayed(&self, members: &Members, round: u64) -> Result<()> {
        let mut room = [0; 2 * size_of::<Summary>()];
        let summary = postcard::to_slice(&self.summary, &mut room).unwrap_or_default();
        let length = summary.len() + self.entries.len();
        let ((address, offset), [relayed_round, at, bytes]) =
            (members.own_segment.overflow(length)?, &*members.mine().relayed);
        // SAFETY: the overflow is long enough. All on this node have posted again, so none still reads the last
        // round's.
        unsafe {
            copy_bytes(address, summary.as_ptr() as u64, summary.len());
            copy_bytes(address + summary.len() as u64, self.entries.as_ptr() as u64, self.entries.len());
        }
        at.store(offset, Relaxed);
        bytes.store(length as u64, Relaxed);
        relayed_round.store(round, Release);
        Ok(())
    }

    fn read_relayed(&mut self, members: &Members, round: u64) -> Result<Pace> {
        let (leader, [relayed_round, at, bytes]) = (members.leader(), &*members.segment(members.leader()).relayed);
        if relayed_round.load(Acquire) != round {
            return Ok(Pace::Waiting(Set::of(leader)));
        }
        let bytes = bytes.load(Relaxed) as usize;
        let address = members.peer(leader).view(at.load(Relaxed), bytes)?;
        // SAFETY: the leader keeps the records until this process has posted again.
        let relayed = unsafe { std::slice::from_raw_parts(address as *const u8, bytes) };
        let entries;
        (self.summary, entries) = postcard::take_from_bytes(relayed).map_err(|_| garbled())?;
        self.entries.extend_from_slice(entries);
        self.unpack(members)
    }

    fn unpack(&mut self, members: &Members) -> Result<Pace> {
        let (mut rest, places) = (&self.entries[..], bytemuck::cast_slice_mut::<_, u8>(&mut self.payloads));
        while !rest.is_empty() {
            self.located.resize(members.count(), Located::default());
            let (Entry { process, payload, signature }, after) =
                postcard::take_from_bytes(rest).map_err(|_| garbled())?;
            let (content, after) =
                after.split_at_checked(payload).filter(|_| payload <= RELAYED_BYTES).ok_or_else(garbled)?;
            let start = self.entries.len() - after.len();
            rest = after.get(signature..).ok_or_else(garbled)?;
            *self.located.get_mut(process).ok_or_else(garbled)? =
                Located { payload_bytes: payload, signature: start..start + signature };
            places[process * RELAYED_BYTES..][..payload].copy_from_slice(content);
        }
        Ok(Pace::Done)
    }
}

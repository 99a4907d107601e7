//! The processes of a communicator, and the agreement with which every collective starts.
//!
//! An agreement is one round: each process posts a record in its control segment and reads everyone else's. A process
//! that refuses a call still posts one, so that no other waits for it. Either all go ahead or none does. Between nodes
//! the records are relayed, and a refusal is a control message that ends the round at once.

mod claims;
mod gather;
mod join;
mod members;
pub mod network;
mod relay;
mod rendezvous;
mod roster;
pub mod segment;
mod shrink;
mod split;
mod stall_detector;
mod trickle;
mod wait;

pub use claims::{Claim, Claims, PendingClaims};
pub use join::Terms;
pub use members::{Members, SHRINK_ADVICE};
pub use rendezvous::Proposal;
pub use shrink::Survivors;
pub use trickle::Trickle;
pub use wait::Pace;

use crate::set::Set;
use ignis_error::{Error, Result, bail};
use ignis_plan::RankMap;
use ignis_sys::Caller;
use network::ControlMessage;
use relay::Relay;
use segment::{MOST_SIGNATURE_BYTES, Record};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

/// A call in full. It is read only if the records' call ids differ.
#[derive(Serialize, Deserialize)]
struct Signature<'a> {
    /// What all must agree on.
    subject: &'a str,
    /// Follows the subject in an error message.
    detail: &'a str,
    content: std::result::Result<&'a [u8], &'a str>,
}

/// Encodes the signature of a call.
pub fn signature(subject: &str, detail: &str, content: &impl Serialize) -> Result<Vec<u8>> {
    let encoded = postcard::to_stdvec(content)
        .and_then(|content| postcard::to_stdvec(&Signature { subject, detail, content: Ok(&content) }));
    match encoded {
        Ok(bytes) if bytes.len() <= MOST_SIGNATURE_BYTES => Ok(bytes),
        _ => bail!(Argument, "The call has too many tensors: 100,000 always fit in one"),
    }
}

pub struct Group {
    pub members: Arc<Members>,
    round: u64,
    /// Whether the round is one that this process refused, and did not wait for.
    owes_wait: bool,
    issued_seqs: u64,
    /// `None` on one node.
    relay: Option<Box<Relay>>,
    /// The claims that are appended to this process's signatures, until a round has compared them.
    pub claims: Claims,
}

impl Group {
    fn new(members: Members) -> Self {
        let (relay, members) = (members.network().map(|_| Relay::new(&members).into()), Arc::new(members));
        members.network().into_iter().for_each(|network| _ = network.members.set(Arc::downgrade(&members)));
        Self { members, round: 0, owes_wait: false, issued_seqs: 0, relay, claims: Claims::default() }
    }

    pub fn round(&self) -> u64 {
        self.round
    }

    /// Takes the next `count` sequence numbers, as every process must. Returns the first.
    pub fn take_seqs(&mut self, count: usize) -> u64 {
        self.issued_seqs += count as u64;
        self.issued_seqs - count as u64 + 1
    }

    fn record_of(&self, process: usize) -> &Record {
        &self.members.segment(process).records[self.round as usize % 2]
    }

    /// For each rank, where its process's payload is in rounds of that parity.
    pub fn payloads(&self, parity: usize) -> Vec<u64> {
        let of_process = |process: usize| match &self.relay {
            Some(relay) => relay.payload(process),
            None => self.members.segment(process).records[parity].payload.0.address(),
        };
        let ranks = &self.members.ranks;
        (0..ranks.size()).map(|rank| of_process(ranks.process_of(rank))).collect()
    }

    /// What a process has sent inline in the round that has just ended.
    fn inline_payload(&self, process: usize) -> &[u8] {
        match &self.relay {
            Some(relay) => relay.inline_payload(process),
            // SAFETY: the payloads stay until this process has posted again, which takes `&mut self`.
            None => unsafe { self.record_of(process).inline_payload() },
        }
    }

    /// The processes that wait in a round which this one has not begun, and have no message on its way here.
    pub fn waiting_ahead(&self) -> Set {
        let near = self.members.others_where(|process| {
            let record = &self.members.segment(process).records[(self.round as usize + 1) % 2];
            record.round.load(Acquire) == self.round + 1 && !record.refuses.load(Relaxed)
        });
        let Some(network) = self.members.network() else { return near };
        let answers = network.state().answers.clone();
        let ahead = answers.iter().filter(|(process, (status, _))| {
            status.accepted == self.round + 1 && status.messages == network.traffic().messages_collected(**process)
        });
        near | self.members.far(ahead.map(|(&process, _)| process).collect())
    }

    fn post(
        &mut self,
        timeout: Duration,
        call_id: u64,
        signature: &[u8],
        fill: impl FnOnce(&Record),
        caller: &mut dyn Caller,
    ) -> Result<()> {
        if std::mem::take(&mut self.owes_wait) {
            Self::await_records(&self.members, self.round, timeout, || Ok(Pace::Done), caller)?;
        }
        self.round += 1;
        let record = self.record_of(self.members.me);
        // A call id always stands for the same signature, so a repeat need not write it.
        if call_id == 0 || record.call_id.load(Relaxed) != call_id {
            // SAFETY: all have posted in the last round, so all are done with the one before it.
            unsafe { record.signature.set(signature) };
        }
        fill(record);
        record.call_id.store(call_id, Relaxed);
        record.round.store(self.round, Release);
        self.members.network().into_iter().for_each(|network| network.activity.round.store(self.round, Release));
        Ok(())
    }

    /// Waits for the records on this node, and then until `relay` is done.
    fn await_records(
        members: &Members,
        round: u64,
        timeout: Duration,
        mut relay: impl FnMut() -> Result<Pace> + Send,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        // A process that has refused the call may leave.
        let needed = || members.needed_in(round) & !members.refusing(round);
        let step = || match members.others_where(|process| !members.has_posted(process, round)) {
            Set::NONE => relay(),
            absent => Ok(Pace::Waiting(absent)),
        };
        members.drive_within(timeout, needed, true, caller, step)
    }

    /// One round. Returns whether all gave the same `call_id`, and it is not 0: then they are known to agree.
    /// `settled` says that the process's tensors are ready. `write_payload` writes its payload to an address, and returns
    /// its length.
    pub fn agree(
        &mut self,
        call_id: u64,
        settled: bool,
        signature: &[u8],
        write_payload: impl Fn(u64) -> usize,
        caller: &mut dyn Caller,
    ) -> Result<bool> {
        self.agree_within(self.members.timeout, call_id, settled, signature, write_payload, caller)
    }

    /// As [`Self::agree`], with another timeout than the group's.
    pub fn agree_within(
        &mut self,
        timeout: Duration,
        call_id: u64,
        settled: bool,
        signature: &[u8],
        write_payload: impl Fn(u64) -> usize,
        caller: &mut dyn Caller,
    ) -> Result<bool> {
        if self.claims.is_empty() {
            return self.run_round(timeout, call_id, settled, signature, write_payload, caller);
        }
        // Without a call id, every process reads the signatures.
        let claims = postcard::to_stdvec(&self.claims).unwrap_or_default();
        self.run_round(timeout, 0, settled, &[signature, &claims].concat(), write_payload, caller)
    }

    fn run_round(
        &mut self,
        timeout: Duration,
        call_id: u64,
        settled: bool,
        signature: &[u8],
        write_payload: impl Fn(u64) -> usize,
        caller: &mut dyn Caller,
    ) -> Result<bool> {
        let fill = |record: &Record| {
            record.payload_bytes.store(write_payload(record.payload.0.address()) as u32, Relaxed);
            record.settled.store(settled, Relaxed);
            record.refuses.store(false, Relaxed);
        };
        self.post(timeout, call_id, signature, fill, caller)?;
        let (members, round) = (&*self.members, self.round);
        let Some((relay, network)) = self.relay.as_mut().zip(members.network()) else {
            Self::await_records(members, round, timeout, || Ok(Pace::Done), caller)?;
            members.wake(members.others());
            return Ok(call_id != 0
                && members
                    .others_where(|process| self.record_of(process).call_id.load(Relaxed) != call_id)
                    .is_empty());
        };

        members.wake(Set::of(members.leader()) & members.others());
        network.activity.accepted.store(round, Release);
        network.activity.is_agreeing.store(true, Relaxed);
        relay.begin();
        let step = || {
            relay.refusal = network.refusal(round);
            match members.refusing(round) {
                _ if relay.refusal.is_some() => Ok(Pace::Done),
                // Other nodes may have gone ahead, so an error here cannot be a mere refusal.
                Set::NONE => relay
                    .step(members, network, round)
                    .map_err(|error| members.give_up(&format!("has failed: {error}"))),
                refusing => Ok(Pace::Waiting(refusing)),
            }
        };
        let outcome = Self::await_records(members, round, timeout, step, caller);
        network.activity.is_agreeing.store(false, Relaxed);
        outcome?;
        members.wake(members.others());
        if relay.refusal.is_some() || relay.summary.call_id.is_some() {
            return Ok(relay.refusal.is_none() && call_id != 0);
        }
        // The ids differ, and records with an id were relayed without their signatures.
        self.run_round(timeout, 0, settled, signature, &write_payload as &dyn Fn(u64) -> usize, caller)
    }

    pub fn all_settled(&self) -> bool {
        let on_segments = || (0..self.members.count()).all(|process| self.record_of(process).settled.load(Relaxed));
        self.relay.as_ref().map_or_else(on_segments, |relay| relay.summary.settled)
    }

    /// Refuses the next call, and does not wait for the others to get there.
    pub fn refuse(&mut self, reason: &str, caller: &mut dyn Caller) -> Result<()> {
        let reason: String = reason.chars().take(1000).collect();
        let signature =
            postcard::to_stdvec(&Signature { subject: "", detail: "", content: Err(&reason) }).unwrap_or_default();
        self.post(self.members.timeout, 0, &signature, |record| record.refuses.store(true, Relaxed), caller)?;
        self.members.wake(self.members.others());
        if let Some(network) = self.members.network() {
            network.announce(ControlMessage::Refusal { round: self.round, process: self.members.me, signature });
        }
        self.owes_wait = true;
        Ok(())
    }

    /// What each process's signature holds in the round that has just ended, if all are for the same call and the
    /// ranks' claims agree.
    pub fn contents<T: DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        // SAFETY: the signatures stay until this process has posted again, which takes `&mut self`.
        let on_segment = |process| unsafe { self.record_of(process).signature.get() };
        let signature = |process| match self.relay.as_ref().map(|relay| (relay, &relay.refusal)) {
            None => on_segment(process),
            Some((relay, None)) => relay.signature(process),
            Some((_, Some((refuser, signature)))) => {
                if process == *refuser {
                    signature
                } else {
                    on_segment(self.members.me)
                }
            }
        };
        let signatures = (0..self.members.count()).map(signature);
        let contents = compare_signatures(self.members.me, &self.members.ranks, signatures.clone())?;
        let compared = Claims::compare(signatures.filter_map(claims_after), &self.members.ranks);
        self.claims = Claims::default();
        compared.map(|()| contents)
    }
}

impl Members {
    fn has_posted(&self, process: usize, round: u64) -> bool {
        self.segment(process).records[round as usize % 2].round.load(Acquire) == round
    }

    /// The other processes on this node that have refused in the round.
    fn refusing(&self, round: u64) -> Set {
        let refuses = |process| self.segment(process).records[round as usize % 2].refuses.load(Relaxed);
        self.others_where(|process| self.has_posted(process, round) && refuses(process))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.members.leave();
    }
}

/// The claims that follow a signature, if any do.
fn claims_after(signature: &[u8]) -> Option<Claims> {
    let (_, rest) = postcard::take_from_bytes::<Signature>(signature).ok()?;
    postcard::from_bytes(rest).ok()
}

/// The contents of all signatures, or the mismatch as process `me` words it.
fn compare_signatures<'a, T: DeserializeOwned>(
    me: usize,
    ranks: &RankMap,
    signatures: impl Iterator<Item = &'a [u8]>,
) -> Result<Vec<T>> {
    let unreadable = |_| Error::Mismatch("Another process's signature cannot be read".into());
    let signatures: Vec<Signature> =
        signatures.map(postcard::from_bytes).collect::<postcard::Result<_>>().map_err(unreadable)?;
    let Signature { subject, detail, .. } = signatures[me];
    let read = |(process, theirs): (usize, &Signature)| {
        let (mine, other) = (ranks.first_of(me), ranks.first_of(process));
        match theirs.content {
            Err(reason) => {
                bail!(Mismatch, "Rank {mine} asked for {subject}{detail}, but rank {other} refused the call: {reason}")
            }
            Ok(_) if theirs.subject != subject => {
                bail!(
                    Mismatch,
                    "Rank {mine} asked for {subject}{detail}, but rank {other} for {}{}",
                    theirs.subject,
                    theirs.detail
                )
            }
            Ok(content) => postcard::from_bytes(content).map_err(unreadable),
        }
    };
    signatures.iter().enumerate().map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(me: usize, signatures: &[Vec<u8>]) -> Result<Vec<u32>> {
        compare_signatures(me, &RankMap::new([1, 3, 2]), signatures.iter().map(Vec::as_slice))
    }

    #[test]
    fn signatures_on_one_subject_give_their_contents() {
        assert_eq!(count(1, &[5u32, 6, 7].map(|number| signature("gather", "", &number).unwrap())), Ok(vec![5, 6, 7]));
    }

    #[test]
    fn every_process_sees_a_difference_and_both_sides_of_it() {
        let signatures = ["sum", "sum", "max"].map(|op| signature(op, " of 4", &0u32).unwrap());
        for me in 0..3 {
            let Err(Error::Mismatch(text)) = count(me, &signatures) else { panic!("process {me} went ahead") };
            assert!(text.contains("sum of 4") && text.contains("max of 4") && text.contains("ank 4 "), "{text}");
        }
    }
}

//! The processes of a communicator, and the agreement with which every collective starts.
//!
//! An agreement is a round: each process posts a vote on its board and reads everyone else's. A process that
//! refuses a call still votes, so that no other waits for it. Either all go ahead or none does. Between
//! hosts, votes are relayed, and a refusal is news that ends the round at once.

pub mod board;
mod claims;
mod join;
mod members;
pub mod network;
mod relay;
pub mod rendezvous;
mod shrink;
mod split;
mod vigil;
mod wait;
mod wire;

pub use claims::{Claims, PendingClaims};
use members::Roster;
pub use members::{Members, Set, each_of};
pub use shrink::Survivors;
pub use wait::Pace;

use crate::{Caller, Error, Result, bail};
use board::{MOST_BALLOT_BYTES, Vote};
use network::News;
use relay::Relay;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The long form of a vote, which is read only if the votes' tokens differ.
#[derive(Serialize, Deserialize)]
struct Ballot<'a> {
    /// What all must agree on.
    subject: &'a str,
    /// Goes on from the subject, in an error.
    detail: &'a str,
    content: std::result::Result<&'a [u8], &'a str>,
}

/// Encodes a vote for a call.
pub fn ballot(subject: &str, detail: &str, content: &impl Serialize) -> Result<Vec<u8>> {
    let encoded = postcard::to_stdvec(content)
        .and_then(|content| postcard::to_stdvec(&Ballot { subject, detail, content: Ok(&content) }));
    match encoded {
        Ok(bytes) if bytes.len() <= MOST_BALLOT_BYTES => Ok(bytes),
        _ => bail!(Argument, "The call has too many tensors: 100,000 always fit in one"),
    }
}

pub struct Group {
    pub members: Arc<Members>,
    round: u64,
    /// Whether the round is one that this process refused, and did not wait for.
    owes_wait: bool,
    marks: u64,
    /// Between hosts.
    relay: Option<Box<Relay>>,
    /// They follow this process's ballots, until a round has compared them.
    pub claims: Claims,
}

impl Group {
    pub fn new(members: Members) -> Self {
        let (relay, members) = (members.network().map(|_| Relay::new(&members).into()), Arc::new(members));
        members.network().into_iter().for_each(|network| _ = network.members.set(Arc::downgrade(&members)));
        Self { members, round: 0, owes_wait: false, marks: 0, relay, claims: Claims::default() }
    }

    pub fn round(&self) -> u64 {
        self.round
    }

    /// Takes the next `count` marks, as every process must. Returns the first.
    pub fn take_marks(&mut self, count: usize) -> u64 {
        self.marks += count as u64;
        self.marks - count as u64 + 1
    }

    fn vote_of(&self, process: usize) -> &Vote {
        &self.members.board(process).votes[self.round as usize % 2]
    }

    /// Where a process's payload is in rounds of that parity.
    pub fn payload(&self, process: usize, parity: usize) -> u64 {
        let on_board = || self.members.board(process).votes[parity].payload.0.address();
        self.relay.as_ref().map_or_else(on_board, |relay| relay.payload(process))
    }

    /// Those that wait in a round which this process has not begun, and have no letter on its way here.
    pub fn waiting_ahead(&self) -> Set {
        let near = self.members.others_where(|process| {
            let vote = &self.members.board(process).votes[(self.round as usize + 1) % 2];
            vote.round.load(Acquire) == self.round + 1 && !vote.refuses.load(Relaxed)
        });
        let Some(network) = self.members.network() else { return near };
        let answers = network.knowledge().answers.clone();
        let ahead = answers.iter().filter(|(process, (status, _))| {
            status.voted == self.round + 1 && status.letters == network.traffic().letters_collected(**process)
        });
        near | self.members.far(ahead.fold(0, |set, (process, _)| set | 1 << process))
    }

    fn post(&mut self, token: u64, ballot: &[u8], fill: impl FnOnce(&Vote), caller: &mut dyn Caller) -> Result<()> {
        if std::mem::take(&mut self.owes_wait) {
            Self::await_votes(&self.members, self.round, || Ok(Pace::Done), caller)?;
        }
        self.round += 1;
        let vote = self.vote_of(self.members.me);
        // One token has one ballot.
        if token == 0 || vote.token.load(Relaxed) != token {
            // SAFETY: all have voted in the last round, so all are done with the one before it.
            unsafe { vote.ballot.set(ballot) };
        }
        fill(vote);
        vote.token.store(token, Relaxed);
        vote.round.store(self.round, Release);
        self.members.network().into_iter().for_each(|network| network.doings.round.store(self.round, Release));
        Ok(())
    }

    /// Waits for the votes on this host, and then until `relay` is done.
    fn await_votes(
        members: &Members,
        round: u64,
        mut relay: impl FnMut() -> Result<Pace> + Send,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        // Whoever has refused the call is free to go.
        let needed = || members.needed_in(round) & !members.refusing(round);
        let step = || match members.others_where(|process| !members.has_voted(process, round)) {
            0 => relay(),
            absent => Ok(Pace::Waiting(absent)),
        };
        members.pursue(needed, true, caller, step)
    }

    /// One round. Returns whether all gave the same `token`, and it is not 0: then they are known to agree.
    /// `settled` says that the process's tensors are ready. `ride` writes its payload to an address, and returns
    /// its length.
    pub fn vote(
        &mut self,
        token: u64,
        settled: bool,
        ballot: &[u8],
        ride: impl Fn(u64) -> usize,
        caller: &mut dyn Caller,
    ) -> Result<bool> {
        if self.claims.is_empty() {
            return self.cast_vote(token, settled, ballot, ride, caller);
        }
        // Without a token, every process reads the ballots.
        let claims = postcard::to_stdvec(&self.claims).unwrap_or_default();
        self.cast_vote(0, settled, &[ballot, &claims].concat(), ride, caller)
    }

    fn cast_vote(
        &mut self,
        token: u64,
        settled: bool,
        ballot: &[u8],
        ride: impl Fn(u64) -> usize,
        caller: &mut dyn Caller,
    ) -> Result<bool> {
        let fill = |vote: &Vote| {
            vote.payload_bytes.store(ride(vote.payload.0.address()) as u32, Relaxed);
            vote.settled.store(settled, Relaxed);
            vote.refuses.store(false, Relaxed);
        };
        self.post(token, ballot, fill, caller)?;
        let (members, round) = (&*self.members, self.round);
        let Some((relay, network)) = self.relay.as_mut().zip(members.network()) else {
            Self::await_votes(members, round, || Ok(Pace::Done), caller)?;
            members.ring(members.others());
            return Ok(
                token != 0 && members.others_where(|process| self.vote_of(process).token.load(Relaxed) != token) == 0
            );
        };

        members.ring(1 << members.leader() & members.others());
        network.doings.voted.store(round, Release);
        network.doings.is_voting.store(true, Relaxed);
        relay.begin();
        let step = || {
            relay.refusal = network.refusal(round);
            match members.refusing(round) {
                _ if relay.refusal.is_some() => Ok(Pace::Done),
                // Other hosts may have gone ahead, so an error here cannot be a mere refusal.
                0 => relay
                    .step(members, network, round)
                    .map_err(|error| members.give_up(&format!("has failed: {error}"))),
                refusing => Ok(Pace::Waiting(refusing)),
            }
        };
        let outcome = Self::await_votes(members, round, step, caller);
        network.doings.is_voting.store(false, Relaxed);
        outcome?;
        members.ring(members.others());
        let all_gave = |token: u64| relay.records.iter().all(|record| record.token == token);
        if relay.refusal.is_some() || all_gave(token) {
            return Ok(relay.refusal.is_none() && token != 0);
        }
        // A vote with a token has travelled without its ballot.
        self.cast_vote(0, settled, ballot, &ride as &dyn Fn(u64) -> usize, caller)
    }

    pub fn all_settled(&self) -> bool {
        let on_boards = || (0..self.members.count()).all(|process| self.vote_of(process).settled.load(Relaxed));
        self.relay.as_ref().map_or_else(on_boards, |relay| relay.records.iter().all(|record| record.settled))
    }

    /// Votes against the next call, and does not wait for the others to get there.
    pub fn refuse(&mut self, reason: &str, caller: &mut dyn Caller) -> Result<()> {
        let reason: String = reason.chars().take(1000).collect();
        let ballot =
            postcard::to_stdvec(&Ballot { subject: "", detail: "", content: Err(&reason) }).unwrap_or_default();
        self.post(0, &ballot, |vote| vote.refuses.store(true, Relaxed), caller)?;
        self.members.ring(self.members.others());
        if let Some(network) = self.members.network() {
            network.announce(News::Refusal { round: self.round, process: self.members.me, ballot });
        }
        self.owes_wait = true;
        Ok(())
    }

    /// What each process's ballot holds in the round that has just ended, if all are for the same call and the
    /// ranks' claims agree.
    pub fn contents<T: DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        // SAFETY: the ballots stay until this process has voted again, which takes `&mut self`.
        let on_board = |process| unsafe { self.vote_of(process).ballot.get() };
        let ballot = |process| match self.relay.as_ref().map(|relay| (relay, &relay.refusal)) {
            None => on_board(process),
            Some((relay, None)) => relay.ballot(process),
            Some((_, Some((refuser, ballot)))) => {
                if process == *refuser {
                    ballot
                } else {
                    on_board(self.members.me)
                }
            }
        };
        let ballots = (0..self.members.count()).map(ballot);
        let contents = tally(self.members.me, self.members.each, ballots.clone())?;
        let claims = claims_after(ballots);
        self.claims = Claims::default();
        claims.compare().map(|()| contents)
    }

    /// Gives every process everyone's value.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        subject: &str,
        value: &T,
        caller: &mut dyn Caller,
    ) -> Result<Vec<T>> {
        self.vote(0, true, &ballot(subject, "", value)?, |_| 0, caller)?;
        self.contents()
    }

    /// The same for bytes of any length.
    pub fn gather_bytes(&mut self, subject: &str, bytes: &[u8], caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>> {
        let (mut pieces, mut all) = (bytes.chunks(1 << 20), vec![vec![]; self.members.count()]);
        loop {
            let piece = pieces.next().unwrap_or_default().to_vec();
            let round = self.gather(subject, &(piece, pieces.len() > 0), caller)?;
            all.iter_mut().zip(&round).for_each(|(bytes, (piece, _))| bytes.extend(piece));
            if !round.iter().any(|(_, more)| *more) {
                return Ok(all);
            }
        }
    }
}

impl Members {
    fn has_voted(&self, process: usize, round: u64) -> bool {
        self.board(process).votes[round as usize % 2].round.load(Acquire) == round
    }

    /// Those on this host that have refused in the round.
    fn refusing(&self, round: u64) -> Set {
        let refuses = |process| self.board(process).votes[round as usize % 2].refuses.load(Relaxed);
        self.others_where(|process| self.has_voted(process, round) && refuses(process))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.members.leave();
    }
}

/// The claims that follow the ballots.
fn claims_after<'a>(ballots: impl Iterator<Item = &'a [u8]>) -> Claims {
    let mut all = Claims::default();
    for ballot in ballots {
        if let Ok((_, rest)) = postcard::take_from_bytes::<Ballot>(ballot)
            && let Ok(claims) = postcard::from_bytes(rest)
        {
            all.merge(claims);
        }
    }
    all
}

/// What process `me` makes of everyone's ballots.
fn tally<'a, T: DeserializeOwned>(me: usize, each: usize, ballots: impl Iterator<Item = &'a [u8]>) -> Result<Vec<T>> {
    let unreadable = |_| Error::Mismatch("Another process's vote cannot be read".into());
    let ballots: Vec<Ballot> =
        ballots.map(postcard::from_bytes).collect::<postcard::Result<_>>().map_err(unreadable)?;
    let Ballot { subject, detail, .. } = ballots[me];
    let read = |(process, theirs): (usize, &Ballot)| {
        let (mine, other) = (me * each, process * each);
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
    ballots.iter().enumerate().map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(me: usize, ballots: &[Vec<u8>]) -> Result<Vec<u32>> {
        tally(me, 2, ballots.iter().map(Vec::as_slice))
    }

    #[test]
    fn ballots_on_one_subject_give_their_contents() {
        assert_eq!(count(1, &[5u32, 6, 7].map(|number| ballot("gather", "", &number).unwrap())), Ok(vec![5, 6, 7]));
    }

    #[test]
    fn every_process_sees_a_difference_and_both_sides_of_it() {
        let ballots = ["sum", "sum", "max"].map(|op| ballot(op, " of 4", &0u32).unwrap());
        for me in 0..3 {
            let Err(Error::Mismatch(text)) = count(me, &ballots) else { panic!("process {me} went ahead") };
            assert!(text.contains("sum of 4") && text.contains("max of 4") && text.contains("ank 4 "), "{text}");
        }
    }
}

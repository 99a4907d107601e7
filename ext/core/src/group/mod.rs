//! The processes of a communicator, and the agreement with which every collective starts.
//!
//! An agreement is a round: each process posts a vote on its board and reads everyone else's. A process that
//! refuses a call still votes, so that no other waits for it. Either all go ahead or none does.

pub mod board;
mod members;
pub mod rendezvous;
mod shrink;
mod wait;

pub use members::{Members, Set, each_of};
pub use wait::Pace;

use crate::{Caller, Error, Result, bail};
use board::{MOST_BALLOT_BYTES, Vote};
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
}

impl Group {
    pub fn new(members: Members) -> Self {
        Self { members: members.into(), round: 0, owes_wait: false, marks: 0 }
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

    fn absent(&self) -> Set {
        self.members.others_where(|process| self.vote_of(process).round.load(Acquire) != self.round)
    }

    /// Those that wait in a round which this process has not begun.
    pub fn waiting_ahead(&self) -> Set {
        self.members.others_where(|process| {
            let vote = &self.members.board(process).votes[(self.round as usize + 1) % 2];
            vote.round.load(Acquire) == self.round + 1 && !vote.refuses.load(Relaxed)
        })
    }

    fn post(&mut self, token: u64, ballot: &[u8], fill: impl FnOnce(&Vote), caller: &mut dyn Caller) -> Result<()> {
        if std::mem::take(&mut self.owes_wait) {
            self.await_votes(caller)?;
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
        Ok(())
    }

    fn await_votes(&self, caller: &mut dyn Caller) -> Result<()> {
        // Whoever has refused the call is free to go.
        let has_refused = |vote: &Vote| vote.round.load(Acquire) == self.round && vote.refuses.load(Relaxed);
        let needed = || self.members.others_where(|process| !has_refused(self.vote_of(process)));
        self.members.pursue(needed, true, caller, || Ok(Pace::until_none_of(self.absent())))
    }

    /// One round. Returns whether all gave the same `token`, and it is not 0: then they are known to agree.
    /// `settled` says that the process's tensors are ready, and `ride` writes its payload to an address.
    pub fn vote(
        &mut self,
        token: u64,
        settled: bool,
        ballot: &[u8],
        ride: impl FnOnce(u64),
        caller: &mut dyn Caller,
    ) -> Result<bool> {
        let fill = |vote: &Vote| {
            ride(vote.payload.0.address());
            vote.settled.store(settled, Relaxed);
            vote.refuses.store(false, Relaxed);
        };
        self.post(token, ballot, fill, caller)?;
        self.await_votes(caller)?;
        self.members.ring(self.members.others());
        Ok(token != 0 && self.members.others_where(|process| self.vote_of(process).token.load(Relaxed) != token) == 0)
    }

    pub fn all_settled(&self) -> bool {
        (0..self.members.count()).all(|process| self.vote_of(process).settled.load(Relaxed))
    }

    /// Votes against the next call, and does not wait for the others to get there.
    pub fn refuse(&mut self, reason: &str, caller: &mut dyn Caller) -> Result<()> {
        let reason: String = reason.chars().take(1000).collect();
        let ballot =
            postcard::to_stdvec(&Ballot { subject: "", detail: "", content: Err(&reason) }).unwrap_or_default();
        self.post(0, &ballot, |vote| vote.refuses.store(true, Relaxed), caller)?;
        self.members.ring(self.members.others());
        self.owes_wait = true;
        Ok(())
    }

    /// What each process's ballot holds in the round that has just ended, if all are for the same call.
    pub fn contents<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        // SAFETY: the ballots stay until this process has voted again, which takes `&mut self`.
        let ballots = (0..self.members.count()).map(|process| unsafe { self.vote_of(process).ballot.get() });
        tally(self.members.me, self.members.each, ballots)
    }

    /// Gives every process everyone's value.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        subject: &str,
        value: &T,
        caller: &mut dyn Caller,
    ) -> Result<Vec<T>> {
        self.vote(0, true, &ballot(subject, "", value)?, |_| {}, caller)?;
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

impl Drop for Group {
    fn drop(&mut self) {
        self.members.leave();
    }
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

//! The processes of a communicator, and the agreement with which every collective starts.

use crate::dtype::Reduction;
use crate::plan::Algorithm;
use crate::{Error, Result, bail};
use std::fmt;

/// All that processes must agree on before a tensor is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    pub call: &'static str,
    pub reduction: Option<Reduction>,
    pub root: Option<usize>,
    /// The bytes that the whole call moves.
    pub bytes: usize,
    /// A hash of how those bytes divide into transfers.
    pub sizes: u64,
    pub algorithm: Algorithm,
    /// A hash of the plan, or 0 where none runs.
    pub plan: u64,
}

impl Signature {
    /// A call that moves nothing.
    pub fn of(call: &'static str) -> Self {
        Self { call, reduction: None, root: None, bytes: 0, sizes: 0, algorithm: Algorithm::Direct, plan: 0 }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} of {} bytes", self.call, self.bytes)?;
        if let Some(Reduction { dtype, op }) = self.reduction {
            write!(out, " ({op} of {} {dtype})", self.bytes / dtype.bytes())?;
        }
        if let Some(root) = self.root {
            write!(out, " with root {root}")?;
        }
        write!(out, " by {} (sizes {:x}, plan {:x})", self.algorithm, self.sizes, self.plan)
    }
}

/// One process's word on one call. A process that refuses a call still votes, so that no other waits for it.
#[derive(Clone, Debug)]
struct Vote {
    sequence: u64,
    proposal: Result<Signature>,
}

/// A group of one process, whose own vote is all the votes.
#[derive(Default)]
pub struct Group {
    sequence: u64,
}

impl Group {
    pub fn agree(&mut self, proposal: Result<Signature>) -> Result<()> {
        self.sequence += 1;
        decide(0, &[Vote { sequence: self.sequence, proposal }])
    }
}

/// What process `me` makes of everyone's votes. Either all go ahead or none does.
fn decide(me: usize, votes: &[Vote]) -> Result<()> {
    let mine = votes[me].proposal.as_ref().map_err(Error::clone)?;
    for (rank, vote) in votes.iter().enumerate() {
        match &vote.proposal {
            Ok(theirs) if theirs == mine && vote.sequence == votes[me].sequence => {}
            Ok(theirs) => {
                let (my_call, their_call) = (votes[me].sequence, vote.sequence);
                bail!(
                    Mismatch,
                    "Rank {me} asked for {mine} as call {my_call}, but rank {rank} for {theirs} as call {their_call}"
                )
            }
            Err(refusal) => bail!(Mismatch, "Rank {me} asked for {mine}, but rank {rank} refused the call: {refusal}"),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Op};

    fn vote(bytes: usize) -> Vote {
        let reduction = Some(Reduction { dtype: DType::Float32, op: Op::Sum });
        let signature = Signature { reduction, bytes, ..Signature::of("all_reduce") };
        Vote { sequence: 7, proposal: Ok(signature) }
    }

    #[test]
    fn equal_votes_pass() {
        assert_eq!(decide(1, &[vote(16), vote(16), vote(16)]), Ok(()));
    }

    #[test]
    fn every_process_sees_a_difference_and_both_sides_of_it() {
        for me in 0..3 {
            let Err(Error::Mismatch(text)) = decide(me, &[vote(16), vote(16), vote(8)]) else {
                panic!("process {me} went ahead")
            };
            assert!(text.contains("sum of 4 float32") && text.contains("sum of 2 float32"), "{text}");
        }
        assert!(decide(0, &[vote(16), Vote { sequence: 8, ..vote(16) }]).is_err());
    }

    #[test]
    fn a_refusal_is_its_own_error_at_home_and_a_mismatch_elsewhere() {
        let refusal = Error::Argument("Expected 4 tensors, got 3".into());
        let votes = [vote(16), Vote { sequence: 7, proposal: Err(refusal.clone()) }];
        assert_eq!(decide(1, &votes), Err(refusal));
        assert!(
            matches!(decide(0, &votes), Err(Error::Mismatch(text)) if text.contains("rank 1 refused the call: Expected 4"))
        );
    }
}

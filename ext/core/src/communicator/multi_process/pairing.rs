//! Whether a message that a receive meets may belong to an earlier step of the program.
//!
//! A program that rescues an error may repeat the call, or skip the rest of its step. If it skips a receive, every later one
//! gets the step before's message. So the first message of each pair after an error is looked at, and if there are signs of a
//! skip, the communicator fails.

use crate::communicator::request::Pair;
use rustc_hash::FxHashSet;

/// The call that has raised.
#[derive(Clone, Copy, PartialEq)]
pub enum Failed {
    /// It began after that agreement round.
    Collective(u64),
    /// A lone `send`, which this process has refused.
    Send,
    /// A lone `recv`, which has left its message pending.
    Receive,
    /// Any other with messages. It has used up its own.
    Exchange,
}

struct LastError {
    call: Failed,
    /// The last agreement round before the program heard of the error.
    round: u64,
    /// The round after which this process has last sent since.
    last_send: Option<u64>,
    /// The pairs that have delivered since. A skipped message would have come first.
    delivered: FxHashSet<Pair>,
}

/// The oldest message of a pair.
pub struct Oldest {
    /// The last round before it was sent, and before the pair's newest message was.
    pub round: u64,
    pub newest_round: u64,
    pub is_refusal: bool,
}

#[derive(Default)]
pub struct Pairing(Option<LastError>);

impl Pairing {
    pub fn note_error(&mut self, call: Failed, round: u64) {
        // A second refused send is a send since the first.
        let repeats = |last: &LastError| call == Failed::Send && last.call == call && last.delivered.is_empty();
        let last_send = self.0.as_ref().is_some_and(repeats).then_some(round);
        self.0 = Some(LastError { call, round, last_send, delivered: FxHashSet::default() });
    }

    pub fn note_send(&mut self, round: u64) {
        if let Some(error) = &mut self.0 {
            error.last_send = Some(round);
        }
    }

    pub fn note_delivery(&mut self, pairs: &[Pair]) {
        if let Some(error) = &mut self.0 {
            error.delivered.extend(pairs);
        }
    }

    /// Whether the pair's next message has to be looked at.
    pub fn watches(&self, pair: Pair) -> bool {
        self.0.as_ref().is_some_and(|error| !error.delivered.contains(&pair))
    }

    /// For a pair that is watched. `now` is this process's last round.
    pub fn may_have_skipped(&self, oldest: Oldest, now: u64) -> bool {
        let Some(error) = self.0.as_ref().filter(|error| oldest.round <= error.round) else { return false };
        let has_made_collective = now > error.round;
        let has_begun_a_step = error.last_send.is_some_and(|round| round > error.round);
        match error.call {
            Failed::Collective(before) => {
                has_made_collective && oldest.round <= before && oldest.newest_round >= error.round
            }
            // Ranks that run the same code tend to refuse the same call.
            Failed::Receive => has_made_collective || oldest.is_refusal,
            Failed::Send => has_begun_a_step || (oldest.is_refusal && error.last_send.is_some()),
            Failed::Exchange => has_begun_a_step,
        }
    }
}

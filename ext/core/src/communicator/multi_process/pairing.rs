//! Whether a refusal that a receive meets may belong to an earlier step of the program.
//!
//! Ranks that run the same code tend to refuse the same call. A program that rescues the error may then skip the receive that
//! would have taken its peer's refusal. Its next receive would take that instead, and every later one the step before's message.
//! Nothing tells such a program from one that has skipped nothing, so the communicator fails.

use crate::communicator::request::Pair;
use rustc_hash::FxHashSet;

/// This process's last refusal of a lone `send` or `recv`.
struct OwnRefusal {
    /// The last agreement round before it.
    round: u64,
    /// After a refused send, only a later send shows that the program has begun another step.
    may_have_skipped: bool,
    /// The pairs that have delivered since. A skipped message would have come first.
    delivered: FxHashSet<Pair>,
}

#[derive(Default)]
pub struct Pairing(Option<OwnRefusal>);

impl Pairing {
    pub fn note_refusal(&mut self, round: u64, is_receive: bool) {
        // A second refused send begins another step too.
        let may_have_skipped = is_receive || self.0.as_ref().is_some_and(|earlier| earlier.delivered.is_empty());
        self.0 = Some(OwnRefusal { round, may_have_skipped, delivered: FxHashSet::default() });
    }

    pub fn note_send(&mut self) {
        self.0.iter_mut().for_each(|refusal| refusal.may_have_skipped = true);
    }

    pub fn note_delivery(&mut self, pairs: &[Pair]) {
        self.0.iter_mut().for_each(|refusal| refusal.delivered.extend(pairs));
    }

    /// For a peer's refusal that was made after that agreement round.
    pub fn may_be_skipped(&self, pair: Pair, round: u64) -> bool {
        self.0.as_ref().is_some_and(|own| own.may_have_skipped && round <= own.round && !own.delivered.contains(&pair))
    }
}

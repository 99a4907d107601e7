//! What processes tell each other on their lines, and what one of them knows from that.

use super::Card;
use crate::Error;
use crate::clock::Instant;
use crate::group::Set;
use crate::observe::Latest;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A new line is told of this many past refusals, for a process that is behind.
const REFUSALS_RETOLD: usize = 16;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Fate {
    /// In good order, with its part done in the calls up to that round.
    Left(u64),
    Ended,
    /// With words that read on from "whose process".
    Unreachable(String),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Status {
    pub round: u64,
    pub voted: u64,
    pub awaits: Set,
    pub latest: Latest,
    /// Those that it has sent to the process that asks.
    pub letters: u64,
    pub has_echoed: bool,
}

/// A process's place in the group that a shrink is making.
#[derive(Clone, Serialize, Deserialize)]
pub struct Successor {
    pub board_offset: u64,
    pub card: Card,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum News {
    /// The first word on a line, with the key of the process that is called.
    Hello {
        key: u128,
        from: usize,
    },
    /// Only makes the other host's kernel answer.
    Beat,
    Ask {
        echoes: bool,
    },
    Answer(Status),
    // These three are passed on until all have them.
    Gone(usize, Fate),
    Verdict(Error),
    Refusal {
        round: u64,
        process: usize,
        ballot: Vec<u8>,
    },
    // In a shrink, each process has a line to every other.
    Shrinking(Successor),
    Proposal(Set),
    Decided(Set),
}

#[derive(Default)]
pub struct Knowledge {
    pub fates: BTreeMap<usize, Fate>,
    pub verdict: Option<Error>,
    refusals: BTreeMap<u64, (usize, Vec<u8>)>,
    pub answers: BTreeMap<usize, (Status, Instant)>,
    pub successors: BTreeMap<usize, Successor>,
    pub proposals: BTreeMap<usize, Set>,
    pub decisions: BTreeMap<usize, Set>,
    /// What the keeper has yet to put on every line.
    pub(super) unsent: Vec<News>,
    /// Whom it has yet to ask, without and with an echo.
    pub(super) asks: [Set; 2],
}

impl Knowledge {
    pub(super) fn absorb(&mut self, me: usize, from: usize, news: News) {
        let spreads = match news.clone() {
            News::Gone(process, fate) => {
                let has_left = matches!(fate, Fate::Left(_));
                // A goodbye may come round after the line that carried it has been seen to close.
                let is_new = self.fates.get(&process).is_none_or(|known| has_left && *known == Fate::Ended);
                if is_new && process != me {
                    self.fates.insert(process, fate);
                }
                // After a verdict there may be a line between any two, and every process is about to leave.
                if process == me { from == me } else { is_new && !(has_left && self.verdict.is_some()) }
            }
            News::Verdict(error) => self.verdict.is_none() && self.verdict.replace(error).is_none(),
            News::Refusal { round, process, ballot } => {
                !self.refusals.contains_key(&round) && self.refusals.insert(round, (process, ballot)).is_none()
            }
            News::Answer(status) => {
                self.answers.insert(from, (status, Instant::now()));
                false
            }
            News::Shrinking(successor) => self.successors.insert(from, successor).is_none() && from == me,
            News::Proposal(set) => {
                *self.proposals.entry(from).or_insert(set) &= set;
                from == me
            }
            News::Decided(set) => self.decisions.insert(from, set).is_none() && from == me,
            News::Hello { .. } | News::Beat | News::Ask { .. } => false,
        };
        self.unsent.extend(spreads.then_some(news));
    }

    /// What a new line is told, in an order in which each piece explains those after it.
    pub(super) fn recap(&self, me: usize) -> impl Iterator<Item = News> {
        let refusal = |(&round, (process, ballot)): (&u64, &(usize, Vec<u8>))| News::Refusal {
            round,
            process: *process,
            ballot: ballot.clone(),
        };
        (self.refusals.iter().rev().take(REFUSALS_RETOLD).map(refusal))
            .chain(self.verdict.clone().map(News::Verdict))
            .chain(self.successors.get(&me).cloned().map(News::Shrinking))
            .chain(self.proposals.get(&me).copied().map(News::Proposal))
            .chain(self.decisions.get(&me).copied().map(News::Decided))
            .chain(self.fates.iter().map(|(&process, fate)| News::Gone(process, fate.clone())))
    }

    pub fn fated(&self, test: impl Fn(&Fate) -> bool) -> Set {
        self.fates.iter().filter(|(_, fate)| test(fate)).fold(0, |set, (process, _)| set | 1 << process)
    }

    pub(super) fn gone(&self) -> Set {
        self.fated(|_| true)
    }

    pub(super) fn finished(&self, round: u64) -> Set {
        self.fated(|fate| matches!(fate, Fate::Left(last) if *last >= round))
    }

    pub(super) fn last_refusal(&self) -> u64 {
        self.refusals.last_key_value().map_or(0, |(&round, _)| round)
    }

    pub(super) fn refusal(&self, round: u64) -> Option<(usize, Vec<u8>)> {
        self.refusals.get(&round).cloned()
    }

    /// A refusal that is forgotten while it still goes round would be taken for news again, so many are kept.
    pub(super) fn forget_refusals(&mut self, round: u64) {
        while self.refusals.len() > 1024 && self.refusals.first_key_value().is_some_and(|(&first, _)| first < round) {
            self.refusals.pop_first();
        }
    }
}

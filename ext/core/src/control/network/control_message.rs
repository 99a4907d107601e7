//! What processes tell each other on their lines, and what one of them knows from that.

use super::PeerAddress;
use crate::control::Set;
use crate::observe::Latest;
use ignis_error::Error;
use ignis_sys::os::clock::Instant;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A new line is told of this many past refusals, for a process that is behind.
const REFUSALS_RETOLD: usize = 16;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    /// In good order, with its part done in the calls up to that round.
    Left(u64),
    Ended,
    /// With words that read on from "whose process".
    Unreachable(String),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PeerStatus {
    pub round: u64,
    pub accepted: u64,
    pub awaits: Set,
    pub latest: Latest,
    /// Those that it has sent to the process that asks.
    pub messages: u64,
    pub has_sent_heartbeat: bool,
}

/// A process's place in the group that a shrink is making.
#[derive(Clone, Serialize, Deserialize)]
pub struct Successor {
    pub segment_offset: u64,
    pub peer_address: PeerAddress,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum ControlMessage {
    /// The first word on a line, with the key of the process that is called.
    Hello {
        key: u128,
        from: usize,
    },
    /// Only makes the other host's kernel answer.
    Probe,
    Ask {
        heartbeats: bool,
    },
    Answer(PeerStatus),
    // These three are passed on until all have them.
    Gone(usize, Exit),
    FirstError(Error),
    Refusal {
        round: u64,
        process: usize,
        signature: Vec<u8>,
    },
    // In a shrink, each process has a line to every other.
    Shrinking(Successor),
    Proposal(Set),
    Decided(Set),
}

#[derive(Default)]
pub struct GroupState {
    pub exits: BTreeMap<usize, Exit>,
    pub first_error: Option<Error>,
    refusals: BTreeMap<u64, (usize, Vec<u8>)>,
    pub answers: BTreeMap<usize, (PeerStatus, Instant)>,
    pub successors: BTreeMap<usize, Successor>,
    pub proposals: BTreeMap<usize, Set>,
    pub decisions: BTreeMap<usize, Set>,
    /// What the keeper has yet to put on every line.
    pub(super) unsent: Vec<ControlMessage>,
    /// Whom it has yet to ask, without and with an echo.
    pub(super) asks: [Set; 2],
}

impl GroupState {
    pub(super) fn absorb(&mut self, me: usize, from: usize, message: ControlMessage) {
        let spreads = match message.clone() {
            ControlMessage::Gone(process, exit) => {
                let has_left = matches!(exit, Exit::Left(_));
                // A goodbye may come round after the line that carried it has been seen to close.
                let is_new = self.exits.get(&process).is_none_or(|known| has_left && *known == Exit::Ended);
                if is_new && process != me {
                    self.exits.insert(process, exit);
                }
                // After a verdict there may be a line between any two, and every process is about to leave.
                if process == me { from == me } else { is_new && !(has_left && self.first_error.is_some()) }
            }
            ControlMessage::FirstError(error) => {
                self.first_error.is_none() && self.first_error.replace(error).is_none()
            }
            ControlMessage::Refusal { round, process, signature } => {
                !self.refusals.contains_key(&round) && self.refusals.insert(round, (process, signature)).is_none()
            }
            ControlMessage::Answer(status) => {
                self.answers.insert(from, (status, Instant::now()));
                false
            }
            ControlMessage::Shrinking(successor) => self.successors.insert(from, successor).is_none() && from == me,
            ControlMessage::Proposal(set) => {
                *self.proposals.entry(from).or_insert(set) &= set;
                from == me
            }
            ControlMessage::Decided(set) => self.decisions.insert(from, set).is_none() && from == me,
            ControlMessage::Hello { .. } | ControlMessage::Probe | ControlMessage::Ask { .. } => false,
        };
        self.unsent.extend(spreads.then_some(message));
    }

    /// What a new line is told, in an order in which each piece explains those after it.
    pub(super) fn recap(&self, me: usize) -> impl Iterator<Item = ControlMessage> {
        let refusal = |(&round, (process, signature)): (&u64, &(usize, Vec<u8>))| ControlMessage::Refusal {
            round,
            process: *process,
            signature: signature.clone(),
        };
        (self.refusals.iter().rev().take(REFUSALS_RETOLD).map(refusal))
            .chain(self.first_error.clone().map(ControlMessage::FirstError))
            .chain(self.successors.get(&me).cloned().map(ControlMessage::Shrinking))
            .chain(self.proposals.get(&me).copied().map(ControlMessage::Proposal))
            .chain(self.decisions.get(&me).copied().map(ControlMessage::Decided))
            .chain(self.exits.iter().map(|(&process, exit)| ControlMessage::Gone(process, exit.clone())))
    }

    pub fn exited(&self, test: impl Fn(&Exit) -> bool) -> Set {
        self.exits.iter().filter(|(_, exit)| test(exit)).fold(0, |set, (process, _)| set | 1 << process)
    }

    pub(super) fn gone(&self) -> Set {
        self.exited(|_| true)
    }

    pub(super) fn finished(&self, round: u64) -> Set {
        self.exited(|exit| matches!(exit, Exit::Left(last) if *last >= round))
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

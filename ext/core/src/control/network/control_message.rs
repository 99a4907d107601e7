//! The control messages that processes exchange, and the state of the group that one of them builds from those.

use super::PeerAddress;
use crate::observe::Latest;
use crate::set::Set;
use ignis_error::Error;
use ignis_sys::os::clock::Instant;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A new control connection is told of this many past refusals, for a process that is behind.
const REFUSALS_RETOLD: usize = 16;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    /// It has left in good order, with its part done in the calls up to that round.
    Left(u64),
    Ended,
    /// The text completes "Lost rank 2, whose process ...".
    Unreachable(String),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PeerStatus {
    pub round: u64,
    pub accepted: u64,
    pub awaits: Set,
    pub latest: Latest,
    /// How many messages it has sent to the process that asks.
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
    /// The first message on a connection, and the only one in the clear. `serial` counts the connections that its sender has
    /// made before. The two give the connection its keys.
    Hello {
        from: usize,
        serial: u64,
    },
    /// Only makes the other node's kernel answer, or shows that its sender has the keys.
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
    // In a shrink, each process has a control connection to every other.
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
    /// The messages that the progress thread has yet to send on every connection.
    pub(super) unsent: Vec<ControlMessage>,
    /// The processes that it has yet to ask for their status, without and with a heartbeat.
    pub(super) asks: [Set; 2],
}

impl GroupState {
    pub(super) fn absorb(&mut self, me: usize, from: usize, message: ControlMessage) {
        let spreads = match message.clone() {
            ControlMessage::Gone(process, exit) => {
                let has_left = matches!(exit, Exit::Left(_));
                // A relayed `Left` may arrive after the process's own connection has been seen to close.
                let is_new = self.exits.get(&process).is_none_or(|known| has_left && *known == Exit::Ended);
                if is_new && process != me {
                    self.exits.insert(process, exit);
                }
                // After the first error any two processes may be connected, and all are about to leave, so departures
                // are not relayed.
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

    /// The messages that bring a new connection up to date, in an order in which each explains those after it.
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
        self.exits.iter().filter(|(_, exit)| test(exit)).map(|(&process, _)| process).collect()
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

    /// A refusal that is forgotten while it is still being relayed would be relayed again, so many are kept.
    pub(super) fn forget_refusals(&mut self, round: u64) {
        while self.refusals.len() > 1024 && self.refusals.first_key_value().is_some_and(|(&first, _)| first < round) {
            self.refusals.pop_first();
        }
    }
}

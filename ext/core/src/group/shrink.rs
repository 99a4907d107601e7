//! New groups from some of a group's processes. They need no rendezvous: all can map each other already.

use super::board::Seat;
use super::{Group, Members, Set, each_of};
use crate::{Caller, Error, Result, bail};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::{Duration, Instant};

/// How long a shrink waits for a process that has already missed a deadline.
const GRACE: Duration = Duration::from_millis(500);
/// How long it waits for the system to tear down a dead process whose GPU work might still run.
const BURIAL: Duration = Duration::from_secs(5);

impl Members {
    /// For a part of this group that could not start. Its caller knows only this group's ranks.
    pub fn adopt_failure(&self, part: &Self, error: Error) -> Error {
        let named = |ranks: &[usize]| {
            let is_named = |peer| ranks.iter().any(|rank| Arc::ptr_eq(&part.peers[rank / part.each], peer));
            (0..self.count()).fold(0, |set: Set, process| set | Set::from(is_named(&self.peers[process])) << process)
        };
        match &error {
            Error::PeerLost { ranks, .. } => self.lose(named(ranks)),
            Error::Timeout { ranks, .. } => self.time_out(named(ranks)),
            _ => error,
        }
    }
}

impl Group {
    /// The group of the processes with this one's `color`, in the order of their keys and then their ranks.
    pub fn split(&mut self, color: Option<i64>, key: i64, caller: &mut dyn Caller) -> Result<Option<Self>> {
        let seat = Seat::new()?;
        let choices = match self.gather("split", &(color, key, seat.offset()), caller) {
            Ok(choices) if color.is_some() => choices,
            outcome @ (Ok(_) | Err(Error::Mismatch(_))) => {
                seat.discard();
                return outcome.map(|_| None);
            }
            Err(failure) => return Err(failure),
        };
        let mut chosen: Vec<usize> = (0..choices.len()).filter(|&process| choices[process].0 == color).collect();
        chosen.sort_by_key(|&process| choices[process].1);
        self.of(&chosen, |process| choices[process].2, seat).map(Some)
    }

    /// Ends this group. Returns the group of those that shrink too, rather than die, leave or stay away.
    pub fn shrink(self, caller: &mut dyn Caller) -> Result<Self> {
        let members = &*self.members;
        let verdict =
            if members.gone() == 0 { members.give_up("has called shrink") } else { members.lose(members.gone()) };
        let late = members.others_where(|process| {
            matches!(&verdict, Error::Timeout { ranks, .. } if ranks.iter().any(|rank| rank / members.each == process))
        });
        // Nothing of the old group may write to a tensor once the new one has started.
        if !caller.wait(members.timeout, || Ok(!members.is_busy(members.me)))? {
            bail!(Communicator, "This process cannot shrink, since its GPU has not finished the failed call");
        }
        let (seat, start) = (Seat::new()?, Instant::now());
        members.mine().standing.successor.store(seat.offset() + 1, SeqCst);
        members.ring(Set::MAX);

        let successor = |process: usize| members.board(process).standing.successor.load(Acquire);
        let decided = || members.common().survivors.load(SeqCst);
        caller.drive(&mut || {
            members.mine().bell.doze(Duration::from_millis(5), || {
                let (gone, arrived) = (members.gone(), members.others_where(|process| successor(process) != 0));
                let awaited = members.others_where(|process| {
                    let patience = match () {
                        () if gone >> process & 1 == 1 => {
                            if members.is_busy(process) {
                                BURIAL
                            } else {
                                return false;
                            }
                        }
                        () if arrived >> process & 1 == 1 => return false,
                        () if late >> process & 1 == 1 => GRACE,
                        () => members.timeout,
                    };
                    start.elapsed() < patience.min(members.timeout)
                });
                // The first to decide does so for all.
                if awaited == 0 {
                    _ = members.common().survivors.compare_exchange(
                        0,
                        arrived & !gone | 1 << members.me,
                        SeqCst,
                        SeqCst,
                    );
                }
                decided() != 0
            });
            Ok(decided() != 0)
        })?;
        if decided() >> members.me & 1 == 0 {
            seat.discard();
            bail!(Communicator, "The other processes have shrunk without this one, which came too late");
        }
        self.of(&each_of(decided()).collect::<Vec<_>>(), |process| successor(process) - 1, seat)
    }

    fn of(&self, chosen: &[usize], board_offset: impl Fn(usize) -> u64, seat: Seat) -> Result<Self> {
        let Members { me, each, timeout, ref peers, .. } = *self.members;
        let me = chosen.iter().position(|&process| process == me).unwrap_or(0);
        let peers = chosen.iter().map(|&process| (peers[process].clone(), board_offset(process))).collect();
        Members::new(me, each, timeout, peers, seat).map(Self::new)
    }
}

//! Decides which processes of a group that has failed go on together.

use super::network::{ControlMessage, Exit, Network, Port, Successor};
use super::roster::Seat;
use super::segment::OwnSegment;
use super::{Group, Members};
use crate::set::Set;
use ignis_error::{Error, Result, bail, name_ranks};
use ignis_sys::Caller;
use ignis_sys::os::clock::Instant;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::Duration;

/// How long a shrink waits for a process that has already missed a deadline.
const GRACE: Duration = Duration::from_millis(500);
/// How long it waits for the system to tear down a dead process whose GPU work might still run.
const BURIAL: Duration = Duration::from_secs(5);
const NAP: Duration = Duration::from_millis(5);

pub struct Survivors {
    pub group: Group,
    /// The error to raise if those that are missing could go on as a group of their own.
    pub lack_of_quorum: Option<Error>,
}

struct Shrink<'a> {
    members: &'a Members,
    /// The processes that have already missed a deadline.
    late: Set,
    start: Instant,
}

impl Group {
    /// Ends this group. Returns the group of those that shrink too, rather than die, leave or stay away.
    pub fn shrink(self, caller: &mut dyn Caller) -> Result<Survivors> {
        let members = &*self.members;
        let first_error =
            if members.gone().is_empty() { members.give_up("has called shrink") } else { members.lose(members.gone()) };
        let late = members.any_where(|process| {
            matches!(&first_error, Error::Timeout { ranks, .. } if ranks.iter().any(|&rank| members.ranks.process_of(rank) == process))
        });
        // Nothing of the old group may write to a tensor once the new one has started.
        if !caller.wait(members.timeout, || Ok(!members.is_busy(members.me)))? {
            bail!(Communicator, "This process cannot shrink, since its GPU has not finished the failed call");
        }
        let port = members.network().map(|network| Port::open(network.access.clone(), caller)).transpose()?;
        let (own_segment, shrink) =
            (OwnSegment::new(members.near().len())?, Shrink { members, late, start: Instant::now() });
        let survivors = match members.network().zip(port.as_ref()) {
            Some((network, port)) => {
                network.announce(ControlMessage::Shrinking(Successor {
                    segment_offset: own_segment.offset(),
                    peer_address: port.peer_address.clone(),
                }));
                shrink.across_nodes(network, caller)?
            }
            None => shrink.on_one_node(own_segment.offset(), caller)?,
        };
        if !survivors.has(members.me) {
            own_segment.discard();
            bail!(Communicator, "The other processes have shrunk or grown without this one, which came too late");
        }
        // On one node there is one decision for all, so no second group can form.
        let lack_of_quorum = members.network().and_then(|network| shrink.check_quorum(network, survivors).err());
        let roster = members.roster_of(&Vec::from_iter(survivors.iter()), |process| shrink.seat_of(process));
        Ok(Survivors { group: Self::form(roster, own_segment, port)?, lack_of_quorum })
    }

    /// Ends this group for one that has grown from it. A process that a failure has kept from seeing the growth succeed would
    /// shrink this one, and go on as a rival. So this decides that no one survives.
    pub fn supersede(self) {
        match self.members.network() {
            Some(network) => network.announce(ControlMessage::Decided(Set::NONE)),
            None => _ = self.members.common().decider.compare_exchange(0, self.members.me as u64 + 1, SeqCst, SeqCst),
        }
    }
}

/// Whether `survivors` may go on although `rivals` may be alive. It is never true both ways round.
fn outnumber(survivors: Set, rivals: Set) -> bool {
    let has_first = (survivors | rivals).first() == survivors.first();
    survivors.len() + usize::from(has_first) > rivals.len()
}

impl Shrink<'_> {
    /// For a survivor.
    fn seat_of(&self, process: usize) -> Seat {
        let Some(network) = self.members.network() else {
            let segment_offset = self.members.segment(process).lifecycle.successor.load(Acquire) - 1;
            return Seat { segment_offset, address: None };
        };
        let successor = &network.state().successors[&process];
        Seat { segment_offset: successor.segment_offset, address: Some(successor.peer_address.clone()) }
    }

    fn check_quorum(&self, network: &Network, survivors: Set) -> Result<()> {
        let (members, state) = (self.members, network.state());
        // A process that has ended a shrink of its own leaves this group too, but lives on.
        let has_shrunk = Set::from_iter(state.decisions.keys().copied());
        let dead = state.exited(|exit| !matches!(exit, Exit::Unreachable(_))) & !has_shrunk;
        let rivals = members.any_where(|_| true) & !survivors & !dead;
        if !outnumber(survivors, rivals) {
            bail!(
                Communicator,
                "There is no quorum to shrink to {}: {} may be alive, and go on as another group. Only a majority may \
                 shrink, or the half with the first rank. If you know that the others have ended, call \
                 shrink(quorum: false).",
                name_ranks(&members.ranks_in(survivors)),
                name_ranks(&members.ranks_in(rivals))
            );
        }
        Ok(())
    }

    fn waits_for_any(&self, gone: Set, arrived: Set) -> bool {
        let members = self.members;
        let time_allowed = |process: usize| match () {
            () if gone.has(process) => members.is_busy(process).then_some(BURIAL),
            () if arrived.has(process) => None,
            () if self.late.has(process) => Some(GRACE),
            () => Some(members.timeout),
        };
        members
            .any_where(|process| {
                time_allowed(process).is_some_and(|most| self.start.elapsed() < most.min(members.timeout))
            })
            .any()
    }

    fn until(&self, caller: &mut dyn Caller, mut decide: impl FnMut() -> Option<Set> + Send) -> Result<Set> {
        let mut decided = None;
        caller.drive(&mut || {
            self.members.mine().doorbell.sleep(NAP, || {
                decided = decide();
                decided.is_some()
            });
            Ok(decided.is_some())
        })?;
        decided.ok_or(Error::Interrupted)
    }

    /// The first process to decide on the survivors does so for all.
    fn on_one_node(&self, segment_offset: u64, caller: &mut dyn Caller) -> Result<Set> {
        let (members, decider) = (self.members, &self.members.common().decider);
        members.mine().lifecycle.successor.store(segment_offset + 1, SeqCst);
        members.wake(Set::ALL);
        self.until(caller, || {
            let gone = members.gone();
            let arrived =
                members.others_where(|process| members.segment(process).lifecycle.successor.load(Acquire) != 0);
            if decider.load(SeqCst) == 0 && !self.waits_for_any(gone, arrived) {
                members.mine().lifecycle.survivors.store(arrived & !gone | Set::of(members.me));
                _ = decider.compare_exchange(0, members.me as u64 + 1, SeqCst, SeqCst);
            }
            let decider = decider.load(SeqCst).checked_sub(1)?;
            Some(members.segment(decider as usize).lifecycle.survivors.load())
        })
    }

    /// Each process proposes a set, and then drops from it whoever goes, or is missing from a member's proposal. It
    /// has decided once all the members have proposed the same. Proposals only ever get smaller, so two processes that
    /// keep each other cannot decide differently.
    fn across_nodes(&self, network: &Network, caller: &mut dyn Caller) -> Result<Set> {
        let (me, timeout, mut proposal) = (self.members.me, self.members.timeout, None::<(Set, Instant)>);
        let decided = self.until(caller, || {
            let (state, gone) = (network.state(), network.gone());
            let arrived = Set::from_iter(state.successors.keys().copied());
            let kept = proposal.map_or(Set::ALL, |(set, _)| set);
            let mut decisions = state.decisions.iter().filter(|(process, _)| kept.has(**process));
            if let Some((_, &set)) = decisions.find(|(_, set)| !set.has(me) || (**set & !arrived).is_empty()) {
                return Some(set);
            }
            if proposal.is_none() && self.waits_for_any(gone, arrived) {
                return None;
            }
            let said = |process: usize| state.proposals.get(&process).copied();
            let mut set = (kept & arrived & !gone)
                .iter()
                .fold(kept & arrived & !gone, |set, process| set & said(process).unwrap_or(set));
            let agreed = Set::from_iter(set.iter().filter(|&process| said(process) == Some(set)));
            if !set.has(me) || agreed == set {
                return Some(set);
            }
            // A process may also be stopped in the middle of a shrink. One that has proposed anything is running.
            if proposal.is_some_and(|(_, since)| since.elapsed() > timeout.saturating_mul(2)) {
                let silent = Set::from_iter(set.iter().filter(|&process| said(process).is_none()));
                set = if silent.any() { set & !silent } else { agreed | Set::of(me) };
            }
            drop(state);
            if set != kept {
                proposal = Some((set, Instant::now()));
                network.announce(ControlMessage::Proposal(set));
            }
            None
        })?;
        network.announce(ControlMessage::Decided(decided));
        Ok(decided)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_one_side_of_any_cut_has_a_quorum() {
        let set = |bits: u32| Set::from_iter((0..6).filter(|bit| bits >> bit & 1 == 1).map(|bit| 100 * bit));
        let wins = |side: u32, rivals: u32| outnumber(set(side), set(rivals));
        for side in 1..0b111111 {
            assert_ne!(wins(side, !side), wins(!side, side), "{side:06b}");
        }
        assert!(wins(0b1110, 0b0001) && wins(0b0011, 0b1100) && wins(0b1000, 0));
    }
}

//! New groups from some of a group's processes. They need no rendezvous: all can reach each other already.

use super::board::Seat;
use super::network::{Card, Network, Port};
use super::{Group, Members, Roster, Set};
use crate::{Caller, Error, Result};

impl Members {
    /// For a part of this group that could not start. Its caller knows only this group's ranks.
    pub fn adopt_failure(&self, part: &Self, error: Error) -> Error {
        let named = |ranks: &[usize]| ranks.iter().fold(0, |set: Set, rank| set | 1 << part.origins[rank / part.each]);
        match &error {
            Error::PeerLost { ranks, .. } => self.lose(named(ranks)),
            Error::Timeout { ranks, .. } => self.time_out(named(ranks)),
            _ => error,
        }
    }

    fn spans_hosts(&self, processes: &[usize]) -> bool {
        processes.iter().any(|&process| self.host_of(process) != self.host_of(processes[0]))
    }
}

impl Group {
    /// The group of the processes with this one's `color`, in the order of their keys and then their ranks.
    pub fn split(&mut self, color: Option<i64>, key: i64, caller: &mut dyn Caller) -> Result<Option<Self>> {
        let seat = Seat::new()?;
        let (choices, chosen, links) = match self.choose(color, key, seat.offset(), caller) {
            Ok(choice) if color.is_some() => choice,
            outcome @ (Ok(_) | Err(Error::Mismatch(_))) => {
                seat.discard();
                return outcome.map(|_| None);
            }
            Err(failure) => return Err(failure),
        };
        self.of(&chosen, |process| choices[process], seat, links).map(Some)
    }

    /// Returns every process's board offset, those in this one's part, and their links if they need any.
    fn choose(
        &mut self,
        color: Option<i64>,
        key: i64,
        board_offset: u64,
        caller: &mut dyn Caller,
    ) -> Result<(Vec<u64>, Vec<usize>, Option<Links>)> {
        let choices = self.gather("split", &(color, key, board_offset), caller)?;
        let mut chosen: Vec<usize> = (0..choices.len()).filter(|&process| choices[process].0 == color).collect();
        chosen.sort_by_key(|&process| choices[process].1);
        let mut links = None;
        if let Some(access) = self.members.network().map(|network| network.access.clone()) {
            let needs_port = color.is_some() && self.members.spans_hosts(&chosen);
            let port = needs_port.then(|| Port::open(access, caller)).transpose()?;
            let cards = self.gather("split", &port.as_ref().map(|port| port.card.clone()), caller)?;
            links = port.zip(chosen.iter().map(|&process| cards[process].clone()).collect());
        }
        Ok((choices.iter().map(|choice| choice.2).collect(), chosen, links))
    }

    pub(super) fn of(
        &self,
        chosen: &[usize],
        board_offset: impl Fn(usize) -> u64,
        seat: Seat,
        links: Option<Links>,
    ) -> Result<Self> {
        let members = &*self.members;
        let me = chosen.iter().position(|&process| process == members.me).unwrap_or(0);
        let hosts: Vec<usize> = chosen.iter().map(|&process| members.host_of(process)).collect();
        let start = |(port, cards)| Network::start(port, me, members.each, hosts.clone(), cards);
        let network = links.filter(|_| members.spans_hosts(chosen)).map(start).transpose()?;
        let near =
            |&process: &usize| members.is_near(process).then(|| (members.peer(process).clone(), board_offset(process)));
        let roster = Roster { near: chosen.iter().map(near).collect(), hosts, origins: chosen.into(), network };
        Members::new(me, members.each, members.timeout, roster, seat).map(Self::new)
    }
}

/// This process's port in a new group, and every member's card.
pub(super) type Links = (Port, Vec<Card>);

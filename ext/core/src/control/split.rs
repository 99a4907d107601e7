//! New groups from some of a group's processes. They need no bootstrap: all can reach each other already.

use super::network::{Network, PeerAddress, Port};
use super::segment::OwnSegment;
use super::{Group, Members, Roster, Set};
use ignis_error::{Error, Result};
use ignis_sys::Caller;

impl Members {
    /// Translates the error of a split-off group that could not start, since its caller knows only this group's ranks.
    pub fn adopt_failure(&self, part: &Self, error: Error) -> Error {
        let named = |ranks: &[usize]| {
            ranks.iter().fold(0, |set: Set, &rank| set | 1 << part.origins[part.ranks.process_of(rank)])
        };
        match &error {
            Error::PeerLost { ranks, .. } => self.lose(named(ranks)),
            Error::Timeout { ranks, .. } => self.time_out(named(ranks)),
            _ => error,
        }
    }

    fn spans_nodes(&self, processes: &[usize]) -> bool {
        processes.iter().any(|&process| self.node_of(process) != self.node_of(processes[0]))
    }
}

impl Group {
    /// The group of the processes with this one's `color`, in the order of their keys and then their ranks.
    pub fn split(&mut self, color: Option<i64>, key: i64, caller: &mut dyn Caller) -> Result<Option<Self>> {
        let own_segment = OwnSegment::new()?;
        let (choices, chosen, links) = match self.choose(color, key, own_segment.offset(), caller) {
            Ok(choice) if color.is_some() => choice,
            outcome @ (Ok(_) | Err(Error::Mismatch(_))) => {
                own_segment.discard();
                return outcome.map(|_| None);
            }
            Err(failure) => return Err(failure),
        };
        self.of(&chosen, |process| choices[process], own_segment, links).map(Some)
    }

    /// Returns the offset of every process's control segment, the processes of this one's color, and their links if
    /// they need any.
    fn choose(
        &mut self,
        color: Option<i64>,
        key: i64,
        segment_offset: u64,
        caller: &mut dyn Caller,
    ) -> Result<(Vec<u64>, Vec<usize>, Option<Links>)> {
        let choices = self.gather("split", &(color, key, segment_offset), caller)?;
        let mut chosen: Vec<usize> = (0..choices.len()).filter(|&process| choices[process].0 == color).collect();
        chosen.sort_by_key(|&process| choices[process].1);
        let mut links = None;
        if let Some(access) = self.members.network().map(|network| network.access.clone()) {
            let needs_port = color.is_some() && self.members.spans_nodes(&chosen);
            let port = needs_port.then(|| Port::open(access, caller)).transpose()?;
            let peer_addresses = self.gather("split", &port.as_ref().map(|port| port.peer_address.clone()), caller)?;
            links = port.zip(chosen.iter().map(|&process| peer_addresses[process].clone()).collect());
        }
        Ok((choices.iter().map(|choice| choice.2).collect(), chosen, links))
    }

    pub(super) fn of(
        &self,
        chosen: &[usize],
        segment_offset: impl Fn(usize) -> u64,
        own_segment: OwnSegment,
        links: Option<Links>,
    ) -> Result<Self> {
        let members = &*self.members;
        let me = chosen.iter().position(|&process| process == members.me).unwrap_or(0);
        let nodes: Vec<usize> = chosen.iter().map(|&process| members.node_of(process)).collect();
        let ranks = members.ranks.of_only(chosen);
        let start = |(port, peer_addresses)| Network::start(port, me, ranks.clone(), nodes.clone(), peer_addresses);
        let network = links.filter(|_| members.spans_nodes(chosen)).map(start).transpose()?;
        let near = |&process: &usize| {
            members.is_near(process).then(|| (members.peer(process).clone(), segment_offset(process)))
        };
        let roster = Roster { ranks, near: chosen.iter().map(near).collect(), nodes, origins: chosen.into(), network };
        Members::new(me, members.timeout, roster, own_segment).map(Self::new)
    }
}

/// This process's port in a new group, and every member's address.
pub(super) type Links = (Port, Vec<PeerAddress>);

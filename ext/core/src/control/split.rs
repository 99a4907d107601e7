//! New groups from some of a group's processes. They need no bootstrap: all can reach each other already.

use super::network::Port;
use super::roster::{Roster, Seat};
use super::segment::OwnSegment;
use super::{Group, Members};
use crate::set::Set;
use ignis_error::{Error, Result};
use ignis_sys::Caller;

impl Members {
    /// Its processes, by their numbers in the group that it comes from.
    pub fn forebears(&self) -> Set {
        self.origins.iter().copied().collect()
    }

    /// Translates the error of a split-off group that could not start, since its caller knows only this group's ranks.
    pub fn adopt_failure(&self, part: &Self, error: Error) -> Error {
        let named =
            |ranks: &[usize]| Set::from_iter(ranks.iter().map(|&rank| part.origins[part.ranks.process_of(rank)]));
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
        let own_segment = OwnSegment::new(self.members.near().len())?;
        match self.choose(color, key, own_segment.offset(), caller) {
            Ok((roster, port)) if color.is_some() => Self::form(roster, own_segment, port).map(Some),
            outcome @ (Ok(_) | Err(Error::Mismatch(_))) => {
                own_segment.discard();
                outcome.map(|_| None)
            }
            Err(failure) => Err(failure),
        }
    }

    /// Returns the roster of this process's color, and its port if that group spans nodes.
    fn choose(
        &mut self,
        color: Option<i64>,
        key: i64,
        segment_offset: u64,
        caller: &mut dyn Caller,
    ) -> Result<(Roster, Option<Port>)> {
        let choices = self.gather("split", &(color, key, segment_offset), caller)?;
        let mut chosen: Vec<usize> = (0..choices.len()).filter(|&process| choices[process].0 == color).collect();
        chosen.sort_by_key(|&process| choices[process].1);
        let (mut port, mut addresses) = (None, vec![None; choices.len()]);
        if let Some(access) = self.members.network().map(|network| network.access.clone()) {
            if color.is_some() && chosen.iter().any(|&process| !self.members.is_near(process)) {
                port = Some(Port::open(access, caller)?);
            }
            addresses = self.gather("split", &port.as_ref().map(|port| port.peer_address.clone()), caller)?;
        }
        let seat = |process: usize| Seat { segment_offset: choices[process].2, address: addresses[process].clone() };
        Ok((self.members.roster_of(&chosen, seat), port))
    }
}

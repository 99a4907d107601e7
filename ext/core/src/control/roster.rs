//! The one way to form a group. A start, a split and a shrink differ only in how they arrive at the roster.

use super::network::{Network, PeerAddress, Port};
use super::segment::OwnSegment;
use super::{Group, Members};
use crate::ipc::Peer;
use ignis_error::Result;
use ignis_plan::RankMap;
use std::sync::Arc;
use std::time::Duration;

/// One process of a new group.
pub struct Member {
    /// How many it has.
    pub ranks: usize,
    /// The same for the processes of one node.
    pub node: usize,
    /// Its number in the group that the new one comes from.
    pub origin: usize,
    /// `None` if it is on another node.
    pub peer: Option<Arc<Peer>>,
    pub seat: Seat,
}

/// What a process has set up for a new group.
pub struct Seat {
    /// Of its control segment, in its arena.
    pub segment_offset: u64,
    /// Of its port. Only a group that spans nodes needs one.
    pub address: Option<PeerAddress>,
}

/// Who is in a new group, in order. All of them must have the same list.
pub struct Roster {
    pub members: Vec<Member>,
    pub me: usize,
    pub timeout: Duration,
}

impl Roster {
    pub fn ranks(&self) -> RankMap {
        RankMap::new(self.members.iter().map(|member| member.ranks))
    }

    pub fn nodes(&self) -> Vec<usize> {
        self.members.iter().map(|member| member.node).collect()
    }
}

impl Members {
    /// The roster of those of this group's processes, which must include this one.
    pub(super) fn roster_of(&self, chosen: &[usize], seat: impl Fn(usize) -> Seat) -> Roster {
        let member = |&process: &usize| Member {
            ranks: self.ranks.ranks_of(process).len(),
            node: self.node_of(process),
            origin: process,
            peer: self.is_near(process).then(|| self.peer(process).clone()),
            seat: seat(process),
        };
        let me = chosen.iter().position(|&process| process == self.me).unwrap_or(0);
        Roster { members: chosen.iter().map(member).collect(), me, timeout: self.timeout }
    }
}

impl Group {
    /// `own_segment` and `port` are those of this process's seat.
    pub(super) fn form(roster: Roster, own_segment: OwnSegment, port: Option<Port>) -> Result<Self> {
        let spans_nodes = roster.members.iter().any(|member| member.peer.is_none());
        let addresses: Option<Vec<_>> = roster.members.iter().map(|member| member.seat.address.clone()).collect();
        let network = match (port, addresses) {
            (Some(port), Some(addresses)) if spans_nodes => {
                Some(Network::start(port, roster.me, roster.ranks(), roster.nodes(), addresses)?)
            }
            _ => None,
        };
        Members::new(roster, own_segment, network).map(Self::new)
    }
}

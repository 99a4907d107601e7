//! Makes a group of the processes that have met: finds out which share a host, and connects them.

use super::board::Seat;
use super::network::{Access, Card, Network, Port};
use super::rendezvous::{Invitation, Meeting};
use super::{Group, Members, Roster};
use crate::settings::variable;
use crate::transport::Peer;
use crate::transport::desk::{Contact, Desk};
use crate::{Caller, Error, Result};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

#[derive(Serialize, Deserialize)]
struct Introduction {
    contact: Contact,
    board_offset: u64,
    host_id: Option<String>,
    /// Unless the process has met the others over loopback.
    address: Option<IpAddr>,
}

impl Group {
    pub fn join(
        invitation: &Invitation,
        local_ranks: usize,

        timeout: Duration,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let (me, desk, seat) = (invitation.rank, Desk::get()?, Seat::new()?);
        let mut meeting = Meeting::open(invitation, local_ranks, timeout, caller)?;
        let address = meeting.addresses().find(|address| !address.is_loopback());
        let (contact, host_id) = (desk.contact.clone(), variable("IGNIS_HOST_ID"));
        let all = meeting.gather(&Introduction { contact, board_offset: seat.offset(), host_id, address }, caller)?;

        let is_near = |other: &Introduction| other.host_id == all[me].host_id && desk.reaches(&other.contact);
        let hosts = meeting.gather(&all[..me].iter().position(is_near).unwrap_or(me), caller)?;
        let mut network = None;
        if hosts.iter().any(|&host| host != hosts[0]) {
            // Who has reached rank 0 over loopback is on its machine, and has its address.
            let address = address.or(all[0].address).unwrap_or(Ipv4Addr::LOCALHOST.into());
            let port = Port::open(Access { address, timeout, link_timeout: invitation.link_timeout }, caller);
            let (port, cards) = exchange_cards(&mut meeting, port, caller)?;
            network = Some(Network::start(port, me, local_ranks, hosts.clone(), cards)?);
        }
        let connect = |(process, other): (usize, &Introduction)| {
            let ranks = meeting.occasion.ranks(&[process]);
            let peer = (hosts[process] == hosts[me]).then(|| Peer::connect(&other.contact, &ranks, timeout, caller));
            Ok(peer.transpose()?.map(|peer| (peer, other.board_offset)))
        };
        let near = all.iter().enumerate().map(connect).collect::<Result<_>>()?;
        let roster = Roster { near, hosts, origins: (0..all.len()).collect(), network };
        Members::new(me, local_ranks, timeout, roster, seat).map(Self::new)
    }
}

/// If any process has no port, all raise its error.
fn exchange_cards(meeting: &mut Meeting, port: Result<Port>, caller: &mut dyn Caller) -> Result<(Port, Vec<Card>)> {
    if let Err(Error::Interrupted) = port {
        return Err(Error::Interrupted);
    }
    let cards = meeting.gather(&port.as_ref().map(|port| port.card.clone()).map_err(Error::to_string), caller)?;
    let explain = |(process, card): (usize, std::result::Result<Card, String>)| {
        let rank = process * meeting.occasion.local_ranks;
        card.map_err(|cause| {
            Error::Transport(format!("The job has several hosts, which rank {rank} cannot reach. {cause}"))
        })
    };
    let cards = cards.into_iter().enumerate().map(explain).collect::<Result<_>>()?;
    Ok((port?, cards))
}

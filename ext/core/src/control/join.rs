//! Makes a group of the processes that have met: finds out which share a node, and connects them.

use super::Group;
use super::network::{Access, Port};
use super::roster::{Member, Roster, Seat};
use super::segment::OwnSegment;
use crate::bootstrap::{Choice, Meeting, differing_choice};
use crate::ipc::Peer;
use crate::ipc::descriptor_server::{Contact, DescriptorServer};
use crate::settings::Encrypt;
use ignis_error::{Error, Result, bail};
use ignis_plan::{MAX_RANKS, RankMap};
use ignis_sys::Caller;
use ignis_sys::os::descriptors;
use ignis_sys::os::process::variable;
use ignis_sys::ucx::{Available, Library};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

/// What a process brings to a new group.
#[derive(Clone, Copy)]
pub struct Terms {
    pub local_ranks: usize,
    pub timeout: Duration,
    pub encrypt: Encrypt,
}

#[derive(Serialize, Deserialize)]
struct Introduction {
    local_ranks: usize,
    choices: Vec<Choice>,
    contact: Contact,
    segment_offset: u64,
    host_id: Option<String>,
    /// `None` if the process has reached the others over loopback.
    address: Option<IpAddr>,
}

impl Group {
    pub fn join(meeting: &mut dyn Meeting, terms: &Terms, caller: &mut dyn Caller) -> Result<Self> {
        let (me, patience) = (meeting.place().rank, meeting.patience());
        descriptors::make_room_for(meeting.place().world_size);
        let own_segment = OwnSegment::new(meeting.place().world_size)?;
        let own = Introduction {
            local_ranks: terms.local_ranks,
            choices: meeting.settings().choices.clone(),
            contact: DescriptorServer::get()?.contact.clone(),
            segment_offset: own_segment.offset(),
            host_id: variable("IGNIS_HOST_ID"),
            address: meeting.addresses().into_iter().find(|address| !address.is_loopback()),
        };
        let all = meeting.gather(&own, caller)?;
        let ranks = RankMap::new(all.iter().map(|other| other.local_ranks));
        check(&all, &ranks)?;
        meeting.number_ranks(ranks.clone());

        let nodes = meeting.gather(&first_on_node(&all, me, patience, caller)?, caller)?;
        let (mut port, mut addresses) = (None, vec![]);
        if nodes.iter().any(|&node| node != nodes[0]) {
            let address = network_address(&all, me);
            let available = Library::get().and_then(|library| caller.once(|| Available::find(library, address)));
            let (available, have_rdma) = exchange(meeting, &ranks, available, Available::has_rdma, caller)?;
            let opened = available.choose(!have_rdma.contains(&false)).and_then(|devices| {
                let (Terms { timeout, encrypt, .. }, link_timeout) = (*terms, meeting.settings().link_timeout);
                Port::open(Access { address, devices, peers: all.len() - 1, timeout, link_timeout, encrypt }, caller)
            });
            let own;
            (own, addresses) = exchange(meeting, &ranks, opened, |port| port.peer_address.clone(), caller)?;
            port = Some(own);
        }
        let member = |(process, other): (usize, &Introduction)| {
            let connect = || Peer::connect(&other.contact, &Vec::from_iter(ranks.ranks_of(process)), patience, caller);
            let peer = (nodes[process] == nodes[me]).then(connect).transpose()?;
            let seat = Seat { segment_offset: other.segment_offset, address: addresses.get(process).cloned() };
            Ok(Member { ranks: other.local_ranks, node: nodes[process], origin: process, peer, seat })
        };
        let members = all.iter().enumerate().map(member).collect::<Result<_>>();
        // A peer may be gone only because it has lost another, so rank 0 says which was the first.
        if matches!(members, Ok(_) | Err(Error::PeerLost { .. })) {
            meeting.gather(&(), caller)?;
        }
        Self::form(Roster { members: members?, me, timeout: terms.timeout }, own_segment, port)
    }
}

fn check(all: &[Introduction], ranks: &RankMap) -> Result<()> {
    if ranks.size() > MAX_RANKS {
        let (processes, size) = (ranks.processes(), ranks.size());
        bail!(Argument, "A communicator takes up to {MAX_RANKS} ranks, but its {processes} processes have {size}");
    }
    for (process, other) in all.iter().enumerate() {
        if let Some((name, first, theirs)) = differing_choice(&all[0].choices, &other.choices) {
            bail!(
                Mismatch,
                "{name} must be the same in all processes, but is {first} for rank 0 and {theirs} for rank {}",
                ranks.first_of(process)
            );
        }
    }
    Ok(())
}

/// The first process with which this one can share memory.
fn first_on_node(all: &[Introduction], me: usize, patience: Duration, caller: &mut dyn Caller) -> Result<usize> {
    for (process, other) in all[..me].iter().enumerate().filter(|(_, other)| other.host_id == all[me].host_id) {
        if DescriptorServer::get()?.reaches(&other.contact, patience, caller)? {
            return Ok(process);
        }
    }
    Ok(me)
}

/// A process that has reached the others over loopback takes the address of one on its machine.
fn network_address(all: &[Introduction], me: usize) -> IpAddr {
    let on_machine = all.iter().filter(|other| other.contact.host == all[me].contact.host);
    let mut candidates = [&all[me]].into_iter().chain(on_machine).chain(all.first());
    candidates.find_map(|other| other.address).unwrap_or(Ipv4Addr::LOCALHOST.into())
}

/// Ends a step of the network's setup. Returns this process's outcome, and what `tell` makes of every process's. If the
/// step has failed in any process, all raise its error, but another newcomer that has failed only counts as lost.
fn exchange<T, Told: Serialize + DeserializeOwned>(
    meeting: &mut dyn Meeting,
    ranks: &RankMap,
    outcome: Result<T>,
    tell: impl FnOnce(&T) -> Told,
    caller: &mut dyn Caller,
) -> Result<(T, Vec<Told>)> {
    if let Err(Error::Interrupted) = outcome {
        return Err(Error::Interrupted);
    }
    let all = meeting.gather(&outcome.as_ref().map(tell).map_err(Error::to_string), caller)?;
    let explain = |(process, told): (usize, std::result::Result<Told, String>)| {
        told.map_err(|cause| {
            let rank = ranks.first_of(process);
            let message = format!("The job has several nodes, which rank {rank} cannot reach. {cause}");
            match process >= meeting.place().members && outcome.is_ok() {
                true => Error::PeerLost { message, ranks: vec![rank] },
                false => Error::Transport(message),
            }
        })
    };
    let all = all.into_iter().enumerate().map(explain).collect::<Result<_>>()?;
    Ok((outcome?, all))
}

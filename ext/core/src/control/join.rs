//! Makes a group of the processes that the bootstrap has found: finds out which share a node, and connects them.

use super::Group;
use super::network::{Access, Port};
use super::roster::{Member, Roster, Seat};
use super::segment::OwnSegment;
use crate::bootstrap::{Bootstrap, BootstrapSettings};
use crate::ipc::Peer;
use crate::ipc::descriptor_server::{Contact, DescriptorServer};
use ignis_error::{Error, Result, bail};
use ignis_plan::MAX_RANKS;
use ignis_plan::RankMap;
use ignis_sys::Caller;
use ignis_sys::os::process::variable;
use ignis_sys::ucx::{Available, Library};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

#[derive(Serialize, Deserialize)]
struct Introduction {
    local_ranks: usize,
    contact: Contact,
    segment_offset: u64,
    host_id: Option<String>,
    /// `None` if the process has reached the others over loopback.
    address: Option<IpAddr>,
}

impl Group {
    pub fn join(
        settings: &BootstrapSettings,
        local_ranks: usize,
        timeout: Duration,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let (me, server, own_segment) = (settings.rank, DescriptorServer::get()?, OwnSegment::new()?);
        let mut bootstrap = Bootstrap::open(settings, local_ranks, timeout, caller)?;
        let address = bootstrap.addresses().find(|address| !address.is_loopback());
        let (contact, host_id) = (server.contact.clone(), variable("IGNIS_HOST_ID"));
        let own = Introduction { local_ranks, contact, segment_offset: own_segment.offset(), host_id, address };
        let all = bootstrap.gather(&own, caller)?;
        let ranks = RankMap::new(all.iter().map(|other| other.local_ranks));
        if ranks.size() > MAX_RANKS {
            let (processes, size) = (ranks.processes(), ranks.size());
            bail!(Argument, "A communicator takes up to {MAX_RANKS} ranks, but its {processes} processes have {size}");
        }
        bootstrap.context.rank_map = ranks;

        let mut first_near = me;
        for (process, other) in all[..me].iter().enumerate().filter(|(_, other)| other.host_id == all[me].host_id) {
            if server.reaches(&other.contact, timeout, caller)? {
                first_near = process;
                break;
            }
        }
        let nodes = bootstrap.gather(&first_near, caller)?;
        let (mut port, mut addresses) = (None, vec![]);
        if nodes.iter().any(|&node| node != nodes[0]) {
            // A process that has reached rank 0 over loopback is on its machine, and has its address.
            let address = address.or(all[0].address).unwrap_or(Ipv4Addr::LOCALHOST.into());
            let available = Library::get().and_then(|library| caller.once(|| Available::find(library, address)));
            let (available, have_rdma) = exchange(&mut bootstrap, available, Available::has_rdma, caller)?;
            let opened = available.choose(!have_rdma.contains(&false)).and_then(|devices| {
                let link_timeout = settings.link_timeout;
                Port::open(Access { address, devices, peers: all.len() - 1, timeout, link_timeout }, caller)
            });
            let own;
            (own, addresses) = exchange(&mut bootstrap, opened, |port| port.peer_address.clone(), caller)?;
            port = Some(own);
        }
        let member = |(process, other): (usize, &Introduction)| {
            let ranks = bootstrap.context.ranks(&[process]);
            let peer = (nodes[process] == nodes[me]).then(|| Peer::connect(&other.contact, &ranks, timeout, caller));
            let seat = Seat { segment_offset: other.segment_offset, address: addresses.get(process).cloned() };
            Ok(Member {
                ranks: other.local_ranks,
                node: nodes[process],
                origin: process,
                peer: peer.transpose()?,
                seat,
            })
        };
        let members = all.iter().enumerate().map(member).collect::<Result<_>>();
        // A peer may be gone only because it has lost another, so rank 0 says which was the first.
        if matches!(members, Ok(_) | Err(Error::PeerLost { .. })) {
            bootstrap.gather(&(), caller)?;
        }
        Self::form(Roster { members: members?, me, timeout }, own_segment, port)
    }
}

/// Ends a step of the network's setup. Returns this process's outcome, and what `tell` makes of every process's. If the
/// step has failed in any process, all raise its error.
fn exchange<T, Told: Serialize + DeserializeOwned>(
    bootstrap: &mut Bootstrap,
    outcome: Result<T>,
    tell: impl FnOnce(&T) -> Told,
    caller: &mut dyn Caller,
) -> Result<(T, Vec<Told>)> {
    if let Err(Error::Interrupted) = outcome {
        return Err(Error::Interrupted);
    }
    let all = bootstrap.gather(&outcome.as_ref().map(tell).map_err(Error::to_string), caller)?;
    let explain = |(process, told): (usize, std::result::Result<Told, String>)| {
        let rank = bootstrap.context.rank_map.first_of(process);
        told.map_err(|cause| {
            Error::Transport(format!("The job has several nodes, which rank {rank} cannot reach. {cause}"))
        })
    };
    let all = all.into_iter().enumerate().map(explain).collect::<Result<_>>()?;
    Ok((outcome?, all))
}

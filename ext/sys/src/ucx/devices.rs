//! Which network devices UCX can use on this node, and which of them a job does use.

use super::context::Context;
use super::library::Library;
use super::{census, limits};
use crate::os::process::variable;
use ignis_error::{Result, bail};
use std::collections::BTreeSet;
use std::net::IpAddr;

/// How the names of UCX's RDMA transports begin.
const RDMA_TRANSPORTS: [&str; 6] = ["rc_", "dc_", "ud_", "gga_", "srd", "ugni_"];

/// The devices for which UCX has a transport. It leaves out those that it cannot drive, those whose port is down, and
/// those that `UCX_TLS` or `UCX_NET_DEVICES` exclude.
pub struct Available {
    rdma: BTreeSet<String>,
    tcp: BTreeSet<String>,
}

/// The devices that a process gives to all its workers.
#[derive(Clone)]
pub struct Devices {
    pub uses_rdma: bool,
    /// A value for `UCX_NET_DEVICES`.
    pub(super) names: String,
}

impl Available {
    /// `address` is the one at which peers know this node.
    pub fn find(library: &'static Library, address: IpAddr) -> Result<Self> {
        census::refuse_forked_child()?;
        let interface = if variable("UCX_NET_DEVICES").is_none() { interface_of(address) } else { None };
        if let (Some(interface), true) = (&interface, address.is_loopback()) {
            return Ok(Self { rdma: BTreeSet::new(), tcp: BTreeSet::from([interface.clone()]) });
        }
        // Opening a device may lock memory already.
        limits::raise_locked_memory_limit();
        let resources = crate::os::process::without_signals(|| Context::unrestricted(library))?.resources();
        let mut available = Self::among(&resources);
        // Left to itself, UCX listens on every interface, and may pick one that no peer can reach, such as a
        // container bridge.
        if let (Some(interface), false) = (interface, available.tcp.is_empty()) {
            available.tcp = BTreeSet::from([interface]);
        }
        Ok(available)
    }

    /// Takes names such as `rc_verbs/mlx5_0:1`.
    fn among(resources: &[String]) -> Self {
        let mut available = Self { rdma: BTreeSet::new(), tcp: BTreeSet::new() };
        for (transport, device) in resources.iter().filter_map(|resource| resource.split_once('/')) {
            if transport == "tcp" {
                available.tcp.insert(device.into());
            } else if is_rdma(transport) {
                available.rdma.insert(device.into());
            }
        }
        available
    }

    pub fn has_rdma(&self) -> bool {
        !self.rdma.is_empty()
    }

    /// A job uses RDMA only if all its processes have it. TCP stays, for nodes whose RDMA networks do not meet.
    pub fn choose(self, all_have_rdma: bool) -> Result<Devices> {
        let mut names = Vec::from_iter(self.tcp);
        if all_have_rdma {
            names.extend(self.rdma);
        } else if names.is_empty() {
            bail!(
                Transport,
                "UCX has no usable RDMA device on some host, so the job needs TCP, which UCX_TLS or UCX_NET_DEVICES \
                 excludes here."
            );
        }
        Ok(Devices { uses_rdma: all_have_rdma, names: names.join(",") })
    }
}

fn is_rdma(transport: &str) -> bool {
    RDMA_TRANSPORTS.iter().any(|start| transport.starts_with(start))
}

/// Whether these transports reach another node by RDMA alone. Any that copy within a node do not matter.
pub(super) fn are_rdma_alone(transports: &[String]) -> bool {
    transports.iter().any(|name| is_rdma(name)) && !transports.iter().any(|name| name.starts_with("tcp/"))
}

fn interface_of(address: IpAddr) -> Option<String> {
    if address.is_loopback() {
        return Some("lo".into());
    }
    crate::os::interfaces::all().into_iter().find(|interface| interface.address == address).map(|found| found.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_nothing_for_rdma_that_might_use_tcp() {
        let are_alone = |names: &str| are_rdma_alone(&Vec::from_iter(names.split_whitespace().map(String::from)));
        assert!(are_alone("rc_mlx5/mlx5_0:1 cuda_copy/cuda"));
        assert!(!["", "cma/memory", "tcp/eth0 cuda_copy/cuda", "rc_verbs/rxe0:1 tcp/eth0"].into_iter().any(are_alone));
    }

    #[test]
    fn tells_rdma_devices_from_interfaces_and_from_the_rest() {
        let resources = [
            "self/memory",
            "tcp/ib0",
            "tcp/eth0",
            "rc_mlx5/mlx5_0:1",
            "dc_mlx5/mlx5_0:1",
            "ud_verbs/mlx5_1:1",
            "srd/efa_0:1",
            "cuda_copy/cuda",
            "cma/memory",
        ];
        let available = Available::among(&resources.map(String::from));
        assert_eq!(Vec::from_iter(available.rdma), ["efa_0:1", "mlx5_0:1", "mlx5_1:1"]);
        assert_eq!(Vec::from_iter(available.tcp), ["eth0", "ib0"]);
    }
}

//! Where ranks meet: a port that is kept free for them, and a secret. NCCL's unique id is one.

use ignis_error::{Error, Result, bail};
use ignis_sys::os::interfaces::{self, Interface};
use ignis_sys::os::process::{PerProcess, lock, random_bytes};
use ignis_sys::os::socket::reserve_port;
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Mutex;

/// The format and its version.
const MAGIC: &[u8] = b"ignis\x01";
/// A process that takes no part in a meeting never learns that it is over, so only its last ports stay reserved.
const MOST_ISSUED: usize = 256;
/// Bridges to containers and guests, which other nodes cannot reach.
const BRIDGES: [&str; 2] = ["docker", "virbr"];

static ISSUED: PerProcess<Mutex<VecDeque<Reservation>>> = PerProcess::new();

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub(super) socket: SocketAddr,
    pub(super) secret: [u8; 32],
}

pub(super) struct Reservation {
    pub address: Address,
    _port: Socket,
}

impl Reservation {
    pub fn new(ip: IpAddr) -> Result<Self> {
        let (_port, socket) = reserve_port(ip).map_err(Error::system(&format!("Reserving a port at {ip}")))?;
        Ok(Self { address: Address { socket, secret: random_bytes()? }, _port })
    }
}

impl Address {
    pub const BYTES: usize = 128;

    /// A new one on this node. `filter` chooses its interface, and is written as `NCCL_SOCKET_IFNAME` is.
    pub fn issue(filter: Option<&str>) -> Result<Self> {
        let Some(ip) = choose(interfaces::all(), filter) else {
            bail!(
                Transport,
                "No network interface is up{}",
                filter.map_or(String::new(), |it| format!(" that matches NCCL_SOCKET_IFNAME={it}"))
            )
        };
        Self::issue_at(ip)
    }

    /// A new one for ranks of this node.
    pub fn on_loopback() -> Result<Self> {
        Self::issue_at(Ipv4Addr::LOCALHOST.into())
    }

    fn issue_at(ip: IpAddr) -> Result<Self> {
        let (reservation, mut issued) = (Reservation::new(ip)?, lock(ISSUED.get()));
        issued.truncate(MOST_ISSUED - 1);
        issued.push_front(reservation);
        Ok(issued[0].address)
    }

    /// Lets go of the port, if this process has issued it.
    pub(super) fn retire(&self) {
        lock(ISSUED.get()).retain(|reservation| reservation.address != *self);
    }

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let (magic, rest) = bytes.split_at_mut(MAGIC.len());
        magic.copy_from_slice(MAGIC);
        postcard::to_slice(&self, rest).expect("an address fits");
        bytes
    }

    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Result<Self> {
        match bytes.strip_prefix(MAGIC).map(postcard::from_bytes) {
            Some(Ok(address)) => Ok(address),
            _ => bail!(
                Argument,
                "The unique id is not one that this library has made. Every process must load the same libnccl.so.2."
            ),
        }
    }
}

/// The address that other nodes are likeliest to reach.
fn choose(interfaces: Vec<Interface>, filter: Option<&str>) -> Option<IpAddr> {
    let is_link_local = |address| matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    let is_usable = |it: &Interface| {
        it.is_running && !is_link_local(it.address) && filter.is_none_or(|filter| matches(&it.name, filter))
    };
    let drawbacks = |it: &Interface| {
        (it.address.is_loopback(), BRIDGES.iter().any(|bridge| it.name.starts_with(bridge)), it.address.is_ipv6())
    };
    interfaces.into_iter().filter(is_usable).min_by_key(drawbacks).map(|interface| interface.address)
}

/// A filter lists prefixes of names. After `=` they are whole names, and after `^` they are the ones to leave out.
fn matches(name: &str, filter: &str) -> bool {
    if let Some(excluded) = filter.strip_prefix('^') {
        return !matches(name, excluded);
    }
    match filter.strip_prefix('=') {
        Some(names) => names.split(',').any(|listed| listed == name),
        None => filter.split(',').any(|prefix| !prefix.is_empty() && name.starts_with(prefix)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(filter: Option<&str>) -> Option<String> {
        let all = [
            ("lo", "127.0.0.1", true),
            ("docker0", "172.17.0.1", true),
            ("eth0", "10.0.0.1", false),
            ("eth1", "fe80::1", true),
            ("eth1", "fd00::1", true),
            ("eth10", "10.0.0.10", true),
        ];
        let interface = |(name, address, is_running): (&str, &str, _)| Interface {
            name: name.into(),
            address: address.parse().unwrap(),
            is_running,
        };
        choose(all.map(interface).into(), filter).map(|address| address.to_string())
    }

    #[test]
    fn prefers_an_address_that_other_nodes_can_reach() {
        assert_eq!(chosen(None).unwrap(), "10.0.0.10");
        assert_eq!(chosen(Some("^eth")).unwrap(), "172.17.0.1");
    }

    #[test]
    fn follows_the_filter() {
        assert_eq!(chosen(Some("ib,lo")).unwrap(), "127.0.0.1");
        assert_eq!(chosen(Some("=eth1")).unwrap(), "fd00::1");
        assert_eq!(chosen(Some("^=eth10,eth1,docker0")).unwrap(), "127.0.0.1");
        assert_eq!(chosen(Some("eth0")), None);
    }
}

//! The master address: looking it up, listening at it and calling it.

use ignis_error::{Error, Result, bail};
use ignis_sys::os::clock::Instant;
use ignis_sys::os::socket::{listen_at, listen_beside_others};
use socket2::{SockAddr, Socket, Type};
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

/// A name is looked up again this often, since a new pod's or machine's record may come late or replace an old one.
const LOOKUP_INTERVAL: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(250);

type Listen = fn(&SockAddr) -> std::io::Result<Socket>;

pub enum Listening {
    At(Vec<Socket>),
    InUse,
    /// No address of the master is one of this node's, or none is known yet.
    NotHere(String),
}

pub struct Master {
    /// `None` for an IP address or a Unix socket.
    name: Option<Name>,
    addresses: Vec<SockAddr>,
}

struct Name {
    host: String,
    port: u16,
    /// The lookup that is under way, in a thread of its own because the resolver cannot be interrupted.
    lookup: Option<Receiver<std::io::Result<Vec<SocketAddr>>>>,
    last_answer: Option<Instant>,
    failure: String,
}

impl Master {
    pub fn new(text: &str) -> Result<Self> {
        if let Some(name) = text.strip_prefix('@') {
            let address = SockAddr::unix(format!("\0ignis-collective/{name}"))
                .map_err(|error| Error::Argument(format!("The master address {text:?} cannot be used: {error}")))?;
            return Ok(Self { name: None, addresses: vec![address] });
        }
        let Some((host, Ok(port))) = text.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) else {
            bail!(Argument, "The master address {text:?} must end in a port from 1 to 65535")
        };
        let host = host.trim_matches(['[', ']']);
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Ok(Self { name: None, addresses: vec![SocketAddr::new(ip, port).into()] });
        }
        if !host.chars().all(|character| character.is_alphanumeric() || "-_.:%".contains(character)) {
            bail!(Argument, "The master address {text:?} cannot be used: {host:?} is not a host's name");
        }
        let failure = "the resolver has not answered".into();
        let name = Name { host: host.into(), port, lookup: None, last_answer: None, failure };
        Ok(Self { name: Some(name), addresses: vec![] })
    }

    /// Whether waiting can change the addresses.
    pub fn is_name(&self) -> bool {
        self.name.is_some()
    }

    /// Takes the resolver's answer if there is one, and asks again when that is due. It waits only briefly.
    pub fn refresh(&mut self) -> Result<()> {
        let Some(name) = &mut self.name else { return Ok(()) };
        if name.lookup.is_none() && name.last_answer.is_none_or(|time| time.elapsed() > LOOKUP_INTERVAL) {
            let (sender, receiver) = channel();
            let question = (name.host.clone(), name.port);
            ignis_sys::os::process::spawn("resolve", move || {
                _ = sender.send(question.to_socket_addrs().map(Vec::from_iter))
            })?;
            name.lookup = Some(receiver);
        }
        let Some(Ok(answer)) = name.lookup.as_ref().map(|lookup| lookup.recv_timeout(Duration::from_millis(10))) else {
            return Ok(());
        };
        name.lookup = None;
        name.last_answer = Some(Instant::now());
        match answer {
            Ok(mut addresses) => {
                // IPv4 comes first, so that all ranks prefer the same network.
                addresses.sort();
                addresses.dedup();
                self.addresses = addresses.into_iter().map(SockAddr::from).collect();
            }
            Err(error) => name.failure = error.to_string(),
        }
        Ok(())
    }

    /// Why there is no address yet, if there is none.
    pub fn lookup_failure(&self) -> Option<String> {
        let name = self.name.as_ref().filter(|_| self.addresses.is_empty())?;
        Some(format!("the name {:?} does not resolve ({})", name.host, name.failure))
    }

    fn ip_addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.addresses.iter().filter_map(SockAddr::as_socket)
    }

    /// Whether the address was given as `localhost`, `127.0.0.1` or the like.
    pub fn means_loopback(&self) -> bool {
        let is_own_name = |name: &Name| name.host.to_lowercase().contains("localhost");
        self.name.as_ref().is_none_or(is_own_name) && self.ip_addresses().any(|address| address.ip().is_loopback())
    }

    /// Debian gives a machine's own name a loopback address, at which no other node could reach it.
    fn addresses_to_listen_at(&self, may_have_other_nodes: bool) -> Vec<SockAddr> {
        let hides_behind_loopback = may_have_other_nodes && !self.means_loopback();
        let means_everywhere = |ip: IpAddr| ip == Ipv6Addr::UNSPECIFIED || (ip.is_loopback() && hides_behind_loopback);
        match self.ip_addresses().find(|address| means_everywhere(address.ip())) {
            Some(address) => everywhere(address.port()).into(),
            None => self.addresses.clone(),
        }
    }

    /// Listens at each of the addresses that is this node's.
    pub fn listen(&self, may_have_other_nodes: bool) -> Listening {
        self.listen_with(listen_at, may_have_other_nodes)
    }

    fn listen_with(&self, listen: Listen, may_have_other_nodes: bool) -> Listening {
        listen_at_each(
            listen,
            &self.addresses_to_listen_at(may_have_other_nodes),
            self.lookup_failure().unwrap_or_default(),
        )
    }

    /// As [`Self::listen`], but on another node than the master's it listens at the master's port on every interface. It shares the
    /// port with other doors, since one may be that of a process which has been stopped.
    pub fn listen_on_any_node(&self, may_have_other_nodes: bool) -> Listening {
        let port = match &self.name {
            Some(name) => name.last_answer.map(|_| name.port),
            None => self.ip_addresses().next().map(|address| address.port()),
        };
        match (self.listen_with(listen_beside_others, may_have_other_nodes), port) {
            (Listening::NotHere(failure), Some(port)) => {
                listen_at_each(listen_beside_others, &everywhere(port), failure)
            }
            (listening, _) => listening,
        }
    }

    /// A connection to the first of the addresses that answers.
    pub fn call(&self) -> Option<Socket> {
        self.addresses.iter().find_map(connect)
    }
}

fn everywhere(port: u16) -> [SockAddr; 2] {
    [IpAddr::from(Ipv4Addr::UNSPECIFIED), IpAddr::from(Ipv6Addr::UNSPECIFIED)]
        .map(|ip| SocketAddr::new(ip, port).into())
}

/// `failure` is the reason to give if there are no addresses.
fn listen_at_each(listen: Listen, addresses: &[SockAddr], mut failure: String) -> Listening {
    let mut listeners = vec![];
    for address in addresses {
        match listen(address) {
            Ok(listener) => listeners.push(listener),
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Listening::InUse,
            Err(error) => failure = error.to_string(),
        }
    }
    if listeners.is_empty() { Listening::NotHere(failure) } else { Listening::At(listeners) }
}

fn connect(address: &SockAddr) -> Option<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None).ok()?;
    socket.connect_timeout(address, CONNECT_TIMEOUT).ok()?;
    // With no listener, TCP may connect a socket to itself, which would take the port from rank 0.
    if address.as_socket().is_some() && socket.local_addr().ok()? == *address {
        _ = socket.set_linger(Some(Duration::ZERO));
        return None;
    }
    Some(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listens_at(master: &str, found: &[&str], may_have_other_nodes: bool) -> Vec<String> {
        let mut master = Master::new(master).unwrap();
        master.addresses = found.iter().map(|address| address.parse::<SocketAddr>().unwrap().into()).collect();
        let addresses = master.addresses_to_listen_at(may_have_other_nodes);
        addresses.iter().map(|address| address.as_socket().unwrap().to_string()).collect()
    }

    #[test]
    fn listens_everywhere_only_for_a_name_that_hides_behind_loopback() {
        assert_eq!(listens_at("node0:7", &["10.0.0.1:7", "127.0.1.1:7"], true), ["0.0.0.0:7", "[::]:7"]);
        assert_eq!(listens_at("node0:7", &["127.0.1.1:7"], false), ["127.0.1.1:7"]);
        for (master, found) in [("node0:7", "10.0.0.1:7"), ("localhost:7", "127.0.0.1:7"), ("[::1]:7", "[::1]:7")] {
            assert_eq!(listens_at(master, &[found], true), [found]);
        }
    }
}

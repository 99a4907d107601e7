//! Workers on loopback, which connect in random orders. One thread drives all, so a case can stop at any stage.

use super::{Access, Network, Port, Sealing, Secrets, Tile, Traffic};
use crate::ipc::cipher::Secret;
use crate::settings::Encrypt;
use ignis_error::Error;
use ignis_plan::RankMap;
use ignis_sys::caller::Uninterruptible;
use ignis_sys::ucx::{Available, Library, Memory, Ticket, Worker};
use proptest::prelude::*;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

/// A short message goes at once, and a long one waits for its receiver.
const LENGTHS: [usize; 2] = [100, 300 << 10];

#[derive(Clone, Copy, Debug)]
enum Act {
    Progress,
    Heartbeat,
    Send(usize),
    Receive(usize),
}

/// Each act, with the node that does it.
fn script() -> impl Strategy<Value = Vec<(usize, Act)>> {
    let act = prop_oneof![
        8 => Just(Act::Progress),
        1 => Just(Act::Heartbeat),
        2 => (0..LENGTHS.len()).prop_map(Act::Send),
        1 => (0..LENGTHS.len()).prop_map(Act::Receive),
    ];
    prop::collection::vec((0..2usize, act), 1..40)
}

struct Node {
    /// First, so that it ends before the buffers do.
    traffic: Traffic,
    peer: usize,
    /// A buffer for each length, and the tickets of those that are in use.
    outgoing: [(Vec<u8>, Option<Ticket>); 2],
    incoming: [(Vec<u8>, Option<Ticket>); 2],
    heartbeats_sent: u64,
}

fn content(sender: usize, length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251 + sender + 1) as u8).collect()
}

fn tile(peer: usize, sends: bool, index: usize, buffer: &mut [u8]) -> Tile {
    let memory = Memory { address: buffer.as_mut_ptr() as u64, bytes: buffer.len(), on_gpu: false };
    Tile { peer, sends, label: index as u64, occasion: [index as u64; 4], memory }
}

/// Nodes 0 and 1 after the script, and a third node that is slow to receive from both. A worker with such a transfer
/// under way has to wind down when it closes.
fn nodes_after(script: &[(usize, Act)]) -> ([Node; 2], Traffic) {
    static UNRECEIVED: [u8; LENGTHS[1]] = [0; LENGTHS[1]];

    let library = Library::get().unwrap();
    let devices = Available::find(library, Ipv4Addr::LOCALHOST.into()).unwrap().choose(false).unwrap();
    let mut workers = [0, 1, 2].map(|me| (me, Worker::new(library, &devices, 2, None).unwrap()));
    let addresses = Vec::from_iter(workers.iter_mut().map(|(_, worker)| worker.address().unwrap()));
    let secrets = Secrets([(); 3].map(|()| Secret::random().unwrap()).into());
    let [first, second, mut third] = workers.map(|(me, worker)| {
        Traffic::new(worker, me, addresses.clone(), Sealing::new(Encrypt::Auto, secrets.clone(), me, 0))
    });
    let mut nodes = [first, second].map(Node::new);
    for Node { traffic, .. } in &mut nodes {
        // SAFETY: the memory is static, and only read.
        unsafe {
            traffic.transfer(
                2,
                true,
                0,
                Memory { address: UNRECEIVED.as_ptr() as u64, bytes: LENGTHS[1], on_gpu: false },
            )
        };
        traffic.heartbeat(2);
        await_that(|| {
            traffic.progress();
            third.progress();
            third.heartbeats_from(traffic.me) == 1
        });
    }
    script.iter().for_each(|&(node, act)| nodes[node].perform(act));
    (nodes, third)
}

fn await_that(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::yield_now();
    }
}

impl Node {
    fn new(traffic: Traffic) -> Self {
        Self {
            peer: 1 - traffic.me,
            outgoing: LENGTHS.map(|length| (content(traffic.me, length), None)),
            incoming: LENGTHS.map(|length| (vec![0; length], None)),
            heartbeats_sent: 0,
            traffic,
        }
    }

    /// A message of each length is sent, and received, only once.
    fn perform(&mut self, act: Act) {
        let Self { traffic, peer, .. } = self;
        match act {
            Act::Progress => {
                // UCX accepts connections in a thread of its own.
                std::thread::sleep(Duration::from_micros(200));
                traffic.progress();
            }
            Act::Heartbeat => self.heartbeats_sent += u64::from(traffic.heartbeat(*peer)),
            Act::Send(index) => {
                let (buffer, ticket) = &mut self.outgoing[index];
                // SAFETY: the buffer outlives the worker.
                ticket.get_or_insert_with(|| unsafe { traffic.start_tile(tile(*peer, true, index, buffer)) });
            }
            Act::Receive(index) => {
                let (buffer, ticket) = &mut self.incoming[index];
                // SAFETY: as above.
                ticket.get_or_insert_with(|| unsafe { traffic.start_tile(tile(*peer, false, index, buffer)) });
            }
        }
    }

    fn has_done_all_transfers(&mut self) -> bool {
        let mut tickets = self.outgoing.iter_mut().chain(&mut self.incoming).filter_map(|(_, ticket)| ticket.as_mut());
        tickets.all(|ticket| {
            *ticket = self.traffic.check_tile(*ticket);
            matches!(ticket, Ticket::Done)
        })
    }
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn delivers_all_that_is_sent_while_a_connection_is_being_made(script in script()) {
        let (mut nodes, _third) = nodes_after(&script);
        for (node, index) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            nodes[node].perform(Act::Send(index));
            nodes[node].perform(Act::Receive(index));
        }
        let heartbeats = nodes.each_ref().map(|node| node.heartbeats_sent);
        await_that(|| {
            nodes.iter_mut().for_each(|node| node.perform(Act::Progress));
            nodes.iter().all(|node| node.traffic.heartbeats_from(node.peer) == heartbeats[node.peer])
                && nodes.iter_mut().all(Node::has_done_all_transfers)
        });
        for node in &nodes {
            prop_assert!(node.incoming.iter().all(|(buffer, _)| *buffer == content(node.peer, buffer.len())));
        }
    }

    /// A mistake here makes UCX abort the process.
    #[test]
    fn notices_a_peer_that_closes_while_a_connection_is_being_made(script in script(), closing in 0..2usize) {
        let (mut nodes, _third) = nodes_after(&script);
        drop(nodes[closing].traffic.close());
        let survivor = &mut nodes[1 - closing];
        await_that(|| {
            survivor.perform(Act::Heartbeat);
            survivor.perform(Act::Progress);
            survivor.traffic.take_failures().iter().any(|(peer, _)| *peer == closing)
        });
    }
}

#[test]
fn a_process_that_fails_before_it_is_connected_still_says_why() {
    let library = Library::get().unwrap();
    let (address, timeout) = (Ipv4Addr::LOCALHOST.into(), Duration::from_secs(60));
    let devices = Available::find(library, address).unwrap().choose(false).unwrap();
    let access = Access { address, devices, peers: 1, timeout, link_timeout: timeout, encrypt: Encrypt::Auto };
    let cause = Error::Transport("Too many open files".into());
    for _ in 0..20 {
        let [first, second] = [(); 2].map(|()| Port::open(access.clone(), &mut Uninterruptible).unwrap());
        let addresses = vec![first.peer_address.clone(), second.peer_address.clone()];
        let start = |port, me| Network::start(port, me, RankMap::new([1, 1]), vec![0, 1], addresses.clone()).unwrap();
        let (staying, failing) = (start(first, 0), start(second, 1));
        failing.fail(cause.clone());
        drop(failing);
        await_that(|| staying.gone().any());
        assert_eq!(staying.first_error(), Some(cause.clone()));
    }
}

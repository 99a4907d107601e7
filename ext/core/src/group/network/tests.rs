//! Workers on loopback, which meet in random orders. One thread drives all, so a case can stop at any stage.

use super::Traffic;
use crate::transport::ucx::{Available, Library, Memory, Ticket, Worker};
use proptest::prelude::*;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

/// A short message goes at once, and a long one waits for its receiver.
const LENGTHS: [usize; 2] = [100, 300 << 10];

#[derive(Clone, Copy, Debug)]
enum Act {
    Progress,
    Echo,
    Send(usize),
    Receive(usize),
}

/// Each act, with the host that does it.
fn script() -> impl Strategy<Value = Vec<(usize, Act)>> {
    let act = prop_oneof![
        8 => Just(Act::Progress),
        1 => Just(Act::Echo),
        2 => (0..LENGTHS.len()).prop_map(Act::Send),
        1 => (0..LENGTHS.len()).prop_map(Act::Receive),
    ];
    prop::collection::vec((0..2usize, act), 1..40)
}

struct Host {
    /// First, so that it ends before the buffers do.
    traffic: Traffic,
    peer: usize,
    /// A buffer for each length, and the tickets of those that are in use.
    outgoing: [(Vec<u8>, Option<Ticket>); 2],
    incoming: [(Vec<u8>, Option<Ticket>); 2],
    echoes_sent: u64,
}

fn content(sender: usize, length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251 + sender + 1) as u8).collect()
}

fn memory_of(buffer: &mut [u8]) -> Memory {
    Memory { address: buffer.as_mut_ptr() as u64, bytes: buffer.len(), on_gpu: false }
}

/// Hosts 0 and 1 after the script, and a third host that is slow to receive from both. A worker with such a transfer under
/// way has to wind down when it closes.
fn hosts_after(script: &[(usize, Act)]) -> ([Host; 2], Traffic) {
    static UNRECEIVED: [u8; LENGTHS[1]] = [0; LENGTHS[1]];

    let library = Library::get().unwrap();
    let devices = Available::find(library, Ipv4Addr::LOCALHOST.into()).unwrap().choose(false).unwrap();
    let mut workers = [0, 1, 2].map(|me| (me, Worker::new(library, &devices, 2, None).unwrap()));
    let addresses = Vec::from_iter(workers.iter_mut().map(|(_, worker)| worker.address().unwrap()));
    let [first, second, mut third] = workers.map(|(me, worker)| Traffic::new(worker, me, addresses.clone()));
    let mut hosts = [first, second].map(Host::new);
    for Host { traffic, .. } in &mut hosts {
        // SAFETY: the memory is static, and only read.
        unsafe { traffic.send(2, 0, Memory { address: UNRECEIVED.as_ptr() as u64, bytes: LENGTHS[1], on_gpu: false }) };
        traffic.echo(2);
        await_that(|| {
            traffic.progress();
            third.progress();
            third.echoes_from(traffic.me) == 1
        });
    }
    script.iter().for_each(|&(host, act)| hosts[host].perform(act));
    (hosts, third)
}

fn await_that(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::yield_now();
    }
}

impl Host {
    fn new(traffic: Traffic) -> Self {
        Self {
            peer: 1 - traffic.me,
            outgoing: LENGTHS.map(|length| (content(traffic.me, length), None)),
            incoming: LENGTHS.map(|length| (vec![0; length], None)),
            echoes_sent: 0,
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
            Act::Echo => self.echoes_sent += u64::from(traffic.echo(*peer)),
            Act::Send(index) => {
                let (buffer, ticket) = &mut self.outgoing[index];
                // SAFETY: the buffer outlives the worker.
                ticket.get_or_insert_with(|| unsafe { traffic.send(*peer, index as u64, memory_of(buffer)) });
            }
            Act::Receive(index) => {
                let (buffer, ticket) = &mut self.incoming[index];
                // SAFETY: as above.
                ticket.get_or_insert_with(|| unsafe { traffic.receive(*peer, index as u64, memory_of(buffer)) });
            }
        }
    }

    fn has_done_all_transfers(&mut self) -> bool {
        let mut tickets = self.outgoing.iter_mut().chain(&mut self.incoming).filter_map(|(_, ticket)| ticket.as_mut());
        tickets.all(|ticket| {
            *ticket = self.traffic.check(*ticket);
            matches!(ticket, Ticket::Done)
        })
    }
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn delivers_all_that_is_sent_while_a_connection_is_being_made(script in script()) {
        let (mut hosts, _third) = hosts_after(&script);
        for (host, index) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            hosts[host].perform(Act::Send(index));
            hosts[host].perform(Act::Receive(index));
        }
        let echoes = hosts.each_ref().map(|host| host.echoes_sent);
        await_that(|| {
            hosts.iter_mut().for_each(|host| host.perform(Act::Progress));
            hosts.iter().all(|host| host.traffic.echoes_from(host.peer) == echoes[host.peer])
                && hosts.iter_mut().all(Host::has_done_all_transfers)
        });
        for host in &hosts {
            prop_assert!(host.incoming.iter().all(|(buffer, _)| *buffer == content(host.peer, buffer.len())));
        }
    }

    /// A mistake here makes UCX abort the process.
    #[test]
    fn notices_a_peer_that_closes_while_a_connection_is_being_made(script in script(), closing in 0..2usize) {
        let (mut hosts, _third) = hosts_after(&script);
        drop(hosts[closing].traffic.close());
        let survivor = &mut hosts[1 - closing];
        await_that(|| {
            survivor.perform(Act::Echo);
            survivor.perform(Act::Progress);
            survivor.traffic.take_failures().iter().any(|(peer, _)| *peer == closing)
        });
    }
}

//! The progress thread, which serves a network's control connections, and drives UCX while no caller does.
//!
//! Each process is connected to those 1, 2, 4, ... places away in either direction, or in a large group to as many that are further
//! apart. So a control message reaches all in a few hops, also past a node that has stopped. Other connections are made when there is
//! something to ask.

mod departure;
mod losses;

use super::connection::ControlConnection;
use super::control_message::PeerStatus;
use super::sealing::Purpose;
use super::traffic::Fault;
use super::{ControlMessage, Exit, Network};
use crate::ipc::wire::Arrival;
use crate::set::Set;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::poll::{Interest, poll};
use ignis_sys::os::process::{ParentOnly, lock};
use losses::Heartbeats;
use socket2::Socket;
use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::Duration;

/// How soon the progress thread notices that callers have stopped driving UCX.
const TICK: Duration = Duration::from_millis(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Besides one for each peer. One more pushes out the oldest.
const MOST_UNVERIFIED: usize = 128;
/// The control connections that a process makes at the start. It accepts as many.
const MOST_DIALLED: i32 = 6;
pub const ASKING_INTERVAL: Duration = Duration::from_millis(250);

pub struct ProgressThread<'a> {
    network: &'a Network,
    listener: (ParentOnly, Socket),
    /// False from an `accept` that fails until the next check of the peers. Without a free file descriptor, the
    /// listener would stay ready, and the thread never sleep.
    is_accepting: bool,
    conns: Vec<ControlConnection>,
    /// The peers that should have a control connection and have none, and since when.
    wanted: BTreeMap<usize, Instant>,
    /// How many connections this process has made, and the claims of those that it has accepted. No two have the same keys.
    dialled: u64,
    accepted: BTreeSet<(usize, u64)>,
    drives_seen: u64,
    next_check: Instant,
    broken: Vec<(usize, String, Instant)>,
    heartbeats: BTreeMap<usize, Heartbeats>,
}

impl<'a> ProgressThread<'a> {
    pub fn new(network: &'a Network, listener: Socket) -> Self {
        let (conns, wanted, dialled, accepted, drives_seen, broken, heartbeats) = Default::default();
        let (listener, next_check) = ((ParentOnly::new(&listener), listener), Instant::now());
        let mut thread = Self {
            network,
            listener,
            is_accepting: true,
            conns,
            wanted,
            dialled,
            accepted,
            drives_seen,
            next_check,
            broken,
            heartbeats,
        };
        let count = network.listeners.len();
        let ratio = (count as f64).powf(1.0 / f64::from(MOST_DIALLED)).max(2.0);
        let steps =
            (0..MOST_DIALLED).map(|power| ratio.powi(power).round() as usize).take_while(|step| 2 * step <= count);
        steps.for_each(|step| thread.want((network.me + step) % count));
        thread
    }

    pub fn run(mut self) {
        let network = self.network;
        let finished = loop {
            if let Some(&finished) = network.leaving.get() {
                break finished;
            }
            self.run_once();
        };
        self.depart(finished);
    }

    fn run_once(&mut self) {
        self.run_once_within(CHECK_INTERVAL);
    }

    fn run_once_within(&mut self, longest: Duration) {
        if Instant::now() >= self.next_check {
            self.next_check = Instant::now() + CHECK_INTERVAL;
            self.is_accepting = true;
            self.check_peers();
        }
        self.send_pending();
        let (nap, is_armed) = self.serve();

        let ready = self.sleep(nap.min(longest), is_armed);

        let (of_conns, [has_callers, is_woken, ..]) = ready.split_at(self.conns.len()) else { return };
        if *is_woken {
            self.network.waker.reset();
        }
        if of_conns.contains(&true) {
            for (mut conn, &is_ready) in std::mem::take(&mut self.conns).into_iter().zip(of_conns) {
                if !is_ready || self.serve_connection(&mut conn) {
                    self.conns.push(conn);
                }
            }
            self.network.wake();
        }
        if *has_callers {
            self.accept();
        }
    }

    /// Returns what is ready: each control connection, the listener, the waker, and then the UCX workers.
    fn sleep(&self, timeout: Duration, is_ucx_armed: bool) -> Vec<bool> {
        let mut watched = vec![];
        for conn in &self.conns {
            let is_connecting = !conn.is_up && conn.peer.is_some();
            watched.push((conn.wire.socket.as_fd(), if is_connecting { Interest::Write } else { Interest::Read }));
        }
        watched.push((self.listener.1.as_fd(), if self.is_accepting { Interest::Read } else { Interest::Nothing }));
        watched.push((self.network.waker.as_fd(), Interest::Read));
        if is_ucx_armed {
            watched.extend(self.network.ucx_workers().map(|worker| (worker.wake_up.as_fd(), Interest::Read)));
        }
        poll(watched, timeout)
    }

    /// Returns how long to sleep, and whether UCX will end that sleep.
    fn serve(&mut self) -> (Duration, bool) {
        let drives = self.network.drives();
        if std::mem::replace(&mut self.drives_seen, drives) != drives && self.network.rested_at.load(SeqCst) != drives {
            return (TICK, false);
        }
        if self.network.ucx_workers().fold(false, |moved, ucx_worker| lock(&ucx_worker.traffic).progress() | moved) {
            self.network.wake();
            return (Duration::ZERO, false);
        }
        match self
            .network
            .ucx_workers()
            .map(|ucx_worker| lock(&ucx_worker.traffic).arm())
            .find(|armed| *armed != Some(true))
        {
            None => (CHECK_INTERVAL, true),
            Some(Some(_)) => (Duration::ZERO, false),
            Some(None) => (if self.network.traffic().is_halted() { CHECK_INTERVAL } else { TICK }, false),
        }
    }

    fn accept(&mut self) {
        for _ in 0..MOST_UNVERIFIED / 2 {
            let socket = match self.listener.1.accept() {
                Ok((socket, _)) => socket,
                Err(error) => {
                    self.is_accepting = error.kind() == ErrorKind::WouldBlock;
                    return;
                }
            };
            let mut unverified = (0..self.conns.len()).filter(|&index| self.conns[index].peer.is_none());
            if let Some(oldest) = unverified.next()
                && unverified.count() >= MOST_UNVERIFIED + self.network.listeners.len()
            {
                self.conns.remove(oldest);
            }
            self.conns.push(ControlConnection::new(socket, None, self.network.access.link_timeout));
        }
    }

    fn want(&mut self, peer: usize) {
        let is_known = self.wanted.contains_key(&peer) || self.conns.iter().any(|conn| conn.peer == Some(peer));
        if !is_known && peer != self.network.me && !self.network.gone().has(peer) {
            self.wanted.insert(peer, Instant::now());
            self.dial(peer);
        }
    }

    fn dial(&mut self, peer: usize) {
        match ControlConnection::dial(self.network.listeners[peer], peer, self.network.access.link_timeout) {
            Ok(conn) => self.conns.push(conn),
            Err(error) => self.note_failed_call(peer, error.kind()),
        }
    }

    /// Any error but a refused connection may pass, so the next check of the peers dials again.
    fn note_failed_call(&self, peer: usize, error: ErrorKind) {
        if error == ErrorKind::ConnectionRefused {
            self.lose(peer, Exit::Ended);
        }
    }

    fn bring_up(&mut self, conn: &mut ControlConnection, peer: usize) {
        (conn.peer, conn.is_up) = (Some(peer), true);
        self.wanted.remove(&peer);
        self.network.state().recap(self.network.me).for_each(|message| conn.wire.queue(&message));
    }

    /// Returns whether the control connection stays.
    fn serve_connection(&mut self, conn: &mut ControlConnection) -> bool {
        let Network { me, ref listeners, ref secrets, .. } = *self.network;
        if let (Some(peer), false) = (conn.peer, conn.is_up) {
            if let Ok(Some(error)) | Err(error) = conn.wire.socket.take_error() {
                self.note_failed_call(peer, error.kind());
                return false;
            }
            conn.wire.queue(&ControlMessage::Hello { from: me, serial: self.dialled });
            conn.wire.encrypt(secrets.ciphers(me, peer, Purpose::Connection(me, self.dialled)));
            conn.wire.queue(&ControlMessage::Probe);
            self.dialled += 1;
            self.bring_up(conn, peer);
        }
        loop {
            match (conn.wire.receive(), conn.peer) {
                (Arrival::Nothing, _) => return true,
                (Arrival::Message(message), None) => match (message, conn.claim) {
                    (ControlMessage::Hello { from, serial }, None) if from < listeners.len() => {
                        conn.claim = Some((from, serial));
                        conn.wire.encrypt(secrets.ciphers(me, from, Purpose::Connection(from, serial)));
                    }
                    (ControlMessage::Probe, Some(claim)) if self.accepted.insert(claim) => self.bring_up(conn, claim.0),
                    _ => return false,
                },
                (Arrival::Message(message), Some(peer)) => self.handle(conn, peer, message),
                (_, None) => return false,
                (Arrival::Garbage, Some(peer)) => break self.report(Fault::Tampered(Some(peer))),
                (Arrival::Closed(None | Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)), Some(peer)) => {
                    break self.lose(peer, Exit::Ended);
                }
                (_, Some(peer)) => break self.lose_node_of(peer, "its link has been silent"),
            }
        }
        false
    }

    fn handle(&mut self, conn: &mut ControlConnection, peer: usize, message: ControlMessage) {
        let (network, activity) = (self.network, &self.network.activity);
        match message {
            ControlMessage::Ask { heartbeats } => {
                // The round is read before the count of messages, so that those sent before the round are counted.
                let [round, accepted] = [&activity.round, &activity.accepted].map(|word| word.load(Acquire));
                let awaits = activity.awaits.load();
                // A process that has timed out awaits nobody, and the peer would blame it if it heard that first.
                network.first_error().into_iter().for_each(|error| conn.wire.queue(&ControlMessage::FirstError(error)));
                let mut traffic = network.traffic();
                let (messages, has_sent_heartbeat) =
                    (traffic.messages_sent(peer), heartbeats && traffic.heartbeat(peer));
                let latest = crate::observe::Latest(activity.latest.load(Acquire));
                conn.wire.queue(&ControlMessage::Answer(PeerStatus {
                    round,
                    accepted,
                    awaits,
                    latest,
                    messages,
                    has_sent_heartbeat,
                }));
            }
            ControlMessage::Gone(process, _) | ControlMessage::Refusal { process, .. }
                if process >= network.listeners.len() => {}
            ControlMessage::Answer(PeerStatus { has_sent_heartbeat: true, .. }) => {
                network.learn(peer, message);
                self.expect_heartbeat(peer);
            }
            _ => network.learn(peer, message),
        }
    }

    fn send_pending(&mut self) {
        let network = self.network;
        let (unsent, asks, is_shrinking) = {
            let mut state = network.state();
            (std::mem::take(&mut state.unsent), state.asks, state.successors.contains_key(&network.me))
        };
        let asked = asks[0] | asks[1];
        let needed = if is_shrinking { Set::from_iter(0..network.listeners.len()) } else { asked };
        let connected = Set::from_iter(self.conns.iter().filter_map(|conn| conn.peer));
        let mut reached = network.gone() | Set::of(network.me);
        (needed & !connected & !reached).iter().for_each(|peer| self.want(peer));
        for conn in self.conns.iter_mut().filter(|conn| conn.is_up) {
            unsent.iter().for_each(|message| conn.wire.queue(message));
            if let Some(peer) = conn.peer.filter(|&peer| asked.has(peer) && !reached.has(peer)) {
                conn.wire.queue(&ControlMessage::Ask { heartbeats: asks[1].has(peer) });
                reached.insert(peer);
            }
            conn.wire.flush();
        }
        if asked.any() {
            network.state().asks.iter_mut().zip(asks).for_each(|(left, asked)| *left &= !(asked & reached));
        }
    }
}

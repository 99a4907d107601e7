//! How a process leaves a network: it delivers what it has sent, and only then announces its departure.

use super::{ASKING_INTERVAL, ProgressThread, TICK};
use crate::control::network::connection::ControlConnection;
use crate::control::network::{ControlMessage, Exit};
use crate::ipc::wire::Arrival;
use crate::set::Set;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::process::lock;
use ignis_sys::os::socket::await_any;
use ignis_sys::ucx::Ticket;
use std::net::Shutdown;
use std::time::Duration;

/// Closing a socket with unread data would discard what it has yet to send.
const CLOSING_TIME: Duration = Duration::from_millis(100);

impl ProgressThread<'_> {
    pub(super) fn depart(mut self, finished: u64) {
        let network = self.network;
        let finished = if self.deliver() { finished } else { 0 };
        network.learn(network.me, ControlMessage::Gone(network.me, Exit::Left(finished)));
        self.send_pending();
        network.close();
        self.finish_connecting();
        self.hang_up();
        network.mark_left();
    }

    /// Returns whether all that this process has sent has arrived.
    fn deliver(&mut self) -> bool {
        let network = self.network;
        let mut last_move = (0, Instant::now());
        let mut asked_at = Instant::now();
        // The flushes of each UCX worker, once they have begun.
        let mut flushes: Vec<Vec<(usize, Ticket)>> = vec![];
        loop {
            let is_cut_off = network.state().exited(|exit| matches!(exit, Exit::Unreachable(_))).any();
            let ucx_workers = || network.ucx_workers().map(|ucx_worker| lock(&ucx_worker.traffic));
            let moves = ucx_workers().map(|traffic| traffic.bulk_moves).sum::<u64>();
            if moves != last_move.0 {
                last_move = (moves, Instant::now());
            }
            // A receiver that is stopped is only late.
            if is_cut_off || network.traffic().is_halted() || last_move.1.elapsed() > network.access.timeout {
                return false;
            }
            if flushes.is_empty() && network.traffic().receivers(network.gone()).is_empty() {
                flushes.extend(ucx_workers().map(|mut traffic| traffic.flush()));
            }
            // A peer that has gone wants nothing more. Over RDMA its flush would not even fail, since nothing answers.
            let gone = network.gone();
            for (pending, mut traffic) in flushes.iter_mut().zip(ucx_workers()) {
                pending.retain(|&(peer, flush)| !gone.has(peer) && matches!(traffic.check(flush), Ticket::Pending(_)));
            }
            if !flushes.is_empty() && flushes.iter().all(Vec::is_empty) {
                return true;
            }
            // The heartbeats tell a silent network from a stopped receiver.
            if asked_at.elapsed() >= ASKING_INTERVAL {
                asked_at = Instant::now();
                let unflushed = Set::from_iter(flushes.iter().flatten().map(|(peer, _)| *peer));
                network.ask(unflushed | network.traffic().receivers(gone), true);
            }
            self.run_once_within(TICK);
        }
    }

    /// A peer whose connection has not come up would take this process for dead, and never hear the cause. The closed
    /// workers have given back their descriptors, in case those were lacking.
    fn finish_connecting(&mut self) {
        let start = Instant::now();
        self.next_check = start;
        self.run_once_within(Duration::ZERO);
        while (!self.wanted.is_empty() || self.conns.iter().any(|conn| !conn.is_up)) && start.elapsed() < CLOSING_TIME {
            self.run_once_within(TICK);
        }
    }

    fn hang_up(mut self) {
        let start = Instant::now();
        self.conns.retain(|conn| conn.is_up);
        while !self.conns.is_empty() && start.elapsed() < CLOSING_TIME {
            self.conns.retain_mut(|ControlConnection { wire, .. }| {
                if wire.flush() {
                    _ = wire.socket.shutdown(Shutdown::Write);
                }
                matches!(wire.receive(), Arrival::Nothing | Arrival::Message(_))
            });
            if !self.conns.is_empty() {
                await_any(self.conns.iter().map(|conn| &conn.wire.socket));
            }
        }
    }
}

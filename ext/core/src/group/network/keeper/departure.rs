//! How a process leaves a network: it delivers what it has sent, and only then says goodbye.

use super::{ASKING_INTERVAL, Keeper, TICK};
use crate::clock::Instant;
use crate::group::Set;
use crate::group::network::line::Line;
use crate::group::network::{Fate, News};
use crate::group::wire::{Arrival, await_any};
use crate::process::lock;
use crate::transport::ucx::Ticket;
use std::net::Shutdown;
use std::time::Duration;

/// Closing a socket with unread data would discard what it has yet to send.
const LAST_WORDS: Duration = Duration::from_millis(100);

impl Keeper<'_> {
    pub(super) fn depart(mut self, finished: u64) {
        let network = self.network;
        let finished = if self.deliver() { finished } else { 0 };
        network.learn(network.me, News::Gone(network.me, Fate::Left(finished)));
        self.speak();
        network.close();
        self.hang_up();
        network.mark_left();
    }

    /// Returns whether all that this process has sent has arrived.
    fn deliver(&mut self) -> bool {
        let network = self.network;
        let mut last_move = (0, Instant::now());
        let mut asked_at = Instant::now();
        // Those of each rail, once they have begun.
        let mut flushes: Vec<Vec<(usize, Ticket)>> = vec![];
        loop {
            let is_cut_off = network.knowledge().fated(|fate| matches!(fate, Fate::Unreachable(_))) != 0;
            let rails = || network.rails().map(|rail| lock(&rail.traffic));
            let moves = rails().map(|traffic| traffic.bulk_moves).sum::<u64>();
            if moves != last_move.0 {
                last_move = (moves, Instant::now());
            }
            // A receiver that is stopped is only late.
            if is_cut_off || network.traffic().is_halted() || last_move.1.elapsed() > network.access.timeout {
                return false;
            }
            if flushes.is_empty() && network.traffic().receivers(network.gone()) == 0 {
                flushes.extend(rails().map(|mut traffic| traffic.flush()));
            }
            // A peer that has gone wants nothing more. Over RDMA its flush would not even fail, since nothing answers.
            let gone = network.gone();
            for (pending, mut traffic) in flushes.iter_mut().zip(rails()) {
                pending.retain(|&(peer, flush)| {
                    gone >> peer & 1 == 0 && matches!(traffic.check(flush), Ticket::Pending(_))
                });
            }
            if !flushes.is_empty() && flushes.iter().all(Vec::is_empty) {
                return true;
            }
            // The echoes tell a silent network from a stopped receiver.
            if asked_at.elapsed() >= ASKING_INTERVAL {
                asked_at = Instant::now();
                let unflushed = flushes.iter().flatten().fold(0, |set: Set, (peer, _)| set | 1 << peer);
                network.ask(unflushed | network.traffic().receivers(gone), true);
            }
            self.turn_within(TICK);
        }
    }

    fn hang_up(mut self) {
        let start = Instant::now();
        self.lines.retain(|line| line.is_up);
        while !self.lines.is_empty() && start.elapsed() < LAST_WORDS {
            self.lines.retain_mut(|Line { connection, .. }| {
                if connection.flush() {
                    _ = connection.socket.shutdown(Shutdown::Write);
                }
                matches!(connection.receive(), Arrival::Nothing | Arrival::Message(_))
            });
            if !self.lines.is_empty() {
                await_any(self.lines.iter().map(|line| &line.connection.socket));
            }
        }
    }
}

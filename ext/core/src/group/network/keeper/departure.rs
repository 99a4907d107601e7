//! How a process leaves a network: it delivers what it has sent, and only then says goodbye.

use super::{Keeper, TICK};
use crate::group::network::line::Line;
use crate::group::network::{Fate, News};
use crate::group::wire::{Arrival, await_any};
use crate::process::lock;
use crate::transport::ucx::Ticket;
use std::net::Shutdown;
use std::time::{Duration, Instant};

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
        let (network, mut flushes, mut last_move) = (self.network, vec![], (0, Instant::now()));
        loop {
            let is_cut_off = network.knowledge().fated(|fate| matches!(fate, Fate::Unreachable(_))) != 0;
            let rails = || network.rails().map(|rail| lock(&rail.traffic));
            let moves = rails().map(|traffic| traffic.moves).sum::<u64>();
            if moves != last_move.0 {
                last_move = (moves, Instant::now());
            }
            // A receiver that is stopped is only late.
            let has_letters_out = network.traffic().has_letters_out(network.gone());
            let patience = if has_letters_out { network.access.timeout } else { network.access.link_timeout };
            if is_cut_off || network.traffic().is_halted() || last_move.1.elapsed() > patience {
                return false;
            }
            if flushes.is_empty() && !network.traffic().is_sending(network.gone()) {
                flushes.extend(rails().map(|mut traffic| traffic.flush()));
            }
            flushes.iter_mut().zip(rails()).for_each(|(flush, mut traffic)| *flush = traffic.check(*flush));
            // A flush fails when a peer has closed first, and that one wants nothing more.
            if !flushes.is_empty() && !flushes.iter().any(|flush| matches!(flush, Ticket::Pending(_))) {
                return true;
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

//! How the progress thread decides that a peer can no longer be reached.

use super::{ASKING_INTERVAL, ProgressThread};
use crate::control::network::traffic::Fault;
use crate::control::network::{ControlMessage, Exit, Network};
use ignis_error::{Error, name_ranks};
use ignis_sys::os::clock::Instant;
use ignis_sys::os::process::lock;
use ignis_sys::os::socket;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The part of the link timeout that is kept for every process to hear of a loss and raise.
const REPORTING_TIME: Duration = Duration::from_millis(600);
/// An endpoint also fails when its peer leaves or aborts, which a control message explains better. That gets this long
/// to arrive.
const ENDPOINT_GRACE: Duration = Duration::from_millis(300);

/// The heartbeats that one peer says it has sent through UCX.
#[derive(Default)]
pub(super) struct Heartbeats {
    sent: u64,
    /// The counts of heartbeats received and of bulk data moved, when the peer last said that it had sent a heartbeat.
    signs_of_life: (u64, u64),
    answered_at: Option<Instant>,
    /// For how long the peer has been answering while those counts have stood still.
    silence: Duration,
}

impl ProgressThread<'_> {
    pub(super) fn lose(&self, peer: usize, exit: Exit) {
        self.network.learn(self.network.me, ControlMessage::Gone(peer, exit));
    }

    /// A link fails for a whole node.
    pub(super) fn lose_node_of(&self, peer: usize, what: &str) {
        let (Network { nodes, me, .. }, seconds) = (self.network, self.network.access.link_timeout.as_secs_f64());
        let exit = Exit::Unreachable(format!("cannot be reached: {what} for about {seconds} s (IGNIS_LINK_TIMEOUT)"));
        let is_lost = |other: &usize| *other == peer || (nodes[*other] == nodes[peer] && nodes[peer] != nodes[*me]);
        (0..nodes.len()).filter(is_lost).for_each(|other| self.lose(other, exit.clone()));
        self.network.wake();
    }

    /// UCX may use another network than the control connections do, and that one may fail alone.
    pub(super) fn expect_heartbeat(&mut self, peer: usize) {
        // A heartbeat may be queued behind a long message.
        let bulk_moves = self.network.ucx_workers().map(|ucx_worker| lock(&ucx_worker.traffic).bulk_moves).sum();
        let (signs, heartbeats) =
            ((self.network.traffic().heartbeats_from(peer), bulk_moves), self.heartbeats.entry(peer).or_default());
        heartbeats.sent += 1;
        let is_still = signs == std::mem::replace(&mut heartbeats.signs_of_life, signs);
        // A peer that was stopped answers many questions at once, and has had no time to send anything.
        let since_last = heartbeats.answered_at.replace(Instant::now()).map_or(Duration::ZERO, Instant::elapsed);
        let is_silent = is_still && signs.0 < heartbeats.sent;
        heartbeats.silence =
            if is_silent { heartbeats.silence + since_last.min(2 * ASKING_INTERVAL) } else { Duration::ZERO };
        if heartbeats.silence > self.network.access.link_timeout - REPORTING_TIME - 2 * ASKING_INTERVAL {
            self.lose_node_of(peer, "it answers, but nothing has come from it through UCX");
        }
    }

    pub(super) fn check_peers(&mut self) {
        let (network, timeout) = (self.network, self.network.access.link_timeout);
        let (limit, gone, mut silent) = (timeout - REPORTING_TIME, network.gone(), vec![]);
        self.wanted.retain(|&peer, _| !gone.has(peer));
        silent.extend(self.wanted.iter().filter(|(_, since)| since.elapsed() > limit).map(|(&peer, _)| peer));
        self.conns.retain_mut(|conn| {
            match conn.peer.filter(|_| conn.is_up).map(|peer| (peer, socket::silence(&conn.wire.socket))) {
                Some((peer, silence)) if silence > limit => {
                    silent.push(peer);
                    false
                }
                Some((_, silence)) => {
                    // The kernel probes only once a second.
                    (silence > limit / 4).then(|| conn.wire.queue(&ControlMessage::Probe));
                    true
                }
                None if conn.peer.is_some() => conn.since.elapsed() < timeout,
                // The peer may have been stopped before it could send its `Hello`.
                None => conn.since.elapsed() < timeout.max(network.access.timeout),
            }
        });
        silent.into_iter().for_each(|peer| self.lose_node_of(peer, "its link has been silent"));
        let is_calling = |peer: &usize| self.conns.iter().any(|conn| conn.peer == Some(*peer));
        Vec::from_iter(self.wanted.keys().copied().filter(|peer| !is_calling(peer)))
            .into_iter()
            .for_each(|peer| self.dial(peer));
        network.state().forget_refusals(network.activity.round.load(Relaxed));
        self.check_endpoints();
    }

    pub(super) fn report(&self, fault: Fault) {
        let network = self.network;
        let name = |process: usize| name_ranks(&[network.ranks.first_of(process)]);
        let message = match fault {
            Fault::Unusable(peer, cause) => {
                format!("There is no way from {} to {}. {cause}", name(network.me), name(peer))
            }
            Fault::Tampered(sender) => format!(
                "A message to {}{} has been changed, replayed or forged on its way. It has not reached any tensor.",
                name(network.me),
                sender.map_or(String::new(), |sender| format!(" from {}", name(sender)))
            ),
        };
        network.learn(network.me, ControlMessage::FirstError(Error::Transport(message)));
        network.wake();
    }

    fn check_endpoints(&mut self) {
        let network = self.network;
        if let Some(fault) = network.ucx_workers().find_map(|ucx_worker| lock(&ucx_worker.traffic).fault.clone()) {
            self.report(fault);
        }
        for (peer, cause) in network.ucx_workers().flat_map(|ucx_worker| lock(&ucx_worker.traffic).take_failures()) {
            self.want(peer);
            self.broken.push((peer, cause, Instant::now()));
        }
        let is_due = |(.., since): &mut (usize, String, Instant)| since.elapsed() > ENDPOINT_GRACE;
        for (peer, cause, _) in self.broken.extract_if(.., is_due).collect::<Vec<_>>() {
            if network.first_error().is_none() {
                self.lose(peer, Exit::Unreachable(format!("cannot be reached through UCX ({cause})")));
                network.wake();
            }
        }
    }
}

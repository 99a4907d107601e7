//! How the keeper decides that a peer can no longer be reached.

use super::{ASKING_INTERVAL, Keeper};
use crate::Error;
use crate::clock::Instant;
use crate::error::name_ranks;
use crate::group::network::{Fate, Network, News};
use crate::process::lock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// What is left of the link timeout for every process to hear and raise.
const TELLING: Duration = Duration::from_millis(600);
/// An endpoint also fails when its peer leaves or gives up, of which the lines say more. They get this long.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(300);

/// The echoes that one peer says it has sent through UCX.
#[derive(Default)]
pub(super) struct Echoes {
    sent: u64,
    /// The echoes that had come, and the moves of bulk data, when it last said that it had sent one.
    signs_of_life: (u64, u64),
    answered_at: Option<Instant>,
    /// For how long the peer has been answering while those have stood still.
    silence: Duration,
}

impl Keeper<'_> {
    pub(super) fn lose(&self, peer: usize, fate: Fate) {
        self.network.learn(self.network.me, News::Gone(peer, fate));
    }

    /// A link fails for a whole host.
    pub(super) fn lose_host_of(&self, peer: usize, what: &str) {
        let (Network { hosts, me, .. }, seconds) = (self.network, self.network.access.link_timeout.as_secs_f64());
        let fate = Fate::Unreachable(format!("cannot be reached: {what} for about {seconds} s (IGNIS_LINK_TIMEOUT)"));
        let is_lost = |other: &usize| *other == peer || (hosts[*other] == hosts[peer] && hosts[peer] != hosts[*me]);
        (0..hosts.len()).filter(is_lost).for_each(|other| self.lose(other, fate.clone()));
        self.network.ring();
    }

    /// UCX may use another network than the lines do, and that one may fail alone.
    pub(super) fn expect_echo(&mut self, peer: usize) {
        // An echo may be queued behind a long message.
        let bulk_moves = self.network.rails().map(|rail| lock(&rail.traffic).bulk_moves).sum();
        let (signs, echoes) =
            ((self.network.traffic().echoes_from(peer), bulk_moves), self.echoes.entry(peer).or_default());
        echoes.sent += 1;
        let is_still = signs == std::mem::replace(&mut echoes.signs_of_life, signs);
        // A peer that was stopped answers many questions at once, and has had no time to send anything.
        let since_last = echoes.answered_at.replace(Instant::now()).map_or(Duration::ZERO, Instant::elapsed);
        let is_silent = is_still && signs.0 < echoes.sent;
        echoes.silence = if is_silent { echoes.silence + since_last.min(2 * ASKING_INTERVAL) } else { Duration::ZERO };
        if echoes.silence > self.network.access.link_timeout - TELLING - 2 * ASKING_INTERVAL {
            self.lose_host_of(peer, "it answers, but nothing has come from it through UCX");
        }
    }

    pub(super) fn make_rounds(&mut self) {
        let (network, timeout) = (self.network, self.network.access.link_timeout);
        let (limit, gone, mut silent) = (timeout - TELLING, network.gone(), vec![]);
        self.wanted.retain(|peer, _| gone >> peer & 1 == 0);
        silent.extend(self.wanted.iter().filter(|(_, since)| since.elapsed() > limit).map(|(&peer, _)| peer));
        self.lines.retain_mut(|line| match line.peer.filter(|_| line.is_up).map(|peer| (peer, line.silence())) {
            Some((peer, silence)) if silence > limit => {
                silent.push(peer);
                false
            }
            Some((_, silence)) => {
                // The kernel probes only once a second.
                (silence > limit / 4).then(|| line.connection.queue(&News::Beat));
                true
            }
            None if line.peer.is_some() => line.since.elapsed() < timeout,
            // The caller may have been stopped before it could say hello.
            None => line.since.elapsed() < timeout.max(network.access.timeout),
        });
        silent.into_iter().for_each(|peer| self.lose_host_of(peer, "its link has been silent"));
        let is_calling = |peer: &usize| self.lines.iter().any(|line| line.peer == Some(*peer));
        Vec::from_iter(self.wanted.keys().copied().filter(|peer| !is_calling(peer)))
            .into_iter()
            .for_each(|peer| self.dial(peer));
        network.knowledge().forget_refusals(network.doings.round.load(Relaxed));
        self.judge_endpoints();
    }

    fn judge_endpoints(&mut self) {
        let network = self.network;
        if let Some((peer, cause)) = network.rails().find_map(|rail| lock(&rail.traffic).unusable.clone()) {
            let [from, to] = [network.me, peer].map(|process| name_ranks(&[process * network.each]));
            network.learn(
                network.me,
                News::Verdict(Error::Transport(format!("There is no way from {from} to {to}. {cause}"))),
            );
            network.ring();
        }
        for (peer, cause) in network.rails().flat_map(|rail| lock(&rail.traffic).take_failures()) {
            self.want(peer);
            self.broken.push((peer, cause, Instant::now()));
        }
        let is_due = |(.., since): &mut (usize, String, Instant)| since.elapsed() > BENEFIT_OF_DOUBT;
        for (peer, cause, _) in self.broken.extract_if(.., is_due).collect::<Vec<_>>() {
            if network.verdict().is_none() {
                self.lose(peer, Fate::Unreachable(format!("cannot be reached through UCX ({cause})")));
                network.ring();
            }
        }
    }
}

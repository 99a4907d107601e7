//! The thread that tends a network's lines, and drives UCX while no caller does.
//!
//! Each process has lines to those 1, 2, 4, ... places away in either direction. So news reaches all in a few steps,
//! also round a host that has stopped. Other lines are made when there is something to ask.

use super::line::Line;
use super::news::Status;
use super::{Fate, Network, News};
use crate::error::name_ranks;
use crate::group::wire::Arrival;
use crate::group::{Set, each_of};
use crate::process::{ParentOnly, lock};
use crate::transport::ucx::Ticket;
use crate::{Error, MAX_RANKS};
use rustix::event::{PollFd, PollFlags, poll};
use socket2::Socket;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::Shutdown;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// How soon the keeper notices that callers have stopped driving UCX.
const TICK: Duration = Duration::from_millis(2);
const ROUNDS: Duration = Duration::from_millis(100);
/// What is left of the link timeout for every process to hear and raise.
const TELLING: Duration = Duration::from_millis(600);
/// An endpoint also fails when its peer leaves or gives up, of which the lines say more. They get this long.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(300);
/// Closing a socket with unread data would discard what it has yet to send.
const LAST_WORDS: Duration = Duration::from_millis(100);
const MOST_STRANGERS: usize = 2 * MAX_RANKS;
pub const ASKING_INTERVAL: Duration = Duration::from_millis(250);

pub struct Keeper<'a> {
    network: &'a Network,
    listener: (ParentOnly, Socket),
    lines: Vec<Line>,
    /// Those that should have a line and have none, and since when.
    wanted: BTreeMap<usize, Instant>,
    drives_seen: u64,
    next_rounds: Instant,
    broken: Vec<(usize, String, Instant)>,
    echoes: BTreeMap<usize, Echoes>,
}

/// Those of one peer.
#[derive(Default)]
struct Echoes {
    sent: u64,
    /// The echoes that had come, and the moves of bulk data, when it last said that it had sent one.
    signs_of_life: (u64, u64),
    /// How often in a row those have stood still.
    misses: u32,
}

impl<'a> Keeper<'a> {
    pub fn new(network: &'a Network, listener: Socket) -> Self {
        let (lines, wanted, drives_seen, broken, echoes) = Default::default();
        let (listener, next_rounds) = ((ParentOnly::new(&listener), listener), Instant::now());
        let mut keeper = Self { network, listener, lines, wanted, drives_seen, next_rounds, broken, echoes };
        let count = network.cards.len();
        let steps = std::iter::successors(Some(1), |step| Some(2 * step)).take_while(|step| 2 * step <= count);
        steps.for_each(|step| keeper.want((network.me + step) % count));
        keeper
    }

    pub fn run(mut self) {
        let network = self.network;
        let finished = loop {
            if let Some(&finished) = network.leaving.get() {
                break finished;
            }
            self.turn();
        };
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
                crate::group::wire::await_any(self.lines.iter().map(|line| &line.connection.socket));
            }
        }
    }

    fn turn(&mut self) {
        self.turn_within(ROUNDS);
    }

    fn turn_within(&mut self, longest: Duration) {
        if Instant::now() >= self.next_rounds {
            self.next_rounds = Instant::now() + ROUNDS;
            self.make_rounds();
        }
        self.speak();
        let (nap, is_armed) = self.serve();

        let of_line = |line: &Line| if line.is_up || line.peer.is_none() { PollFlags::IN } else { PollFlags::OUT };
        let mut watched: Vec<PollFd> =
            self.lines.iter().map(|line| PollFd::new(&line.connection.socket, of_line(line))).collect();
        watched.extend([PollFd::new(&self.listener.1, PollFlags::IN), PollFd::new(&self.network.kick, PollFlags::IN)]);
        watched.extend(self.network.rails().filter(|_| is_armed).map(|rail| PollFd::new(&rail.wake_up, PollFlags::IN)));
        _ = poll(&mut watched, nap.min(longest).try_into().ok().as_ref());
        let ready: Vec<bool> = watched.iter().map(|one| !one.revents().is_empty()).collect();

        let (of_lines, [has_callers, is_kicked, ..]) = ready.split_at(self.lines.len()) else { return };
        if *is_kicked {
            _ = rustix::io::read(&self.network.kick, &mut [0; 8]);
        }
        if of_lines.contains(&true) {
            for (mut line, &is_ready) in std::mem::take(&mut self.lines).into_iter().zip(of_lines) {
                if !is_ready || self.tend(&mut line) {
                    self.lines.push(line);
                }
            }
            self.network.ring();
        }
        if *has_callers {
            self.accept();
        }
    }

    /// Returns how long to sleep, and whether UCX will end that sleep.
    fn serve(&mut self) -> (Duration, bool) {
        let drives = self.network.drives.load(SeqCst);
        if std::mem::replace(&mut self.drives_seen, drives) != drives && self.network.rested_at.load(SeqCst) != drives {
            return (TICK, false);
        }
        if self.network.rails().fold(false, |moved, rail| lock(&rail.traffic).progress() | moved) {
            self.network.ring();
            return (Duration::ZERO, false);
        }
        match self.network.rails().map(|rail| lock(&rail.traffic).arm()).find(|armed| *armed != Some(true)) {
            None => (ROUNDS, true),
            Some(Some(_)) => (Duration::ZERO, false),
            Some(None) => (if self.network.traffic().is_halted() { ROUNDS } else { TICK }, false),
        }
    }

    fn accept(&mut self) {
        for (socket, _) in std::iter::from_fn(|| self.listener.1.accept().ok()).take(MAX_RANKS) {
            let mut strangers = (0..self.lines.len()).filter(|&index| self.lines[index].peer.is_none());
            if let (Some(oldest), MOST_STRANGERS..) = (strangers.next(), strangers.count()) {
                self.lines.remove(oldest);
            }
            self.lines.push(Line::new(socket, None, self.network.access.link_timeout));
        }
    }

    fn want(&mut self, peer: usize) {
        let is_known = self.wanted.contains_key(&peer) || self.lines.iter().any(|line| line.peer == Some(peer));
        if !is_known && peer != self.network.me && self.network.gone() >> peer & 1 == 0 {
            self.wanted.insert(peer, Instant::now());
            self.dial(peer);
        }
    }

    fn dial(&mut self, peer: usize) {
        match Line::dial(self.network.cards[peer].line, peer, self.network.access.link_timeout) {
            Ok(line) => self.lines.push(line),
            Err(error) => self.note_failed_call(peer, error.kind()),
        }
    }

    /// Anything but a refusal may pass, so the next rounds call again.
    fn note_failed_call(&self, peer: usize, error: ErrorKind) {
        if error == ErrorKind::ConnectionRefused {
            self.lose(peer, Fate::Ended);
        }
    }

    fn lose(&self, peer: usize, fate: Fate) {
        self.network.learn(self.network.me, News::Gone(peer, fate));
    }

    /// A link fails for a whole host.
    fn lose_host_of(&self, peer: usize, what: &str) {
        let (Network { hosts, me, .. }, seconds) = (self.network, self.network.access.link_timeout.as_secs_f64());
        let fate = Fate::Unreachable(format!("cannot be reached: {what} for about {seconds} s (IGNIS_LINK_TIMEOUT)"));
        let is_lost = |other: &usize| *other == peer || (hosts[*other] == hosts[peer] && hosts[peer] != hosts[*me]);
        (0..hosts.len()).filter(is_lost).for_each(|other| self.lose(other, fate.clone()));
        self.network.ring();
    }

    fn bring_up(&mut self, line: &mut Line, peer: usize) {
        (line.peer, line.is_up) = (Some(peer), true);
        self.wanted.remove(&peer);
        self.network.knowledge().recap(self.network.me).for_each(|news| line.connection.queue(&news));
    }

    /// Returns whether the line stays.
    fn tend(&mut self, line: &mut Line) -> bool {
        let Network { me, ref cards, .. } = *self.network;
        if let (Some(peer), false) = (line.peer, line.is_up) {
            if let Ok(Some(error)) | Err(error) = line.connection.socket.take_error() {
                self.note_failed_call(peer, error.kind());
                return false;
            }
            line.connection.queue(&News::Hello { key: cards[peer].key, from: me });
            self.bring_up(line, peer);
        }
        loop {
            match (line.connection.receive(), line.peer) {
                (Arrival::Nothing, _) => return true,
                (Arrival::Message(News::Hello { key, from }), None) if key == cards[me].key && from < cards.len() => {
                    self.bring_up(line, from)
                }
                (Arrival::Message(news), Some(peer)) => self.hear(line, peer, news),
                (_, None) => return false,
                (Arrival::Closed(None | Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)), Some(peer)) => {
                    break self.lose(peer, Fate::Ended);
                }
                (_, Some(peer)) => break self.lose_host_of(peer, "its link has been silent"),
            }
        }
        false
    }

    fn hear(&mut self, line: &mut Line, peer: usize, news: News) {
        let (network, doings) = (self.network, &self.network.doings);
        match news {
            News::Ask { echoes } => {
                // Read before the letters: those sent before the vote are then counted.
                let [round, voted, awaits] =
                    [&doings.round, &doings.voted, &doings.awaits].map(|word| word.load(Acquire));
                let mut traffic = network.traffic();
                let (letters, has_echoed) = (traffic.letters_sent(peer), echoes && traffic.echo(peer));
                line.connection.queue(&News::Answer(Status { round, voted, awaits, letters, has_echoed }));
            }
            News::Gone(process, _) | News::Refusal { process, .. } if process >= network.cards.len() => {}
            News::Answer(Status { has_echoed: true, .. }) => {
                network.learn(peer, news);
                self.expect_echo(peer);
            }
            _ => network.learn(peer, news),
        }
    }

    /// UCX may use another network than the lines do, and that one may fail alone.
    fn expect_echo(&mut self, peer: usize) {
        // An echo may be queued behind a long message.
        let bulk_moves = self.network.rails().map(|rail| lock(&rail.traffic).bulk_moves).sum();
        let (signs, echoes) =
            ((self.network.traffic().echoes_from(peer), bulk_moves), self.echoes.entry(peer).or_default());
        echoes.sent += 1;
        let is_still = signs == std::mem::replace(&mut echoes.signs_of_life, signs);
        echoes.misses = if is_still && signs.0 < echoes.sent { echoes.misses + 1 } else { 0 };
        if ASKING_INTERVAL * echoes.misses > self.network.access.link_timeout - TELLING - ASKING_INTERVAL {
            self.lose_host_of(peer, "it answers, but nothing has come from it through UCX");
        }
    }

    fn speak(&mut self) {
        let network = self.network;
        let (unsent, asks, is_shrinking) = {
            let mut knowledge = network.knowledge();
            (std::mem::take(&mut knowledge.unsent), knowledge.asks, knowledge.successors.contains_key(&network.me))
        };
        let everyone = Set::MAX >> (Set::BITS as usize - network.cards.len());
        each_of(if is_shrinking { everyone } else { asks[0] | asks[1] }).for_each(|peer| self.want(peer));
        let mut reached: Set = network.gone() | 1 << network.me;
        for line in self.lines.iter_mut().filter(|line| line.is_up) {
            let peer = line.peer.map_or(0, |peer| 1 << peer);
            unsent.iter().for_each(|news| line.connection.queue(news));
            if (asks[0] | asks[1]) & peer & !reached != 0 {
                line.connection.queue(&News::Ask { echoes: asks[1] & peer != 0 });
            }
            reached |= peer;
            line.connection.flush();
        }
        if asks != [0; 2] {
            network.knowledge().asks.iter_mut().zip(asks).for_each(|(left, asked)| *left &= !(asked & reached));
        }
    }

    fn make_rounds(&mut self) {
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
            None => line.since.elapsed() < timeout,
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

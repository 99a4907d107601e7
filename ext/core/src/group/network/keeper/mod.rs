//! The thread that tends a network's lines, and drives UCX while no caller does.
//!
//! Each process has lines to those 1, 2, 4, ... places away in either direction. So news reaches all in a few steps,
//! also round a host that has stopped. Other lines are made when there is something to ask.

mod departure;
mod losses;

use super::line::Line;
use super::news::Status;
use super::{Fate, Network, News};
use crate::MAX_RANKS;
use crate::clock::Instant;
use crate::group::wire::Arrival;
use crate::group::{Set, each_of};
use crate::process::{ParentOnly, lock};
use losses::Echoes;
use rustix::event::{PollFd, PollFlags, poll};
use socket2::Socket;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::Duration;

/// How soon the keeper notices that callers have stopped driving UCX.
const TICK: Duration = Duration::from_millis(2);
const ROUNDS: Duration = Duration::from_millis(100);
const MOST_STRANGERS: usize = 2 * MAX_RANKS;
pub const ASKING_INTERVAL: Duration = Duration::from_millis(250);

pub struct Keeper<'a> {
    network: &'a Network,
    listener: (ParentOnly, Socket),
    /// False from an `accept` that fails until the next rounds. Without a free file descriptor, the listener would stay
    /// ready, and the keeper never sleep.
    is_accepting: bool,
    lines: Vec<Line>,
    /// Those that should have a line and have none, and since when.
    wanted: BTreeMap<usize, Instant>,
    drives_seen: u64,
    next_rounds: Instant,
    broken: Vec<(usize, String, Instant)>,
    echoes: BTreeMap<usize, Echoes>,
}

impl<'a> Keeper<'a> {
    pub fn new(network: &'a Network, listener: Socket) -> Self {
        let (lines, wanted, drives_seen, broken, echoes) = Default::default();
        let (listener, next_rounds) = ((ParentOnly::new(&listener), listener), Instant::now());
        let mut keeper =
            Self { network, listener, is_accepting: true, lines, wanted, drives_seen, next_rounds, broken, echoes };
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
        self.depart(finished);
    }

    fn turn(&mut self) {
        self.turn_within(ROUNDS);
    }

    fn turn_within(&mut self, longest: Duration) {
        if Instant::now() >= self.next_rounds {
            self.next_rounds = Instant::now() + ROUNDS;
            self.is_accepting = true;
            self.make_rounds();
        }
        self.speak();
        let (nap, is_armed) = self.serve();

        let of_line = |line: &Line| if line.is_up || line.peer.is_none() { PollFlags::IN } else { PollFlags::OUT };
        let mut watched: Vec<PollFd> =
            self.lines.iter().map(|line| PollFd::new(&line.connection.socket, of_line(line))).collect();
        let of_listener = if self.is_accepting { PollFlags::IN } else { PollFlags::empty() };
        watched.extend([PollFd::new(&self.listener.1, of_listener), PollFd::new(&self.network.kick, PollFlags::IN)]);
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
        for _ in 0..MAX_RANKS {
            let socket = match self.listener.1.accept() {
                Ok((socket, _)) => socket,
                Err(error) => {
                    self.is_accepting = error.kind() == ErrorKind::WouldBlock;
                    return;
                }
            };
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
                let latest = crate::observe::Latest(doings.latest.load(Acquire));
                line.connection.queue(&News::Answer(Status { round, voted, awaits, latest, letters, has_echoed }));
            }
            News::Gone(process, _) | News::Refusal { process, .. } if process >= network.cards.len() => {}
            News::Answer(Status { has_echoed: true, .. }) => {
                network.learn(peer, news);
                self.expect_echo(peer);
            }
            _ => network.learn(peer, news),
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
}

//! What joins a group's processes across hosts.
//!
//! Data and votes travel on UCX, as [`Traffic`]. [`News`] of failures travels on TCP lines of our own, which outlast
//! the UCX worker, so that survivors can shrink. A thread, the keeper, tends the lines, and drives UCX while no
//! caller does.

mod keeper;
mod letters;
mod line;
mod news;
#[cfg(test)]
mod tests;
mod traffic;

pub use keeper::ASKING_INTERVAL;
pub use letters::Letter;
pub use line::watch_for_silence;
pub use news::{Fate, Knowledge, News, Successor};
pub use traffic::Traffic;

use super::wire::listen_at;
use super::{Members, Set};
use crate::process::{PerProcess, Process, lock, random_bytes, spawn};
use crate::transport::ucx::{Devices, Library, Worker};
use crate::{Caller, Error, Result};
use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Duration;

static NETWORKS: PerProcess<Mutex<Vec<Weak<Network>>>> = PerProcess::new();

/// How this process reaches other hosts, in any group.
#[derive(Clone)]
pub struct Access {
    pub address: IpAddr,
    pub devices: Devices,
    /// The other processes of the first group, which no group made from it exceeds.
    pub peers: usize,
    pub timeout: Duration,
    pub link_timeout: Duration,
}

/// All that a peer needs to reach a process in one group.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Card {
    line: SocketAddr,
    key: u128,
    worker: Vec<u8>,
}

/// This process's end of a network that has yet to start.
pub struct Port {
    pub card: Card,
    access: Access,
    listener: Socket,
    worker: Worker,
}

impl Port {
    pub fn open(access: Access, caller: &mut dyn Caller) -> Result<Self> {
        let (library, address) = (Library::get()?, SocketAddr::new(access.address, 0));
        caller.once(|| {
            let mut worker = Worker::new(library, &access.devices, access.peers, None)?;
            let listen = || {
                let listener = listen_at(&address.into())?;
                Ok::<_, std::io::Error>((listener.local_addr()?.as_socket().unwrap_or(address), listener))
            };
            let (line, listener) = listen().map_err(Error::system("Listening for other hosts"))?;
            let card = Card { line, key: u128::from_ne_bytes(random_bytes()?), worker: worker.address()? };
            Ok(Self { card, access, listener, worker })
        })
    }
}

/// What a process is doing, for the keeper to tell those that ask.
#[derive(Default)]
pub struct Doings {
    /// The last round that it has begun, and the last in which it has not refused.
    pub round: AtomicU64,
    pub voted: AtomicU64,
    pub is_voting: AtomicBool,
    pub awaits: AtomicU64,
    pub latest: AtomicU64,
}

/// One UCX worker. The first carries votes and letters too, and the others only the data of plans.
struct Rail {
    traffic: Mutex<Traffic>,
    wake_up: OwnedFd,
}

impl Rail {
    fn new(mut worker: Worker, me: usize, addresses: Vec<Vec<u8>>) -> Result<Self> {
        Ok(Self { wake_up: worker.wake_up_descriptor()?, traffic: Traffic::new(worker, me, addresses).into() })
    }
}

pub struct Network {
    pub access: Access,
    pub doings: Doings,
    me: usize,
    each: usize,
    hosts: Vec<usize>,
    cards: Vec<Card>,
    first_rail: Rail,
    more_rails: OnceLock<Vec<Rail>>,
    knowledge: Mutex<Knowledge>,
    /// What every wait looks at, copied from the knowledge.
    gone: AtomicU64,
    has_verdict: AtomicBool,
    last_refusal: AtomicU64,
    /// How often callers have driven UCX, and that count when one last stopped.
    drives: AtomicU64,
    rested_at: AtomicU64,
    /// The last round whose call this process has finished, once it is leaving.
    leaving: OnceLock<u64>,
    has_left: AtomicBool,
    kick: OwnedFd,
    pub(super) members: OnceLock<Weak<Members>>,
    process: Process,
}

/// Has the network leave when it drops.
pub struct Running(Arc<Network>);

impl std::ops::Deref for Running {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.0
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.leave(0);
    }
}

impl Network {
    /// `hosts` has the same number for processes on the same host, and `each` is the ranks of one.
    pub fn start(port: Port, me: usize, each: usize, hosts: Vec<usize>, cards: Vec<Card>) -> Result<Running> {
        let (Port { access, listener, worker, .. }, cards) = (port, cards);
        let first_rail = Rail::new(worker, me, cards.iter().map(|card| card.worker.clone()).collect())?;
        let kick =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(Error::system("Making an eventfd"))?;
        let (doings, knowledge, gone, has_verdict, last_refusal, drives, rested_at, leaving, has_left, members) =
            Default::default();
        let network = Arc::new(Self {
            access,
            doings,
            me,
            each,
            hosts,
            first_rail,
            more_rails: OnceLock::new(),
            cards,
            knowledge,
            gone,
            has_verdict,
            last_refusal,
            drives,
            rested_at,
            leaving,
            has_left,
            kick,
            members,
            process: Process::current(),
        });
        let own = network.clone();
        spawn("keeper", move || keeper::Keeper::new(&own, listener).run())?;
        let mut networks = lock(NETWORKS.get());
        networks.retain(|network| network.strong_count() > 0);
        networks.push(Arc::downgrade(&network));
        Ok(Running(network))
    }

    /// `addresses` has those of each process's workers.
    pub fn add_rails(&self, workers: Vec<Worker>, addresses: &[Vec<Vec<u8>>]) -> Result<()> {
        let rail = |(index, worker)| {
            Rail::new(worker, self.me, addresses.iter().map(|all: &Vec<_>| Vec::clone(&all[index])).collect())
        };
        _ = self.more_rails.set(workers.into_iter().enumerate().map(rail).collect::<Result<_>>()?);
        Ok(())
    }

    fn rails(&self) -> impl Iterator<Item = &Rail> {
        std::iter::once(&self.first_rail).chain(self.more_rails.get().into_iter().flatten())
    }

    pub fn rail(&self, index: usize) -> MutexGuard<'_, Traffic> {
        lock(&self.rails().nth(index).expect("the rail has been added").traffic)
    }

    pub fn traffic(&self) -> MutexGuard<'_, Traffic> {
        lock(&self.first_rail.traffic)
    }

    pub fn knowledge(&self) -> MutexGuard<'_, Knowledge> {
        lock(&self.knowledge)
    }

    /// A caller's turn at UCX. While these go on, the keeper stays away: its wake-ups would slow every message.
    pub fn drive(&self, rail: usize) -> bool {
        self.drives.store(self.drives.load(Relaxed) + 1, Relaxed);
        self.rail(rail).progress()
    }

    /// Leaves UCX to the keeper.
    pub fn rest(&self) {
        self.rested_at.store(self.drives.load(Relaxed), SeqCst);
        self.wake_keeper();
    }

    fn wake_keeper(&self) {
        _ = rustix::io::write(&self.kick, &1u64.to_ne_bytes());
    }

    fn ring(&self) {
        self.members.get().and_then(Weak::upgrade).into_iter().for_each(|members| members.ring(1 << self.me));
    }

    /// Takes in news, from this process or another, and has the keeper pass it on.
    fn learn(&self, from: usize, news: News) {
        let mut knowledge = self.knowledge();
        knowledge.absorb(self.me, from, news);
        self.gone.store(knowledge.gone(), SeqCst);
        self.has_verdict.store(knowledge.verdict.is_some(), SeqCst);
        self.last_refusal.store(knowledge.last_refusal(), SeqCst);
    }

    pub fn announce(&self, news: News) {
        self.learn(self.me, news);
        self.wake_keeper();
    }

    /// Asks what those processes are doing. `echoes` also tries the way back through UCX.
    pub fn ask(&self, processes: Set, echoes: bool) {
        self.knowledge().asks[usize::from(echoes)] |= processes;
        self.wake_keeper();
    }

    pub fn gone(&self) -> Set {
        self.gone.load(Acquire)
    }

    /// Those that have left only after they had done their part in the round's call.
    pub fn finished(&self, round: u64) -> Set {
        if self.gone() == 0 { 0 } else { self.knowledge().finished(round) }
    }

    pub fn verdict(&self) -> Option<Error> {
        self.has_verdict.load(Acquire).then(|| self.knowledge().verdict.clone())?
    }

    /// A process that has refused in that round, and its ballot.
    pub fn refusal(&self, round: u64) -> Option<(usize, Vec<u8>)> {
        (self.last_refusal.load(Acquire) >= round).then(|| self.knowledge().refusal(round))?
    }

    /// Tells the other hosts, and stops every transfer.
    pub fn fail(&self, verdict: Error) {
        self.announce(News::Verdict(verdict));
        self.rails().for_each(|rail| lock(&rail.traffic).halt());
    }

    /// Destroys the UCX workers.
    pub fn close(&self) {
        drop(Vec::from_iter(self.rails().map(|rail| lock(&rail.traffic).close())));
    }

    /// Has the keeper deliver what has been sent, and say goodbye. It does not wait for that.
    pub fn leave(&self, finished_round: u64) {
        if self.process.is_current() && self.leaving.set(finished_round).is_ok() {
            self.wake_keeper();
        }
    }

    fn mark_left(&self) {
        self.has_left.store(true, Release);
    }
}

fn networks() -> Vec<Arc<Network>> {
    lock(NETWORKS.get()).iter().filter_map(Weak::upgrade).collect()
}

/// Waits until the networks that are leaving have left, which they do within their timeouts.
pub fn await_departures(caller: &mut dyn Caller) -> Result<()> {
    let leaving: Vec<_> = networks().into_iter().filter(|network| network.leaving.get().is_some()).collect();
    caller.drive(&mut || {
        let have_left = leaving.iter().all(|network| network.has_left.load(Acquire));
        if !have_left {
            std::thread::sleep(Duration::from_micros(300));
        }
        Ok(have_left)
    })
}

/// For the process's exit, which would otherwise lose what it has sent and look like a death.
pub fn leave_all() {
    for network in networks() {
        network.members.get().and_then(Weak::upgrade).map_or_else(|| network.leave(0), |members| members.leave());
    }
    _ = await_departures(&mut crate::caller::Patient);
}

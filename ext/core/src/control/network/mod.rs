//! What joins a group's processes across nodes.
//!
//! Data and agreement records travel on UCX, as [`Traffic`]. Failures travel as [`ControlMessage`]s on TCP connections
//! of our own, which outlast the UCX worker, so that survivors can shrink. The progress thread serves those
//! connections, and drives UCX while no caller does. Both are encrypted with keys from the secrets of the group's ports.

mod connection;
mod control_message;
mod messages;
mod progress_thread;
mod sealing;
#[cfg(test)]
mod tests;
mod tiles;
mod traffic;

pub use control_message::{ControlMessage, Exit, GroupState, Successor};
pub use messages::Message;
pub use progress_thread::ASKING_INTERVAL;
pub use tiles::Tile;
pub use traffic::Traffic;

use super::Members;
use crate::ipc::cipher::Secret;
use crate::set::{Set, SharedSet};
use crate::settings::Encrypt;
use ignis_error::{Error, Result};
use ignis_plan::RankMap;
use ignis_sys::Caller;
use ignis_sys::os::poll::Waker;
use ignis_sys::os::process::{PerProcess, Process, lock, spawn};
use ignis_sys::os::socket::listen_at;
use ignis_sys::ucx::{Devices, Library, Worker};
use sealing::{Sealing, Secrets};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Duration;

static NETWORKS: PerProcess<Mutex<Vec<Weak<Network>>>> = PerProcess::new();

/// How this process reaches other nodes, in any group.
#[derive(Clone)]
pub struct Access {
    pub address: IpAddr,
    pub devices: Devices,
    /// The other processes of the group that has started or grown, which no group made from it exceeds.
    pub peers: usize,
    pub timeout: Duration,
    pub link_timeout: Duration,
    pub encrypt: Encrypt,
}

impl Access {
    /// Whether the bulk data to every peer is encrypted.
    pub fn seals_all_data(&self) -> bool {
        self.encrypt == Encrypt::All || (self.encrypt == Encrypt::Auto && !self.devices.uses_rdma)
    }
}

/// All that a peer needs to reach a process in one group.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PeerAddress {
    conn: SocketAddr,
    secret: Secret,
    worker: Vec<u8>,
}

/// This process's end of a network that has yet to start.
pub struct Port {
    pub peer_address: PeerAddress,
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
            let (conn, listener) = listen().map_err(Error::system("Listening for other nodes"))?;
            let peer_address = PeerAddress { conn, secret: Secret::random()?, worker: worker.address()? };
            Ok(Self { peer_address, access, listener, worker })
        })
    }
}

/// What this process is doing, for the progress thread to tell peers that ask.
#[derive(Default)]
pub struct Activity {
    /// The last round that it has begun, and the last in which it has not refused.
    pub round: AtomicU64,
    pub accepted: AtomicU64,
    pub is_agreeing: AtomicBool,
    pub awaits: SharedSet,
    pub latest: AtomicU64,
}

/// One UCX worker. The first carries records and messages too, and the others only the data of plans. Different threads
/// poll them, so they share no cache line.
#[repr(align(128))]
struct SharedWorker {
    traffic: Mutex<Traffic>,
    /// How often callers have driven it.
    drives: AtomicU64,
    wake_up: OwnedFd,
}

impl SharedWorker {
    fn new(mut worker: Worker, me: usize, addresses: Vec<Vec<u8>>, sealing: Sealing) -> Result<Self> {
        Ok(Self {
            drives: 0.into(),
            wake_up: worker.wake_up_descriptor()?,
            traffic: Traffic::new(worker, me, addresses, sealing).into(),
        })
    }
}

pub struct Network {
    pub access: Access,
    pub activity: Activity,
    me: usize,
    ranks: RankMap,
    nodes: Vec<usize>,
    /// Where each process takes control connections.
    listeners: Vec<SocketAddr>,
    secrets: Secrets,
    first_worker: SharedWorker,
    data_workers: OnceLock<Vec<SharedWorker>>,
    state: Mutex<GroupState>,
    /// Copies of what every wait needs from `state`, so that it takes no lock.
    gone: SharedSet,
    has_error: AtomicBool,
    last_refusal: AtomicU64,
    /// What [`Self::drives`] was when a caller last stopped.
    rested_at: AtomicU64,
    /// The last round whose call this process has finished, once it is leaving.
    leaving: OnceLock<u64>,
    has_left: AtomicBool,
    waker: Waker,
    pub(super) members: OnceLock<Weak<Members>>,
    process: Process,
}

/// Leaves the network when it drops.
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
    /// `nodes` has the same number for processes on the same node.
    pub fn start(
        port: Port,
        me: usize,
        ranks: RankMap,
        nodes: Vec<usize>,
        peer_addresses: Vec<PeerAddress>,
    ) -> Result<Running> {
        let Port { access, listener, worker, .. } = port;
        let secrets = Secrets(peer_addresses.iter().map(|address| address.secret.clone()).collect());
        let listeners = peer_addresses.iter().map(|address| address.conn).collect();
        let workers = peer_addresses.into_iter().map(|address| address.worker).collect();
        let first_worker =
            SharedWorker::new(worker, me, workers, Sealing::new(access.encrypt, secrets.clone(), me, 0))?;
        let waker = Waker::new()?;
        let (activity, state, gone, has_error, last_refusal, rested_at, leaving, has_left, members) =
            Default::default();
        let network = Arc::new(Self {
            access,
            activity,
            me,
            ranks,
            nodes,
            first_worker,
            data_workers: OnceLock::new(),
            listeners,
            secrets,
            state,
            gone,
            has_error,
            last_refusal,
            rested_at,
            leaving,
            has_left,
            waker,
            members,
            process: Process::current(),
        });
        let own = network.clone();
        spawn("progress", move || progress_thread::ProgressThread::new(&own, listener).run())?;
        let mut networks = lock(NETWORKS.get());
        networks.retain(|network| network.strong_count() > 0);
        networks.push(Arc::downgrade(&network));
        Ok(Running(network))
    }

    /// `addresses` has those of each process's workers.
    pub fn add_workers(&self, workers: Vec<Worker>, addresses: &[Vec<Vec<u8>>]) -> Result<()> {
        let ucx_worker = |(index, worker)| {
            let addresses = addresses.iter().map(|all: &Vec<_>| Vec::clone(&all[index])).collect();
            let sealing = Sealing::new(self.access.encrypt, self.secrets.clone(), self.me, 1 + index);
            SharedWorker::new(worker, self.me, addresses, sealing)
        };
        _ = self.data_workers.set(workers.into_iter().enumerate().map(ucx_worker).collect::<Result<_>>()?);
        Ok(())
    }

    /// The addresses of the processes, each once.
    pub fn hosts(&self) -> Vec<IpAddr> {
        Vec::from_iter(BTreeSet::from_iter(self.listeners.iter().map(SocketAddr::ip)))
    }

    fn ucx_workers(&self) -> impl Iterator<Item = &SharedWorker> {
        std::iter::once(&self.first_worker).chain(self.data_workers.get().into_iter().flatten())
    }

    fn shared_worker(&self, index: usize) -> &SharedWorker {
        self.ucx_workers().nth(index).expect("the worker has been added")
    }

    pub fn ucx_worker(&self, index: usize) -> MutexGuard<'_, Traffic> {
        lock(&self.shared_worker(index).traffic)
    }

    pub fn traffic(&self) -> MutexGuard<'_, Traffic> {
        lock(&self.first_worker.traffic)
    }

    pub fn state(&self) -> MutexGuard<'_, GroupState> {
        lock(&self.state)
    }

    /// Progresses one UCX worker for a caller. While callers do so, the progress thread stays away: its wake-ups would
    /// slow every message.
    pub fn drive(&self, ucx_worker: usize) -> bool {
        let SharedWorker { traffic, drives, .. } = self.shared_worker(ucx_worker);
        drives.store(drives.load(Relaxed) + 1, Relaxed);
        lock(traffic).progress()
    }

    fn drives(&self) -> u64 {
        self.ucx_workers().map(|worker| worker.drives.load(SeqCst)).sum()
    }

    /// Leaves UCX to the progress thread.
    pub fn rest(&self) {
        self.rested_at.store(self.drives(), SeqCst);
        self.wake_progress_thread();
    }

    fn wake_progress_thread(&self) {
        self.waker.wake();
    }

    fn wake(&self) {
        self.members.get().and_then(Weak::upgrade).into_iter().for_each(|members| members.wake(Set::of(self.me)));
    }

    /// Applies a control message from this process or another, and has the progress thread relay it.
    fn learn(&self, from: usize, message: ControlMessage) {
        let mut state = self.state();
        state.absorb(self.me, from, message);
        self.gone.store(state.gone());
        self.has_error.store(state.first_error.is_some(), SeqCst);
        self.last_refusal.store(state.last_refusal(), SeqCst);
    }

    pub fn announce(&self, message: ControlMessage) {
        self.learn(self.me, message);
        self.wake_progress_thread();
    }

    /// Asks what those processes are doing. `heartbeats` also tries the way back through UCX.
    pub fn ask(&self, processes: Set, heartbeats: bool) {
        self.state().asks[usize::from(heartbeats)] |= processes;
        self.wake_progress_thread();
    }

    pub fn gone(&self) -> Set {
        self.gone.load()
    }

    /// The processes that have left only after they had done their part in the round's call.
    pub fn finished(&self, round: u64) -> Set {
        if self.gone().is_empty() { Set::NONE } else { self.state().finished(round) }
    }

    pub fn first_error(&self) -> Option<Error> {
        self.has_error.load(Acquire).then(|| self.state().first_error.clone())?
    }

    /// A process that has refused in that round, and its signature.
    pub fn refusal(&self, round: u64) -> Option<(usize, Vec<u8>)> {
        (self.last_refusal.load(Acquire) >= round).then(|| self.state().refusal(round))?
    }

    /// Tells the other nodes, and stops every transfer.
    pub fn fail(&self, first_error: Error) {
        self.announce(ControlMessage::FirstError(first_error));
        self.ucx_workers().for_each(|ucx_worker| lock(&ucx_worker.traffic).halt());
    }

    /// Destroys the UCX workers.
    pub fn close(&self) {
        drop(Vec::from_iter(self.ucx_workers().map(|ucx_worker| lock(&ucx_worker.traffic).close())));
    }

    /// Has the progress thread deliver what has been sent, and announce the departure. It does not wait for that.
    pub fn leave(&self, finished_round: u64) {
        if self.process.is_current() && self.leaving.set(finished_round).is_ok() {
            self.wake_progress_thread();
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
    _ = await_departures(&mut ignis_sys::caller::Uninterruptible);
}

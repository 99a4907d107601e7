//! What joins a group's processes across nodes.
//!
//! Data and agreement records travel on UCX, as [`Traffic`]. Failures travel as [`ControlMessage`]s on TCP connections
//! of our own, which outlast the UCX worker, so that survivors can shrink. The progress thread serves those
//! connections, and drives UCX while no caller does.

mod connection;
mod control_message;
mod messages;
mod progress_thread;
#[cfg(test)]
mod tests;
mod traffic;

pub use control_message::{ControlMessage, Exit, GroupState, Successor};
pub use messages::Message;
pub use progress_thread::ASKING_INTERVAL;
pub use traffic::Traffic;

use super::{Members, Set};
use ignis_error::{Error, Result};
use ignis_plan::RankMap;
use ignis_sys::Caller;
use ignis_sys::os::poll::Waker;
use ignis_sys::os::process::{PerProcess, Process, lock, random_bytes, spawn};
use ignis_sys::os::socket::listen_at;
use ignis_sys::ucx::{Devices, Library, Worker};
use serde::{Deserialize, Serialize};
use socket2::Socket;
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
    /// The other processes of the first group, which no group made from it exceeds.
    pub peers: usize,
    pub timeout: Duration,
    pub link_timeout: Duration,
}

/// All that a peer needs to reach a process in one group.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PeerAddress {
    conn: SocketAddr,
    key: u128,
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
            let peer_address =
                PeerAddress { conn, key: u128::from_ne_bytes(random_bytes()?), worker: worker.address()? };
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
    pub awaits: AtomicU64,
    pub latest: AtomicU64,
}

/// One UCX worker. The first carries records and messages too, and the others only the data of plans.
struct SharedWorker {
    traffic: Mutex<Traffic>,
    wake_up: OwnedFd,
}

impl SharedWorker {
    fn new(mut worker: Worker, me: usize, addresses: Vec<Vec<u8>>) -> Result<Self> {
        Ok(Self { wake_up: worker.wake_up_descriptor()?, traffic: Traffic::new(worker, me, addresses).into() })
    }
}

pub struct Network {
    pub access: Access,
    pub activity: Activity,
    me: usize,
    ranks: RankMap,
    nodes: Vec<usize>,
    peer_addresses: Vec<PeerAddress>,
    first_worker: SharedWorker,
    data_workers: OnceLock<Vec<SharedWorker>>,
    state: Mutex<GroupState>,
    /// Copies of what every wait needs from `state`, so that it takes no lock.
    gone: AtomicU64,
    has_error: AtomicBool,
    last_refusal: AtomicU64,
    /// How often callers have driven UCX, and that count when one last stopped.
    drives: AtomicU64,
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
        let (Port { access, listener, worker, .. }, peer_addresses) = (port, peer_addresses);
        let first_worker = SharedWorker::new(
            worker,
            me,
            peer_addresses.iter().map(|peer_address| peer_address.worker.clone()).collect(),
        )?;
        let waker = Waker::new()?;
        let (activity, state, gone, has_error, last_refusal, drives, rested_at, leaving, has_left, members) =
            Default::default();
        let network = Arc::new(Self {
            access,
            activity,
            me,
            ranks,
            nodes,
            first_worker,
            data_workers: OnceLock::new(),
            peer_addresses,
            state,
            gone,
            has_error,
            last_refusal,
            drives,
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
            SharedWorker::new(worker, self.me, addresses.iter().map(|all: &Vec<_>| Vec::clone(&all[index])).collect())
        };
        _ = self.data_workers.set(workers.into_iter().enumerate().map(ucx_worker).collect::<Result<_>>()?);
        Ok(())
    }

    fn ucx_workers(&self) -> impl Iterator<Item = &SharedWorker> {
        std::iter::once(&self.first_worker).chain(self.data_workers.get().into_iter().flatten())
    }

    pub fn ucx_worker(&self, index: usize) -> MutexGuard<'_, Traffic> {
        lock(&self.ucx_workers().nth(index).expect("the worker has been added").traffic)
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
        self.drives.store(self.drives.load(Relaxed) + 1, Relaxed);
        self.ucx_worker(ucx_worker).progress()
    }

    /// Leaves UCX to the progress thread.
    pub fn rest(&self) {
        self.rested_at.store(self.drives.load(Relaxed), SeqCst);
        self.wake_progress_thread();
    }

    fn wake_progress_thread(&self) {
        self.waker.wake();
    }

    fn wake(&self) {
        self.members.get().and_then(Weak::upgrade).into_iter().for_each(|members| members.wake(1 << self.me));
    }

    /// Applies a control message from this process or another, and has the progress thread relay it.
    fn learn(&self, from: usize, message: ControlMessage) {
        let mut state = self.state();
        state.absorb(self.me, from, message);
        self.gone.store(state.gone(), SeqCst);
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
        self.gone.load(Acquire)
    }

    /// The processes that have left only after they had done their part in the round's call.
    pub fn finished(&self, round: u64) -> Set {
        if self.gone() == 0 { 0 } else { self.state().finished(round) }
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

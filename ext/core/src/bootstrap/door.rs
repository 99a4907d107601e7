//! Where newcomers wait for a running job to admit them. A thread takes their calls, so the program need not.

use super::handshake::Visitor;
use super::master::{Listening, Master};
use super::message::{Connection, Entry, Message, Newcomer, Wish};
use super::reception::Reception;
use super::star::Context;
use super::{Attempt, Bootstrap, BootstrapSettings, Choice, Place, differing_choice};
use crate::ipc::wire::Arrival;
use ignis_error::Result;
use ignis_plan::{MAX_RANKS, RankMap};
use ignis_sys::os::clock::Instant;
use ignis_sys::os::poll::{Interest, Waker, poll};
use ignis_sys::os::process::{ParentOnly, Process, lock, spawn_joinable, variable};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

/// How often the thread hears the newcomers, and tries for an address that is taken.
const TICK: Duration = Duration::from_millis(50);
/// A newcomer that has been silent for this long has been stopped, and does not count.
const SILENCE: Duration = Duration::from_secs(1);

/// What a door does when a start of the same job calls.
#[derive(Clone, Copy, PartialEq)]
pub enum OnStart {
    /// It frees the address until it is opened again.
    MakesWay,
    /// It says that the job is running already.
    Stays,
}

/// A newcomer at the door.
pub struct Guest {
    /// First, so that it ends while the descriptor is still ours.
    parent_only: ParentOnly,
    connection: Connection,
    pub newcomer: Newcomer,
    heard_at: Instant,
}

struct Shared {
    attempt: Attempt,
    on_start: OnStart,
    job_name: Option<String>,
    guests: Mutex<Vec<Guest>>,
    should_listen: AtomicBool,
    is_closed: AtomicBool,
    waker: Waker,
}

pub struct Door {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
    process: Process,
}

impl Door {
    /// It does not listen before it is opened.
    pub fn new(settings: BootstrapSettings, on_start: OnStart) -> Result<Self> {
        Master::new(&settings.master)?;
        let attempt = Attempt::new(Context { settings, rank_map: RankMap::new([1]), timeout: Duration::MAX });
        let (guests, should_listen, is_closed) = Default::default();
        let shared = Shared {
            attempt,
            on_start,
            job_name: variable("IGNIS_JOB"),
            guests,
            should_listen,
            is_closed,
            waker: Waker::new()?,
        };
        Ok(Self { shared: shared.into(), thread: None.into(), process: Process::current() })
    }

    /// Listens as soon as the address is free. On a node that is not the master's, that is the master's port.
    pub fn open(&self) -> Result<()> {
        self.open_with(Reception::default())
    }

    /// As [`Self::open`], but it takes over the address if the start has kept that.
    pub fn open_after(&self, start: &mut Bootstrap) -> Result<()> {
        self.open_with(std::mem::take(&mut start.reception))
    }

    fn open_with(&self, reception: Reception) -> Result<()> {
        self.process.check("communicator")?;
        if !self.shared.should_listen.swap(true, SeqCst) {
            self.shared.waker.wake();
        }
        if let thread @ None = &mut *lock(&self.thread) {
            let (shared, master) = (self.shared.clone(), Master::new(&self.shared.attempt.settings.master)?);
            *thread = Some(spawn_joinable("door", move || shared.serve(master, reception))?);
        }
        Ok(())
    }

    /// The number of ranks of each newcomer with that name, in the order in which they came.
    pub fn waiting(&self, name: Option<&str>) -> Vec<usize> {
        lock(&self.shared.guests).iter().filter(|guest| guest.counts_as(name)).map(Guest::ranks).collect()
    }

    /// Takes those newcomers away from the door. If they are dropped, they call again.
    pub fn take(&self, name: Option<&str>) -> Vec<Guest> {
        lock(&self.shared.guests).extract_if(.., |guest| guest.counts_as(name)).collect()
    }

    pub fn put_back(&self, guests: Vec<Guest>) {
        lock(&self.shared.guests).splice(..0, guests);
    }

    /// Tells the guests their places, from that of the `first` on. The result waits for none of them longer than `patience`.
    pub fn admit(&self, guests: Vec<Guest>, first: Place, patience: Duration) -> Bootstrap {
        let admit = |(Guest { parent_only, mut connection, .. }, rank): (Guest, usize)| {
            drop(parent_only);
            connection.send(&Message::Admitted(Place { rank, ..first }));
            (connection, rank)
        };
        let rank_map = RankMap::new(std::iter::repeat_n(1, first.world_size));
        let context = Context { rank_map, timeout: patience, ..self.shared.attempt.context.clone() };
        Bootstrap::new(context, first, guests.into_iter().zip(first.rank..).map(admit).collect())
    }

    /// The address is free once this returns.
    pub fn close(&self) {
        if self.process.is_current() {
            self.shared.is_closed.store(true, SeqCst);
            self.shared.waker.wake();
            _ = lock(&self.thread).take().map(JoinHandle::join);
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.close();
        // In a forked child, the thread's handle stands for nothing.
        std::mem::forget(self.thread.get_mut().map(Option::take));
    }
}

impl Guest {
    fn counts_as(&self, name: Option<&str>) -> bool {
        self.newcomer.name.as_deref() == name && self.heard_at.elapsed() < SILENCE
    }

    pub fn ranks(&self) -> usize {
        self.newcomer.local_ranks
    }

    /// Returns whether it is still there.
    fn hear(&mut self) -> bool {
        loop {
            match self.connection.receive() {
                Arrival::Nothing => return true,
                Arrival::Message(Message::Waiting) => self.heard_at = Instant::now(),
                _ => return false,
            }
        }
    }
}

impl Shared {
    fn serve(&self, mut master: Master, reception: Reception) {
        // In this order, so that the listeners are marked for as long as they are open, and no longer.
        let mut open = (reception.keep_from_children(), reception);
        while !self.is_closed.load(SeqCst) {
            if self.should_listen.load(SeqCst)
                && !open.1.is_listening()
                && master.refresh().is_ok()
                && let Listening::At(listeners) =
                    master.listen_on_any_node(self.attempt.settings.is_spread != Some(false))
            {
                let reception = Reception::new(listeners);
                open = (reception.keep_from_children(), reception);
            }
            let sockets = open.1.sockets().map(AsFd::as_fd).chain([self.waker.as_fd()]);
            poll(sockets.map(|socket| (socket, Interest::Read)), TICK);
            self.waker.reset();
            lock(&self.guests).retain_mut(Guest::hear);
            let visitors = open.1.step(&self.attempt).unwrap_or_default();
            let starts = Vec::from_iter(visitors.into_iter().filter_map(|visitor| self.receive(visitor)));
            if !starts.is_empty() {
                self.should_listen.store(false, SeqCst);
                open = Default::default();
                starts.into_iter().for_each(|mut start| start.send(&Message::MadeWay));
            }
        }
        lock(&self.guests).clear();
    }

    /// Returns the connection of a start for which the door must make way.
    fn receive(&self, Visitor { mut connection, version, entry }: Visitor) -> Option<Connection> {
        let ours = &self.attempt.settings;
        let answer = match entry.filter(|_| version == ours.version) {
            None => Message::Refusal(format!(
                "This process runs version {version} of ignis-collective, but the job runs version {}",
                ours.version
            )),
            Some(Entry { wish: Wish::Start { .. }, job, .. }) if !job.is_same(&ours.job) => Message::OtherJob,
            Some(Entry { wish: Wish::Start { .. }, .. }) if self.on_start == OnStart::Stays => Message::Running,
            Some(Entry { wish: Wish::Start { .. }, .. }) => return Some(connection),
            Some(Entry { wish: Wish::Join(newcomer), choices, .. }) => match self.objection(&newcomer, &choices) {
                Some(objection) => objection,
                None => {
                    self.seat(connection, newcomer);
                    return None;
                }
            },
        };
        connection.send(&answer);
        None
    }

    fn objection(&self, newcomer: &Newcomer, choices: &[Choice]) -> Option<Message> {
        if self.job_name.as_ref().zip(newcomer.job_name.as_ref()).is_some_and(|(ours, theirs)| ours != theirs) {
            return Some(Message::OtherJob);
        }
        let (name, ours, theirs) = differing_choice(&self.attempt.settings.choices, choices)?;
        Some(Message::Refusal(format!(
            "{name} must be the same in all processes, but is {ours} in the job and {theirs} in this one"
        )))
    }

    fn seat(&self, mut connection: Connection, newcomer: Newcomer) {
        let mut guests = lock(&self.guests);
        if guests.len() < MAX_RANKS {
            ignis_sys::os::socket::watch_for_silence(&connection.socket, self.attempt.settings.link_timeout);
            connection.send(&Message::Waiting);
            let parent_only = ParentOnly::new(&connection.socket);
            guests.push(Guest { parent_only, connection, newcomer, heard_at: Instant::now() });
        }
    }
}

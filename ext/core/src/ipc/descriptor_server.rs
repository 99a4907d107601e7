//! Hands memory to other processes. Each process has one descriptor server: a thread behind an abstract Unix socket. It
//! gives a file descriptor to any process of the same user that knows its key.

use super::liveness::{self, LivenessPage};
use crate::memory::{Allocation, Home, ON_RELEASE, Pool, arena};
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::datagram::{Address, Datagram, DatagramSocket};
use ignis_sys::os::identity::{boot_id, namespace, user_id};
use ignis_sys::os::process::{PerProcess, lock, random_bytes, spawn};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::io::{self, ErrorKind};
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// A descriptor server answers at once, unless its process is stopped.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// A socket's name is public, so it says nothing of the key.
pub type Name = [u8; 16];

/// A descriptor, and the bytes that it maps.
pub type Handle = (OwnedFd, usize);

/// All that a peer needs to reach a process's memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contact {
    pub name: Name,
    key: [u8; 16],
    pub pid: u32,
    pub(super) pid_namespace: u64,
    pub(super) liveness_offset: u64,
    /// The machine and the network namespace, which are equal in processes that can reach each other's sockets.
    pub host: (String, u64),
    /// The user namespace, and the user's id there.
    user: (u64, u32),
}

#[derive(Serialize, Deserialize)]
enum Message {
    Ask {
        key: [u8; 16],
        id: NonZeroU64,
    },
    Answer(Result<usize>),
    /// Answers an `Ask` of another user's process that knows the key.
    OtherUser,
    /// A slab that is sent unasked, since its process may have ended by the time that it is needed.
    Push {
        key: [u8; 16],
        from: Name,
        id: NonZeroU64,
        bytes: usize,
    },
}

pub struct DescriptorServer {
    pub contact: Contact,
    liveness: Mutex<&'static LivenessPage>,
    /// What can be asked for besides the arena and the pools' slabs.
    offers: Mutex<FxHashMap<NonZeroU64, Handle>>,
    /// Ids that stand for an allocation's home, for as long as the allocation lives.
    aliases: Mutex<FxHashMap<NonZeroU64, (Weak<Allocation>, NonZeroU64)>>,
    pub(super) pushed: Mutex<FxHashMap<(Name, NonZeroU64), Handle>>,
}

static SERVER: PerProcess<Mutex<Option<&'static DescriptorServer>>> = PerProcess::new();

impl DescriptorServer {
    /// Opens this process's descriptor server on first use.
    pub fn get() -> Result<&'static Self> {
        let mut server = lock(SERVER.get());
        match *server {
            Some(open) => Ok(open),
            None => Ok(*server.insert(Self::open()?)),
        }
    }

    fn open() -> Result<&'static Self> {
        let ((socket, name), page) = (new_socket()?, Box::leak(Box::new(arena::Slab::zeroed(liveness::BYTES)?)));
        // SAFETY: the page is never unmapped, and zeros are a valid liveness page.
        let liveness = unsafe { &*(page.address() as *const LivenessPage) };
        let contact = Contact {
            name,
            key: random_bytes()?,
            pid: std::process::id(),
            pid_namespace: namespace("pid"),
            liveness_offset: page.offset(),
            host: (boot_id(), namespace("net")),
            user: (namespace("user"), user_id()),
        };
        let (offers, aliases, pushed) = Default::default();
        let server = Self { contact, liveness: liveness.into(), offers, aliases, pushed };
        let server = &*Box::leak(Box::new(server));
        spawn("fds", move || {
            liveness.word.hold();
            loop {
                server.serve(&socket);
            }
        })?;
        _ = ON_RELEASE
            .get()
            .set(|id| Self::get().into_iter().for_each(|server| lock(&server.liveness).announce_release(id)));
        Ok(server)
    }

    fn serve(&self, socket: &DatagramSocket) {
        let Some((message, Datagram { file, sender, is_same_user, .. })) = receive(socket, Duration::MAX) else {
            return;
        };
        match (message, file, sender) {
            (Message::Ask { key, .. }, _, Some(sender)) if !is_same_user && self.opens(key) => {
                _ = send(socket, Some(&sender), &Message::OtherUser, None);
            }
            _ if !is_same_user => {}
            (Message::Ask { key, id }, _, Some(sender)) if self.opens(key) => {
                let found = self.find(id);
                let answer = Message::Answer(found.as_ref().map(|(_, bytes)| *bytes).map_err(Error::clone));
                _ = send(socket, Some(&sender), &answer, found.as_ref().ok().map(|(file, _)| file.as_fd()));
            }
            (Message::Push { key, from, id, bytes }, Some(file), _) if self.opens(key) => {
                lock(&self.pushed).insert((from, id), (file, bytes));
            }
            _ => {}
        }
    }

    /// Takes the same time wherever the keys differ.
    fn opens(&self, key: [u8; 16]) -> bool {
        u128::from_ne_bytes(key) ^ u128::from_ne_bytes(self.contact.key) == 0
    }

    fn find(&self, id: NonZeroU64) -> Result<Handle> {
        let id = self.home_behind(id).unwrap_or(id);
        let offered = lock(&self.offers).get(&id).map(|(file, bytes)| file.try_clone().map(|file| (file, *bytes)));
        let arena = || arena::arena_file().filter(|_| id == Home::ARENA).map(|file| file.map(|file| (file, 0)));
        if let Some(handle) = offered.or_else(arena) {
            return handle.map_err(Error::system("Copying a file descriptor"));
        }
        let Some(slab) = Pool::slab(id) else { bail!(Transport, "The memory has been freed") };
        Ok((slab.export()?, slab.bytes()))
    }

    /// An id by which peers can ask for the allocation's home, until it is freed and its place may go to another.
    pub fn alias(&self, allocation: &Arc<Allocation>, home: Home) -> NonZeroU64 {
        let mut aliases = lock(&self.aliases);
        aliases.retain(|_, (known, _)| known.strong_count() > 0);
        let known = aliases.iter().find(|(_, (known, _))| known.as_ptr() == Arc::as_ptr(allocation));
        let id = known.map_or_else(Home::new_id, |(&id, _)| id);
        aliases.insert(id, (Arc::downgrade(allocation), home.id));
        id
    }

    pub fn home_behind(&self, alias: NonZeroU64) -> Option<NonZeroU64> {
        lock(&self.aliases).get(&alias).filter(|(allocation, _)| allocation.strong_count() > 0).map(|&(_, home)| home)
    }

    pub fn offer(&'static self, handle: Handle) -> Offer {
        let id = Home::new_id();
        lock(&self.offers).insert(id, handle);
        Offer { server: self, id }
    }

    /// Whether this process can share memory with that one. Only a try tells machines apart that are copies of one
    /// running image.
    pub fn reaches(&self, other: &Contact, timeout: Duration, caller: &mut dyn Caller) -> Result<bool> {
        if other.host != self.contact.host {
            return Ok(false);
        }
        if other.user.0 == self.contact.user.0 {
            return Ok(other.user == self.contact.user && new_socket()?.0.connect(&address(other.name)?).is_ok());
        }
        // The ids of two rootless containers say nothing, so the kernel must compare them.
        let (mut request, mut reply) = (DescriptorRequest::ask(other, Home::ARENA)?, Reply::NotYet);
        caller.wait(timeout, || {
            reply = request.poll()?;
            Ok(!matches!(reply, Reply::NotYet))
        })?;
        Ok(matches!(reply, Reply::Done(_)))
    }
}

/// Peers can ask for the id until this drops.
pub struct Offer {
    server: &'static DescriptorServer,
    pub id: NonZeroU64,
}

impl Drop for Offer {
    fn drop(&mut self) {
        if lock(SERVER.get()).is_some_and(|server| std::ptr::eq(server, self.server)) {
            lock(&self.server.offers).remove(&self.id);
        }
    }
}

pub enum Reply {
    NotYet,
    Done(Option<Handle>),
    /// The server is gone, or is another user's.
    Closed,
}

/// One message to another process's descriptor server. It never blocks for long.
pub struct DescriptorRequest {
    socket: DatagramSocket,
    server: Address,
    message: Message,
    file: Option<OwnedFd>,
    sent: bool,
}

impl DescriptorRequest {
    pub fn ask(contact: &Contact, id: NonZeroU64) -> Result<Self> {
        Self::new(contact, Message::Ask { key: contact.key, id }, None)
    }

    /// Done once the slab is in the other descriptor server's socket, where it outlives this process.
    pub fn push(contact: &Contact, id: NonZeroU64) -> Result<Self> {
        let server = DescriptorServer::get()?;
        let (file, bytes) = server.find(id)?;
        Self::new(contact, Message::Push { key: contact.key, from: server.contact.name, id, bytes }, Some(file))
    }

    fn new(contact: &Contact, message: Message, file: Option<OwnedFd>) -> Result<Self> {
        Ok(Self { socket: new_socket()?.0, server: address(contact.name)?, message, file, sent: false })
    }

    pub fn poll(&mut self) -> Result<Reply> {
        let outcome = self.socket.connect(&self.server).and_then(|()| match self.sent {
            true => Ok(()),
            false => send(&self.socket, None, &self.message, self.file.as_ref().map(OwnedFd::as_fd)),
        });
        let is_refused = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        match outcome {
            Ok(()) if self.file.is_some() => return Ok(Reply::Done(None)),
            Ok(()) => self.sent = true,
            Err(error) if is_refused || matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(Error::system("Sending to another process")(error)),
        }
        let received = receive(&self.socket, Duration::from_millis(2));
        match received.map(|(message, datagram)| (message, datagram.file, datagram.is_same_user)) {
            Some((Message::OtherUser, ..) | (.., false)) => Ok(Reply::Closed),
            Some((Message::Answer(Ok(bytes)), Some(file), _)) => Ok(Reply::Done(Some((file, bytes)))),
            Some((Message::Answer(Ok(_)), None, _)) => {
                bail!(Transport, "A descriptor of shared memory was lost on its way: raise `ulimit -n`")
            }
            Some((Message::Answer(Err(error)), ..)) => {
                bail!(Transport, "Another process could not share its memory: {error}")
            }
            _ if is_refused => Ok(Reply::Closed),
            _ => Ok(Reply::NotYet),
        }
    }
}

pub(crate) fn request_descriptor(contact: &Contact, id: NonZeroU64, caller: &mut dyn Caller) -> Result<Handle> {
    let (mut request, start, mut handle) = (DescriptorRequest::ask(contact, id)?, Instant::now(), None);
    caller.drive(&mut || {
        match request.poll()? {
            Reply::Done(answer) => handle = answer,
            Reply::NotYet if start.elapsed() < ANSWER_TIMEOUT => {}
            _ => bail!(Transport, "The process {}, which holds the memory, has ended or does not answer", contact.pid),
        }
        Ok(handle.is_some())
    })?;
    handle.ok_or(Error::Interrupted)
}

fn address(name: Name) -> Result<Address> {
    Address::new(&format!("ignis-collective/{:032x}", u128::from_ne_bytes(name)))
}

fn new_socket() -> Result<(DatagramSocket, Name)> {
    let name = random_bytes()?;
    Ok((DatagramSocket::bind(&address(name)?)?, name))
}

fn send(socket: &DatagramSocket, to: Option<&Address>, message: &Message, file: Option<BorrowedFd>) -> io::Result<()> {
    socket.send(to, &postcard::to_stdvec(message).map_err(io::Error::other)?, file)
}

/// `None` unless a well-formed message comes in time.
fn receive(socket: &DatagramSocket, timeout: Duration) -> Option<(Message, Datagram)> {
    let datagram = socket.receive(timeout)?;
    Some((postcard::from_bytes(&datagram.bytes).ok()?, datagram))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answers(contact: &Contact) -> bool {
        let mut request = DescriptorRequest::ask(contact, Home::ARENA).unwrap();
        (0..200).any(|_| matches!(request.poll().unwrap(), Reply::Done(Some(_))))
    }

    #[test]
    fn hands_memory_only_to_who_knows_the_key() {
        let contact = &DescriptorServer::get().unwrap().contact;
        assert!(!answers(&Contact { key: [7; 16], ..contact.clone() }));
        assert!(answers(contact));
    }

    #[test]
    fn a_server_that_is_gone_is_closed() {
        let contact = Contact { name: random_bytes().unwrap(), ..DescriptorServer::get().unwrap().contact.clone() };
        assert!(matches!(DescriptorRequest::ask(&contact, Home::ARENA).unwrap().poll(), Ok(Reply::Closed)));
    }
}

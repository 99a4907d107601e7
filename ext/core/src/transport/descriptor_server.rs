//! Hands memory to other processes. Each process has one desk: a thread behind an abstract Unix socket, which
//! answers with a file descriptor whoever is the same user and knows its key.

use super::liveness::{self, LivenessPage};
use crate::memory::{Allocation, ON_RELEASE, Pool};
use crate::process::{PerProcess, lock, random_bytes, spawn};
use crate::{Caller, Error, Home, Result, bail, host};
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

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
    /// A slab that its process may not live to be asked for.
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
    /// Opens this process's desk on first use.
    pub fn get() -> Result<&'static Self> {
        let mut server = lock(SERVER.get());
        match *server {
            Some(open) => Ok(open),
            None => Ok(*server.insert(Self::open()?)),
        }
    }

    fn open() -> Result<&'static Self> {
        let ((socket, name), page) = (new_socket()?, Box::leak(Box::new(host::Slab::zeroed(liveness::BYTES)?)));
        // SAFETY: the page is never unmapped, and zeros are a valid pulse.
        let liveness = unsafe { &*(page.address() as *const LivenessPage) };
        let namespace = |kind| std::fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |file| file.ino());
        let contact = Contact {
            name,
            key: random_bytes()?,
            pid: std::process::id(),
            pid_namespace: namespace("pid"),
            liveness_offset: page.offset(),
            host: (std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(), namespace("net")),
            user: (namespace("user"), rustix::process::getuid().as_raw()),
        };
        let (offers, aliases, pushed) = Default::default();
        let server = Self { contact, liveness: liveness.into(), offers, aliases, pushed };
        let server = &*Box::leak(Box::new(server));
        spawn("fds", move || {
            liveness.hold();
            loop {
                server.serve(&socket);
            }
        })?;
        _ = ON_RELEASE
            .get()
            .set(|id| Self::get().into_iter().for_each(|server| lock(&server.liveness).announce_release(id)));
        Ok(server)
    }

    fn serve(&self, socket: &OwnedFd) {
        let Some(Received { message, file, sender, is_same_user }) = receive(socket, None) else { return };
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
        let arena = || host::arena_file().filter(|_| id == Home::ARENA).map(|file| file.map(|file| (file, 0)));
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
            return Ok(other.user == self.contact.user && net::connect(new_socket()?.0, &address(other.name)?).is_ok());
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
    /// Nobody is at that desk any more, or it is another user's.
    Closed,
}

/// One message to another process's desk. It never blocks for long.
pub struct DescriptorRequest {
    socket: OwnedFd,
    server: SocketAddrUnix,
    message: Message,
    file: Option<OwnedFd>,
    sent: bool,
}

impl DescriptorRequest {
    pub fn ask(contact: &Contact, id: NonZeroU64) -> Result<Self> {
        Self::new(contact, Message::Ask { key: contact.key, id }, None)
    }

    /// Done once the slab is in the other desk's socket, where it outlives this process.
    pub fn push(contact: &Contact, id: NonZeroU64) -> Result<Self> {
        let server = DescriptorServer::get()?;
        let (file, bytes) = server.find(id)?;
        Self::new(contact, Message::Push { key: contact.key, from: server.contact.name, id, bytes }, Some(file))
    }

    fn new(contact: &Contact, message: Message, file: Option<OwnedFd>) -> Result<Self> {
        Ok(Self { socket: new_socket()?.0, server: address(contact.name)?, message, file, sent: false })
    }

    pub fn poll(&mut self) -> Result<Reply> {
        // Once connected, the socket takes datagrams from no one else.
        let outcome = net::connect(&self.socket, &self.server).and_then(|()| match self.sent {
            true => Ok(()),
            false => send(&self.socket, None, &self.message, self.file.as_ref().map(OwnedFd::as_fd)),
        });
        match outcome {
            Ok(()) if self.file.is_some() => return Ok(Reply::Done(None)),
            Ok(()) => self.sent = true,
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNREFUSED) => {}
            Err(error) => return Err(Error::system("Sending to another process")(error)),
        }
        let received = receive(&self.socket, Some(&Timespec { tv_sec: 0, tv_nsec: 2_000_000 }));
        match received.map(|received| (received.message, received.file, received.is_same_user)) {
            Some((Message::OtherUser, ..) | (.., false)) => Ok(Reply::Closed),
            Some((Message::Answer(Ok(bytes)), Some(file), _)) => Ok(Reply::Done(Some((file, bytes)))),
            Some((Message::Answer(Ok(_)), None, _)) => {
                bail!(Transport, "A descriptor of shared memory was lost on its way: raise `ulimit -n`")
            }
            Some((Message::Answer(Err(error)), ..)) => {
                bail!(Transport, "Another process could not share its memory: {error}")
            }
            _ if outcome == Err(Errno::CONNREFUSED) => Ok(Reply::Closed),
            _ => Ok(Reply::NotYet),
        }
    }
}

fn address(name: Name) -> Result<SocketAddrUnix> {
    let name = format!("ignis-collective/{:032x}", u128::from_ne_bytes(name));
    SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(Error::system("Naming a socket"))
}

fn new_socket() -> Result<(OwnedFd, Name)> {
    let (name, failed) = (random_bytes()?, Error::system("Opening a Unix socket"));
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None).map_err(&failed)?;
    net::sockopt::set_socket_passcred(&socket, true).map_err(&failed)?;
    net::bind(&socket, &address(name)?).map_err(&failed)?;
    Ok((socket, name))
}

fn send(
    socket: &OwnedFd,
    to: Option<&SocketAddrAny>,
    message: &Message,
    file: Option<BorrowedFd>,
) -> rustix::io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(|_| Errno::INVAL)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let (data, flags) = ([IoSlice::new(&bytes)], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    match to {
        Some(to) => net::sendmsg_addr(socket, to, &data, &mut control, flags).map(drop),
        None => net::sendmsg(socket, &data, &mut control, flags).map(drop),
    }
}

struct Received {
    message: Message,
    file: Option<OwnedFd>,
    sender: Option<SocketAddrAny>,
    is_same_user: bool,
}

/// `None` unless a well-formed message comes in time.
fn receive(socket: &OwnedFd, timeout: Option<&Timespec>) -> Option<Received> {
    poll(&mut [PollFd::new(socket, PollFlags::IN)], timeout).ok()?;
    let (mut bytes, mut space) =
        ([0; 1024], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1), ScmRights(1))]);
    let (mut control, flags) = (RecvAncillaryBuffer::new(&mut space), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags).ok()?;
    let (mut file, mut is_same_user) = (None, false);
    for part in control.drain() {
        match part {
            RecvAncillaryMessage::ScmRights(files) => file = files.last(),
            RecvAncillaryMessage::ScmCredentials(sender) => is_same_user = sender.uid == rustix::process::getuid(),
            _ => {}
        }
    }
    let message = postcard::from_bytes(bytes.get(..received.bytes)?).ok()?;
    Some(Received { message, file, sender: received.address, is_same_user })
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

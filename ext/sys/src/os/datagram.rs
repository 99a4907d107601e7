//! Datagrams between processes on one machine, each with its sender's user and perhaps a file descriptor.

use ignis_error::{Error, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType,
};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

const MOST_BYTES: usize = 1024;

/// A name in the abstract namespace, which has no file and ends with its socket.
pub struct Address(SocketAddrAny);

impl Address {
    pub fn new(name: &str) -> Result<Self> {
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(Error::system("Naming a socket"))?;
        Ok(Self(address.into()))
    }
}

pub struct Datagram {
    pub bytes: Vec<u8>,
    pub file: Option<OwnedFd>,
    pub sender: Option<Address>,
    pub is_same_user: bool,
}

pub struct DatagramSocket(OwnedFd);

impl DatagramSocket {
    pub fn bind(address: &Address) -> Result<Self> {
        let failed = Error::system("Opening a Unix socket");
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None).map_err(&failed)?;
        net::sockopt::set_socket_passcred(&socket, true).map_err(&failed)?;
        net::bind(&socket, &address.0).map_err(&failed)?;
        Ok(Self(socket))
    }

    /// From then on, the socket takes datagrams from no one else.
    pub fn connect(&self, address: &Address) -> io::Result<()> {
        Ok(net::connect(&self.0, &address.0)?)
    }

    /// Never blocks. Without an address, it sends to the one that the socket is connected to.
    pub fn send(&self, to: Option<&Address>, bytes: &[u8], file: Option<BorrowedFd>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let data = [IoSlice::new(bytes)];
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match to {
            Some(to) => net::sendmsg_addr(&self.0, &to.0, &data, &mut control, flags)?,
            None => net::sendmsg(&self.0, &data, &mut control, flags)?,
        };
        Ok(())
    }

    /// `None` unless a datagram comes in time.
    pub fn receive(&self, timeout: Duration) -> Option<Datagram> {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout.try_into().ok().as_ref()).ok()?;
        let mut bytes = [0; MOST_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1), ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags).ok()?;
        let mut file = None;
        let mut is_same_user = false;
        for part in control.drain() {
            match part {
                RecvAncillaryMessage::ScmRights(files) => file = files.last(),
                RecvAncillaryMessage::ScmCredentials(sender) => is_same_user = sender.uid == rustix::process::getuid(),
                _ => {}
            }
        }
        let bytes = bytes.get(..received.bytes)?.to_vec();
        Some(Datagram { bytes, file, sender: received.address.map(Address), is_same_user })
    }
}

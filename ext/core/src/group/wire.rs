//! Messages over sockets that never block.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{SockAddr, Socket, Type};
use std::io::{ErrorKind, Read};
use std::marker::PhantomData;
use std::time::Duration;

const MAGIC: &[u8; 4] = b"IGNS";

pub enum Arrival<M> {
    Nothing,
    Message(M),
    /// With the error, unless the other end has closed in good order.
    Closed(Option<ErrorKind>),
    /// The other end does not speak this protocol.
    Garbage,
}

pub struct Connection<M> {
    pub socket: Socket,
    /// The longest message. It is small until the other end has proved who it is.
    pub most_bytes: usize,
    unread: Vec<u8>,
    unsent: Vec<u8>,
    /// The system tells of an error only once, and perhaps to a send.
    error: Option<ErrorKind>,
    messages: PhantomData<M>,
}

impl<M: Serialize + DeserializeOwned> Connection<M> {
    pub fn new(socket: Socket) -> Self {
        _ = (socket.set_nonblocking(true), socket.set_tcp_nodelay(true));
        Self { socket, most_bytes: 64 << 10, unread: vec![], unsent: vec![], error: None, messages: PhantomData }
    }

    /// The message goes with the next flush.
    pub fn queue(&mut self, message: &M) {
        let body = postcard::to_stdvec(message).unwrap_or_default();
        self.unsent.extend([MAGIC, &(body.len() as u32).to_le_bytes(), &body[..]].concat());
    }

    pub fn send(&mut self, message: &M) {
        self.queue(message);
        self.flush();
    }

    /// Returns whether nothing is left to send. A broken connection shows when it is read.
    pub fn flush(&mut self) -> bool {
        while !self.unsent.is_empty() {
            match self.socket.send_with_flags(&self.unsent, libc::MSG_NOSIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return false,
                Err(error) => (self.unsent, self.error) = (vec![], self.error.or(Some(error.kind()))),
            }
        }
        true
    }

    pub fn receive(&mut self) -> Arrival<M> {
        loop {
            if !MAGIC.starts_with(&self.unread[..self.unread.len().min(4)]) {
                return Arrival::Garbage;
            }
            if let Some(&[_, _, _, _, a, b, c, d]) = self.unread.first_chunk() {
                let end = 8 + u32::from_le_bytes([a, b, c, d]) as usize;
                if end > self.most_bytes {
                    return Arrival::Garbage;
                }
                if self.unread.len() >= end {
                    let frame: Vec<u8> = self.unread.drain(..end).collect();
                    return postcard::from_bytes(&frame[8..]).map_or(Arrival::Garbage, Arrival::Message);
                }
            }
            let mut piece = [0; 4096];
            match (&self.socket).read(&mut piece) {
                Ok(count) if count > 0 => self.unread.extend(&piece[..count]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    self.flush();
                    return Arrival::Nothing;
                }
                outcome => return Arrival::Closed(self.error.or(outcome.err().map(|error| error.kind()))),
            }
        }
    }
}

/// Sleeps until one of the sockets can be read, but only briefly.
pub fn await_any<'a>(sockets: impl Iterator<Item = &'a Socket>) {
    let mut watched: Vec<PollFd> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    _ = poll(&mut watched, Some(&Timespec { tv_sec: 0, tv_nsec: Duration::from_millis(10).as_nanos() as _ }));
}

/// A listener that never blocks.
pub fn listen_at(address: &SockAddr) -> std::io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    // Only a port that was asked for by number can be held by an earlier job's closed connections.
    socket.set_reuse_address(address.as_socket().is_some_and(|address| address.port() != 0))?;
    if address.as_socket_ipv6().is_some_and(|address| address.ip().is_unspecified()) {
        // IPv4 gets a listener of its own.
        socket.set_only_v6(true)?;
    }
    socket.bind(address)?;
    socket.listen(1024)?;
    socket.set_nonblocking(true).map(|()| socket)
}

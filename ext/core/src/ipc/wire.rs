//! Messages over sockets that never block.

use ignis_sys::os::socket;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;
use std::io::{ErrorKind, Read};
use std::marker::PhantomData;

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
            match socket::send(&self.socket, &self.unsent) {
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

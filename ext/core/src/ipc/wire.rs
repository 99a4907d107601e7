//! Messages over sockets that never block.

use super::cipher::Cipher;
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
    /// The other end does not speak this protocol, or a message has been changed on its way.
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
    /// For sending and for receiving, once the ends have a secret.
    ciphers: Option<Box<[Cipher; 2]>>,
    messages: PhantomData<M>,
}

impl<M: Serialize + DeserializeOwned> Connection<M> {
    pub fn new(socket: Socket) -> Self {
        _ = (socket.set_nonblocking(true), socket.set_tcp_nodelay(true));
        Self {
            socket,
            most_bytes: 64 << 10,
            unread: vec![],
            unsent: vec![],
            error: None,
            ciphers: None,
            messages: PhantomData,
        }
    }

    /// Takes the ciphers for all further messages: to the other end, and from it.
    pub fn encrypt(&mut self, ciphers: [Cipher; 2]) {
        self.ciphers = Some(ciphers.into());
    }

    /// The message goes with the next flush.
    pub fn queue(&mut self, message: &M) {
        let mut body = postcard::to_stdvec(message).unwrap_or_default();
        if let Some([sending, _]) = self.ciphers.as_deref_mut() {
            sending.seal_message(&mut body, 0);
        }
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
                    let mut body: Vec<u8> = self.unread.drain(..end).skip(8).collect();
                    let content = match self.ciphers.as_deref_mut() {
                        Some([_, receiving]) => receiving.open_next(&mut body),
                        None => Some(&body[..]),
                    };
                    let message = content.and_then(|content| postcard::from_bytes(content).ok());
                    return message.map_or(Arrival::Garbage, Arrival::Message);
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

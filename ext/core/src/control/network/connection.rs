//! A control connection: TCP to another process's progress thread.
//!
//! It closes when that process dies. It falls silent only if the link or the node fails, since the kernel answers even
//! for a process that is stopped.

use super::ControlMessage;
use crate::ipc::wire::Connection;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::process::ParentOnly;
use ignis_sys::os::socket::{start_connecting, watch_for_silence};
use socket2::{Domain, Socket, Type};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

pub struct ControlConnection {
    /// First, so that it ends while the descriptor is still ours.
    _parent_only: ParentOnly,
    pub wire: Connection<ControlMessage>,
    /// `None` for an accepted connection that has yet to prove who has made it.
    pub peer: Option<usize>,
    /// What its `Hello` has said.
    pub claim: Option<(usize, u64)>,
    pub is_up: bool,
    pub since: Instant,
}

impl ControlConnection {
    pub fn new(socket: Socket, peer: Option<usize>, timeout: Duration) -> Self {
        watch_for_silence(&socket, timeout);
        let _parent_only = ParentOnly::new(&socket);
        Self { _parent_only, wire: Connection::new(socket), peer, claim: None, is_up: false, since: Instant::now() }
    }

    /// The socket becomes writable once the connection is made or has failed.
    pub fn dial(address: SocketAddr, peer: usize, timeout: Duration) -> io::Result<Self> {
        let conn = Self::new(Socket::new(Domain::for_address(address), Type::STREAM, None)?, Some(peer), timeout);
        start_connecting(&conn.wire.socket, &address.into())?;
        Ok(conn)
    }
}

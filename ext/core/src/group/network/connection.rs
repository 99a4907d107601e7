//! A TCP connection to another process's keeper.
//!
//! It closes when that process dies. It falls silent only if the link or the host fails, since the kernel answers
//! even for a process that is stopped.

use super::ControlMessage;
use crate::clock::Instant;
use crate::group::wire::Connection;
use crate::process::ParentOnly;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

pub struct ControlConnection {
    /// First, so that it ends while the descriptor is still ours.
    _parent_only: ParentOnly,
    pub wire: Connection<ControlMessage>,
    /// Unknown until a caller has said hello.
    pub peer: Option<usize>,
    pub is_up: bool,
    pub since: Instant,
}

/// Has the kernel probe an idle connection, and close it once it has been silent for `timeout`.
pub fn watch_for_silence(socket: &Socket, timeout: Duration) {
    let second = Duration::from_secs(1);
    _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second));
    _ = socket.set_tcp_user_timeout(Some(timeout));
}

impl ControlConnection {
    pub fn new(socket: Socket, peer: Option<usize>, timeout: Duration) -> Self {
        watch_for_silence(&socket, timeout);
        let _parent_only = ParentOnly::new(&socket);
        Self { _parent_only, wire: Connection::new(socket), peer, is_up: false, since: Instant::now() }
    }

    /// The socket becomes writable once the call has succeeded or failed.
    pub fn dial(address: SocketAddr, peer: usize, timeout: Duration) -> io::Result<Self> {
        let conn = Self::new(Socket::new(Domain::for_address(address), Type::STREAM, None)?, Some(peer), timeout);
        match conn.wire.socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(conn),
        }
    }

    /// The time since the other host was last heard. The kernel's own limit starts anew with each send.
    pub fn silence(&self) -> Duration {
        // SAFETY: zeros are a valid value, and the kernel writes no more than `length` bytes of it.
        let info = unsafe {
            let (mut info, mut length) = (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as _);
            let socket = self.wire.socket.as_raw_fd();
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length);
            info
        };
        Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into())
    }
}

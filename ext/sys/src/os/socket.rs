//! Stream sockets that never block.

use super::poll::{Interest, poll};
use socket2::{SockAddr, Socket, TcpKeepalive, Type};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// A listener that never blocks.
pub fn listen_at(address: &SockAddr) -> io::Result<Socket> {
    listen(address, false)
}

/// As [`listen_at`], but a TCP port may have more such listeners of this user. The kernel deals the calls out among them.
pub fn listen_beside_others(address: &SockAddr) -> io::Result<Socket> {
    listen(address, address.as_socket().is_some())
}

fn listen(address: &SockAddr, shares_port: bool) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    if shares_port {
        socket.set_reuse_port(true)?;
    }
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

/// Keeps a free port from being dealt to anyone else. [`listen_at`] can still take it, in any process.
pub fn reserve_port(ip: IpAddr) -> io::Result<(Socket, SocketAddr)> {
    let any_port = SockAddr::from(SocketAddr::new(ip, 0));
    let socket = Socket::new(any_port.domain(), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&any_port)?;
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidData)?;
    Ok((socket, address))
}

/// Starts to connect a socket that does not block. It becomes writable once that has succeeded or failed.
pub fn start_connecting(socket: &Socket, address: &SockAddr) -> io::Result<()> {
    match socket.connect(address) {
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
        outcome => outcome,
    }
}

/// A closed connection gives an error, not SIGPIPE.
pub fn send(socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
    socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)
}

/// Sleeps until one of the sockets can be read, but only briefly.
pub fn await_any<'a>(sockets: impl Iterator<Item = &'a Socket>) {
    poll(sockets.map(|socket| (socket.as_fd(), Interest::Read)), Duration::from_millis(10));
}

/// Whether the other end of a Unix socket is a process of this user.
pub fn is_same_user(socket: &Socket) -> bool {
    rustix::net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

/// Has the kernel probe an idle connection, and close it once it has been silent for `timeout`.
pub fn watch_for_silence(socket: &Socket, timeout: Duration) {
    let second = Duration::from_secs(1);
    _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second));
    _ = socket.set_tcp_user_timeout(Some(timeout));
}

/// The time since a TCP connection's other end was last heard. The kernel's own limit starts anew with each send.
pub fn silence(socket: &Socket) -> Duration {
    // SAFETY: zeros are a valid value, and the kernel writes no more than `length` bytes of it.
    let info = unsafe {
        let mut info = std::mem::zeroed::<libc::tcp_info>();
        let mut length = size_of_val(&info) as _;
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length);
        info
    };
    Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into())
}

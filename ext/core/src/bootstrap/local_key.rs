//! How one user's processes on one node get a secret without a file.
//!
//! Before it says hello, the client listens at an abstract Unix socket that is named after its nonce. Rank 0 connects
//! there and writes a random key, which is then the secret of that connection. Only a process on the same node can
//! reach the socket, and each end asks the kernel whether the other is the same user's.

use super::message::Nonce;
use super::token::hex;
use ignis_sys::os::process::random_bytes;
use ignis_sys::os::socket::{is_same_user, listen_at, send};
use sha2::{Digest, Sha256};
use socket2::{Domain, SockAddr, Socket, Type};
use std::io::Read;

/// Where a client's key arrives.
pub struct Inbox(Socket);

/// Processes that stand in for different nodes have different names, so they need a token as real nodes do.
fn address(nonce: &Nonce, host_id: &str) -> Option<SockAddr> {
    let digest = Sha256::new().chain_update(nonce).chain_update(host_id).finalize();
    SockAddr::unix(format!("\0ignis-collective/key/{}", hex(&digest[..16]))).ok()
}

impl Inbox {
    pub fn open(nonce: &Nonce, host_id: &str) -> Option<Self> {
        listen_at(&address(nonce, host_id)?).ok().map(Self)
    }

    /// Rank 0 delivers the key before it sends its challenge, so there is no need to wait.
    pub fn take(&self) -> Option<Vec<u8>> {
        let (sender, _) = std::iter::from_fn(|| self.0.accept().ok()).find(|(sender, _)| is_same_user(sender))?;
        sender.set_nonblocking(true).ok()?;
        let mut key = [0; 16];
        (&sender).read_exact(&mut key).ok()?;
        Some(key.into())
    }
}

/// Returns the key, if the client with that nonce is this user's process on this node.
pub fn deliver(nonce: &Nonce, host_id: &str) -> Option<Vec<u8>> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None).ok()?;
    socket.set_nonblocking(true).ok()?;
    socket.connect(&address(nonce, host_id)?).ok()?;
    if !is_same_user(&socket) {
        return None;
    }
    let key: [u8; 16] = random_bytes().ok()?;
    send(&socket, &key).ok()?;
    Some(key.into())
}

//! How bytes get from one rank to another. The transports are asked in turn for each pair, and the first that can join the two
//! makes their link.

mod local;
pub mod peer_access;
pub mod pinned;
pub mod shared_memory;
pub mod ucx;

use crate::control::Members;
pub use crate::control::network::Tile;
use crate::ipc::Import;
use crate::memory::Home;
use crate::topology::{Ends, Link};
use ignis_error::{Result, bail};
use ignis_sys::Caller;
pub use ignis_sys::ucx::{Memory, Ticket};
use serde::{Deserialize, Serialize};
use std::num::NonZeroU64;

/// Fastest first.
static TRANSPORTS: &[&dyn Transport] =
    &[&local::Local, &shared_memory::SharedMemory, &peer_access::PeerAccess, &pinned::Pinned, &ucx::Ucx];

/// A transport of mapped links has [`Self::map`]. One between nodes has [`Self::start`], [`Self::poll`] and [`Self::progress`].
pub trait Transport: Sync {
    /// Every kind of link that it makes.
    fn links(&self) -> &'static [Link];

    /// `None` if it cannot join those two ranks.
    fn connect(&self, ends: &Ends) -> Option<&'static Link>;

    /// Makes some of a peer's memory addressable. `None` if it is not this transport's kind of memory.
    fn map(&self, _: &Members, _: &PeerMemory, _: &mut dyn Caller) -> Result<Option<Mapped>> {
        Ok(None)
    }

    /// Begins a send or a receive.
    ///
    /// # Safety
    /// The memory must be valid until the ticket has ended, or the group has failed.
    unsafe fn start(&self, _: &Members, _: &Transfer) -> Ticket {
        Ticket::Failed
    }

    /// What has become of a transfer that was begun on that worker.
    fn poll(&self, _: &Members, _worker: usize, _: Ticket) -> Ticket {
        Ticket::Failed
    }

    /// Moves the transfers of one worker on. Returns whether anything has happened.
    fn progress(&self, _: &Members, _worker: usize) -> bool {
        false
    }
}

/// Where some of our memory is in its own process, for a peer to map it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RemoteAddress {
    pub home: NonZeroU64,
    pub offset: u64,
}

impl RemoteAddress {
    pub fn new(home: Home, address: u64) -> Self {
        Self { home: home.id, offset: home.offset_of(address) }
    }
}

/// Bytes of another process on this node, and the GPUs of this one that are to address them.
pub struct PeerMemory<'a> {
    pub process: usize,
    pub remote: RemoteAddress,
    pub bytes: usize,
    pub gpus: &'a [usize],
}

pub struct Mapped {
    pub address: u64,
    /// What the address lasts as long as, unless that is the peer itself.
    pub import: Option<Import>,
}

/// A tile, and the worker that moves it.
pub struct Transfer {
    pub tile: Tile,
    /// The same at both ends. Each worker is driven by one thread.
    pub worker: usize,
}

pub fn connect(ends: &Ends) -> &'static Link {
    TRANSPORTS.iter().find_map(|transport| transport.connect(ends)).unwrap_or(&ucx::LINKS[0])
}

pub fn all_links() -> impl Iterator<Item = &'static Link> {
    TRANSPORTS.iter().flat_map(|transport| transport.links())
}

/// The transport that has made a link.
pub fn of(link: &Link) -> &'static dyn Transport {
    TRANSPORTS.iter().copied().find(|transport| transport.links().contains(link)).unwrap_or(&ucx::Ucx)
}

pub fn map(members: &Members, memory: &PeerMemory, caller: &mut dyn Caller) -> Result<Mapped> {
    for transport in TRANSPORTS {
        if let Some(mapped) = transport.map(members, memory, caller)? {
            return Ok(mapped);
        }
    }
    bail!(Transport, "Internal error: no transport can map a peer's memory; please report it")
}

pub fn progress(members: &Members, worker: usize) -> bool {
    TRANSPORTS.iter().fold(false, |has_moved, transport| transport.progress(members, worker) | has_moved)
}

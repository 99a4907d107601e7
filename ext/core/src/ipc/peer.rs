//! Another process on this node, and as much of its memory as this one maps: its arena of shared memory, and the GPU
//! slabs that calls have needed.

use super::descriptor_server::{Contact, DescriptorRequest, DescriptorServer, Handle, Name, Reply};
use super::liveness::{self, LivenessPage};
use crate::memory::Home;
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::gpu::{Context, Export, Imported, Retired};
use ignis_sys::os::clock::Instant;
use ignis_sys::os::identity::ProcessHandle;
use ignis_sys::os::mapping::Mapping;
use ignis_sys::os::process::{PerProcess, lock};
use rustc_hash::FxHashMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// The GPU slabs of one peer that stay mapped. Beyond that, the half that was mapped first goes.
const MOST_IMPORTS: usize = 1024;

/// A view of a peer's arena starts and ends at multiples of this.
const VIEW_UNIT: u64 = 1 << 20;

pub type Import = Arc<Retired<Imported>>;

#[derive(Default)]
struct Imports {
    /// By slab and by the GPUs that may use it, each with its place in the order of mapping.
    mapped: FxHashMap<(NonZeroU64, Vec<usize>), (Import, u64)>,
    count: u64,
    releases_seen: u64,
    /// The communicators that may use them.
    users: usize,
}

pub struct Peer {
    pub contact: Contact,
    arena: OwnedFd,
    liveness: Mapping,
    /// `None` across pid namespaces, and before Linux 5.3.
    process: Option<ProcessHandle>,
    /// Ever wider ranges of the arena, and their mappings. The old ones stay, since prepared calls have addresses in them.
    views: Mutex<Vec<(Range<u64>, Mapping)>>,
    imports: Mutex<Imports>,
}

static PEERS: PerProcess<Mutex<FxHashMap<Name, Weak<Peer>>>> = PerProcess::new();

impl Peer {
    /// The process may be this one. `ranks` name it in an error.
    pub fn connect(
        contact: &Contact,
        ranks: &[usize],
        timeout: Duration,
        caller: &mut dyn Caller,
    ) -> Result<Arc<Self>> {
        if let Some(peer) = lock(PEERS.get()).get(&contact.name).and_then(Weak::upgrade) {
            return Ok(peer);
        }
        let (server, who) = (DescriptorServer::get()?, ignis_error::name_ranks(ranks));
        let sees_pid = contact.pid_namespace == server.contact.pid_namespace;
        let process = if sees_pid { ProcessHandle::open(contact.pid) } else { None };
        let (mut request, start, mut arena) = (DescriptorRequest::ask(contact, Home::ARENA)?, Instant::now(), None);
        caller.drive(&mut || {
            let ended = process.as_ref().is_some_and(ProcessHandle::has_exited);
            match request.poll()? {
                Reply::Done(handle) => arena = handle,
                Reply::NotYet if !ended && start.elapsed() > timeout => {
                    let message = format!("Timed out after {} s: {who} did not answer", timeout.as_secs_f64());
                    return Err(Error::Timeout { message, ranks: ranks.to_vec() });
                }
                Reply::NotYet if !ended => {}
                _ => {
                    return Err(Error::PeerLost {
                        message: format!("Lost {who}, whose process has ended"),
                        ranks: ranks.to_vec(),
                    });
                }
            }
            Ok(arena.is_some())
        })?;
        let (arena, _) = arena.ok_or(Error::Interrupted)?;
        let liveness = Mapping::of(arena.as_fd(), contact.liveness_offset, liveness::BYTES)
            .map_err(Error::system("Mapping shared memory"))?;
        let (views, imports) = Default::default();
        let peer = Arc::new(Self { contact: contact.clone(), arena, liveness, process, views, imports });
        let mut peers = lock(PEERS.get());
        peers.retain(|_, peer| peer.strong_count() > 0);
        peers.insert(contact.name, Arc::downgrade(&peer));
        Ok(peer)
    }

    fn liveness(&self) -> &LivenessPage {
        // SAFETY: the mapping is of a liveness page, which is all atomics.
        unsafe { &*(self.liveness.address() as *const LivenessPage) }
    }

    pub fn is_dead(&self) -> bool {
        self.liveness()
            .word
            .has_stopped()
            .unwrap_or_else(|| self.process.as_ref().is_some_and(ProcessHandle::has_exited))
    }

    /// Whether the system has also torn the process down. Until then, its queued GPU work may still run.
    pub fn is_torn_down(&self) -> bool {
        self.is_dead() && self.process.as_ref().is_none_or(ProcessHandle::has_exited)
    }

    /// Where threads stand for processes, they must use one address for one byte. ThreadSanitizer would see neither
    /// races nor ordering between two mappings.
    #[cfg(test)]
    fn original(&self, offset: u64) -> Option<u64> {
        crate::memory::arena::Slab::address_of(offset).filter(|_| self.contact.pid == std::process::id())
    }

    /// A range of the arena, in a mapping of its own.
    pub fn map(&self, offset: u64, bytes: usize) -> Result<Mapping> {
        #[cfg(test)]
        if let Some(address) = self.original(offset) {
            return Ok(Mapping::borrowed(address));
        }
        Mapping::of(self.arena.as_fd(), offset, bytes).map_err(Error::system("Mapping another process's shared memory"))
    }

    /// The address here of a range of the arena. It holds for as long as the peer does.
    pub fn view(&self, offset: u64, bytes: usize) -> Result<u64> {
        #[cfg(test)]
        if let Some(address) = self.original(offset) {
            return Ok(address);
        }
        let (mut views, wanted) = (lock(&self.views), offset..offset + bytes as u64);
        let widest = views.last().map(|(range, _)| range.clone());
        if let Some(range) = widen(widest, wanted) {
            views.push((range.clone(), self.map(range.start, (range.end - range.start) as usize)?));
        }
        let (range, mapping) = &views[views.len() - 1];
        Ok(mapping.address() + (offset - range.start))
    }

    /// The slab, if it is mapped for those GPUs.
    pub fn imported(&self, id: NonZeroU64, devices: &[usize]) -> Option<Import> {
        lock(&self.imports).mapped.get(&(id, devices.to_vec())).map(|(import, _)| import.clone())
    }

    pub fn take_pushed(&self, id: NonZeroU64) -> Option<Handle> {
        lock(&DescriptorServer::get().ok()?.pushed).remove(&(self.contact.name, id))
    }

    /// Maps a slab that the peer has handed over.
    pub fn import(&self, id: NonZeroU64, (file, bytes): Handle, devices: &[usize]) -> Result<Import> {
        let import = Arc::new(Retired::new(Imported::new(
            Context::primary(devices[0])?,
            &[Export::Descriptor(file.as_fd())],
            bytes,
            devices,
        )?));
        let mut imports = lock(&self.imports);
        imports.count += 1;
        let count = imports.count;
        if imports.mapped.len() >= MOST_IMPORTS {
            imports.mapped.retain(|_, (_, number)| count - *number < MOST_IMPORTS as u64 / 2);
        }
        imports.mapped.insert((id, devices.to_vec()), (import.clone(), count));
        Ok(import)
    }

    /// Unmaps the slabs that the peer has given back, so that their memory is really freed.
    pub fn forget_released(&self) {
        let mut imports = lock(&self.imports);
        let released = self.liveness().released_since(&mut imports.releases_seen);
        if released.as_ref().is_some_and(Vec::is_empty) {
            return;
        }
        let stays = |id: NonZeroU64| released.as_ref().is_some_and(|ids| !ids.contains(&id.get()));
        imports.mapped.retain(|(id, _), _| stays(*id));
        if let Ok(server) = DescriptorServer::get() {
            lock(&server.pushed).retain(|(from, id), _| *from != self.contact.name || stays(*id));
        }
    }

    /// Slabs stay mapped only while someone has called this more often than [`Self::stop_using`].
    pub fn start_using(&self) {
        lock(&self.imports).users += 1;
    }

    pub fn stop_using(&self) {
        let mut imports = lock(&self.imports);
        imports.users -= 1;
        if let (0, Ok(server)) = (imports.users, DescriptorServer::get()) {
            imports.mapped.clear();
            lock(&server.pushed).retain(|(from, _), _| *from != self.contact.name);
        }
    }
}

/// The range of the next view, if the widest so far lacks some of `wanted`. Each is at least twice as long as the last, so
/// there are few.
fn widen(widest: Option<Range<u64>>, wanted: Range<u64>) -> Option<Range<u64>> {
    let start = wanted.start / VIEW_UNIT * VIEW_UNIT;
    let end = wanted.end.next_multiple_of(VIEW_UNIT).max(start + VIEW_UNIT);
    let Some(old) = widest else { return Some(start..end) };
    if old.start <= start && end <= old.end {
        return None;
    }
    let length = old.end - old.start;
    let start = if start < old.start { start.min(old.start.saturating_sub(length)) } else { old.start };
    Some(start..end.max(old.end).max(start + 2 * length))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn views_cover_all_that_was_wanted_and_stay_few() {
        let rising = Vec::from_iter((0..5000u64).map(|index| index * 700_001..index * 700_001 + index % 3 * 900_000));
        let scattered = (0..5000).map(|index| rising[(2500 + index * 37) % 5000].clone()).collect();
        for order in [rising.iter().rev().cloned().collect(), scattered, rising] {
            let mut views: Vec<Range<u64>> = vec![];
            for wanted in &order {
                views.extend(widen(views.last().cloned(), wanted.clone()));
                let widest = &views[views.len() - 1];
                assert!(
                    widest.start <= wanted.start && wanted.end <= widest.end && widest.start.is_multiple_of(VIEW_UNIT)
                );
            }
            assert!(views.len() <= 14 && views[0].end - views[0].start <= 3 * VIEW_UNIT, "{views:?}");
        }
    }
}

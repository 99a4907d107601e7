//! Pools of memory that peers can map: a memfd on the host, virtual memory on a GPU.
//!
//! Dropping a GPU allocation only marks its range free, so a finalizer never calls the driver. Slabs go
//! back to the system when the pool next grows or is trimmed.

use super::Allocation;
use crate::memory::{Device, Home, arena};
use ignis_error::{Error, Result};
use ignis_sys::gpu::{self, Context, Vendor};
use ignis_sys::os::memory::{page_size, total_memory};
use ignis_sys::os::process::{PerProcess, Process, lock};
use ignis_sys::ucx::drop_registrations;
use range_alloc::RangeAllocator;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, OnceLock, Weak};

/// Requests up to this size share slabs. A larger one has its own, so that its memory can go back whole.
const SMALL: usize = 2 << 20;
const SHARED_SLAB: usize = 8 << 20;
const PAGE: usize = 2 << 20;
const ALIGNMENT: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Host,
    Gpu(usize),
    /// For an AMD GPU: see [`Self::for_flags`].
    FineGrained(usize),
    /// Host memory for that GPU's copy engines. Every GPU can address it.
    Pinned(usize),
}

impl From<Device> for Kind {
    fn from(device: Device) -> Self {
        match device {
            Device::Host => Self::Host,
            Device::Gpu(id) => Self::Gpu(id),
        }
    }
}

impl Kind {
    /// Memory of a GPU that its kernels can poll while peers write to it. On NVIDIA's, any will do.
    pub fn for_flags(context: &Context) -> Self {
        match context.gpu.vendor {
            Vendor::Nvidia => Self::Gpu(context.device),
            Vendor::Amd => Self::FineGrained(context.device),
        }
    }

    fn device(self) -> Device {
        if let Self::Gpu(id) | Self::FineGrained(id) = self { Device::Gpu(id) } else { Device::Host }
    }
}

enum Backing {
    Host(arena::Slab),
    Driver(Arc<gpu::Slab>),
}

struct Slab {
    backing: Backing,
    home: Home,
    bytes: usize,
    shared: bool,
    ranges: RangeAllocator<u64>,
    /// The pool's count of frees at the last one here.
    last_freed: u64,
}

#[derive(Default)]
struct State {
    slabs: BTreeMap<u64, Slab>,
    live: BTreeMap<u64, Weak<Allocation>>,
    used: usize,
    frees: u64,
}

pub struct Pool {
    kind: Kind,
    /// All the memory that the device has.
    capacity: usize,
    process: Process,
    state: Mutex<State>,
    /// The GPUs that can address every slab. Held while a slab is made, which `state` is not.
    peers: Mutex<Vec<usize>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub used: usize,
    pub reserved: usize,
}

static POOLS: PerProcess<Mutex<Vec<&'static Pool>>> = PerProcess::new();

/// Told of each slab of a GPU that goes back, since it stays in use for as long as another process maps it.
pub static ON_RELEASE: PerProcess<OnceLock<fn(NonZeroU64)>> = PerProcess::new();

impl Pool {
    pub fn of(kind: Kind) -> Result<&'static Self> {
        if let Some(pool) = Self::existing(kind) {
            return Ok(pool);
        }
        let capacity = if let Device::Gpu(id) = kind.device() { gpu::Driver::gpu(id)?.memory } else { total_memory() };
        let mut pools = lock(POOLS.get());
        if let Some(pool) = pools.iter().find(|pool| pool.kind == kind) {
            return Ok(pool);
        }
        let pool = Box::leak(Box::new(Self::new(kind, capacity)));
        pools.push(pool);
        Ok(pool)
    }

    fn new(kind: Kind, capacity: usize) -> Self {
        Self { kind, capacity, process: Process::current(), state: Mutex::default(), peers: Mutex::default() }
    }

    pub fn existing(kind: Kind) -> Option<&'static Self> {
        lock(POOLS.get()).iter().copied().find(|pool| pool.kind == kind)
    }

    pub(super) fn all() -> Vec<&'static Self> {
        lock(POOLS.get()).clone()
    }

    /// Allocates from the slabs that the pool has.
    pub fn reuse(&'static self, bytes: usize) -> Option<Arc<Allocation>> {
        let length = self.length(bytes.min(self.capacity + 1));
        let mut state = lock(&self.state);
        let suits = |slab: &Slab| {
            if length <= SMALL { slab.shared } else { !slab.shared && slab.bytes < length + length / 4 + PAGE }
        };
        let cut = |slab: &mut Slab| Some((slab.ranges.allocate_range(length as u64).ok()?.start, slab.home));
        let (address, home) = state.slabs.values_mut().filter(|slab| suits(slab)).find_map(cut)?;
        Some(self.register(&mut state, address, bytes, home))
    }

    pub fn allocate(&'static self, bytes: usize) -> Result<Arc<Allocation>> {
        if let Some(allocation) = self.reuse(bytes) {
            return Ok(allocation);
        }
        let out_of_memory = |cause: String| {
            Error::OutOfMemory(format!("Out of memory allocating {bytes} bytes on {}: {cause}", self.kind.device()))
        };
        let used = self.usage().used;
        if bytes > self.capacity.saturating_sub(used) {
            return Err(out_of_memory(format!("it has {} in all, and Buffers use {used}", self.capacity)));
        }
        self.trim();
        let grown = self.grow(bytes).or_else(|_| {
            self.release(0);
            self.grow(bytes)
        });
        grown.map_err(|error| if let Error::OutOfMemory(cause) = error { out_of_memory(cause) } else { error })
    }

    /// What an allocation takes of a slab. On the host that is whole pages, which [`super::revoke`] can replace.
    pub(super) fn length(&self, bytes: usize) -> usize {
        bytes.max(1).next_multiple_of(if self.kind == Kind::Host { page_size() } else { ALIGNMENT })
    }

    fn grow(&'static self, bytes: usize) -> Result<Arc<Allocation>> {
        let (length, peers) = (self.length(bytes), lock(&self.peers));
        let (shared, size) = if length <= SMALL { (true, SHARED_SLAB) } else { (false, length.next_multiple_of(PAGE)) };
        let backing = match self.kind {
            Kind::Host => Backing::Host(arena::Slab::new(size)?),
            Kind::Gpu(id) => Backing::Driver(gpu::Slab::on_gpu(Context::primary(id)?, size)?.into()),
            Kind::FineGrained(id) => Backing::Driver(gpu::Slab::fine_grained(Context::primary(id)?, size)?.into()),
            Kind::Pinned(id) => Backing::Driver(gpu::Slab::pinned(Context::primary(id)?, size)?.into()),
        };
        let start = match &backing {
            Backing::Host(slab) => slab.address(),
            Backing::Driver(slab) => peers.iter().try_for_each(|&peer| slab.grant(peer)).map(|()| slab.address())?,
        };
        let home = match &backing {
            Backing::Host(slab) => Home { id: Home::ARENA, base: start.wrapping_sub(slab.offset()) },
            Backing::Driver(_) => Home { id: Home::new_id(), base: start },
        };
        let mut ranges = RangeAllocator::new(start..start + size as u64);
        let address = ranges.allocate_range(length as u64).map_or(start, |range| range.start);
        let mut state = lock(&self.state);
        state.slabs.insert(start, Slab { backing, home, bytes: size, shared, ranges, last_freed: 0 });
        Ok(self.register(&mut state, address, bytes, home))
    }

    fn register(&'static self, state: &mut State, address: u64, bytes: usize, home: Home) -> Arc<Allocation> {
        let allocation = Arc::new(Allocation::pooled(self, address, bytes, home));
        state.live.insert(address, Arc::downgrade(&allocation));
        state.used += bytes;
        allocation
    }

    /// Lets a peer GPU address all that this pool holds, now and later.
    pub fn grant(&self, peer: usize) -> Result<()> {
        let mut peers = lock(&self.peers);
        if !peers.contains(&peer) {
            // A driver call may wait for the launch lock, whose holder may be dropping an allocation.
            let of_driver =
                |slab: &Slab| if let Backing::Driver(slab) = &slab.backing { Some(slab.clone()) } else { None };
            let slabs: Vec<_> = lock(&self.state).slabs.values().filter_map(of_driver).collect();
            slabs.iter().try_for_each(|slab| slab.grant(peer))?;
            peers.push(peer);
        }
        Ok(())
    }

    /// The idle memory that stays for reuse, since mapping it anew costs more than a collective on it.
    fn idle_limit(&self) -> usize {
        self.capacity / 16
    }

    pub fn needs_trim(&self) -> bool {
        let state = lock(&self.state);
        state.slabs.values().filter(|slab| slab.ranges.is_empty()).map(|slab| slab.bytes).sum::<usize>()
            > self.idle_limit()
    }

    pub fn trim(&self) {
        if self.needs_trim() {
            self.release(self.idle_limit());
        }
    }

    /// The context whose queued work may still use the pool's freed memory.
    pub(super) fn context(&self) -> Result<Option<&'static Context>> {
        match self.kind {
            Kind::Host => Ok(None),
            Kind::Gpu(id) | Kind::FineGrained(id) | Kind::Pinned(id) => Context::primary(id).map(Some),
        }
    }

    /// Gives empty slabs back to the system, apart from `keep` bytes of those that were in use last. Does nothing while
    /// the default stream of its GPU or of a peer is busy: another library's kernel there may have an address in one.
    pub fn release(&self, keep: usize) {
        let is_idle = |context| gpu::Stream::default_of(context).is_idle();
        let peers = lock(&self.peers).clone().into_iter().map(|peer| Context::primary(peer).map(Some));
        if peers.chain([self.context()]).any(|it| it.and_then(|context| context.map_or(Ok(true), is_idle)) != Ok(true))
        {
            return;
        }
        let mut idle = 0;
        let mut state = lock(&self.state);
        let mut over_limit = |slab: &Slab| {
            let fits = idle + slab.bytes <= keep;
            idle += if fits { slab.bytes } else { 0 };
            !fits
        };
        let mut empty = Vec::from_iter(state.slabs.iter().filter(|(_, slab)| slab.ranges.is_empty()));
        empty.sort_by_key(|(_, slab)| Reverse(slab.last_freed));
        let starts: Vec<u64> =
            empty.into_iter().filter(|(_, slab)| over_limit(slab)).map(|(&start, _)| start).collect();
        let released: Vec<_> = starts.iter().filter_map(|start| state.slabs.remove(start)).collect();
        drop(state);
        starts.iter().zip(&released).for_each(|(&start, slab)| drop_registrations(start, slab.bytes));
        if let (Device::Gpu(_), Some(announce)) = (self.device(), ON_RELEASE.get().get()) {
            released.iter().for_each(|slab| announce(slab.home.id));
        }
    }

    /// The GPU slab with that id, in whichever pool.
    pub fn slab(id: NonZeroU64) -> Option<Arc<gpu::Slab>> {
        Self::all().into_iter().find_map(|pool| {
            match &lock(&pool.state).slabs.values().find(|slab| slab.home.id == id)?.backing {
                Backing::Driver(slab) => Some(slab.clone()),
                Backing::Host(_) => None,
            }
        })
    }

    pub fn usage(&self) -> Usage {
        let state = lock(&self.state);
        Usage { used: state.used, reserved: state.slabs.values().map(|slab| slab.bytes).sum() }
    }

    /// `None` if the address is not the pool's, and `Some(None)` if it is but lies in no allocation.
    pub(super) fn owner(&self, address: u64) -> Option<Option<Arc<Allocation>>> {
        let state = lock(&self.state);
        let (start, slab) = state.slabs.range(..=address).next_back()?;
        let nearest = (address < start + slab.bytes as u64).then(|| state.live.range(..=address).next_back())?;
        let nearest = nearest.and_then(|(_, allocation)| allocation.upgrade());
        drop(state);
        Some(nearest.filter(|allocation| address <= allocation.address() + allocation.bytes() as u64))
    }

    pub(super) fn device(&self) -> Device {
        self.kind.device()
    }

    /// `private` is the allocation's home, if some of its pages are no longer those of the arena.
    pub(super) fn free(&self, address: u64, bytes: usize, private: Option<Home>) {
        // A forked child shares the host's pages with its parent, and must leave them alone.
        if !self.process.is_current() {
            return;
        }
        if let Some(home) = private {
            drop_registrations(address, bytes);
            // SAFETY: the pages are the allocation's own, and it has ended. If this fails, they are never used again.
            if unsafe { arena::share_again(address, self.length(bytes), home.offset_of(address)) }.is_err() {
                return;
            }
        }
        let mut state = lock(&self.state);
        state.live.remove(&address);
        state.used -= bytes;
        state.frees += 1;
        let frees = state.frees;
        let Some((_, slab)) = state.slabs.range_mut(..=address).next_back() else { return };
        slab.ranges.free_range(address..address + self.length(bytes) as u64);
        slab.last_freed = frees;
        let emptied = slab.ranges.is_empty();
        drop(state);
        if emptied && self.kind == Kind::Host {
            self.trim();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn pool(capacity: usize) -> &'static Pool {
        Box::leak(Box::new(Pool::new(Kind::Host, capacity)))
    }

    proptest! {
        #![proptest_config(crate::seeded(30))]

        #[test]
        fn live_allocations_never_overlap(steps in prop::collection::vec((0..24u32, 0..1000usize, any::<bool>()), 1..80)) {
            let (pool, mut live) = (pool(1 << 32), vec![]);
            for (magnitude, pick, frees) in steps {
                let new = pool.allocate((1 << magnitude) + pick).unwrap();
                let apart = |old: &Arc<Allocation>| old.address() + old.bytes() as u64 <= new.address() || new.address() + new.bytes() as u64 <= old.address();
                prop_assert!(live.iter().all(apart));
                live.push(new);
                if frees {
                    live.swap_remove(pick % live.len());
                }
                prop_assert_eq!(pool.usage().used, live.iter().map(|allocation| allocation.bytes()).sum::<usize>());
            }
            live.clear();
            pool.release(0);
            prop_assert_eq!(pool.usage(), Usage::default());
        }
    }

    #[test]
    fn keeps_a_sixteenth_of_the_device_idle_and_no_more() {
        let pool = pool(16 * (10 << 20));
        drop([(); 3].map(|()| pool.allocate(4 << 20).unwrap()));
        assert_eq!(pool.usage(), Usage { used: 0, reserved: 8 << 20 });
        assert!(pool.reuse(4 << 20).is_some());
    }

    #[test]
    fn keeps_what_was_in_use_last() {
        for sizes in [[4 << 20, 8 << 20], [8 << 20, 4 << 20]] {
            for last in [0, 1] {
                let pool = pool(16 * (10 << 20));
                let mut both = Vec::from(sizes.map(|bytes| pool.allocate(bytes).unwrap()));
                both.remove(1 - last);
                drop(both);
                assert_eq!(pool.usage().reserved, sizes[last]);
            }
        }
    }

    #[test]
    fn refuses_more_than_the_device_has() {
        assert!(matches!(pool(1 << 30).allocate(usize::MAX), Err(Error::OutOfMemory(_))));
    }
}

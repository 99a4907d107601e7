//! Who may touch which address. Device addresses are never reused, and lie where the host faults.

use crate::report::{Result, violation};
use crate::world::Context;
use std::collections::{BTreeMap, HashSet};

pub const GRANULARITY: usize = 2 << 20;
const FIRST_ADDRESS: u64 = 1 << 50;
/// Fresh memory is not zero.
const JUNK: u8 = 0x5a;

#[derive(Clone, Copy)]
pub enum Kind {
    /// From `cuMemAlloc`: for its context, and those that have enabled peer access to that.
    Plain(Context),
    /// From `cuMemMap`: for the GPUs that `cuMemSetAccess` has named, a bit each.
    Mapped { device: usize, granted: u8 },
    /// Host memory for one context, or for all if it is portable.
    Pinned(Option<Context>),
}

pub struct Region {
    pub kind: Kind,
    pub start: u64,
    pub bytes: usize,
    /// Where the host keeps it, until it is freed.
    store: Option<usize>,
}

impl Region {
    pub fn device(&self) -> Option<usize> {
        match self.kind {
            Kind::Plain(Context { device, .. }) | Kind::Mapped { device, .. } => Some(device),
            Kind::Pinned(_) => None,
        }
    }
}

#[derive(Default)]
pub struct Memory {
    regions: BTreeMap<u64, Region>,
    reserved: u64,
    /// Each context, with one whose memory it has enabled access to.
    pub peers: HashSet<(Context, Context)>,
    /// The GPU of each live handle from `cuMemCreate`, and its size.
    pub physical: std::collections::HashMap<usize, (usize, usize)>,
}

impl Memory {
    /// A gap follows each range, so that an overrun lands nowhere.
    pub fn reserve(&mut self, bytes: usize) -> u64 {
        let start = FIRST_ADDRESS + self.reserved;
        self.reserved += (bytes.next_multiple_of(GRANULARITY) + GRANULARITY) as u64;
        start
    }

    /// Without a `start`, the memory has the host's own address.
    pub fn add(&mut self, kind: Kind, start: Option<u64>, bytes: usize) -> u64 {
        let store = vec![JUNK; bytes + 4096].leak().as_mut_ptr() as usize;
        let store = store.next_multiple_of(4096);
        let start = start.unwrap_or(store as u64);
        self.regions.insert(start, Region { kind, start, bytes, store: Some(store) });
        start
    }

    /// The live region that starts there.
    pub fn whole(&mut self, start: u64) -> Result<&mut Region> {
        let Some(region) = self.regions.get_mut(&start).filter(|region| region.store.is_some()) else {
            violation!(InvalidValue, "{start:#x} is not the start of a live allocation")
        };
        Ok(region)
    }

    /// The store is leaked, so that no later allocation gets a pinned region's address.
    pub fn free(&mut self, start: u64) -> Result {
        self.whole(start).map(|region| region.store = None)
    }

    fn region(&self, address: u64) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        (address - region.start < region.bytes as u64).then_some(region)
    }

    pub fn live(&self, address: u64) -> Option<&Region> {
        self.region(address).filter(|region| region.store.is_some())
    }

    pub fn is_pageable(&self, address: u64) -> bool {
        address < FIRST_ADDRESS && self.region(address).is_none()
    }

    /// Where the host keeps a range, if the context can reach all of it.
    fn reach(&self, context: Context, address: u64, bytes: usize) -> Result<*mut u8> {
        let Some(region) = self.region(address) else {
            violation!(IllegalAddress, "{context} uses {address:#x}, which is neither GPU memory nor pinned")
        };
        let Some(store) = region.store else {
            violation!(IllegalAddress, "{context} uses {address:#x}, which has been freed")
        };
        let offset = (address - region.start) as usize;
        if bytes > region.bytes - offset {
            violation!(IllegalAddress, "{context} uses {bytes} bytes at {address:#x}, past the end of the allocation");
        }
        match region.kind {
            Kind::Plain(owner) if owner != context && !self.peers.contains(&(context, owner)) => {
                violation!(IllegalAddress, "{context} uses memory of {owner} without peer access")
            }
            Kind::Mapped { device, granted } if granted >> context.device & 1 == 0 => {
                violation!(IllegalAddress, "{context} uses virtual memory of GPU {device} without being granted access")
            }
            Kind::Pinned(Some(owner)) if owner != context => {
                violation!(IllegalAddress, "{context} uses host memory that is pinned only for {owner}")
            }
            _ => Ok((store + offset) as *mut u8),
        }
    }

    pub fn seen_from(&self, context: Context) -> View<'_> {
        View { memory: self, context }
    }
}

/// Memory as one context sees it. Every access is checked.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub memory: &'a Memory,
    pub context: Context,
}

impl View<'_> {
    pub fn check(self, address: u64, bytes: usize) -> Result {
        if bytes == 0 { Ok(()) } else { self.memory.reach(self.context, address, bytes).map(drop) }
    }

    pub fn read(self, address: u64, bytes: usize) -> Result<Vec<u8>> {
        if bytes == 0 {
            return Ok(vec![]);
        }
        let store = self.memory.reach(self.context, address, bytes)?;
        // SAFETY: the range is within a store, and those are never freed.
        Ok(unsafe { std::slice::from_raw_parts(store, bytes) }.to_vec())
    }

    pub fn write(self, address: u64, data: &[u8]) -> Result {
        if !data.is_empty() {
            // SAFETY: as in `read`.
            unsafe { self.memory.reach(self.context, address, data.len())?.copy_from(data.as_ptr(), data.len()) };
        }
        Ok(())
    }

    fn aligned<T>(self, address: u64) -> Result<*mut T> {
        if !address.is_multiple_of(align_of::<T>() as u64) {
            violation!(IllegalAddress, "{} uses the misaligned address {address:#x}", self.context);
        }
        Ok(self.memory.reach(self.context, address, size_of::<T>())?.cast())
    }

    /// An element of an array.
    pub fn load<T: Plain>(self, array: u64, index: u64) -> Result<T> {
        // SAFETY: as in `read`, and any bits are a `T`.
        Ok(unsafe { self.aligned::<T>(array + index * size_of::<T>() as u64)?.read_volatile() })
    }

    /// With release order, since the host polls some words.
    pub fn store(self, address: u64, word: u64) -> Result {
        use std::sync::atomic::{AtomicU64, Ordering};
        // SAFETY: as in `read`, and the word is aligned.
        unsafe { AtomicU64::from_ptr(self.aligned(address)?) }.store(word, Ordering::Release);
        Ok(())
    }
}

/// # Safety
/// Any bits must be a value of the type.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($name:ty),+) => {$(
        // SAFETY: it has only integers.
        unsafe impl $crate::memory::Plain for $name {}
    )+};
}
pub(crate) use plain;

plain!(u32, u64, i64);

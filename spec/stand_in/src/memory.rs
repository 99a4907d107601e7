//! Who may touch which address.

use crate::machine::{Link, MACHINE};
use crate::pages::{self, Physical};
use crate::report::{Result, violation};
use crate::world::{Context, Handle};
use std::collections::{BTreeMap, HashMap, HashSet};

pub const GRANULARITY: usize = 2 << 20;
/// A GPU address is the host's with this bit set, so that the host faults on it.
pub const GPU_ADDRESS: u64 = 1 << 50;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// From `cuMemAlloc`: for its GPU, and the contexts that have enabled peer access to its own.
    Plain(Context),
    /// From `cuMemMap` or an IPC handle: for the GPUs that have been granted access, a bit each.
    Mapped { device: usize, granted: u8, is_for_rdma: bool },
    /// A multicast object, which only multimem instructions can use. `team` is where the host keeps it.
    Multicast { team: u64, granted: u8 },
    /// Host memory for one context, or for all if it is portable.
    Pinned(Option<Context>),
    /// Registered host memory under WSL2 or HIP, which only copies can use at the host's address.
    ForCopies,
    /// The same memory at the address that one GPU has for it.
    Alias(usize),
}

#[derive(Clone, Copy)]
pub struct Region {
    pub kind: Kind,
    pub start: u64,
    pub bytes: usize,
    /// Where the host keeps it.
    pub host: u64,
    /// Never repeats.
    pub id: u64,
    /// Whether a running kernel sees what others write. On AMD, GPU memory is so only on request.
    pub is_fine_grained: bool,
    is_freed: bool,
}

impl Region {
    pub fn device(&self) -> Option<usize> {
        match self.kind {
            Kind::Plain(Context { device, .. }) | Kind::Mapped { device, .. } => Some(device),
            _ => None,
        }
    }

    /// The link that an access by that GPU crosses.
    pub fn link_from(&self, device: usize) -> Link {
        self.device().map_or(Link::Working, |owner| MACHINE.link(device, owner))
    }

    pub fn holds(&self, address: u64, bytes: usize) -> bool {
        address >= self.start && address - self.start + bytes as u64 <= self.bytes as u64
    }

    pub fn host_address(&self, address: u64) -> *mut u8 {
        (self.host + (address - self.start)) as *mut u8
    }
}

/// What a handle from `cuMemCreate` or an import stands for.
pub struct Allocation {
    pub physical: Physical,
    pub is_exportable: bool,
    pub is_for_rdma: bool,
    /// Where the host keeps it, once it is mapped.
    pub mapped_at: Option<u64>,
}

#[derive(Default)]
pub struct Memory {
    regions: BTreeMap<u64, Region>,
    /// Each context, with one whose memory it has enabled access to.
    pub peers: HashSet<(Context, Context)>,
    pub allocations: HashMap<Handle, Allocation>,
    /// The memory from `cuMemAlloc` that has an IPC handle, by its address.
    pub exported: HashMap<u64, Physical>,
    /// What `cuMemFree` has freed last. As with the driver, the next allocation of its size gets its address.
    last_freed: Option<Region>,
    last_id: u64,
}

impl Memory {
    pub fn add(&mut self, kind: Kind, start: u64, host: u64, bytes: usize) {
        self.last_id += 1;
        let is_fine_grained = !MACHINE.is_amd() || matches!(kind, Kind::ForCopies | Kind::Alias(_));
        self.regions
            .insert(start, Region { kind, start, bytes, host, id: self.last_id, is_fine_grained, is_freed: false });
    }

    /// Memory that no other process maps.
    pub fn allocate(&mut self, kind: Kind, bytes: usize) -> u64 {
        let reused = self.last_freed.take_if(|freed| freed.kind == kind && freed.bytes == bytes);
        let host = reused.map_or_else(|| pages::reserve(bytes, 4096), |freed| freed.host);
        pages::fill_with_junk(host, bytes);
        let start = if let Kind::Plain(_) = kind { host | GPU_ADDRESS } else { host };
        self.add(kind, start, host, bytes);
        start
    }

    /// The live region that starts there.
    pub fn whole(&mut self, start: u64) -> Result<&mut Region> {
        let Some(region) = self.regions.get_mut(&start).filter(|region| !region.is_freed) else {
            violation!(InvalidValue, "{start:#x} is not the start of a live allocation")
        };
        Ok(region)
    }

    pub fn free(&mut self, start: u64) -> Result {
        let region = self.whole(start)?;
        region.is_freed = true;
        pages::discard(region.host, region.bytes);
        if let Kind::Plain(_) = region.kind {
            self.last_freed = Some(*region);
            self.exported.remove(&start);
        }
        Ok(())
    }

    /// Forgets registered host memory, with every GPU's address for it.
    pub fn unregister(&mut self, host: u64) -> Result {
        self.whole(host)?;
        self.regions.retain(|_, region| region.host != host);
        Ok(())
    }

    /// Whether any region shares a byte with the range.
    pub fn overlaps(&self, start: u64, bytes: usize) -> bool {
        let last = self.regions.range(..start + bytes as u64).next_back();
        last.is_some_and(|(_, region)| region.start + region.bytes as u64 > start)
    }

    fn region(&self, address: u64) -> Option<&Region> {
        self.regions.range(..=address).next_back().map(|(_, region)| region).filter(|region| region.holds(address, 1))
    }

    pub fn live(&self, address: u64) -> Option<&Region> {
        self.region(address).filter(|region| !region.is_freed)
    }

    /// A region, and the mappings that follow it without a gap in one reserved range.
    pub fn run_from<'a>(&'a self, first: &'a Region) -> impl Iterator<Item = &'a Region> {
        std::iter::successors(Some(first), |last| {
            let next = self.live(last.start + last.bytes as u64)?;
            matches!(next.kind, Kind::Mapped { .. }).then_some(next)
        })
    }

    pub fn is_pageable(&self, address: u64) -> bool {
        address < GPU_ADDRESS && self.region(address).is_none()
    }

    pub fn seen_from(&self, context: Context) -> View<'_> {
        View { memory: self, context }
    }
}

/// Memory as one context sees it. Every access is checked.
#[derive(Clone, Copy)]
pub struct View<'a> {
    memory: &'a Memory,
    pub context: Context,
}

impl View<'_> {
    /// The region of a range, if this context's copies can reach all of it.
    pub fn for_copy(self, address: u64, bytes: usize) -> Result<Region> {
        let region = self.for_multimem(address, bytes)?;
        if let Kind::Multicast { .. } = region.kind {
            violation!(IllegalAddress, "{} uses the multicast address {address:#x} as ordinary memory", self.context);
        }
        Ok(region)
    }

    /// The same, but it may be a multicast object's.
    pub fn for_multimem(self, address: u64, bytes: usize) -> Result<Region> {
        let context = self.context;
        // An overrun lands in the gap after its allocation.
        let overrun = || self.memory.region(address & !4095).filter(|_| address & GPU_ADDRESS != 0);
        let Some(&region) = self.memory.region(address).or_else(overrun) else {
            violation!(IllegalAddress, "{context} uses {address:#x}, which is neither GPU memory nor pinned")
        };
        if region.is_freed {
            violation!(IllegalAddress, "{context} uses {address:#x}, which has been freed");
        }
        if !region.holds(address, bytes) {
            let end = region.start + region.bytes as u64;
            if self.memory.run_from(&region).nth(1).is_none() {
                violation!(
                    IllegalAddress,
                    "{context} uses {bytes} bytes at {address:#x}, past the end of the allocation"
                );
            }
            self.for_copy(end, bytes - (end - address) as usize)?;
        }
        match region.kind {
            Kind::Plain(owner) if owner.device != context.device && !self.memory.peers.contains(&(context, owner)) => {
                violation!(IllegalAddress, "{context} uses memory of {owner} without peer access")
            }
            Kind::Mapped { device, granted, .. } if granted >> context.device & 1 == 0 => {
                violation!(IllegalAddress, "{context} uses virtual memory of GPU {device} without being granted access")
            }
            Kind::Multicast { granted, .. } if granted >> context.device & 1 == 0 => {
                violation!(IllegalAddress, "{context} uses a multicast object without being granted access")
            }
            Kind::Pinned(Some(owner)) if owner != context => {
                violation!(IllegalAddress, "{context} uses host memory that is pinned only for {owner}")
            }
            Kind::Alias(device) if device != context.device => {
                violation!(IllegalAddress, "{context} uses the address that GPU {device} has for host memory")
            }
            _ => Ok(region),
        }
    }

    /// The same for a kernel's or a stream's own load or store.
    pub fn for_access(self, address: u64, bytes: usize) -> Result<Region> {
        let region = self.for_copy(address, bytes)?;
        if region.kind == Kind::ForCopies {
            violation!(IllegalAddress, "{} uses registered memory at the host's address {address:#x}", self.context);
        }
        Ok(region)
    }

    pub fn check(self, address: u64, bytes: usize) -> Result {
        if bytes == 0 { Ok(()) } else { self.for_copy(address, bytes).map(drop) }
    }

    /// Where a copy finds the bytes of a range. `None` if the link loses them.
    pub fn source(self, address: u64, bytes: usize) -> Result<Option<*const u8>> {
        let region = self.for_copy(address, bytes)?;
        let is_lost = matches!(region.link_from(self.context.device), Link::Lossy { reads_arrive: false, .. });
        Ok((!is_lost).then(|| region.host_address(address).cast_const()))
    }

    /// Where a copy puts the bytes of a range. `None` if the link loses them.
    pub fn target(self, address: u64, bytes: usize) -> Result<Option<*mut u8>> {
        let region = self.for_copy(address, bytes)?;
        let is_lost = matches!(region.link_from(self.context.device), Link::Lossy { writes_arrive: false, .. });
        Ok((!is_lost).then(|| region.host_address(address)))
    }
}

/// # Safety
/// Each pointer that is given must be valid for `bytes`.
pub unsafe fn transfer(target: Option<*mut u8>, source: Option<*const u8>, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match (target, source) {
            (Some(target), Some(source)) => target.copy_from(source, bytes),
            (Some(target), None) => target.write_bytes(0xff, bytes),
            (None, _) => {}
        }
    }
}

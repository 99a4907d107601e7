//! Host memory from the kernel.

use ignis_error::{Error, Result, system_failure};
use ignis_sys::os::mapping::{Mapping, anonymous_file, map_over, punch_hole, set_length};
use ignis_sys::os::process::{PerProcess, lock};
use range_alloc::RangeAllocator;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;

/// One anonymous file holds every slab, so that a peer needs one descriptor and nothing outlives the job.
struct Arena {
    file: Option<OwnedFd>,
    /// The file's length. It is sparse.
    end: u64,
    offsets: RangeAllocator<u64>,
    /// Whether a free range may hold old data, since the kernel has refused to punch a hole there, as gVisor's does.
    is_dirty: bool,
}

impl Default for Arena {
    fn default() -> Self {
        Self { file: None, end: 0, offsets: RangeAllocator::new(0..i64::MAX as u64), is_dirty: false }
    }
}

static ARENA: PerProcess<Mutex<Arena>> = PerProcess::new();

/// The address of each slab, by its offset.
#[cfg(test)]
static ADDRESSES: Mutex<std::collections::BTreeMap<u64, u64>> = Mutex::new(std::collections::BTreeMap::new());

/// The arena, for a peer to map. `None` until there has been a slab.
pub fn arena_file() -> Option<std::io::Result<OwnedFd>> {
    lock(ARENA.get()).file.as_ref().map(OwnedFd::try_clone)
}

/// Maps a range of the arena over what is at that address.
///
/// # Safety
/// The range must be whole pages of a slab, with the offset that they have there, and no one may be using them.
pub unsafe fn share_again(address: u64, bytes: usize, offset: u64) -> std::io::Result<()> {
    let arena = lock(ARENA.get());
    let file = arena.file.as_ref().ok_or(std::io::ErrorKind::NotFound)?;
    // SAFETY: the caller's promise.
    unsafe { map_over(address, bytes, file.as_fd(), offset) }
}

/// A range of the arena.
pub struct Slab {
    mapping: Mapping,
    offset: u64,
}

impl Slab {
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let slab = Self::new(bytes)?;
        if lock(ARENA.get()).is_dirty {
            // SAFETY: the slab is mapped, and no one else has it yet.
            unsafe { std::ptr::write_bytes(slab.address() as *mut u8, 0, bytes) };
        }
        Ok(slab)
    }

    /// `bytes` is a whole number of pages. They may hold anything.
    pub fn new(bytes: usize) -> Result<Self> {
        let mut arena = lock(ARENA.get());
        let range =
            arena.offsets.allocate_range(bytes as u64).map_err(|_| Error::OutOfMemory("it is too large".into()))?;
        let mapping = Self::map(&mut arena, &range).map_err(|error| {
            arena.offsets.free_range(range.clone());
            Error::OutOfMemory(system_failure("mapping shared memory", error))
        })?;
        #[cfg(test)]
        lock(&ADDRESSES).insert(range.start, mapping.address());
        Ok(Self { mapping, offset: range.start })
    }

    /// The address of an offset that lies in some slab.
    #[cfg(test)]
    pub fn address_of(offset: u64) -> Option<u64> {
        lock(&ADDRESSES).range(..=offset).next_back().map(|(start, address)| address + (offset - start))
    }

    fn map(arena: &mut Arena, range: &std::ops::Range<u64>) -> std::io::Result<Mapping> {
        let file = arena.file.take().map_or_else(anonymous_file, Ok)?;
        let file = &*arena.file.insert(file);
        if range.end > arena.end {
            set_length(file, range.end)?;
            arena.end = range.end;
        }
        Mapping::of(file.as_fd(), range.start, (range.end - range.start) as usize)
    }

    pub fn address(&self) -> u64 {
        self.mapping.address()
    }

    /// Where in the arena it starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let (mut arena, bytes) = (lock(ARENA.get()), self.mapping.bytes() as u64);
        arena.is_dirty |= arena.file.as_ref().is_some_and(|file| punch_hole(file, self.offset, bytes).is_err());
        #[cfg(test)]
        lock(&ADDRESSES).remove(&self.offset);
        arena.offsets.free_range(self.offset..self.offset + bytes);
    }
}

//! Anonymous files, and their mappings. Such a file has no name, so it ends with its last user.

use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub fn anonymous_file() -> io::Result<OwnedFd> {
    Ok(fs::memfd_create("ignis-collective", MemfdFlags::CLOEXEC)?)
}

pub fn set_length(file: &OwnedFd, bytes: u64) -> io::Result<()> {
    // Going over the limit would kill the process with SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| bytes > limit) {
        return Err(io::Error::other("it counts as a file, and would pass the limit of `ulimit -f`"));
    }
    Ok(fs::ftruncate(file, bytes)?)
}

/// Gives the pages of a range back to the system. The range then reads as zeros.
pub fn punch_hole(file: &OwnedFd, offset: u64, bytes: u64) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(rustix::io::retry_on_intr(|| fs::fallocate(file, flags, offset, bytes))?)
}

/// Gives a range pages that no other process maps, with the same contents at the same address.
///
/// # Safety
/// The range must be whole pages of a mapping that stays meanwhile. A write to it during the call may be lost.
pub unsafe fn make_private(address: u64, bytes: usize) -> io::Result<()> {
    // SAFETY: a new mapping at an address that the kernel picks.
    let fresh = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), bytes, READ_WRITE, MapFlags::PRIVATE)? };
    let mapping = Mapping { address: fresh as u64, bytes };
    // SAFETY: the caller's promise. The move replaces the old pages in one step.
    unsafe {
        std::ptr::copy_nonoverlapping(address as *const u8, fresh.cast(), bytes);
        let flags = mm::MremapFlags::MAYMOVE;
        mm::mremap_fixed(fresh, bytes, bytes, flags, address as *mut _)?;
    }
    std::mem::forget(mapping);
    Ok(())
}

/// # Safety
/// The range must be whole pages of a mapping that no one is using.
pub unsafe fn map_over(address: u64, bytes: usize, file: BorrowedFd, offset: u64) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { mm::mmap(address as *mut _, bytes, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, file, offset)? };
    Ok(())
}

pub struct Mapping {
    address: u64,
    bytes: usize,
}

impl Mapping {
    /// The range may reach past the file's end, but must not be touched there.
    pub fn of(file: BorrowedFd, offset: u64, bytes: usize) -> io::Result<Self> {
        // SAFETY: a new mapping at an address that the kernel picks.
        let pointer = unsafe { mm::mmap(std::ptr::null_mut(), bytes, READ_WRITE, MapFlags::SHARED, file, offset)? };
        // SAFETY: only a hint, which the kernel ignores unless shared memory may have huge pages.
        _ = unsafe { mm::madvise(pointer, bytes, mm::Advice::LinuxHugepage) };
        Ok(Self { address: pointer as u64, bytes })
    }

    /// Files of `each` bytes, end to end.
    pub fn of_all(files: &[BorrowedFd], each: usize) -> io::Result<Self> {
        let (bytes, unbacked) = (files.len() * each, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping at an address that the kernel picks.
        let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), bytes, ProtFlags::empty(), unbacked)? };
        let whole = Self { address: start as u64, bytes };
        for (index, file) in files.iter().enumerate() {
            // SAFETY: replaces a part of the range that was just reserved.
            unsafe {
                mm::mmap(start.add(index * each), each, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, file, 0)?
            };
        }
        Ok(whole)
    }

    /// An address in another mapping. With no bytes of its own, it unmaps nothing.
    pub fn borrowed(address: u64) -> Self {
        Self { address, bytes: 0 }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // Through libc, where UCX's hooks see it. After a raw system call, an RDMA adapter would go on using the old pages
        // for the next mapping at this address.
        // SAFETY: whoever uses an address in the mapping holds the mapping too.
        unsafe { libc::munmap(self.address as *mut _, self.bytes) };
    }
}

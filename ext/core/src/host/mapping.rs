//! Anonymous files, and their mappings. Such a file has no name, so it ends with its last user.

use rustix::fs::{self, MemfdFlags};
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
    #[cfg(test)]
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
        // SAFETY: whoever uses an address in the mapping holds the mapping too.
        _ = unsafe { mm::munmap(self.address as *mut _, self.bytes) };
    }
}

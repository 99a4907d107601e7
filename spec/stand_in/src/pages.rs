//! The host memory behind the GPUs. Memory that another process may map is an anonymous file, named for its GPU.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;

/// Fresh memory is not zero. Filling more than a slab of it would only cost time.
const JUNK: u8 = 0x5a;
const JUNK_BYTES: usize = 8 << 20;

fn map(at: u64, bytes: usize, flags: i32, file: i32, offset: usize) -> u64 {
    let flags = flags | libc::MAP_NORESERVE | if at == 0 { 0 } else { libc::MAP_FIXED };
    // SAFETY: a fixed mapping only replaces a range that `reserve` has returned.
    let address = unsafe { libc::mmap(at as _, bytes, libc::PROT_READ | libc::PROT_WRITE, flags, file, offset as i64) };
    assert!(address != libc::MAP_FAILED, "cannot map {bytes} bytes: {}", std::io::Error::last_os_error());
    address as u64
}

/// Zeros that are never unmapped, so no other memory gets their addresses. A gap follows, where an overrun lands.
pub fn reserve(bytes: usize, alignment: usize) -> u64 {
    map(0, bytes + 2 * alignment, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0).next_multiple_of(alignment as u64)
}

/// Gives the pages of a reserved range back.
pub fn discard(address: u64, bytes: usize) {
    map(address, bytes, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
}

pub fn fill_with_junk(address: u64, bytes: usize) {
    // SAFETY: the range is reserved, and nothing uses it yet.
    unsafe { (address as *mut u8).write_bytes(JUNK, bytes.min(JUNK_BYTES)) };
}

pub fn new_file(name: &str, bytes: usize) -> File {
    let name = CString::new(name).expect("the name has no NUL");
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
    assert!(descriptor >= 0, "cannot make a file: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.set_len(bytes as u64).expect("cannot size GPU memory");
    file
}

/// The file behind a descriptor of some process, such as `self`, and the rest of its name, if that starts with `prefix`.
pub fn reopen(process: &str, descriptor: i32, prefix: &str) -> Option<(File, String)> {
    let path = format!("/proc/{process}/fd/{descriptor}");
    let name = std::fs::read_link(&path).ok()?;
    let rest = name.to_str()?.strip_prefix("/memfd:")?.strip_prefix(prefix)?.split(' ').next()?.into();
    Some((File::options().read(true).write(true).open(path).ok()?, rest))
}

/// `address` is the start of a reserved range.
pub fn map_file(address: u64, bytes: usize, file: &File, offset: usize) {
    map(address, bytes, libc::MAP_SHARED, file.as_raw_fd(), offset);
}

pub struct Physical {
    pub file: File,
    pub gpu: usize,
    pub bytes: usize,
}

impl Physical {
    pub fn new(gpu: usize, bytes: usize) -> Self {
        let file = new_file(&format!("stand-in-gpu-{gpu}"), bytes);
        file.write_all_at(&vec![JUNK; bytes.min(JUNK_BYTES)], 0).expect("cannot fill GPU memory");
        Self { file, gpu, bytes }
    }

    /// The memory behind a descriptor of some process, such as `self`. `None` unless that is a GPU's.
    pub fn open(process: &str, descriptor: i32) -> Option<Self> {
        let (file, gpu) = reopen(process, descriptor, "stand-in-gpu-")?;
        Some(Self { bytes: file.metadata().ok()?.len() as usize, file, gpu: gpu.parse().ok()? })
    }

    /// `address` is the start of a reserved range.
    pub fn map_at(&self, address: u64) {
        map_file(address, self.bytes, &self.file, 0);
    }
}

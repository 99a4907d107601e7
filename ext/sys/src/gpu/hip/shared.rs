//! How processes share an AMD GPU's memory.
//!
//! Before HIP 7.1 virtual memory is always coarse-grained, so it cannot hold flags. Pools therefore have plain memory, which is shared
//! by IPC handle, as in RCCL. The handle travels in an anonymous file, so the engine passes a descriptor for either vendor.

use super::hip;
use crate::gpu::driver;
use crate::gpu::ipc::IpcHandle;
use crate::gpu::slab::DESCRIPTOR;
use ignis_error::{Error, Result};
use rustix::fs::{FileType, MemfdFlags, fstat, memfd_create};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

pub fn export_handle(handle: &IpcHandle) -> Result<OwnedFd> {
    let file = memfd_create("ignis-ipc-handle", MemfdFlags::CLOEXEC);
    let filled = file.and_then(|file| rustix::io::write(&file, handle).map(|_| file));
    filled.map_err(std::io::Error::from).map_err(Error::system("Exporting GPU memory"))
}

/// `None` unless the file is from [`export_handle`].
pub fn handle_in(file: BorrowedFd) -> Option<IpcHandle> {
    let mut handle = [0; size_of::<IpcHandle>()];
    let status = fstat(file).ok()?;
    let fits = FileType::from_raw_mode(status.st_mode).is_file() && status.st_size == handle.len() as i64;
    (fits && rustix::io::pread(file, &mut handle, 0) == Ok(handle.len())).then_some(handle)
}

/// The handle of exported virtual memory. The descriptor must stay open for as long as that is mapped.
pub fn import_virtual(file: BorrowedFd) -> Result<u64> {
    const FIRST_TO_TAKE_THE_DESCRIPTOR: i32 = 7010;
    let (mut handle, mut descriptor) = (0, file.as_raw_fd());
    let name = if driver()?.version >= FIRST_TO_TAKE_THE_DESCRIPTOR {
        descriptor as usize as *mut _
    } else {
        (&raw mut descriptor).cast()
    };
    // SAFETY: the pointers are to locals.
    unsafe { hip!(hipMemImportFromShareableHandle(&mut handle, name, DESCRIPTOR.0)) }.check().map(|()| handle)
}

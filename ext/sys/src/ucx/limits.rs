//! The limits of the process that UCX runs into. At either it may abort the process or flood the output, so both are
//! checked before it gets there.

use ignis_error::{Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(super) fn require_descriptors(needed: usize) -> Result<()> {
    crate::os::descriptors::require("UCX", needed)
}

/// Raises the soft limit on locked memory to the hard one.
pub(super) fn raise_locked_memory_limit() {
    let maximum = getrlimit(Resource::Memlock).maximum;
    _ = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
}

/// The bytes that the process may register for RDMA, unless it has no limit or is privileged to ignore it.
pub(super) fn locked_memory_limit() -> Option<u64> {
    let limit = getrlimit(Resource::Memlock).current?;
    // Root in a container may only seem to have the privilege, so the kernel is asked to lock more than the limit.
    let bytes = usize::try_from(limit).ok()?.checked_add(rustix::param::page_size())?;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_LOCKED;
    // SAFETY: a new mapping, which has no pages since it cannot be accessed.
    unsafe {
        let address = libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0);
        if address == libc::MAP_FAILED {
            return Some(limit);
        }
        libc::munmap(address, bytes);
    }
    None
}

/// Fails unless the process may register `needed` more bytes.
pub(super) fn require_locked_memory(needed: u64) -> Result<()> {
    let Some(limit) = locked_memory_limit() else { return Ok(()) };
    let free = limit.saturating_sub(registered_bytes().unwrap_or(0));
    if free < needed {
        bail!(
            Transport,
            "RDMA needs {} KiB more of locked memory, but `ulimit -l` is {}, which leaves {}. Make it unlimited \
             (LimitMEMLOCK=infinity for systemd, --ulimit memlock=-1 for Docker), or set UCX_TLS=tcp to do without RDMA.",
            needed >> 10,
            limit >> 10,
            free >> 10
        );
    }
    Ok(())
}

fn registered_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let amount = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
    let kibibytes: u64 = amount.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes << 10)
}

//! What the system knows of the process's memory.

use std::path::Path;

/// A whole number of pages on every system: x86-64 has 4 KiB, and Arm has 4, 16 or 64.
pub const LARGEST_PAGE: usize = 64 << 10;

pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// Whether the whole range is mapped and both of its ends can be read. Freed GPU memory, for one, leaves
/// its addresses mapped but unreadable.
pub fn is_readable(address: u64, bytes: usize) -> bool {
    let Some(end) = address.checked_add(bytes as u64).filter(|_| address != 0) else { return false };
    let start = address - address % page_size() as u64;
    let mut ends = [0u8; 2];
    let local = libc::iovec { iov_base: ends.as_mut_ptr().cast(), iov_len: 2 };
    let remote = [address, end - 1].map(|at| libc::iovec { iov_base: at as *mut _, iov_len: 1 });
    // SAFETY: an asynchronous msync only checks the range, and the kernel checks each address that it reads.
    unsafe {
        if libc::msync(start as *mut _, (end - start) as usize, libc::MS_ASYNC) != 0 {
            return false;
        }
        // A sandbox may refuse the call itself, which says nothing about the memory.
        let read = libc::process_vm_readv(libc::getpid(), &local, 1, remote.as_ptr(), 2, 0);
        read == 2 || (read < 0 && std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT))
    }
}

/// RAM and swap, or what the process's control groups allow of that. Shared memory is not refused when it is mapped, only
/// when it is touched, and then fatally.
pub fn total_memory() -> usize {
    let info = rustix::system::sysinfo();
    let [ram, swap] = [info.totalram, info.totalswap].map(|units| units as usize * info.mem_unit as usize);
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    group_limit(&groups, Path::new("/sys/fs/cgroup")).map_or(ram, |limit| limit.min(ram)) + swap
}

/// The lowest limit of the process's group and of those above it. A container may see its own group as the root.
fn group_limit(groups: &str, mount: &Path) -> Option<usize> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            "memory" => (mount.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| std::fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_lowest_limit_above_the_process_in_either_version() {
        let mount = std::env::temp_dir().join(format!("ignis-cgroup-{}", std::process::id()));
        for (file, limit) in [
            ("job/memory.max", "3000\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/task/memory.max", "5000\n"),
            ("memory/memory.limit_in_bytes", "7000\n"),
        ] {
            std::fs::create_dir_all(mount.join(file).parent().unwrap()).unwrap();
            std::fs::write(mount.join(file), limit).unwrap();
        }
        let limits = ["0::/job/step/task\n", "5:cpu:/job\n4:memory:/docker/abc\n", "0::/\n"];
        assert_eq!(limits.map(|groups| group_limit(groups, &mount)), [Some(3000), Some(7000), None]);
        std::fs::remove_dir_all(mount).unwrap();
    }
}

//! Which machine, namespaces and processors a process has, and when another process ends.

use super::poll::{Interest, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{CpuSet, sched_getaffinity};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// Equal in all processes under one running kernel.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// The number of this process's namespace of that kind, such as `"net"`, or 0 if the system does not say.
pub fn namespace(kind: &str) -> u64 {
    std::fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |file| file.ino())
}

pub fn user_id() -> u32 {
    rustix::process::getuid().as_raw()
}

/// The processors that this thread may run on.
pub fn allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect()
}

/// A pidfd. Unlike a pid, it never comes to mean another process.
pub struct ProcessHandle(OwnedFd);

impl ProcessHandle {
    /// `None` if there is no such process, and before Linux 5.3.
    pub fn open(pid: u32) -> Option<Self> {
        pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok().map(Self)
    }

    /// Whether the system has torn the process down.
    pub fn has_exited(&self) -> bool {
        poll([(self.0.as_fd(), Interest::Read)], Duration::ZERO)[0]
    }
}

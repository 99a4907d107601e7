//! The limit on the process's file descriptors.

use ignis_error::{Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The usual soft limit of 1,024 is too low for a large group, so that raises it to the hard one.
pub fn make_room_for(processes: usize) {
    if processes > 64 {
        let maximum = getrlimit(Resource::Nofile).maximum;
        _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    }
}

/// Fails unless the process can open `needed` more file descriptors. `user` says what they are for.
pub fn require(user: &str, needed: usize) -> Result<()> {
    let Some(limit) = getrlimit(Resource::Nofile).current else { return Ok(()) };
    // Opening descriptors to count them would take them from other threads, such as UCX's. The highest numbers are used last.
    // SAFETY: asking for a descriptor's flags changes nothing.
    let is_free = |number: &i32| unsafe { libc::fcntl(*number, libc::F_GETFD) } == -1;
    let free = (0..i32::try_from(limit).unwrap_or(i32::MAX)).rev().filter(is_free).take(needed).count();
    if free < needed {
        bail!(
            Transport,
            "Too many open files: {user} may need {needed} more file descriptors, but `ulimit -n` is {limit}, which leaves \
             {free}. Raise that limit, or close files and destroy unused communicators."
        );
    }
    Ok(())
}

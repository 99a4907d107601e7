//! Sleeping until a file descriptor is ready.

use ignis_error::{Error, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

#[derive(Clone, Copy)]
pub enum Interest {
    Read,
    Write,
    /// Only an error or a hang-up ends the sleep.
    Nothing,
}

/// Sleeps until a descriptor is ready, a signal comes or the timeout passes. Returns which are ready.
pub fn poll<'a>(descriptors: impl IntoIterator<Item = (BorrowedFd<'a>, Interest)>, timeout: Duration) -> Vec<bool> {
    let watch = |(descriptor, interest)| {
        let flags = match interest {
            Interest::Read => PollFlags::IN,
            Interest::Write => PollFlags::OUT,
            Interest::Nothing => PollFlags::empty(),
        };
        PollFd::from_borrowed_fd(descriptor, flags)
    };
    let mut watched: Vec<PollFd> = descriptors.into_iter().map(watch).collect();
    _ = rustix::event::poll(&mut watched, timeout.try_into().ok().as_ref());
    watched.iter().map(|one| !one.revents().is_empty()).collect()
}

/// An eventfd, with which one thread ends another's [`poll`].
pub struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Self).map_err(Error::system("Making an eventfd"))
    }

    pub fn wake(&self) {
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn reset(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

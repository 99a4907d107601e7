//! State that must not cross a fork: a child has none of its parent's threads, and may inherit a held lock.

use ignis_error::{Result, bail};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

static FORKS: AtomicU32 = AtomicU32::new(0);
/// Descriptors, a bit each.
static PARENT_ONLY: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

/// Tells a process from its forked children without a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        extern "C" fn forked() {
            FORKS.fetch_add(1, Ordering::Relaxed);
            for (index, word) in PARENT_ONLY.iter().enumerate().filter(|(_, word)| word.load(Ordering::Relaxed) != 0) {
                let bits = word.swap(0, Ordering::Relaxed);

                (0..64).filter(|bit| bits >> bit & 1 == 1).for_each(|bit| {
                    // SAFETY: the descriptor's owner does not exist in the child.
                    unsafe { libc::close(64 * index as i32 + bit) };
                });
            }
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only touches atomics and closes descriptors, and this library is never unloaded.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forked)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    pub fn check(self, what: &str) -> Result<()> {
        if !self.is_current() {
            bail!(
                Communicator,
                "This {what} belongs to the parent process and cannot be used in a forked child. Make a new one here."
            );
        }
        Ok(())
    }
}

/// A global that each process makes for itself on first use, and never drops.
pub struct PerProcess<T: 'static>(AtomicPtr<(Process, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> &'static T {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: only leaked boxes are stored.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|(owner, _)| owner.is_current()) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Process::current(), T::default())));
            if self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: `fresh` lost the race, so nothing else has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// Runs code that may start threads. Those then take no signals, which are Ruby's to handle.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the sets are locals. A fault is still delivered, so that Ruby can report it.
    unsafe {
        let (mut signals, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut signals);
        [libc::SIGSEGV, libc::SIGBUS].into_iter().for_each(|fault| _ = libc::sigdelset(&mut signals, fault));
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, &mut before);
        let outcome = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        outcome
    }
}

/// Starts a thread that is never joined, and takes no signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    spawn_joinable(name, work).map(drop)
}

pub fn spawn_joinable(name: &str, work: impl FnOnce() + Send + 'static) -> Result<std::thread::JoinHandle<()>> {
    let started = without_signals(|| std::thread::Builder::new().name(format!("ignis-{name}")).spawn(work));
    started.map_err(ignis_error::Error::system("Starting a thread"))
}

/// While this lives, a forked child closes the descriptor. Peers learn of this process's death when its sockets close,
/// which a child's copies would prevent. Only for what a thread of ours owns, since the child lacks that thread.
pub struct ParentOnly(usize);

impl ParentOnly {
    pub fn new(descriptor: &impl AsRawFd) -> Self {
        let number = descriptor.as_raw_fd() as usize;
        PARENT_ONLY.get(number / 64).iter().for_each(|word| _ = word.fetch_or(1 << (number % 64), Ordering::SeqCst));
        Self(number)
    }
}

impl Drop for ParentOnly {
    fn drop(&mut self) {
        PARENT_ONLY
            .get(self.0 / 64)
            .iter()
            .for_each(|word| _ = word.fetch_and(!(1 << (self.0 % 64)), Ordering::SeqCst));
    }
}

/// Has the kernel kill this process when the thread that forked it ends. It holds across an `exec`.
pub fn die_with_parent() -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))
        .map_err(ignis_error::Error::system("Asking for a signal at the parent's death"))
}

/// While this is on, a descendant whose parent ends becomes this process's child.
pub fn adopt_orphans(is_on: bool) -> Result<()> {
    rustix::process::set_child_subreaper(is_on.then(rustix::process::getpid))
        .map_err(ignis_error::Error::system("Becoming a subreaper"))
}

/// An environment variable, unless it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

pub fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    // The kernel never cuts a request of this size short.
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .map_err(ignis_error::Error::system("Drawing random bytes"))?;
    Ok(bytes)
}

/// Locks whether or not a holder has panicked, so that one panic cannot cause more in `Drop`.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! A process-wide lock that keeps the GPU work of different communicators in one order in every process.
//!
//! If two processes queued two calls in opposite orders, each GPU would wait in the first for a call that is stuck
//! behind the other's. So a call is queued only while all its processes hold their locks at once. If one cannot get its
//! lock, all release theirs and try again with a ticket. The earliest ticket has the first right to the lock in every
//! process, so two calls cannot keep each other out for ever.

use crate::control::{self, Group};
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::process::{PerProcess, lock, random_bytes};
use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};
use std::thread::{self, ThreadId};
use std::time::{Duration, UNIX_EPOCH};

const SUBJECT: &str = "the lock on the GPUs";

static STATE: PerProcess<Mutex<State>> = PerProcess::new();
static SIGNATURE: LazyLock<Vec<u8>> = LazyLock::new(|| control::signature(SUBJECT, "", &()).unwrap_or_default());

#[derive(Default)]
struct State {
    holder: Option<ThreadId>,
    waiters: BTreeMap<Priority, ThreadId>,
}

impl State {
    /// The threads of the calls that come before one with this ticket. One that has none comes last.
    fn ahead_of(&self, ticket: Option<&Ticket>) -> impl Iterator<Item = ThreadId> {
        let earlier = self.waiters.iter().take_while(move |(other, _)| ticket.is_none_or(|own| **other < own.0));
        self.holder.into_iter().chain(earlier.map(|(_, thread)| *thread))
    }
}

/// A time, and random bytes to break ties.
type Priority = (Duration, [u8; 16]);

/// A call's place in the queue, which is the same in all its processes.
struct Ticket(Priority);

impl Ticket {
    fn draw(group: &mut Group, caller: &mut dyn Caller) -> Result<Self> {
        let own = (UNIX_EPOCH.elapsed().unwrap_or_default(), random_bytes()?);
        let shared = group.gather(SUBJECT, &own, caller)?[0];
        lock(STATE.get()).waiters.insert(shared, thread::current().id());
        Ok(Self(shared))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(STATE.get()).waiters.remove(&self.0);
    }
}

pub struct GpuLock(());

impl Drop for GpuLock {
    fn drop(&mut self) {
        lock(STATE.get()).holder = None;
    }
}

/// Returns once every process of the group holds its lock. The call must have been agreed on.
pub fn take(group: &mut Group, caller: &mut dyn Caller) -> Result<GpuLock> {
    if let Some(guard) = try_together(group, None, caller)? {
        return Ok(guard);
    }
    let (ticket, first_miss) = (Ticket::draw(group, caller)?, Instant::now());
    loop {
        let this_thread = thread::current().id();
        if !caller.let_fibers_run()? && lock(STATE.get()).ahead_of(Some(&ticket)).any(|other| other == this_thread) {
            bail!(
                Communicator,
                "This thread is in the middle of another communicator's call on the GPU, which cannot end while this one \
                 waits. Under a fiber scheduler, make this call in Fiber.schedule too."
            );
        }
        if let Some(guard) = try_together(group, Some(&ticket), caller)? {
            return Ok(guard);
        }
        if first_miss.elapsed() > group.members.timeout {
            return Err(group.members.fail(held_up(group.members.timeout)));
        }
        let pause = (first_miss.elapsed() / 16).min(caller.longest_nap());
        caller.once(|| {
            thread::sleep(pause);
            Ok(())
        })?;
    }
}

/// No rank of this call is to blame, so the error names none.
fn held_up(timeout: Duration) -> Error {
    let message = format!(
        "Timed out after {} s: every rank has arrived, but another communicator's call keeps their GPUs, and may be \
         waiting for a rank of its own. Raise timeout: if that is only slowness.",
        timeout.as_secs_f64()
    );
    Error::Timeout { message, ranks: vec![] }
}

/// For a launch that only some of a group's processes make. Those must all hold their locks at one moment, and for a short time.
pub fn try_alone() -> Option<GpuLock> {
    try_here(None)
}

fn try_together(group: &mut Group, ticket: Option<&Ticket>, caller: &mut dyn Caller) -> Result<Option<GpuLock>> {
    let guard = try_here(ticket);
    let all_have_it = group.agree(guard.is_some().into(), true, &SIGNATURE, |_| 0, caller)?;
    Ok(guard.filter(|_| all_have_it))
}

fn try_here(ticket: Option<&Ticket>) -> Option<GpuLock> {
    let mut state = lock(STATE.get());
    let is_next = state.ahead_of(ticket).next().is_none();
    is_next.then(|| {
        state.holder = Some(thread::current().id());
        GpuLock(())
    })
}

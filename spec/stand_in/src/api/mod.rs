//! The functions of cuda.h that the gem and its specs call. Their pointers are trusted, as the driver trusts them.

mod contexts;
mod copies;
mod devices;
mod hip;
mod launches;
mod memory;
pub mod multicast;
mod sharing;
mod streams;

pub use devices::write_text;

use crate::machine::VISIBLE;
use crate::report::{Code, Fault, Result};
use crate::schedule::TaskId;
use crate::world::World;
use std::time::Duration;

type Status = u32;

fn status(name: &str, outcome: Result) -> Status {
    outcome.map_or_else(|fault| fault.report(name) as Status, |()| 0)
}

fn call(name: &str, body: impl FnOnce(&mut World) -> Result) -> Status {
    status(name, body(&mut World::lock()))
}

/// For a function whose result goes to `out`.
fn fetch<T>(name: &str, out: &mut T, body: impl FnOnce(&mut World) -> Result<T>) -> Status {
    call(name, |world| body(world).map(|value| *out = value))
}

/// Work runs when the host asks about it, and otherwise only late. If it waits for another process, that gets the core.
fn poll(tasks: &[TaskId]) -> Result {
    let mut world = World::lock();
    let has_more = world.schedule.query(tasks).is_err() && world.run();
    let outcome = world.schedule.query(tasks);
    drop(world);
    if outcome.is_err() && !has_more {
        std::thread::yield_now();
    }
    outcome
}

/// Polls once for the tasks that `find` names.
fn query(find: impl FnOnce(&mut World) -> Result<Vec<TaskId>>) -> Result {
    let tasks = find(&mut World::lock())?;
    poll(&tasks)
}

fn wait_for(find: impl FnOnce(&mut World) -> Result<Vec<TaskId>>) -> Result {
    let tasks = find(&mut World::lock())?;
    loop {
        match poll(&tasks) {
            Err(Fault::Answer(Code::NotReady)) => std::thread::sleep(Duration::from_micros(50)),
            outcome => return outcome,
        }
    }
}

/// The GPUs' own progress, for work that nobody asks about.
fn run_unasked() -> ! {
    loop {
        let mut world = World::lock();
        let has_more = world.run();
        let pause = match (has_more, world.schedule.is_idle()) {
            (true, _) => Duration::from_micros(50),
            (false, false) => Duration::from_millis(1),
            (false, true) => Duration::from_millis(5),
        };
        drop(world);
        std::thread::sleep(pause);
    }
}

/// The ends of all streams of the current context.
fn everything(world: &mut World) -> Result<Vec<TaskId>> {
    let context = crate::world::current()?;
    let streams = world.streams.values().filter(|stream| stream.context == context);
    Ok(streams.flat_map(|stream| &stream.tail).copied().collect())
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Status {
    static STARTED: std::sync::Once = std::sync::Once::new();
    if let Some(code) = crate::setting("STAND_IN_INIT_ERROR") {
        return code;
    }
    if VISIBLE.is_empty() {
        return Code::NoDevice as Status;
    }
    STARTED.call_once(|| _ = std::thread::spawn(|| run_unasked()));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: Status, name: &mut *const std::ffi::c_char) -> Status {
    *name = std::ffi::CString::new(format!("error {code}")).unwrap_or_default().into_raw();
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_code: Status, text: &mut *const std::ffi::c_char) -> Status {
    *text = c"see the stand-in's log".as_ptr();
    0
}

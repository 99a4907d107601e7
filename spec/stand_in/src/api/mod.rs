//! The functions of cuda.h that the gem calls in one process. Their pointers are trusted, as the driver trusts them.

mod contexts;
mod copies;
mod devices;
mod launches;
mod memory;
mod streams;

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

/// Work runs when the host asks about it, and otherwise only now and then.
fn poll(world: &mut World, tasks: &[TaskId]) -> Result {
    world.run();
    world.forget_finished_launches();
    world.schedule.query(tasks)
}

fn wait_for(tasks: impl FnOnce(&mut World) -> Result<Vec<TaskId>>) -> Result {
    let tasks = tasks(&mut World::lock())?;
    loop {
        let outcome = poll(&mut World::lock(), &tasks);
        if !matches!(outcome, Err(Fault::Answer(Code::NotReady))) {
            return outcome;
        }
        std::thread::sleep(Duration::from_micros(100));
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
    STARTED.call_once(|| {
        std::thread::spawn(|| {
            loop {
                std::thread::sleep(Duration::from_millis(20));
                _ = poll(&mut World::lock(), &[]);
            }
        });
    });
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

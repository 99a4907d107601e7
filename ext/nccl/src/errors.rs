//! Errors as codes, and the text of the last one.

use crate::abi::Code;
use ignis_core::control::SHRINK_ADVICE;
use ignis_error::{Error, Result};
use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// The engine's advice names Ruby's methods.
const REWORDINGS: [(&str, &str); 7] = [
    (SHRINK_ADVICE, ""),
    (" Call shrink to go on.", ""),
    ("aise timeout:", "aise IGNIS_TIMEOUT"),
    (" (WORLD_SIZE)", ""),
    (" To work in host memory instead, pass device: :cpu or host_ranks:.", ""),
    (", and a process's are all on GPUs or all on the host", ""),
    ("initialize!", "the start"),
];

/// One for the process, since a watchdog thread may ask for another thread's error. Its last byte is always 0.
static LAST: [AtomicU8; 4096] = [const { AtomicU8::new(0) }; 4096];

/// Runs the body of an exported function. No panic gets out.
pub fn guard(function: &str, body: impl FnOnce() -> Result<()>) -> Code {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Code::Success,
        Ok(Err(error)) => record(function, &error),
        Err(_) => {
            set_last(&message(function, &"Internal error: a panic, whose text is on stderr; please report it"));
            Code::InternalError
        }
    }
}

/// Makes it the last error.
#[cold]
pub fn record(source: &str, error: &Error) -> Code {
    set_last(&message(source, error));
    match error {
        Error::Argument(_) => Code::InvalidArgument,
        Error::Communicator(_) | Error::Mismatch(_) | Error::Capture(_) => Code::InvalidUsage,
        Error::Timeout { .. } | Error::PeerLost { .. } => Code::RemoteError,
        Error::Device(_) | Error::OutOfMemory(_) => Code::UnhandledCudaError,
        Error::Transport(_) | Error::Topology(_) => Code::SystemError,
        Error::Plan(_) | Error::Interrupted => Code::InternalError,
    }
}

/// For an error that no return value carries.
pub fn print(source: &str, error: &Error) {
    record(source, error);
    _ = std::io::stderr().write_all((message(source, error) + "\n").as_bytes());
}

/// A program that never asks for asynchronous errors would otherwise go on with wrong numbers, and no word of it.
pub fn alarm(rank: usize, error: &Error) {
    print(&format!("rank {rank} has calls whose results are invalid"), error);
}

fn message(source: &str, error: &dyn std::fmt::Display) -> String {
    REWORDINGS.iter().fold(format!("ignis-collective: {source}: {error}"), |text, (old, new)| text.replace(old, new))
}

fn set_last(text: &str) {
    let bytes = text.bytes().take(LAST.len() - 1).chain([0]);
    LAST.iter().zip(bytes).for_each(|(place, byte)| place.store(byte, Relaxed));
}

pub fn last() -> *const c_char {
    LAST.as_ptr().cast()
}

pub fn name_of(code: c_int) -> *const c_char {
    const NAMES: [&CStr; 8] = [
        c"no error",
        c"CUDA has failed (ncclGetLastError says how)",
        c"the system or the network has failed (ncclGetLastError says how)",
        c"internal error of ignis-collective (please report it)",
        c"invalid argument (ncclGetLastError says which)",
        c"invalid usage (ncclGetLastError says why)",
        c"another rank has ended, failed or is late (ncclGetLastError says which)",
        c"in progress",
    ];
    NAMES.get(code as usize).unwrap_or(&c"unknown result code").as_ptr()
}

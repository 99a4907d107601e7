//! AMD's runtime, where it differs from the CUDA driver by more than the names in `api.rs`.

mod devices;
mod library;
mod pointer;
mod shared;
pub mod sys;

pub use devices::{TARGETS, is_xgmi, start};
pub use library::{Library, has_started, path};
pub use pointer::{locate, reaches};
pub use shared::{export_handle, handle_in, import_virtual};

use super::api::Status;
use sys::{Code, Functions};

/// Calls a function of HIP, and gives its `Status`.
macro_rules! hip {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::gpu::hip::call(stringify!($function), |functions| (functions.$function)($($argument),*))
    };
}
pub(super) use hip;

pub fn call(function: &'static str, body: impl FnOnce(&Functions) -> Code) -> Status {
    const NOT_INITIALIZED: Code = 3;
    let Ok(Library { functions, .. }) = Library::get() else { return Status { code: NOT_INITIALIZED, function } };
    let code = body(functions);
    if code != 0 {
        // HIP keeps a thread's last error until it is read, and Torch would take ours for that of its next launch.
        // SAFETY: takes no arguments.
        unsafe { (functions.hipGetLastError)() };
    }
    Status { code, function }
}

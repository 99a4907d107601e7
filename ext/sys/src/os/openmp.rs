//! The OpenMP runtime that another library, such as LibTorch, may have loaded.

use std::ffi::{CStr, c_int};

const PAUSE_SOFT: c_int = 1;

/// Calls a function that takes one `int`, if the process has it.
fn call(name: &CStr, argument: c_int) {
    // SAFETY: the name is a C string, and both functions below have this type but for a result, which may be ignored.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        if let Some(function) = std::mem::transmute::<*mut libc::c_void, Option<unsafe extern "C" fn(c_int)>>(address) {
            function(argument);
        }
    }
}

/// Ends this thread's team until it is needed again. A forked child would wait forever for its parent's.
pub fn pause() {
    call(c"omp_pause_resource_all", PAUSE_SOFT);
}

pub fn set_threads(count: u16) {
    call(c"omp_set_num_threads", count.into());
}

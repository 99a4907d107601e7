//! Loaded kernels. The PTX or code object that the gem passes only says which library to load: see kernels/Makefile.

use super::Launch;
use super::thread::Thread;
use crate::report::{Result, violation};
use crate::world::Context;
use std::ffi::{CStr, CString, c_void};

#[derive(Clone)]
pub struct Function {
    pub context: Context,
    /// Such as `plan_Float32_70`.
    pub module: String,
    /// On AMD, the address of the variable with the clock's rate, once that has been asked for.
    pub tick: Option<u64>,
    pub(super) run_thread: unsafe extern "C" fn(*mut Thread),
    pub(super) is_sanitized: bool,
    is_watched: unsafe extern "C" fn(*const u64) -> bool,
    parameter_bytes: usize,
}

/// # Safety
/// The library must be open, and have a function of that name and type.
unsafe fn find<T>(library: *mut c_void, name: &CStr) -> T {
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&libc::dlsym(library, name.as_ptr())) }
}

impl Function {
    pub fn load(context: Context, ptx: &[u8]) -> Result<Self> {
        let first_line = str::from_utf8(ptx).ok().and_then(|text| text.lines().next());
        let Some(module) = first_line.and_then(|line| line.strip_prefix("// ")).map(String::from) else {
            violation!(NotSupported, "the PTX does not start with its module's name")
        };
        Self::open(context, module)
    }

    pub fn open(context: Context, module: String) -> Result<Self> {
        let folder = std::env::var("STAND_IN_KERNELS").expect("STAND_IN_KERNELS must name a folder");
        let path = CString::new(format!("{folder}/{module}.so")).expect("a variable has no NUL");
        // SAFETY: the library is one that kernels/module.cpp has made, and is never closed.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            if library.is_null() {
                violation!(NotSupported, "{path:?} cannot be loaded");
            }
            Ok(Self {
                context,
                module,
                tick: None,
                run_thread: find(library, c"run_thread"),
                is_sanitized: find::<extern "C" fn() -> bool>(library, c"is_sanitized")(),
                is_watched: find(library, c"is_watched"),
                parameter_bytes: find::<extern "C" fn() -> usize>(library, c"parameter_bytes")(),
            })
        }
    }

    pub fn name(&self) -> &str {
        self.module.split('_').next().unwrap_or_default()
    }

    /// # Safety
    /// `parameter` must point to the kernel's one parameter.
    pub unsafe fn launch(&self, blocks: u32, threads: u32, parameter: *const c_void) -> Result<Launch> {
        if blocks == 0 || !(1..=1024).contains(&threads) {
            violation!(InvalidValue, "{} cannot have {blocks} blocks of {threads} threads", self.module);
        }
        let mut copy = vec![0u64; self.parameter_bytes.div_ceil(8)];
        // SAFETY: the caller's promise, and the copy is at least as long.
        let is_watched = unsafe {
            copy.as_mut_ptr().cast::<u8>().copy_from(parameter.cast(), self.parameter_bytes);
            (self.is_watched)(copy.as_ptr())
        };
        Ok(Launch { function: self.clone(), blocks, threads, parameter: copy, is_watched })
    }
}

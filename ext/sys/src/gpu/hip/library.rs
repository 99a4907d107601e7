//! Finds and loads AMD's runtime, on first use and for good.

use super::sys::{Code, Functions, HSA_SYSTEM_INFO_VERSION_MAJOR};
use crate::os::library::{loaded_path, open_rocm};
use std::ffi::{CStr, c_char, c_uint};
use std::path::PathBuf;
use std::sync::OnceLock;

const STEM: &str = "libamdhip64";
const NAMES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

pub struct Library {
    pub functions: Functions,
    /// From the layer below HIP, which HIP's library brings along.
    pub hsa_system_get_info: Option<unsafe extern "C" fn(c_uint, *mut u16) -> Code>,
}

static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();

impl Library {
    /// The error says why there is none that can be used.
    pub fn get() -> Result<&'static Self, &'static str> {
        LOADED.get_or_init(Self::load).as_ref().map_err(String::as_str)
    }

    fn load() -> Result<Self, String> {
        // SAFETY: the library is AMD's, and it is leaked.
        unsafe {
            // Torch may bring a copy of its own, and only that knows Torch's memory.
            let in_use = path().and_then(|path| libloading::Library::new(path).ok());
            let library = in_use.or_else(|| open_rocm(&NAMES)).ok_or("AMD's (libamdhip64.so) cannot be found")?;
            let library = Box::leak(Box::new(library));
            let too_old = |error| format!("AMD's is older than HIP 6.3 ({error})");
            Ok(Self {
                functions: Functions::find(library).map_err(too_old)?,
                hsa_system_get_info: library.get(b"hsa_system_get_info\0").ok().map(|function| *function),
            })
        }
    }

    /// An error's name, and what it means.
    pub fn describe(&self, code: Code) -> [String; 2] {
        let text = |function: unsafe extern "C" fn(Code) -> *const c_char| {
            // SAFETY: HIP has a string for any number.
            unsafe { CStr::from_ptr(function(code)) }.to_string_lossy().into_owned()
        };
        [text(self.functions.hipGetErrorName), text(self.functions.hipGetErrorString)]
    }
}

/// Where the library lies, if it is loaded.
pub fn path() -> Option<PathBuf> {
    loaded_path(STEM)
}

/// Whether anything in this process has initialized HIP. Any call of HIP would do so, so the layer below it is asked.
pub fn has_started() -> bool {
    let Some(Ok(library)) = path().map(|_| Library::get()) else { return false };
    // SAFETY: the pointer is to a local of the attribute's type.
    library.hsa_system_get_info.is_none_or(|ask| unsafe { ask(HSA_SYSTEM_INFO_VERSION_MAJOR, &mut 0) } == 0)
}

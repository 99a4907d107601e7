//! Shared libraries: those that the process has, and those of ROCm.

use super::process::variable;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The path of a library that is loaded, and whose file's name starts like that.
pub fn loaded_path(stem: &str) -> Option<PathBuf> {
    struct Search<'a> {
        stem: &'a str,
        found: Option<PathBuf>,
    }

    unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _size: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader gives a C string, and the search from below.
        let (path, search) = unsafe { (CStr::from_ptr((*library).dlpi_name), &mut *search.cast::<Search>()) };
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        if name.starts_with(search.stem.as_bytes()) {
            search.found = Some(OsStr::from_bytes(path.to_bytes()).into());
        }
        search.found.is_some().into()
    }

    let mut search = Search { stem, found: None };
    // SAFETY: the search outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.found
}

/// Opens a library by the first of its names that the loader finds, or else in ROCm's folder, which is often not on its path.
///
/// # Safety
/// The library's initializers run.
pub unsafe fn open_rocm(names: &[&str]) -> Option<libloading::Library> {
    let folder = Path::new(&variable("ROCM_PATH").unwrap_or("/opt/rocm".into())).join("lib");
    let mut paths = names.iter().map(PathBuf::from).chain(names.iter().map(|name| folder.join(name)));
    // SAFETY: the caller's promise.
    paths.find_map(|path| unsafe { libloading::Library::new(path) }.ok())
}

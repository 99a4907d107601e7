//! Loads UCX, on first use and for good.

use super::sys::{Functions, Handle, Status, UCS_OK};
use crate::os::process::{lock, variable};
use ignis_error::{Error, Result, bail};
use std::ffi::CStr;
use std::sync::{Mutex, OnceLock};

pub(super) const OLDEST: (u32, u32) = (1, 13);
const ADVICE: &str = "Install Debian's libucx0 or conda-forge's ucx (1.13 or later), or set IGNIS_UCX to its path.";

/// UCX reads some of these as it loads, and others only from the environment. Its memory hooks must stay on: without
/// them it has no registration cache, and 1.16 then crashes when an endpoint closes under a long send.
const DEFAULTS: &[(&str, &str)] = &[
    // Its handlers would replace Ruby's, for stack overflows, the compactor and SIGHUP.
    ("UCX_HANDLE_ERRORS", "none"),
    ("UCX_ERROR_SIGNALS", ""),
    ("UCX_DEBUG_SIGNO", "0"),
    // Loaded late, it has missed earlier GPU allocations. Every request names its kind of memory instead.
    ("UCX_MEMTYPE_CACHE", "n"),
    // It would warn on standard output of each message that a failed call leaves behind.
    ("UCX_LOG_LEVEL", "error"),
    ("UCX_LOG_FILE", "stderr"),
    // A blocking connect to a silent node cannot be interrupted.
    ("UCX_TCP_CONN_NB", "y"),
    // In a batch of events, one may close the connection that the next is for, and UCX then aborts the process.
    ("UCX_TCP_MAX_POLL", "1"),
    ("UCX_RNDV_FRAG_MEM_TYPES", "host"),
    // Over RDMA it would give up on connecting to a process that is only paused.
    ("UCX_UD_TIMEOUT", "100000m"),
];
/// With the usual 8 KiB, 1 MiB takes up to twice as long. The first must not be above the second.
const SEGMENTS: [(&str, &str); 2] = [("UCX_TCP_TX_SEG_SIZE", "256k"), ("UCX_TCP_RX_SEG_SIZE", "256k")];
/// Before 1.19, this check of a RoCE datagram's destination reads a field that only Mellanox's adapters fill in. On the
/// others it drops every datagram over IPv4, and so no connection comes about.
const DESTINATION_CHECK: &str = "UCX_UD_VERBS_ETH_DGID_CHECK";

/// Whether UCX may copy GPU memory through the driver. The setting came with 1.19.
pub(super) const COPIES: &str = "MEMTYPE_COPY_ENABLE";

pub struct Library {
    pub(super) functions: Functions,
    pub version: String,
    /// Whether it sees virtual GPU memory being unmapped. An older one would keep using the registration.
    pub forgets_slabs: bool,
    has_setting_for_copies: bool,
    /// Before 1.14 it aborts the process if an endpoint closes or breaks before its reply to a new peer has gone out.
    pub(super) aborts_on_unsent_reply: bool,
}

static LOADED: OnceLock<Library> = OnceLock::new();

/// Must be called before the pages of a range go away or are replaced, since a network adapter may have them registered.
pub fn drop_registrations(address: u64, bytes: usize) {
    if let Some(library) = LOADED.get() {
        library.forget(address, bytes);
    }
}

impl Library {
    /// The first call sets environment variables, so no other thread may be using those. Ruby's lock sees to that.
    pub fn get() -> Result<&'static Self> {
        static LOADING: Mutex<()> = Mutex::new(());
        let _loading = lock(&LOADING);
        match LOADED.get() {
            Some(library) => Ok(library),
            None => Self::load().map(|library| LOADED.get_or_init(|| library)),
        }
    }

    fn load() -> Result<Self> {
        let is_unset = |(name, _): &&(&str, &str)| std::env::var_os(name).is_none();
        let segments = SEGMENTS.iter().all(|setting| is_unset(&setting)).then_some(&SEGMENTS);
        for (name, value) in DEFAULTS.iter().chain(segments.into_iter().flatten()).filter(is_unset) {
            // SAFETY: see `get`. The engine's own threads read no variables.
            unsafe { std::env::set_var(name, value) };
        }
        let unusable = |error| Error::Transport(format!("UCX (libucp.so.0) cannot be loaded: {error}. {ADVICE}"));
        // SAFETY: the library is UCP, or the one that the user says is. It is leaked.
        let functions = unsafe {
            let library = match (variable("IGNIS_UCX"), variable("CONDA_PREFIX")) {
                (Some(path), _) => libloading::Library::new(path),
                (None, prefix) => libloading::Library::new("libucp.so.0").or_else(|error| {
                    prefix.and_then(|prefix| libloading::Library::new(prefix + "/lib/libucp.so.0").ok()).ok_or(error)
                }),
            };
            Functions::find(Box::leak(Box::new(library.map_err(unusable)?))).map_err(unusable)?
        };
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { (functions.ucp_get_version)(&mut major, &mut minor, &mut patch) };
        if (major, minor) < OLDEST {
            bail!(Transport, "UCX {major}.{minor} is too old. {ADVICE}");
        }
        if (major, minor) < (1, 19) && std::env::var_os(DESTINATION_CHECK).is_none() {
            // SAFETY: as above.
            unsafe { std::env::set_var(DESTINATION_CHECK, "n") };
        }
        Ok(Self {
            functions,
            version: format!("{major}.{minor}.{patch}"),
            forgets_slabs: (major, minor) >= (1, 18),
            has_setting_for_copies: (major, minor) >= (1, 19),
            aborts_on_unsent_reply: (major, minor) < (1, 14),
        })
    }

    /// Whether a worker can do without the driver's copies of GPU memory. A user who has set UCX's own variable has decided that.
    pub fn can_avoid_copies(&self, uses_rdma: bool) -> bool {
        (uses_rdma && self.has_setting_for_copies) || variable(&format!("UCX_{COPIES}")).is_some()
    }

    /// Drops the range from every registration cache. UCX's own hooks may miss what the CUDA driver unmaps.
    fn forget(&self, address: u64, bytes: usize) {
        // SAFETY: UCX only compares the range with those that it has registered.
        unsafe { (self.functions.ucm_vm_munmap)(address as *mut _, bytes) }
    }

    pub(super) fn describe(&self, status: Status) -> String {
        // SAFETY: UCX has a string for any number.
        unsafe { CStr::from_ptr((self.functions.ucs_status_string)(status)) }.to_string_lossy().into()
    }

    pub(super) fn check(&self, status: Status, doing: &str) -> Result<()> {
        if status == UCS_OK {
            return Ok(());
        }
        let (version, cause) = (&self.version, self.describe(status));
        bail!(
            Transport,
            "UCX {version} could not {doing}: {cause}. Check the UCX_ variables, above all UCX_TLS and UCX_NET_DEVICES; UCX may have said more on standard error."
        )
    }
}

/// The names such as `tcp/eth0` in the lines of a report that have `heading`. UCX 1.13 tells them in no other way.
///
/// # Safety
/// `handle` must be what `print` takes.
pub(super) unsafe fn transports_in(
    print: unsafe extern "C" fn(Handle, *mut libc::FILE),
    handle: Handle,
    heading: &str,
) -> Vec<String> {
    let (mut text, mut length) = (std::ptr::null_mut(), 0);
    // SAFETY: the caller's promise. Closing the stream leaves a string that is ours to free.
    let report = unsafe {
        let stream = libc::open_memstream(&mut text, &mut length);
        if stream.is_null() {
            return vec![];
        }
        print(handle, stream);
        libc::fclose(stream);
        let report = CStr::from_ptr(text).to_string_lossy().into_owned();
        libc::free(text.cast());
        report
    };
    let name = |line: &str| {
        let word = line.split_whitespace().find(|word| word.contains('/'))?;
        // A lane is printed as `0:tcp/eth0.0`, with its resource before it and its path after.
        let lane = word.split_once(':').filter(|(index, _)| index.parse::<u32>().is_ok());
        Some(lane.map_or(word, |(_, rest)| rest.rsplit_once('.').map_or(rest, |(name, _)| name)).to_owned())
    };
    report.lines().filter(|line| line.contains(heading)).filter_map(name).collect()
}

//! A UCP context: the devices and transports that a worker may use.

use super::devices::Devices;
use super::library::{COPIES, Library, OLDEST, transports_in};
use super::sys::*;
use super::worker::GpuAccess;
use super::{census, limits};
use crate::os::process::variable;
use ignis_error::Result;
use std::ffi::CString;
use std::ptr::{null, null_mut};

/// CUDA's transports, and those through shared memory, which are never used but would take megabytes of /dev/shm.
const NOT_BETWEEN_NODES: [&str; 6] = ["cuda", "cuda_copy", "cuda_ipc", "gdr_copy", "posix", "sysv"];

/// The file descriptors that UCX may open as it looks for devices.
const DESCRIPTORS: usize = 16;

pub(super) struct Context {
    library: &'static Library,
    pub handle: Handle,
}

/// What UCX offers on this machine.
pub struct Summary {
    pub transports: Vec<String>,
    pub takes_gpu_memory: bool,
}

pub fn summary(library: &'static Library) -> Result<Summary> {
    let context = crate::os::process::without_signals(|| Context::with(library, &[]))?;
    let mut transports = context.resources();
    transports.retain(|name| !name.contains("/memory"));
    Ok(Summary { transports, takes_gpu_memory: context.takes_gpu_memory() })
}

impl Context {
    pub fn new(library: &'static Library, devices: &Devices, gpu: Option<GpuAccess>) -> Result<Self> {
        // Only long messages by tag go without a copy. So UCX never registers a note, which lies in the heap. And TCP
        // makes no zero-copy send, which it completes twice if the connection breaks, and may then abort the process.
        let mut settings = vec![("ZCOPY_THRESH", "inf".to_owned())];
        settings.extend(if devices.uses_rdma { rdma_settings() } else { tcp_settings() });
        settings.extend(gpu.filter(|gpu| gpu.avoids_copies).map(|_| (COPIES, "n".to_owned())));
        settings.retain(|(name, _)| variable(&format!("UCX_{name}")).is_none());
        settings.push(("NET_DEVICES", devices.names.clone()));
        if gpu.is_none() {
            settings.push(transports_between_nodes());
        }
        Self::with(library, &settings)
    }

    /// A context with every network device that UCX's own variables allow.
    pub fn unrestricted(library: &'static Library) -> Result<Self> {
        Self::with(library, &[transports_between_nodes()])
    }

    fn with(library: &'static Library, settings: &[(&str, String)]) -> Result<Self> {
        limits::require_descriptors(DESCRIPTORS)?;
        let (ucp, mut config, mut handle) = (&library.functions, null_mut(), null_mut());
        let features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
        let params = Params { field_mask: UCP_PARAM_FIELD_FEATURES, features, ..Default::default() };
        // SAFETY: the pointers are to locals, and the configuration is released after its last use.
        unsafe {
            library.check((ucp.ucp_config_read)(null(), null(), &mut config), "read its settings")?;
            for (name, value) in settings {
                let [name, value] = [*name, value].map(|text| CString::new(text).unwrap_or_default());
                (ucp.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
            }
            let status = (ucp.ucp_init_version)(OLDEST.0, OLDEST.1, &params, config, &mut handle);
            (ucp.ucp_config_release)(config);
            library.check(status, "start")?;
        }
        Ok(Self { library, handle })
    }

    /// Each transport on each device, such as `tcp/eth0`. Auxiliary ones, whose first flag is `a`, are left out: they
    /// only set up connections, and 1.16 keeps them even if `UCX_TLS` excludes RDMA.
    pub fn resources(&self) -> Vec<String> {
        // SAFETY: the context is open.
        unsafe { transports_in(self.library.functions.ucp_context_print_info, self.handle, " flags -") }
    }

    pub fn takes_gpu_memory(&self) -> bool {
        let mut attributes = ContextAttributes { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..Default::default() };
        // SAFETY: the context is open, and the pointer is to a local.
        let status = unsafe { (self.library.functions.ucp_context_query)(self.handle, &mut attributes) };
        status == UCS_OK && !crate::gpu::is_amd() && attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1 == 1
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: its worker has been destroyed.
        unsafe { (self.library.functions.ucp_cleanup)(self.handle) }
    }
}

fn tcp_settings() -> Vec<(&'static str, String)> {
    vec![
        // Longer messages wait for their receiver, which bounds what piles up there.
        ("RNDV_THRESH", "192k".into()),
        // Without this, GPU memory crosses a segment at a time, each with a wait for its copy. With RDMA, it would let
        // a put land after its endpoint has closed.
        ("RNDV_PIPELINE_ERROR_HANDLING", "y".into()),
        // UCX would wake an interface for its first endpoint, and put it to sleep after its last. Either opens a socket,
        // and aborts the process if there is no file descriptor for that.
        ("ADAPTIVE_PROGRESS", "n".into()),
        // UCX's wireup must wait for our greetings.
        ("RESOLVE_REMOTE_EP_ID", "n".into()),
    ]
}

fn rdma_settings() -> Vec<(&'static str, String)> {
    // We watch our peers ourselves. For its own watch, UCX gives each endpoint a datagram lane, and 1.13 aborts the
    // process if the endpoint closes before the peer has answered there.
    let mut settings = vec![("KEEPALIVE_INTERVAL", "inf".to_owned())];
    if let Some(limit) = limits::locked_memory_limit() {
        // The first worker's registration cache gets a quarter of the limit, the next an eighth, and so on. Together they
        // leave half of it for transfers under way and for UCX's own buffers.
        let share = (limit / 4).checked_shr(census::open_workers() as u32).unwrap_or(0);
        settings.push(("RCACHE_MAX_SIZE", share.to_string()));
    }
    settings
}

fn transports_between_nodes() -> (&'static str, String) {
    ("TLS", without(&NOT_BETWEEN_NODES, &variable("UCX_TLS").unwrap_or_default()))
}

/// Takes a value of `UCX_TLS`.
fn without(unwanted: &[&str], transports: &str) -> String {
    match transports {
        "" | "all" => format!("^{}", unwanted.join(",")),
        excluded if excluded.starts_with('^') => format!("{excluded},{}", unwanted.join(",")),
        listed => Vec::from_iter(listed.split(',').filter(|name| !unwanted.contains(name))).join(","),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn takes_transports_out_of_any_choice() {
        let rest = ["all", "^ud", "rc,cuda,tcp,sysv"].map(|choice| super::without(&["cuda", "sysv"], choice));
        assert_eq!(rest, ["^cuda,sysv", "^ud,cuda,sysv", "rc,tcp"]);
    }
}

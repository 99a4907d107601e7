//! A UCP context: the devices and transports that a worker may use.

use super::library::{Library, OLDEST, transports_in};
use super::sys::*;
use crate::Result;
use crate::settings::variable;
use std::ffi::{CStr, CString};
use std::net::IpAddr;
use std::ptr::{null, null_mut};

/// CUDA's transports, and those through shared memory, which are never used but would take megabytes of /dev/shm.
const NOT_FOR_HOSTS: [&str; 6] = ["cuda", "cuda_copy", "cuda_ipc", "gdr_copy", "posix", "sysv"];

pub(super) struct Context {
    library: &'static Library,
    pub handle: Handle,
    pub is_tcp: bool,
}

/// What UCX offers on this machine.
pub struct Summary {
    pub transports: Vec<String>,
    pub takes_gpu_memory: bool,
}

pub fn summary(library: &'static Library) -> Result<Summary> {
    let context = crate::process::without_signals(|| Context::with(library, &[]))?;
    // SAFETY: the context is open.
    let mut transports = unsafe { transports_in(library.functions.ucp_context_print_info, context.handle, "resource") };
    transports.retain(|name| !name.contains("/memory"));
    Ok(Summary { transports, takes_gpu_memory: context.takes_gpu_memory() })
}

impl Context {
    /// `address` is the one at which peers know this host.
    pub fn new(library: &'static Library, address: IpAddr, for_gpu: bool) -> Result<Self> {
        let (transports, is_tcp) = (variable("UCX_TLS").unwrap_or_default(), address.is_loopback() || !has_rdma());
        let mut settings = vec![];
        if is_tcp || transports.starts_with("tcp") {
            // If a connection breaks in the middle of a zero-copy message, the TCP transport completes that twice, and
            // may abort the process. Longer messages wait for their receiver, which bounds what piles up there.
            settings.extend([("ZCOPY_THRESH", "inf".into()), ("RNDV_THRESH", "192k".into())]);
            // Without this, GPU memory crosses a segment at a time, each with a wait for its copy. With RDMA, it would let
            // a put land after its endpoint has closed.
            settings.push(("RNDV_PIPELINE_ERROR_HANDLING", "y".into()));
        }
        // Left to itself, UCX listens on every interface, and may pick one that no peer can reach, such as a
        // container bridge.
        settings.extend(is_tcp.then(|| interface_of(address)).flatten().map(|name| ("NET_DEVICES", name)));
        settings.retain(|(name, _)| variable(&format!("UCX_{name}")).is_none());
        settings.extend((!for_gpu).then(|| ("TLS", without(&NOT_FOR_HOSTS, &transports))));
        let mut context = Self::with(library, &settings)?;
        context.is_tcp = is_tcp || transports.starts_with("tcp");
        Ok(context)
    }

    fn with(library: &'static Library, settings: &[(&str, String)]) -> Result<Self> {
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
        Ok(Self { library, handle, is_tcp: false })
    }

    pub fn takes_gpu_memory(&self) -> bool {
        let mut attributes = ContextAttributes { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..Default::default() };
        // SAFETY: the context is open, and the pointer is to a local.
        let status = unsafe { (self.library.functions.ucp_context_query)(self.handle, &mut attributes) };
        status == UCS_OK && attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1 == 1
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: its worker has been destroyed.
        unsafe { (self.library.functions.ucp_cleanup)(self.handle) }
    }
}

fn has_rdma() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

/// Takes a value of `UCX_TLS`.
fn without(unwanted: &[&str], transports: &str) -> String {
    match transports {
        "" | "all" => format!("^{}", unwanted.join(",")),
        excluded if excluded.starts_with('^') => format!("{excluded},{}", unwanted.join(",")),
        listed => Vec::from_iter(listed.split(',').filter(|name| !unwanted.contains(name))).join(","),
    }
}

fn interface_of(address: IpAddr) -> Option<String> {
    if address.is_loopback() {
        return Some("lo".into());
    }
    let mut list = null_mut();
    // SAFETY: the list is read before it is freed, and each address as the type that its family names.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return None;
        }
        let has_address = |entry: &&libc::ifaddrs| match entry.ifa_addr.as_ref().map(|any| any.sa_family.into()) {
            Some(libc::AF_INET) => {
                IpAddr::from((*entry.ifa_addr.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes()) == address
            }
            Some(libc::AF_INET6) => {
                IpAddr::from((*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr) == address
            }
            _ => false,
        };
        let entry = std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()).find(has_address);
        // An alias is labelled like `eth0:1`.
        let label = entry.map(|entry| CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned());
        libc::freeifaddrs(list);
        label?.split(':').next().map(String::from)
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

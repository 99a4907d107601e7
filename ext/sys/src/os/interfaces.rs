//! The machine's network interfaces.

use std::ffi::CStr;
use std::net::IpAddr;

/// One address of an interface.
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
    pub is_running: bool,
}

/// In the kernel's order. It is empty if the system does not tell.
pub fn all() -> Vec<Interface> {
    let mut list = std::ptr::null_mut();
    // SAFETY: the list is read before it is freed, and each address as the type that its family names.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return vec![];
        }
        let describe = |entry: &libc::ifaddrs| {
            let address = match entry.ifa_addr.as_ref()?.sa_family.into() {
                libc::AF_INET => (*entry.ifa_addr.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into(),
                libc::AF_INET6 => (*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into(),
                _ => return None,
            };
            // An alias is labelled like `eth0:1`.
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().split(':').next()?.into();
            Some(Interface { name, address, is_running: entry.ifa_flags & libc::IFF_RUNNING as u32 != 0 })
        };
        let found =
            std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()).filter_map(describe).collect();
        libc::freeifaddrs(list);
        found
    }
}

//! How bytes get from one rank to another.
//!
//! A link is mapped if the peer's memory can be addressed: executors then load and store it like their own, once
//! [`p2p`] has opened it, or a [`Peer`] in another process has handed it over. Otherwise it is proxied, and the bytes
//! go through [`Slots`], or between nodes through [`ucx`].

pub mod descriptor_server;
pub mod host_staged;
mod liveness;
mod peer;
mod slots;
pub mod wire;

pub use peer::{Import, Peer};
pub use slots::Slots;

use ignis_plan::named;

named!(Transport {
    HostMemory => "host_memory",
    DeviceMemory => "device_memory",
    SharedMemory => "shared_memory",
    CudaIpc => "cuda_ipc",
    Nvlink => "nvlink",
    PcieP2p => "pcie_p2p",
    IsolatedP2p => "p2p",
    HostStaged => "host_staged",
    Ucx => "ucx",
});

impl Transport {
    pub fn is_mapped(self) -> bool {
        !matches!(self, Self::HostStaged | Self::Ucx)
    }
}

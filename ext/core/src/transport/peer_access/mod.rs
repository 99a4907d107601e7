//! Between GPUs that can address each other's memory, and between processes that share a GPU.

mod trial;

pub use trial::test_links;

use super::{Mapped, PeerMemory, Transport};
use crate::control::Members;
use crate::memory::{Device, Home};
use crate::topology::{Ends, Interconnect, Link};
use ignis_error::Result;
use ignis_sys::Caller;

static LINKS: [Link; 4] = [
    Link { name: "cuda_ipc", is_mapped: true, reason: "their processes share a GPU and can map each other's Buffers" },
    Link { name: "nvlink", is_mapped: true, reason: "their GPUs have peer access over NVLink" },
    Link { name: "pcie_p2p", is_mapped: true, reason: "their GPUs have peer access over PCIe, and no NVLink" },
    Link {
        name: "p2p",
        is_mapped: true,
        reason: "MPS or IGNIS_ISOLATE=streams runs them side by side, as GPUs with peer access",
    },
];

pub struct PeerAccess;

impl Transport for PeerAccess {
    fn links(&self) -> &'static [Link] {
        &LINKS
    }

    fn connect(&self, ends: &Ends) -> Option<&'static Link> {
        if ends.devices.contains(&Device::Host) || !ends.on_one_node || !ends.may_map {
            return None;
        }
        let [shared_gpu, nvlink, pcie, isolated] = &LINKS;
        match ends.path.map(|path| path.interconnect()) {
            Some(Interconnect::Nvlink) => Some(nvlink),
            Some(Interconnect::PcieP2p) => Some(pcie),
            Some(Interconnect::HostStaged) => None,
            None if ends.in_one_unit => Some(shared_gpu),
            None => Some(isolated),
        }
    }

    fn map(&self, members: &Members, memory: &PeerMemory, caller: &mut dyn Caller) -> Result<Option<Mapped>> {
        if memory.remote.home == Home::ARENA {
            return Ok(None);
        }
        let import = members.import(memory.process, memory.remote.home, memory.gpus, caller)?;
        Ok(Some(Mapped { address: import.address() + memory.remote.offset, import: Some(import) }))
    }
}

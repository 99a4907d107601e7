//! How NVML says that GPUs are wired.

pub use nvml_wrapper::enum_wrappers::device::TopologyLevel;

use nvml_wrapper::Device;
use nvml_wrapper::error::nvml_try;

const MOST_NVLINKS: u32 = 36;

/// An active NVLink, by what is at its far end.
pub enum Nvlink {
    /// With its bus id.
    ToGpu(String),
    ToSwitch,
}

pub struct Gpu(Device<'static>);

impl Gpu {
    /// NVML knows a GPU by its bus id, whatever CUDA_VISIBLE_DEVICES says. `None` without NVML, or if it hides the GPU.
    pub fn find(bus_id: &str) -> Option<Self> {
        super::nvml().as_ref().ok()?.device_by_pci_bus_id(bus_id).ok().map(Self)
    }

    /// As NVML writes it, which differs from the driver.
    pub fn bus_id(&self) -> Option<String> {
        self.0.pci_info().ok().map(|info| info.bus_id)
    }

    /// The nearest part of the PCIe tree that is above both GPUs.
    pub fn common_ancestor(&self, other_bus_id: &str) -> Option<TopologyLevel> {
        self.0.topology_common_ancestor(Self::find(other_bus_id)?.0).ok()
    }

    /// Links to a CPU are left out.
    pub fn nvlinks(&self) -> impl Iterator<Item = Nvlink> {
        (0..MOST_NVLINKS).filter_map(|index| self.nvlink(index))
    }

    fn nvlink(&self, index: u32) -> Option<Nvlink> {
        const GPU: u32 = 0;
        const CPU: u32 = 1;
        const SWITCH: u32 = 2;
        let link = self.0.link_wrapper_for(index);
        if !link.is_active().unwrap_or(false) {
            return None;
        }
        let far_end = link.remote_pci_info().map(|info| info.bus_id).unwrap_or_default();
        match far_end_type(&self.0, index) {
            Some(GPU) => Some(Nvlink::ToGpu(far_end)),
            Some(CPU) => None,
            Some(SWITCH) => Some(Nvlink::ToSwitch),
            _ if Self::find(&far_end).is_some() => Some(Nvlink::ToGpu(far_end)),
            // A virtual machine hides the switches, which stay with the hypervisor.
            _ => Some(Nvlink::ToSwitch),
        }
    }
}

/// An `nvmlIntNvLinkDeviceType_t`. The wrapper's own `remote_device_type` always answers `Unknown`, as of 0.13.
fn far_end_type(device: &Device, link: u32) -> Option<u32> {
    let function = device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref().ok()?;
    let mut kind = 0;
    // SAFETY: the device's handle is live, and the pointer is to a local.
    nvml_try(unsafe { function(device.handle(), link, &mut kind) }).ok().map(|()| kind)
}

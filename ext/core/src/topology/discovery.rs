//! This machine's matrix: peer access from the driver, and the wiring from NVML.

use super::{Distance, Matrix, Path};
use crate::Result;
use crate::device::{DeviceManager, Driver, Properties};
use crate::process::PerProcess;
use nvml_wrapper::enum_wrappers::device::TopologyLevel;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};
use std::sync::OnceLock;

const MOST_NVLINKS: u32 = 36;

static NVML: PerProcess<OnceLock<std::result::Result<Nvml, String>>> = PerProcess::new();

pub(super) fn nvml() -> &'static std::result::Result<Nvml, String> {
    NVML.get().get_or_init(|| {
        Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().map_err(|error| match error {
            nvml_wrapper::error::NvmlError::LibloadingError(_) => "libnvidia-ml.so.1 cannot be loaded".into(),
            other => other.to_string(),
        })
    })
}

/// The driver's version according to NVML, or why NVML cannot be used.
pub fn nvml_status() -> std::result::Result<String, String> {
    nvml().as_ref().map_err(String::clone)?.sys_driver_version().map_err(|error| error.to_string())
}

impl Matrix {
    /// The links as the driver advertises them, less those that have failed a test. With `peer_access` off, there are none.
    pub fn discover(devices: &DeviceManager, peer_access: bool) -> Result<Self> {
        let ids = devices.ids();
        let gpus = ids.iter().map(|&id| Driver::gpu(id)).collect::<Result<Vec<_>>>()?;
        let bus_ids = Vec::from_iter(gpus.iter().map(|gpu| gpu.pci_bus_id.as_str()));
        let wirings = Vec::from_iter(gpus.iter().map(|gpu| Wiring::read(gpu, &bus_ids)));
        Self::build(ids, |from, to| {
            let (forward, native_atomics) = DeviceManager::peer_support(ids[from], ids[to])?;
            let is_advertised = forward && DeviceManager::peer_support(ids[to], ids[from])?.0;
            // Without NVML, atomics are the driver's only sign of NVLink.
            let guess = if is_advertised && native_atomics { Distance::Nvlink(1) } else { Distance::HostBridge };
            let distance = distance(&wirings, from, to).unwrap_or(guess);
            Ok(Path { distance, p2p: is_advertised && peer_access, native_atomics })
        })
    }

    /// The GPUs of several processes, numbered in this order. The driver may hide them from each other's processes, so
    /// peer access is taken for granted, to be tested afterwards.
    pub fn of_wirings(wirings: &[Wiring], peer_access: bool) -> Result<Self> {
        Self::build(&Vec::from_iter(0..wirings.len()), |from, to| {
            let distance = distance(wirings, from, to).unwrap_or(Distance::HostBridge);
            Ok(Path { distance, p2p: peer_access, native_atomics: matches!(distance, Distance::Nvlink(_)) })
        })
    }
}

/// How one GPU is wired. Each process reads its own GPUs, since a container may hide the others even from NVML.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Wiring {
    /// As NVML writes it.
    bus_id: String,
    switch_links: u32,
    /// The bus id at the far end of each NVLink to a GPU.
    nvlink_peers: Vec<String>,
    /// To each GPU of the communicator that NVML sees from here.
    pcie_distances: Vec<Option<Distance>>,
    numa_node: Option<i32>,
}

impl Wiring {
    /// `bus_ids` are those of all the communicator's GPUs. NVML knows a GPU by that, whatever CUDA_VISIBLE_DEVICES says.
    pub fn read(gpu: &Properties, bus_ids: &[&str]) -> Self {
        let mut wiring = Self { numa_node: gpu.numa_node, ..Self::default() };
        // One GPU has no paths, so NVML, which is slow to start, is left alone.
        if bus_ids.len() > 1
            && let Ok(nvml) = nvml()
            && let Ok(device) = nvml.device_by_pci_bus_id(gpu.pci_bus_id.as_str())
        {
            wiring.bus_id = device.pci_info().map(|info| info.bus_id).unwrap_or_default();
            wiring.pcie_distances = bus_ids.iter().map(|other| pcie_distance(&device, other).ok()).collect();
            (0..MOST_NVLINKS).for_each(|link| wiring.add_nvlink(&device, link));
        }
        wiring
    }

    fn add_nvlink(&mut self, device: &Device, index: u32) {
        const GPU: u32 = 0;
        const CPU: u32 = 1;
        const SWITCH: u32 = 2;
        let link = device.link_wrapper_for(index);
        if !link.is_active().unwrap_or(false) {
            return;
        }
        let far_end = link.remote_pci_info().map(|info| info.bus_id).unwrap_or_default();
        match far_end_type(device, index) {
            Some(GPU) => self.nvlink_peers.push(far_end),
            Some(CPU) => {}
            Some(SWITCH) => self.switch_links += 1,
            _ if device.nvml().device_by_pci_bus_id(far_end.as_str()).is_ok() => self.nvlink_peers.push(far_end),
            // A virtual machine hides the switches, which stay with its host.
            _ => self.switch_links += 1,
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

fn pcie_distance(device: &Device, other_bus_id: &str) -> std::result::Result<Distance, NvmlError> {
    Ok(match device.topology_common_ancestor(device.nvml().device_by_pci_bus_id(other_bus_id)?)? {
        TopologyLevel::Internal | TopologyLevel::Single => Distance::Switch,
        TopologyLevel::Multiple => Distance::Switches,
        TopologyLevel::HostBridge => Distance::HostBridge,
        TopologyLevel::Node => Distance::Node,
        TopologyLevel::System => Distance::System,
    })
}

/// Between two positions in `wirings`, if anything is known.
fn distance(wirings: &[Wiring], from: usize, to: usize) -> Option<Distance> {
    let (one, other) = (&wirings[from], &wirings[to]);
    // Without NVML, a NUMA node says nothing: NVLink may join two sockets' GPUs.
    if one.bus_id.is_empty() || other.bus_id.is_empty() {
        return None;
    }
    let direct = one.nvlink_peers.iter().filter(|peer| peer.eq_ignore_ascii_case(&other.bus_id)).count() as u32;
    let links = direct + one.switch_links.min(other.switch_links);
    if links > 0 {
        return Some(Distance::Nvlink(links));
    }
    let are_on_two_sockets = one.numa_node.zip(other.numa_node).is_some_and(|(one, other)| one != other);
    one.pcie_distances[to].or(other.pcie_distances[from]).or(are_on_two_sockets.then_some(Distance::System))
}

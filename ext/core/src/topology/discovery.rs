//! This machine's matrix: peer access from the driver, and the wiring from NVML.

use super::{Distance, Matrix, Path};
use crate::Result;
use crate::device::{DeviceManager, Driver};
use crate::process::PerProcess;
use nvml_wrapper::enum_wrappers::device::TopologyLevel;
use nvml_wrapper::enum_wrappers::nv_link::IntDeviceType;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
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
    /// One GPU has no paths, so NVML, which is slow to start, is left alone.
    pub fn discover(devices: &DeviceManager) -> Result<Self> {
        let ids = devices.ids();
        let nvml = if ids.len() > 1 { nvml().as_ref().ok() } else { None };
        // NVML numbers GPUs its own way, and ignores CUDA_VISIBLE_DEVICES.
        let wiring = |&id: &usize| {
            Ok(nvml.zip(Some(Driver::gpu(id)?)).and_then(|(nvml, gpu)| Wiring::of(nvml, &gpu.pci_bus_id).ok()))
        };
        let wirings: Vec<_> = ids.iter().map(wiring).collect::<Result<_>>()?;
        Self::build(ids, |from, to| {
            let (forward, native_atomics) = DeviceManager::peer_support(ids[from], ids[to])?;
            let p2p = forward && DeviceManager::peer_support(ids[to], ids[from])?.0;
            let known = wirings[from].as_ref().zip(wirings[to].as_ref()).and_then(|(from, to)| from.distance(to).ok());
            // Without NVML, atomics are the driver's only sign of NVLink.
            let guess = if p2p && native_atomics { Distance::Nvlink(1) } else { Distance::HostBridge };
            Ok(Path { distance: known.unwrap_or(guess), p2p, native_atomics })
        })
    }

    /// The GPUs of several processes, numbered in this order. The driver may hide some from this process, so
    /// peer access is taken for granted, to be tried afterwards.
    pub fn of_bus_ids(bus_ids: &[&str]) -> Result<Self> {
        let nvml = if bus_ids.len() > 1 { nvml().as_ref().ok() } else { None };
        let wirings: Vec<_> = bus_ids.iter().map(|bus_id| Wiring::of(nvml?, bus_id).ok()).collect();
        Self::build(&Vec::from_iter(0..bus_ids.len()), |from, to| {
            let known = wirings[from].as_ref().zip(wirings[to].as_ref()).and_then(|(from, to)| from.distance(to).ok());
            let distance = known.unwrap_or(Distance::HostBridge);
            Ok(Path { distance, p2p: true, native_atomics: matches!(distance, Distance::Nvlink(_)) })
        })
    }
}

struct Wiring<'a> {
    device: Device<'a>,
    bus_id: String,
    switch_links: u32,
    /// The bus id at the far end of each other active link.
    peers: Vec<String>,
}

impl<'a> Wiring<'a> {
    fn of(nvml: &'a Nvml, bus_id: &str) -> std::result::Result<Self, NvmlError> {
        let device = nvml.device_by_pci_bus_id(bus_id)?;
        let (mut switch_links, mut peers) = (0, vec![]);
        for index in 0..MOST_NVLINKS {
            let link = device.link_wrapper_for(index);
            if !link.is_active().unwrap_or(false) {
                continue;
            }
            match (link.remote_device_type(index), link.remote_pci_info()) {
                (Ok(IntDeviceType::Switch), _) => switch_links += 1,
                (_, Ok(remote)) => peers.push(remote.bus_id),
                _ => {}
            }
        }
        Ok(Self { bus_id: device.pci_info()?.bus_id, device, switch_links, peers })
    }

    fn distance(&self, other: &Self) -> std::result::Result<Distance, NvmlError> {
        let direct = self.peers.iter().filter(|peer| peer.eq_ignore_ascii_case(&other.bus_id)).count() as u32;
        let links = direct + self.switch_links.min(other.switch_links);
        if links > 0 {
            return Ok(Distance::Nvlink(links));
        }
        Ok(
            match self
                .device
                .topology_common_ancestor(self.device.nvml().device_by_pci_bus_id(other.bus_id.as_str())?)?
            {
                TopologyLevel::Internal | TopologyLevel::Single => Distance::Switch,
                TopologyLevel::Multiple => Distance::Switches,
                TopologyLevel::HostBridge => Distance::HostBridge,
                TopologyLevel::Node => Distance::Node,
                TopologyLevel::System => Distance::System,
            },
        )
    }
}

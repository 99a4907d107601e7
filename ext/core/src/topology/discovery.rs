//! This machine's matrix: peer access from the driver, and the wiring from NVML or AMD SMI. AMD's xGMI counts as NVLink.

use super::{Distance, Matrix, Path};
use ignis_error::Result;
use ignis_sys::amd_smi;
use ignis_sys::gpu::{DeviceManager, Driver, Properties, Vendor, driver};
use ignis_sys::nvml::{self, Nvlink, TopologyLevel};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// The megabytes a second that an NVLink carries in one direction, by the figure that the matrix has for it.
const NVLINK_BANDWIDTH: u64 = 25_000;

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
    /// peer access is taken for granted, to be tested afterwards. AMD's GPUs have it only over xGMI.
    pub fn of_wirings(wirings: &[Wiring], peer_access: bool) -> Result<Self> {
        Self::build(&Vec::from_iter(0..wirings.len()), |from, to| {
            let distance = distance(wirings, from, to).unwrap_or(Distance::HostBridge);
            let is_nvlink = matches!(distance, Distance::Nvlink(_));
            let is_possible = is_nvlink || !(wirings[from].is_amd || wirings[to].is_amd);
            Ok(Path { distance, p2p: peer_access && is_possible, native_atomics: is_nvlink })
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
    is_amd: bool,
}

impl Wiring {
    /// `bus_ids` are those of all the communicator's GPUs.
    pub fn read(gpu: &Properties, bus_ids: &[&str]) -> Self {
        let mut wiring = Self { numa_node: gpu.numa_node, is_amd: gpu.vendor == Vendor::Amd, ..Self::default() };
        if wiring.is_amd {
            wiring.read_xgmi(gpu, bus_ids);
            return wiring;
        }
        // One GPU has no paths, so NVML, which is slow to start, is left alone.
        if bus_ids.len() > 1
            && let Some(device) = nvml::Gpu::find(&gpu.pci_bus_id)
        {
            wiring.bus_id = device.bus_id().unwrap_or_default();
            wiring.pcie_distances =
                bus_ids.iter().map(|other| device.common_ancestor(other).map(pcie_distance)).collect();
            for link in device.nvlinks() {
                match link {
                    Nvlink::ToGpu(bus_id) => wiring.nvlink_peers.push(bus_id),
                    Nvlink::ToSwitch => wiring.switch_links += 1,
                }
            }
        }
        wiring
    }

    fn read_xgmi(&mut self, gpu: &Properties, bus_ids: &[&str]) {
        self.bus_id = gpu.pci_bus_id.clone();
        self.pcie_distances = vec![None; bus_ids.len()];
        for &other in BTreeSet::from_iter(bus_ids).into_iter().filter(|&&other| other != gpu.pci_bus_id) {
            self.nvlink_peers.extend(std::iter::repeat_n(other.into(), xgmi_links(&gpu.pci_bus_id, other)));
        }
    }
}

/// How many NVLinks the xGMI between two bus ids is worth. Without AMD SMI, HIP tells whether there is any, if it sees both.
fn xgmi_links(from: &str, to: &str) -> usize {
    let by_smi = || amd_smi::Gpu::find(from)?.xgmi_bandwidth(&amd_smi::Gpu::find(to)?);
    let by_hip = || {
        let ordinal = |bus_id| driver().ok()?.gpus.iter().position(|gpu| gpu.pci_bus_id == bus_id);
        DeviceManager::peer_support(ordinal(from)?, ordinal(to)?).ok()
    };
    match by_smi() {
        Some(bandwidth) => (bandwidth / NVLINK_BANDWIDTH).max(1) as usize,
        None => by_hip().is_some_and(|(_, is_xgmi)| is_xgmi).into(),
    }
}

fn pcie_distance(ancestor: TopologyLevel) -> Distance {
    match ancestor {
        TopologyLevel::Internal | TopologyLevel::Single => Distance::Switch,
        TopologyLevel::Multiple => Distance::Switches,
        TopologyLevel::HostBridge => Distance::HostBridge,
        TopologyLevel::Node => Distance::Node,
        TopologyLevel::System => Distance::System,
    }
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

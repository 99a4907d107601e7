//! Places ranks on launch units, and picks the transport between each pair.
//!
//! A launch unit is what one launch covers: the ranks of one GPU, unless `IGNIS_ISOLATE` splits them.

use super::{Cluster, Distance, Matrix, Path};
use crate::memory::Device;
use crate::rank_map::RankMap;
use crate::settings::Isolate;
use crate::transport::Transport;

/// The driver has eight hardware queues unless told otherwise, and a context takes half a gigabyte.
const MOST_ISOLATED: usize = 8;

pub struct Selector {
    devices: Vec<Device>,
    matrix: Matrix,
    isolate: Isolate,
    unit_of: Vec<usize>,
    units: usize,
    order: Vec<usize>,
    ranks: RankMap,
    /// Whether no process can address another's tensors.
    staged: bool,
    cluster: Option<Cluster>,
}

impl Selector {
    /// `devices` has one entry a rank, all GPUs of the matrix or all the host.
    pub fn new(devices: Vec<Device>, matrix: Matrix, isolate: Isolate) -> Self {
        let mut keys = vec![];
        let unit_of = devices.iter().enumerate().map(|(rank, &device)| {
            let count = |devices: &[Device]| devices.iter().filter(|&&other| other == device).count();
            let (index, sharers) = (count(&devices[..rank]), count(&devices));
            let key = match (device, isolate) {
                (Device::Host, Isolate::Contexts) => (device, index),
                (Device::Host, _) | (_, Isolate::Off) => (device, 0),
                _ => (device, index * MOST_ISOLATED / sharers.max(MOST_ISOLATED)),
            };
            keys.iter().position(|&known| known == key).unwrap_or_else(|| {
                keys.push(key);
                keys.len() - 1
            })
        });
        let unit_of = unit_of.collect();

        let ring = matrix.ring_order();
        let mut order: Vec<usize> = (0..devices.len()).collect();
        order.sort_by_key(|&rank| ring.iter().position(|&id| devices[rank] == Device::Gpu(id)));
        Self {
            ranks: RankMap::new([devices.len()]),
            devices,
            matrix,
            isolate,
            unit_of,
            units: keys.len(),
            order,
            staged: false,
            cluster: None,
        }
    }

    /// For ranks that are spread over processes.
    pub fn across_processes(self, ranks: RankMap, staged: bool) -> Self {
        Self { ranks, staged, ..self }
    }

    pub fn across_nodes(self, cluster: Cluster) -> Self {
        Self { cluster: Some(cluster), ..self }
    }

    /// `None` on one node.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.cluster.as_ref()
    }

    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub fn processes(&self) -> usize {
        self.ranks.processes()
    }

    pub fn matrix(&self) -> &Matrix {
        &self.matrix
    }

    pub fn unit_of(&self) -> &[usize] {
        &self.unit_of
    }

    pub fn units(&self) -> usize {
        self.units
    }

    /// The ranks in ring order, those of one GPU side by side.
    pub fn order(&self) -> &[usize] {
        &self.order
    }

    pub fn one_memory(&self) -> bool {
        self.cluster.is_none() && self.devices.iter().all(|&device| device == self.devices[0])
    }

    /// The path between two ranks' GPUs, or `None` if no bytes leave the device.
    pub(super) fn path(&self, from: usize, to: usize) -> Option<Path> {
        let (Device::Gpu(source), Device::Gpu(target)) = (self.devices[from], self.devices[to]) else { return None };
        let path = self.matrix.path(source, target);
        if (self.isolate == Isolate::Contexts && self.unit_of[from] != self.unit_of[to]) || (self.staged && from != to)
        {
            return Some(Path {
                distance: path.map_or(Distance::Switch, |path| path.distance),
                p2p: false,
                native_atomics: false,
            });
        }
        path
    }

    pub fn transport(&self, from: usize, to: usize) -> Transport {
        let apart = self.ranks.process_of(from) != self.ranks.process_of(to);
        match (self.path(from, to), self.devices[from], self.unit_of[from] == self.unit_of[to]) {
            _ if self.cluster.as_ref().is_some_and(|cluster| cluster.are_apart(from, to)) => Transport::Ucx,
            (Some(path), ..) => path.transport(),
            _ if self.staged && from != to => Transport::HostStaged,
            (None, Device::Host, true) if apart => Transport::SharedMemory,
            (None, Device::Gpu(_), true) if apart => Transport::CudaIpc,
            (None, Device::Host, true) => Transport::HostMemory,
            (None, Device::Host, false) => Transport::HostStaged,
            (None, Device::Gpu(_), true) => Transport::DeviceMemory,
            (None, Device::Gpu(_), false) => Transport::IsolatedP2p,
        }
    }

    pub fn all_mapped(&self) -> bool {
        (0..self.devices.len()).all(|from| (0..self.devices.len()).all(|to| self.transport(from, to).is_mapped()))
    }
}

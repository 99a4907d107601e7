//! Places ranks on launch units, and has a link chosen for each pair.
//!
//! A launch unit is what one launch covers: the ranks of one GPU, unless `IGNIS_ISOLATE` splits them.

use super::{Cluster, Connect, Distance, Ends, Link, Matrix, Path};
use crate::memory::Device;
use crate::settings::Isolate;
use ignis_plan::RankMap;

/// The driver has eight hardware queues unless told otherwise, and a context takes half a gigabyte.
pub const MOST_ISOLATED: usize = 8;

pub struct Selector {
    devices: Vec<Device>,
    matrix: Matrix,
    isolate: Isolate,
    unit_of: Vec<usize>,
    units: usize,
    order: Vec<usize>,
    ranks: RankMap,
    /// For each process, a bit for every process that it may map.
    mapped: Vec<u64>,
    connect: Connect,
    cluster: Option<Cluster>,
}

impl Selector {
    /// `devices` has one entry a rank.
    pub fn new(devices: Vec<Device>, matrix: Matrix, isolate: Isolate, connect: Connect) -> Self {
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
            mapped: vec![1],
            connect,
            cluster: None,
        }
    }

    /// For ranks that are spread over processes. `mapped` has, for each process, a bit for every one that it can map.
    pub fn across_processes(self, ranks: RankMap, mapped: Vec<u64>) -> Self {
        Self { ranks, mapped, ..self }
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

    fn may_map(&self, from: usize, to: usize) -> bool {
        from == to || self.mapped[self.ranks.process_of(from)] >> self.ranks.process_of(to) & 1 == 1
    }

    /// The path between two ranks' GPUs, or `None` if no bytes leave the device.
    pub(super) fn path(&self, from: usize, to: usize) -> Option<Path> {
        let (Device::Gpu(source), Device::Gpu(target)) = (self.devices[from], self.devices[to]) else { return None };
        let path = self.matrix.path(source, target);
        if (self.isolate == Isolate::Contexts && self.unit_of[from] != self.unit_of[to]) || !self.may_map(from, to) {
            return Some(Path {
                distance: path.map_or(Distance::Switch, |path| path.distance),
                p2p: false,
                native_atomics: false,
            });
        }
        path
    }

    pub fn link(&self, from: usize, to: usize) -> &'static Link {
        (self.connect)(&Ends {
            devices: [self.devices[from], self.devices[to]],
            in_one_unit: self.unit_of[from] == self.unit_of[to],
            in_one_process: self.ranks.process_of(from) == self.ranks.process_of(to),
            on_one_node: self.cluster.as_ref().is_none_or(|cluster| !cluster.are_apart(from, to)),
            path: self.path(from, to),
            may_map: self.may_map(from, to),
        })
    }

    pub fn all_mapped(&self) -> bool {
        (0..self.devices.len()).all(|from| (0..self.devices.len()).all(|to| self.link(from, to).is_mapped))
    }
}

//! Places ranks on launch units, and has a link chosen for each pair.
//!
//! A launch unit is what one launch covers: the ranks of one GPU, unless `IGNIS_ISOLATE` splits them.

use super::{Cluster, Connect, Distance, Ends, Link, Matrix, Path};
use crate::memory::Device;
use crate::set::Set;
use crate::settings::Isolate;
use ignis_plan::RankMap;
use rustc_hash::{FxHashMap, FxHashSet};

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
    /// For each process, those that it may map.
    mapped: Vec<Set>,
    connect: Connect,
    cluster: Option<Cluster>,
}

impl Selector {
    /// `devices` has one entry a rank.
    pub fn new(devices: Vec<Device>, matrix: Matrix, isolate: Isolate, connect: Connect) -> Self {
        let mut sharers = FxHashMap::<Device, usize>::default();
        let indices = devices.iter().map(|&device| {
            let count = sharers.entry(device).or_default();
            *count += 1;
            *count - 1
        });
        let (indices, mut units) = (Vec::from_iter(indices), FxHashMap::default());
        let unit_of = devices.iter().zip(indices).map(|(&device, index)| {
            let key = match (device, isolate) {
                (Device::Host, Isolate::Contexts) => (device, index),
                (Device::Host, _) | (_, Isolate::Off) => (device, 0),
                _ => (device, index * MOST_ISOLATED / sharers[&device].max(MOST_ISOLATED)),
            };
            let next = units.len();
            *units.entry(key).or_insert(next)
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
            units: units.len(),
            order,
            mapped: vec![Set::of(0)],
            connect,
            cluster: None,
        }
    }

    /// For ranks that are spread over processes. `mapped` has, for each process, those that it can map.
    pub fn across_processes(self, ranks: RankMap, mapped: Vec<Set>) -> Self {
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

    /// A GPU that ranks share counts once.
    pub fn gpu_count(&self) -> usize {
        self.devices().iter().filter(|&&device| device != Device::Host).collect::<FxHashSet<_>>().len()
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
        from == to || self.mapped[self.ranks.process_of(from)].has(self.ranks.process_of(to))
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

    /// Pairs of different ranks, in order, among which every kind of link occurs. The ranks of one process and launch unit all
    /// have the same links, so two stand for all.
    pub fn typical_pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        let kind = |rank: usize| (self.ranks.process_of(rank), self.unit_of[rank]);
        let is_typical = |&rank: &usize| rank < 2 || kind(rank - 2) != kind(rank);
        let ranks = Vec::from_iter((0..self.devices.len()).filter(is_typical));
        let count = ranks.len();
        (0..count * count).map(move |at| (ranks[at / count], ranks[at % count])).filter(|(from, to)| from != to)
    }

    pub fn all_mapped(&self) -> bool {
        self.typical_pairs().all(|(from, to)| self.link(from, to).is_mapped)
    }
}

//! The path between each pair of GPUs.

use ignis_plan::named;
use serde::{Deserialize, Serialize};

/// What lies between two GPUs, nearest first. The names in comments are `nvidia-smi`'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Distance {
    /// NV#, with the number of links.
    Nvlink(u32),
    /// PIX: one PCIe switch.
    Switch,
    /// PXB: several switches.
    Switches,
    /// PHB: a node bridge.
    HostBridge,
    /// NODE: two host bridges of one socket.
    Node,
    /// SYS: the link between sockets.
    System,
}

named!(Interconnect { Nvlink => "nvlink", PcieP2p => "pcie_p2p", HostStaged => "host_staged" });

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    pub distance: Distance,
    pub p2p: bool,
    pub native_atomics: bool,
}

impl Path {
    /// Nominal gigabytes a second from a GPU to host memory and on to a GPU.
    pub const STAGED_GBPS: f64 = 12.0;

    /// Peer access across sockets is slower than staging, where it works at all.
    pub fn interconnect(self) -> Interconnect {
        match self.distance {
            _ if !self.p2p => Interconnect::HostStaged,
            Distance::Nvlink(_) => Interconnect::Nvlink,
            Distance::System => Interconnect::HostStaged,
            _ => Interconnect::PcieP2p,
        }
    }

    pub fn is_mapped(self) -> bool {
        self.interconnect() != Interconnect::HostStaged
    }

    /// Nominal gigabytes a second. NVLink's figure counts both directions, as its data sheets do.
    pub fn bandwidth_gbps(self) -> f64 {
        match (self.interconnect(), self.distance) {
            (Interconnect::Nvlink, Distance::Nvlink(links)) => 50.0 * f64::from(links),
            (Interconnect::PcieP2p, _) => 32.0,
            _ => Self::STAGED_GBPS,
        }
    }

    pub fn one_way_gbps(self) -> f64 {
        self.bandwidth_gbps() / if self.interconnect() == Interconnect::Nvlink { 2.0 } else { 1.0 }
    }

    pub fn latency_us(self) -> f64 {
        match self.interconnect() {
            Interconnect::Nvlink => 1.0,
            Interconnect::PcieP2p => 5.0,
            _ => 20.0,
        }
    }

    /// 0 for the nearest kind of path.
    pub fn performance_rank(self) -> usize {
        [Distance::Switch, Distance::Switches, Distance::HostBridge, Distance::Node, Distance::System]
            .partition_point(|&step| step <= self.distance)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Matrix {
    ids: Vec<usize>,
    /// Row by row, with `None` on the diagonal.
    paths: Vec<Option<Path>>,
}

impl Matrix {
    /// `path` is asked about each ordered pair of positions in `ids`.
    pub fn build<E>(ids: &[usize], mut path: impl FnMut(usize, usize) -> Result<Path, E>) -> Result<Self, E> {
        let pairs = (0..ids.len()).flat_map(|from| (0..ids.len()).map(move |to| (from, to)));
        let paths = pairs.map(|(from, to)| (from != to).then(|| path(from, to)).transpose());
        Ok(Self { ids: ids.to_vec(), paths: paths.collect::<Result<_, E>>()? })
    }

    pub fn ids(&self) -> &[usize] {
        &self.ids
    }

    /// `None` from a GPU to itself, or for one that is not in the matrix.
    pub fn path(&self, from: usize, to: usize) -> Option<Path> {
        let position = |id| self.ids.iter().position(|&other| other == id);
        self.paths[position(from)? * self.ids.len() + position(to)?]
    }

    /// The same, without the peer access that fails `connect`. That is asked about each link that would be used.
    pub fn connected(
        &self,
        mut connect: impl FnMut(usize, usize) -> ignis_error::Result<bool>,
    ) -> ignis_error::Result<Self> {
        let mut matrix = self.clone();
        let count = self.ids.len();
        for (one, other) in (0..count).flat_map(|one| (0..one).map(move |other| (one, other))) {
            let is_used = self.paths[one * count + other].is_some_and(|path| path.is_mapped());
            if is_used && !connect(self.ids[one], self.ids[other])? {
                for index in [one * count + other, other * count + one] {
                    matrix.paths[index] = self.paths[index].map(|path| Path { p2p: false, ..path });
                }
            }
        }
        Ok(matrix)
    }

    /// The matrix of some of the GPUs.
    pub fn subset(&self, ids: &[usize]) -> ignis_error::Result<Self> {
        let unknown = |id: usize| {
            ignis_error::Error::Topology(format!("GPU {id} is not in this topology, which has {:?}", self.ids))
        };
        if let Some(&id) = ids.iter().find(|id| !self.ids.contains(id)) {
            return Err(unknown(id));
        }
        Self::build(ids, |from, to| self.path(ids[from], ids[to]).ok_or_else(|| unknown(ids[to])))
    }
}

//! The cost model: a plan's time is its chain of hops, plus its bytes over the busiest resource.

use super::cluster::Chain;
use super::{Distance, Interconnect, Path, Selector};
use crate::memory::Device;
use crate::threads;
use ignis_plan::Algorithm;
use ignis_plan::cost::Demand;
use ignis_sys::gpu;
use rustc_hash::FxHashMap;

// Fitted to an H100 and its 16-core machine.
const LAUNCH_US: f64 = 12.0;
const EXTRA_LAUNCH_US: f64 = 6.0;
const GPU_HOP_US: f64 = 2.0;
const HOST_CALL_US: f64 = 1.0;
const HOST_THREAD_GBPS: f64 = 12.0;
const MEMORY_EFFICIENCY: f64 = 0.88;
/// Stands in for a GPU that is only described, not present.
const NOMINAL_MEMORY_GBPS: f64 = 2000.0;
/// Six NVLinks. A GPU has at least this much however it splits its links among its peers.
const NVLINK_PORT_GBPS: f64 = 150.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    pub(super) fixed_us: f64,
    pub(super) us_per_byte: f64,
    pub(super) chain: Option<Chain>,
}

impl Cost {
    pub fn microseconds(self, part_bytes: usize) -> f64 {
        let busy_us = self.us_per_byte * part_bytes as f64;
        self.fixed_us + self.chain.map_or(busy_us, |chain| chain.microseconds(part_bytes, busy_us))
    }
}

/// Picks from algorithms with their times. The model is not so exact that a gain of under 5% on an earlier one would be
/// real.
pub fn fastest(times: impl IntoIterator<Item = (Algorithm, f64)>) -> (Algorithm, f64) {
    let better = |best: (Algorithm, f64), next: (Algorithm, f64)| if next.1 < 0.95 * best.1 { next } else { best };
    times.into_iter().fold((Algorithm::Direct, f64::INFINITY), better)
}

/// Something that traffic queues for. The flag is the direction.
#[derive(PartialEq, Eq, Hash)]
enum Resource {
    Memory(Device),
    Nvlink(usize, usize),
    NvlinkPort(usize, bool),
    /// The one PCIe link out of all the GPUs within some distance of each other, named by the first.
    Uplink(usize, usize, bool),
}

impl Selector {
    pub fn cost(&self, demand: &Demand) -> Cost {
        if let Some(cluster) = self.cluster() {
            return cluster.cost(&demand.loads(|one, other| cluster.are_apart(one, other)));
        }
        let mut load: FxHashMap<Resource, f64> = FxHashMap::default();
        let mut slowest_link_us: f64 = 0.0;
        for (from, row) in demand.flow.iter().enumerate() {
            for (to, &parts) in row.iter().enumerate().filter(|(_, parts)| **parts > 0.0) {
                let mut charge = |resource, gbps: f64| *load.entry(resource).or_default() += parts / (gbps * 1e3);
                match (self.devices()[from], self.devices()[to], self.path(from, to)) {
                    (Device::Gpu(source), Device::Gpu(target), Some(path)) => {
                        slowest_link_us = slowest_link_us.max(path.latency_us());
                        self.charge_link(source, target, path, charge);
                    }
                    // A staged byte is also written to a slot and read from it.
                    (device, ..) if !self.link(from, to).is_mapped => {
                        charge(Resource::Memory(device), memory_gbps(device) / 5.0)
                    }
                    (device, ..) => charge(Resource::Memory(device), memory_gbps(device)),
                }
            }
        }
        let fixed_us = match self.devices()[0] {
            Device::Host => HOST_CALL_US + 0.2 * (demand.hops.saturating_sub(1) * self.devices().len()) as f64,
            Device::Gpu(_) => {
                let launches = LAUNCH_US + EXTRA_LAUNCH_US * (self.units() - 1) as f64;
                launches
                    + GPU_HOP_US * demand.hops.saturating_sub(1) as f64
                    + slowest_link_us * (demand.hops + 1) as f64
            }
        };
        Cost { fixed_us, us_per_byte: load.into_values().fold(0.0, f64::max), chain: None }
    }

    fn charge_link(&self, source: usize, target: usize, path: Path, mut charge: impl FnMut(Resource, f64)) {
        let gbps = path.one_way_gbps();
        if path.interconnect() == Interconnect::Nvlink {
            charge(Resource::Nvlink(source, target), gbps);
            charge(Resource::NvlinkPort(source, true), gbps.max(NVLINK_PORT_GBPS));
            charge(Resource::NvlinkPort(target, false), gbps.max(NVLINK_PORT_GBPS));
            return;
        }
        // Staged bytes go all the way up to host memory, however near the two GPUs are.
        let staged = !path.is_mapped();
        for (gpu, outward) in [(source, true), (target, false)] {
            charge(Resource::Uplink(0, gpu, outward), gbps);
            for (level, within) in [(1, Distance::Switches), (2, Distance::Node)] {
                if path.distance > within || (staged && level == 1) {
                    let near =
                        |&&other: &&usize| self.matrix().path(gpu, other).is_none_or(|path| path.distance <= within);
                    charge(
                        Resource::Uplink(level, *self.matrix().ids().iter().find(near).unwrap_or(&gpu), outward),
                        gbps,
                    );
                }
            }
        }
    }
}

fn memory_gbps(device: Device) -> f64 {
    match device {
        Device::Host => HOST_THREAD_GBPS * threads::count() as f64,
        Device::Gpu(id) => {
            gpu::Driver::gpu(id).map_or(NOMINAL_MEMORY_GBPS, |gpu| gpu.memory_gbps.max(100.0)) * MEMORY_EFFICIENCY
        }
    }
}

//! The cost model between nodes. It goes by constants alone, so that every process chooses the same.

use super::Cost;
use ignis_plan::Algorithm;
use ignis_plan::cost::Demand;

/// About the longest message that UCX sends without asking its receiver first.
const EAGER_BYTES: f64 = 192e3;

/// What a network is like.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fabric {
    /// For a short message, and for one that waits for its receiver's go-ahead.
    pub latency_us: f64,
    pub long_latency_us: f64,
    /// The bandwidth of each rank, which has a core for TCP or an adapter beside its GPU.
    pub gbps: f64,
    /// The most threads that a rank sends on, each at that rate.
    pub threads: usize,
    /// Whether sending and receiving share that bandwidth, as they do on a core.
    pub half_duplex: bool,
    /// What a rank reads and writes within its node.
    pub inner_gbps: f64,
    /// The fixed time of a call, and of each fold or copy in it.
    pub call_us: f64,
    pub step_us: f64,
}

impl Fabric {
    /// Fitted to loopback on a 16-core machine.
    pub const TCP: Self = Self {
        latency_us: 13.0,
        long_latency_us: 25.0,
        gbps: 3.7,
        threads: 1,
        half_duplex: true,
        inner_gbps: 30.0,
        call_us: 2.0,
        step_us: 0.0,
    };
    /// Nominal: 400 Gb/s for each GPU, and NVLink within a node.
    pub const RDMA: Self = Self {
        latency_us: 3.0,
        long_latency_us: 8.0,
        gbps: 45.0,
        threads: 1,
        half_duplex: false,
        inner_gbps: 360.0,
        call_us: 12.0,
        step_us: 10.0,
    };
}

/// A plan's longest chain of hops between nodes. A tile must be whole at each before it goes on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Chain {
    hops: f64,
    chunks: f64,
    fabric: Fabric,
}

impl Chain {
    /// What a call takes besides its fixed time, if its busiest rank has work for `busy_us`.
    pub fn microseconds(self, part_bytes: usize, busy_us: f64) -> f64 {
        let Self { hops, chunks, fabric } = self;
        let threads = fabric.threads.min(part_bytes / Cluster::PIPELINE_BYTES).max(1) as f64;
        let tile = (part_bytes as f64 / chunks / threads).min(Cluster::TILE_BYTES[0] as f64);
        let go_aheads = if tile > EAGER_BYTES { hops * (fabric.long_latency_us - fabric.latency_us) } else { 0.0 };
        go_aheads + (busy_us / threads).max(hops * tile / (fabric.gbps * 1e3))
    }
}

#[derive(Clone)]
pub struct Cluster {
    /// The ranks of each.
    pub nodes: Vec<Vec<usize>>,
    pub fabric: Fabric,
}

impl Cluster {
    /// The largest tile of a plan on the host, and on GPUs.
    pub const TILE_BYTES: [usize; 2] = [512 << 10, 4 << 20];
    /// A call takes one more thread for TCP with each of these.
    pub const PIPELINE_BYTES: usize = 128 << 10;

    /// What `:auto` chooses from, in the order in which they win a tie. `:direct` would connect every pair, and send
    /// each rank's input out by itself.
    pub fn candidates(part_bytes: usize) -> [Algorithm; 3] {
        use Algorithm::*;
        if part_bytes < Self::TILE_BYTES[0] { [Tree, Ring, DoubleBinaryTree] } else { [Ring, DoubleBinaryTree, Tree] }
    }

    pub fn are_apart(&self, one: usize, other: usize) -> bool {
        !self.nodes.iter().any(|ranks| ranks.contains(&one) && ranks.contains(&other))
    }

    /// The time of a call that is all agreement, with that many bytes of inline payload in all.
    pub fn agreement_us(&self, bytes: usize) -> f64 {
        let rounds = self.nodes.len().ilog2() + if self.nodes.len().is_power_of_two() { 0 } else { 2 };
        self.fabric.call_us + self.fabric.latency_us * f64::from(rounds) + 2.0 * bytes as f64 / (self.fabric.gbps * 1e3)
    }

    pub fn cost(&self, demand: &Demand) -> Cost {
        let (fabric, ranks, mut busiest) = (&self.fabric, demand.flow.len(), 0f64);
        for node in &self.nodes {
            for &rank in node {
                let flows = |other: usize| (demand.flow[rank][other], demand.flow[other][rank]);
                let sum = |(a, b): (f64, f64), (c, d): (f64, f64)| (a + c, b + d);
                let (all, near) = (
                    (0..ranks).map(flows).fold((0.0, 0.0), sum),
                    node.iter().copied().map(flows).fold((0.0, 0.0), sum),
                );
                let ([out, into], [written, read]) = ([all.0 - near.0, all.1 - near.1], near.into());
                let parts = if fabric.half_duplex {
                    (out + into) / fabric.gbps + (written + read - demand.flow[rank][rank]) / fabric.inner_gbps
                } else {
                    (out.max(into) / fabric.gbps).max(f64::max(written, read) / fabric.inner_gbps)
                };
                busiest = busiest.max(parts / 1e3);
            }
        }
        let hops = demand.hops.saturating_sub(1).max(1) as f64;
        let fixed_us = self.agreement_us(0) + hops * (fabric.latency_us + fabric.step_us);
        Cost {
            fixed_us,
            us_per_byte: busiest,
            chain: Some(Chain { hops, chunks: demand.chunks as f64, fabric: *fabric }),
        }
    }
}

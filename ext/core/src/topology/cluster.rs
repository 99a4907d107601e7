//! The cost model between nodes. It goes by constants alone, so that every process chooses the same.

use super::Cost;
use ignis_plan::Algorithm;
use ignis_plan::cost::{Load, Loads};

/// About the longest message that UCX sends without asking its receiver first.
const EAGER_BYTES: f64 = 192e3;

/// Threads share the memory and its caches, so n of them are only n to this power times as fast as one.
const THREAD_SCALING: f64 = 0.8;

/// What a network is like.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fabric {
    /// For a short message, and for one that waits for its receiver's go-ahead.
    pub latency_us: f64,
    pub long_latency_us: f64,
    /// The bandwidth of each rank, which has a core for TCP or an adapter beside its GPU.
    pub gbps: f64,
    /// The most threads that a rank sends on.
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
        latency_us: 8.5,
        long_latency_us: 17.0,
        gbps: 3.9,
        threads: 1,
        half_duplex: true,
        inner_gbps: 30.0,
        call_us: 2.0,
        step_us: 0.0,
    };
    /// What a core seals or opens, with the copy that this takes.
    const SEALED_GBPS: f64 = 6.5;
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

    /// The same network, if all data is encrypted.
    pub fn sealed(self) -> Self {
        Self { gbps: 1.0 / (1.0 / self.gbps + 1.0 / Self::SEALED_GBPS), half_duplex: true, ..self }
    }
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
        go_aheads + (busy_us / threads.powf(THREAD_SCALING)).max(hops * tile / (fabric.gbps * 1e3))
    }
}

#[derive(Clone)]
pub struct Cluster {
    /// The ranks of each.
    pub nodes: Vec<Vec<usize>>,
    pub fabric: Fabric,
    node_of: Vec<usize>,
}

impl Cluster {
    /// The largest tile of a plan on the host, and on GPUs.
    pub const TILE_BYTES: [usize; 2] = [512 << 10, 4 << 20];
    /// A call takes one more thread for TCP with each of these.
    pub const PIPELINE_BYTES: usize = 128 << 10;

    pub fn new(nodes: Vec<Vec<usize>>, fabric: Fabric) -> Self {
        let mut node_of = vec![0; nodes.iter().map(Vec::len).sum()];
        for (node, ranks) in nodes.iter().enumerate() {
            ranks.iter().for_each(|&rank| node_of[rank] = node);
        }
        Self { nodes, fabric, node_of }
    }

    /// What `:auto` chooses from, in the order in which they win a tie. `:direct` would connect every pair, and send
    /// each rank's input out by itself.
    pub fn candidates(part_bytes: usize) -> &'static [Algorithm] {
        use Algorithm::*;
        match part_bytes {
            // A double tree sends more messages, whose cost the model does not know. Here they outweigh the bytes.
            ..4096 => &[Tree, Ring],
            _ if part_bytes < Self::TILE_BYTES[0] => &[Tree, Ring, DoubleBinaryTree],
            _ => &[Ring, DoubleBinaryTree, Tree],
        }
    }

    pub fn are_apart(&self, one: usize, other: usize) -> bool {
        self.node_of[one] != self.node_of[other]
    }

    /// The time of a call that is all agreement, with that many bytes of inline payload in all.
    pub fn agreement_us(&self, bytes: usize) -> f64 {
        let hops = super::leaders::longest_chain(self.nodes.len()) as f64;
        self.fabric.call_us + self.fabric.latency_us * hops + 2.0 * bytes as f64 / (self.fabric.gbps * 1e3)
    }

    pub fn cost(&self, loads: &Loads) -> Cost {
        let fabric = &self.fabric;
        let time = |&Load { sent, received, given, taken, own }: &Load| {
            if fabric.half_duplex {
                (sent + received) as f64 / fabric.gbps + (given + taken - own) as f64 / fabric.inner_gbps
            } else {
                (sent.max(received) as f64 / fabric.gbps).max(given.max(taken) as f64 / fabric.inner_gbps)
            }
        };
        let busiest = loads.ranks.iter().map(time).fold(0.0, f64::max) / loads.chunks as f64 / 1e3;
        let hops = loads.hops.saturating_sub(1).max(1) as f64;
        let fixed_us = self.agreement_us(0) + hops * (fabric.latency_us + fabric.step_us);
        Cost {
            fixed_us,
            us_per_byte: busiest,
            chain: Some(Chain { hops, chunks: loads.chunks as f64, fabric: *fabric }),
        }
    }
}

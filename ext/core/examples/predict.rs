//! Prints the cost model's prediction of a float32 all-reduce on clusters too large to try, as a Markdown table.

use ignis_core::topology::{Cluster, Fabric, fastest};
use ignis_plan::{Collective, TwoLevel};
use std::collections::HashMap;

const GPUS_A_NODE: usize = 8;
const SIZES: [usize; 4] = [1 << 10, 1 << 20, 64 << 20, 1 << 30];

fn main() {
    println!("| GPUs | 1 KiB | 1 MiB | 64 MiB | 1 GiB |\n|---|---|---|---|---|");
    for count in (0..8).map(|power| 1 << power) {
        let nodes = (0..count).map(|node| (node * GPUS_A_NODE..(node + 1) * GPUS_A_NODE).collect()).collect();
        let (cluster, mut costs) = (Cluster::new(nodes, Fabric::RDMA), HashMap::new());
        for &algorithm in Cluster::candidates(usize::MAX) {
            let layout = TwoLevel::between_nodes(algorithm, Collective::AllReduce, &cluster.nodes);
            costs.insert(algorithm, cluster.cost(&layout.loads()));
        }
        let best = SIZES.map(|bytes| {
            let (algorithm, time) =
                fastest(Cluster::candidates(bytes).iter().copied().map(|one| (one, costs[&one].microseconds(bytes))));
            if count == 1 {
                format!("{time:.0}")
            } else {
                format!("{time:.0}, {}", algorithm.name().replace("_binary_", " "))
            }
        });
        println!("| {} | {} |", count * GPUS_A_NODE, best.join(" | "));
    }
}

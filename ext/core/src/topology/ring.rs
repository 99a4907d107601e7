//! The order of GPUs in a ring. A ring runs at the pace of its slowest link, so that comes first.

use super::Matrix;

/// Up to this many GPUs the best ring is found for certain, in 2^n n^2 steps.
const EXACT_UP_TO: usize = 12;

impl Matrix {
    /// Starts at the first GPU.
    pub fn ring_order(&self) -> Vec<usize> {
        let ids = self.ids();
        // The steep power makes one slow link cost more than any number of faster ones.
        let cost = |&from: &usize, &to: &usize| {
            self.path(from, to)
                .map_or(0.0, |path| path.one_way_gbps().powi(-8) * (1.0 + 0.01 * path.performance_rank() as f64))
        };
        let costs: Vec<Vec<f64>> =
            ids.iter().map(|from| ids.iter().map(|to| cost(from, to).max(cost(to, from))).collect()).collect();
        let order = if ids.len() <= EXACT_UP_TO { exact(&costs) } else { improved(&costs) };
        order.into_iter().map(|position| ids[position]).collect()
    }
}

fn cheaper(a: f64, b: f64) -> bool {
    a < b * (1.0 - 1e-12)
}

/// Held and Karp's method. Of equal rings, the one nearest to the given order wins.
fn exact(costs: &[Vec<f64>]) -> Vec<usize> {
    let count = costs.len();
    let all = (1usize << count) - 1;
    // For the GPUs visited and the last of them: the least cost to finish, and where to go next.
    let mut best = vec![vec![(f64::INFINITY, 0); count]; all + 1];
    for visited in (1..=all).rev() {
        for last in (0..count).filter(|last| visited >> last & 1 == 1) {
            if visited == all {
                best[visited][last].0 = costs[last][0];
            }
            for next in (0..count).filter(|next| visited >> next & 1 == 0) {
                let cost = costs[last][next] + best[visited | 1 << next][next].0;
                if cheaper(cost, best[visited][last].0) {
                    best[visited][last] = (cost, next);
                }
            }
        }
    }
    let (mut order, mut visited, mut last) = (vec![], 0, 0);
    while visited != all {
        order.push(last);
        visited |= 1 << last;
        last = best[visited][last].1;
    }
    order
}

/// Nearest neighbours, then reversals for as long as one helps.
fn improved(costs: &[Vec<f64>]) -> Vec<usize> {
    let count = costs.len();
    let mut order: Vec<usize> = (0..count).collect();
    for at in 1..count {
        let cost = |position: &usize| costs[order[at - 1]][order[*position]];
        let nearest = (at..count).min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or(at);
        order[at..=nearest].rotate_right(1);
    }
    loop {
        let helps = |&(start, end): &(usize, usize)| {
            let (before, first, last, after) = (order[start - 1], order[start], order[end], order[(end + 1) % count]);
            cheaper(costs[before][last] + costs[first][after], costs[before][first] + costs[last][after])
        };
        match (1..count).flat_map(|start| (start + 1..count).map(move |end| (start, end))).find(helps) {
            Some((start, end)) => order[start..=end].reverse(),
            None => return order,
        }
    }
}

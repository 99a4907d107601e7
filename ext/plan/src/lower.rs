//! Rewrites a plan for ranks that cannot address each other's memory.
//!
//! For each such rank that a lane touches, it gets a proxy: a lane on that rank which sends what the lane
//! would have read and receives what it would have written, in the same order. Signals around these
//! messages keep every ordering that the plan had.

use crate::{Buffer, Builder, Chunk, Chunks, Plan, Step};
use smallvec::smallvec;
use std::collections::BTreeMap;

/// `mapped(a, b)` says whether rank `a` can address the memory of rank `b`.
pub fn lower(plan: &Plan, mapped: &dyn Fn(usize, usize) -> bool) -> Plan {
    let mut skeleton = plan.clone();
    skeleton.lanes.iter_mut().for_each(|lane| lane.steps.clear());
    let mut builder = Builder::extending(skeleton);
    for (lane, original) in plan.lanes.iter().enumerate() {
        let remote = |chunk: &Chunk| !mapped(original.rank, chunk.rank);
        let mut lowering =
            Lowering { builder: &mut builder, lane, proxies: BTreeMap::new(), landings: vec![], waits: 0 };
        for step in &original.steps {
            match step {
                Step::Move { sources, targets, completes } => lowering.lower_move(sources, targets, *completes, remote),
                other => lowering.synchronize(other),
            }
        }
        // The next tile reuses scratch, and may count on a signal to publish this tile's puts.
        lowering.confirm_puts(|puts| puts == Puts::ToScratch);
    }
    builder.finish()
}

/// Puts that the lane does not yet know to have landed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Puts {
    None,
    ToTensors,
    ToScratch,
}

struct Proxy {
    lane: usize,
    inbound: Option<usize>,
    outbound: Option<usize>,
    puts: Puts,
    /// How many of the lane's waits the proxy is known to come after.
    waits_seen: usize,
}

struct Lowering<'a> {
    builder: &'a mut Builder,
    lane: usize,
    proxies: BTreeMap<usize, Proxy>,
    /// Local scratch that stands in for remote chunks. Every move of the lane reuses it.
    landings: Vec<Chunk>,
    waits: usize,
}

impl Lowering<'_> {
    fn synchronize(&mut self, step: &Step) {
        match step {
            Step::Signal(_) => self.confirm_puts(|puts| puts != Puts::None),
            _ => self.waits += 1,
        }
        self.builder.push(self.lane, step.clone());
    }

    fn lower_move(&mut self, sources: &Chunks, targets: &Chunks, completes: bool, remote: impl Fn(&Chunk) -> bool) {
        let (far, mut near): (Vec<Chunk>, Vec<Chunk>) = targets.iter().partition(|chunk| remote(chunk));
        let mut landed = 0;
        let mut local: Chunks = smallvec![];
        for &source in sources {
            if !remote(&source) {
                local.push(source);
                continue;
            }
            let copied_straight = if sources.len() == 1 { near.pop() } else { None };
            let landing = copied_straight.unwrap_or_else(|| self.landing(landed));
            landed += 1;
            self.get(source, landing);
            local.push(landing);
        }
        if local.len() > 1 && near.is_empty() {
            near.push(self.landing(landed));
        }
        let result = if local.len() > 1 { near[0] } else { local[0] };
        if !near.is_empty() {
            self.builder.push(self.lane, Step::Move { sources: local, targets: near.into(), completes });
        }
        far.into_iter().for_each(|target| self.put(result, target));
    }

    fn landing(&mut self, index: usize) -> Chunk {
        while self.landings.len() <= index {
            let rank = self.builder.lanes[self.lane].rank;
            self.landings.push(self.builder.new_scratch(rank));
        }
        self.landings[index]
    }

    fn proxy<'p>(
        proxies: &'p mut BTreeMap<usize, Proxy>,
        builder: &mut Builder,
        lane: usize,
        rank: usize,
    ) -> &'p mut Proxy {
        let new =
            || Proxy { lane: builder.lane(rank, lane), inbound: None, outbound: None, puts: Puts::None, waits_seen: 0 };
        proxies.entry(rank).or_insert_with(new)
    }

    fn get(&mut self, source: Chunk, landing: Chunk) {
        let Self { builder, lane, .. } = self;
        let proxy = Self::proxy(&mut self.proxies, builder, *lane, source.rank);
        // A tensor that the lane has not waited for was ready from the start: it can be sent unasked.
        if proxy.waits_seen < self.waits || source.buffer == Buffer::Scratch {
            handshake(builder, *lane, proxy.lane);
            proxy.waits_seen = self.waits;
        }
        let link = *proxy.inbound.get_or_insert_with(|| builder.new_link(proxy.lane, *lane));
        builder.push(proxy.lane, Step::Send { link, chunk: source });
        builder.push(*lane, Step::Recv { link, chunk: landing });
    }

    fn put(&mut self, source: Chunk, target: Chunk) {
        let Self { builder, lane, .. } = self;
        let proxy = Self::proxy(&mut self.proxies, builder, *lane, target.rank);
        let link = *proxy.outbound.get_or_insert_with(|| builder.new_link(*lane, proxy.lane));
        builder.push(*lane, Step::Send { link, chunk: source });
        builder.push(proxy.lane, Step::Recv { link, chunk: target });
        proxy.waits_seen = self.waits;
        proxy.puts = proxy.puts.max(if target.buffer == Buffer::Scratch { Puts::ToScratch } else { Puts::ToTensors });
    }

    fn confirm_puts(&mut self, needed: impl Fn(Puts) -> bool) {
        for proxy in self.proxies.values_mut().filter(|proxy| needed(proxy.puts)) {
            handshake(self.builder, proxy.lane, self.lane);
            proxy.puts = Puts::None;
        }
    }
}

fn handshake(builder: &mut Builder, from: usize, to: usize) {
    let channel = builder.new_channel(from, to, 0);
    builder.push(from, Step::Signal(channel));
    builder.push(to, Step::Wait(channel));
}

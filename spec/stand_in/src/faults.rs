//! Faults that spare a short copy across a link, so that only a whole collective shows them.
//!
//! `STAND_IN_FAULT` is `KIND FROM TO`. It affects the kernels of GPU `FROM`, or of `all`. `TO` is the GPU whose memory they
//! address, `peers` for that of any other, or `all` for any memory at all.

use crate::memory::{GRANULARITY, Region};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Of the accesses of 16 bytes, a flaky link loses one in this many.
const PERIOD: usize = 300;

#[derive(Clone, Copy)]
enum Kind {
    /// Stores of 8 bytes are lost, which flags and headers are.
    Flags,
    /// Stores past the first 2 MiB of a mapping are lost, as if the window onto the peer's memory were too small.
    FarWrites,
    FlakyReads,
    FlakyWrites,
}

enum Target {
    Gpu(usize),
    Peers,
    All,
}

struct Fault {
    kind: Kind,
    from: Option<usize>,
    to: Target,
}

static FAULT: LazyLock<Option<Fault>> = LazyLock::new(|| {
    let text = std::env::var("STAND_IN_FAULT").ok()?;
    Some(Fault::parse(&text).unwrap_or_else(|| panic!("STAND_IN_FAULT names no fault: {text:?}")))
});
static ACCESSES: AtomicUsize = AtomicUsize::new(0);

impl Fault {
    fn parse(text: &str) -> Option<Self> {
        let [kind, from, to] = Vec::from_iter(text.split(' '))[..] else { return None };
        let kind = match kind {
            "flags" => Kind::Flags,
            "far_writes" => Kind::FarWrites,
            "flaky_reads" => Kind::FlakyReads,
            "flaky_writes" => Kind::FlakyWrites,
            _ => return None,
        };
        let from = if from == "all" { None } else { Some(from.parse().ok()?) };
        let to = match to {
            "all" => Target::All,
            "peers" => Target::Peers,
            gpu => Target::Gpu(gpu.parse().ok()?),
        };
        Some(Self { kind, from, to })
    }

    fn affects(&self, gpu: usize, owner: Option<usize>) -> bool {
        self.from.is_none_or(|from| from == gpu)
            && match self.to {
                Target::Gpu(to) => owner == Some(to),
                Target::Peers => owner.is_some_and(|owner| owner != gpu),
                Target::All => true,
            }
    }
}

/// Whether an access by a kernel of that GPU is lost.
pub fn loses(gpu: usize, region: &Region, address: u64, bytes: usize, writes: bool) -> bool {
    let Some(fault) = FAULT.as_ref().filter(|fault| fault.affects(gpu, region.device())) else { return false };
    let is_unlucky = || bytes == 16 && ACCESSES.fetch_add(1, Ordering::Relaxed) % PERIOD == PERIOD - 1;
    match fault.kind {
        Kind::Flags => writes && bytes == 8,
        Kind::FarWrites => writes && address - region.start >= GRANULARITY as u64,
        Kind::FlakyReads => !writes && is_unlucky(),
        Kind::FlakyWrites => writes && is_unlucky(),
    }
}

//! The engine of ignis-collective. `docs/architecture.md` follows a call through these modules.

pub mod caller;
pub mod clock;
pub mod communicator;
pub mod device;
pub mod distributed;
pub mod dtype;
pub mod error;
pub mod floor;
pub mod gpu;
pub mod group;
pub mod host;
pub mod job;
mod lru;
pub mod memory;
pub mod observe;
pub mod plan;
pub mod process;
pub mod settings;
pub mod sharing;
pub mod span;
pub mod topology;
pub mod transport;

pub use caller::Caller;
pub use dtype::{DType, Op};
pub use error::{Error, Result};
pub use span::{Device, Home, Span};

/// The most ranks that a communicator takes, over all its processes.
pub const MAX_RANKS: usize = 64;

/// What an executor may size its tiles to fill, for each rank. Growth in powers of two at most doubles it.
const SCRATCH_BUDGET: usize = 24 << 20;

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2718);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

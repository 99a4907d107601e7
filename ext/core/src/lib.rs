//! The engine of ignis-collective. `docs/architecture.md` follows a call through these modules.

pub mod bootstrap;
pub mod communicator;
pub mod control;
pub mod exec;
pub mod ipc;
mod lru;
pub mod memory;
pub mod observe;
pub mod peer_access;
pub mod set;
pub mod settings;
pub mod sharing;
pub mod tensor;
pub mod threads;
pub mod topology;
pub mod transport;

/// What an executor may size its tiles to fill, for each rank. Growth in powers of two at most doubles it.
const SCRATCH_BUDGET: usize = 24 << 20;

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2718);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

//! Ranks in host memory.

mod convert;
mod direct;
mod executor;

pub use convert::convert;
pub use direct::{Direct, run_direct};
pub use executor::{plan_tile_bytes, run_plan};

/// Below this traffic a call takes some tens of microseconds at most, and does not count as slow.
pub const BRIEF_TRAFFIC: usize = 1 << 20;
/// The traffic a thread between two chances to interrupt a call: some tens of milliseconds at most.
const WAVE_TRAFFIC: usize = 64 << 20;

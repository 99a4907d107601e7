//! Ranks in host memory.

mod checksum;
mod convert;
mod direct;
mod elements;
mod executor;
mod fold;
mod mapping;
pub mod scalar;
mod system;
mod system_memory;
pub mod team;
pub mod threads;

pub use checksum::checksum;
pub use convert::convert;
pub use direct::{Direct, run_direct};
pub use executor::{Mover, plan_tile_bytes, run_plan};
pub use fold::{Move, Widths, copy_bytes, instruction_set};
pub use mapping::{Mapping, anonymous_file, make_private, set_length};
pub use system::{Slab, arena_file, is_readable, share_again};
pub use system_memory::total_memory;

/// Below this traffic a call takes some tens of microseconds at most, and does not count as slow.
pub const BRIEF_TRAFFIC: usize = 1 << 20;
/// The traffic a thread between two chances to interrupt a call: some tens of milliseconds at most.
const WAVE_TRAFFIC: usize = 64 << 20;

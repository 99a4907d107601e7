//! The executors, which run a job on host memory or on GPUs.

mod bindings;
pub mod gpu;
pub mod host;
mod interpreter;
mod slots;

pub use bindings::{Bindings, OwnedBindings};
pub use interpreter::{Backend, ChunkMap, Extent};
use slots::Slots;

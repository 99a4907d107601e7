//! The CUDA driver or AMD's HIP, behind owning types. No other module calls either.
//!
//! `gpu!` calls a function that both have, `cuda!` one of NVIDIA's and `hip!` one of AMD's.
//!
//! Tensors belong to other libraries, so work happens in the primary context and the thread's current
//! context is left as it was found. Dropping anything here makes no driver call that could block, apart
//! from a [`Slab`], which only a pool drops, and what is held as [`Retired`].

mod api;
mod capture;
mod context;
mod copy;
mod driver;
mod hip;
mod ipc;
mod kernel;
mod manager;
mod multicast;
mod pointer;
mod retired;
mod shared;
mod slab;
mod stream;

pub use capture::{Capture, Graph, Relaxed, has_seen_capture};
pub use context::{Context, Entered};
pub use driver::{Driver, Properties, Vendor, driver, gpu_count, has_started, is_amd};
pub use hip::{TARGETS as AMD_TARGETS, path as hip_path};
pub use kernel::{Kernel, launch_lock, launch_lock_is_free};
pub use manager::DeviceManager;
pub use multicast::MulticastObject;
pub use pointer::{Extent, locate};
pub use retired::{Retired, await_retired, stop_retiring};
pub use shared::{Export, Imported, Registered};
pub use slab::{FabricHandle, Sharing, Slab};
pub use stream::{Event, OwnedStream, Stream};

//! What a call needs if it spans nodes.
//!
//! Within a node, the tensors are mapped or staged as on a single node. A plan's lanes fold and copy there, and send to
//! other nodes through UCX. They need no signals: all that one node does to a piece is in the lanes of its node leader.

mod prepare;
mod setup;

pub use prepare::{GpuResources, staging_share};

//! How processes reach each other: their memory, whether they live, and framed messages over sockets.

pub mod descriptor_server;
mod liveness;
mod peer;
pub mod wire;

pub use peer::{Import, Peer};

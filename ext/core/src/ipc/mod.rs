//! How processes reach each other: their memory, whether they live, and framed, encrypted messages over sockets.

pub mod cipher;
pub mod descriptor_server;
mod liveness;
mod peer;
pub mod wire;

pub use peer::{Import, Peer};

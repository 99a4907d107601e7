//! How the GPUs are wired, and what follows from that: ring order, links and the choice of algorithm.

mod cluster;
mod discovery;
pub mod leaders;
mod link;
mod matrix;
mod model;
mod parse;
mod ring;
mod selector;
mod tuning;

#[cfg(test)]
mod tests;

pub use cluster::{Cluster, Fabric};
pub use discovery::Wiring;
pub use link::{Connect, Ends, Link};
pub use matrix::{Distance, Interconnect, Matrix, Path};
pub use model::{Cost, fastest};
pub use selector::{MOST_ISOLATED, Selector};
pub use tuning::{Fastest, MULTICAST, Tuning, Winners};

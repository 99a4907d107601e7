//! The executors, which run a job on host memory or on GPUs.

pub mod gpu;
pub mod host;

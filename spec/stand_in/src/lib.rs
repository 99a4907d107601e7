//! A stand-in for `libcuda.so.1` and `libnvidia-ml.so.1`, and for `libamdhip64.so` and `libamd_smi.so`. Its GPUs lie in host
//! memory, which processes can share, and run the gem's own kernels, compiled for the CPU. It runs queued work late and in a
//! shuffled order, and reports every use of a stream, event, function or pointer from a context that cannot reach it.
//!
//! docs/testing.md lists its machines and variables.

mod amd_smi;
mod api;
mod faults;
mod graph;
mod kernel;
mod machine;
mod memory;
mod nvml;
mod pages;
mod report;
mod schedule;
mod streams;
mod world;

/// A variable that is set to a number.
fn setting(name: &str) -> Option<u32> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

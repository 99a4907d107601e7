//! A stand-in for `libcuda.so.1`: eight GPUs in host memory, for one process. It runs queued work late and in a
//! shuffled order, and reports every use of a stream, event, function or pointer from a context that cannot reach it.
//!
//! `STAND_IN_PEERS` is `all`, `none` or `islands` (GPUs 0 to 3, and 4 to 7). `STAND_IN_LOG` names the file that gets
//! a line for each launch and each violation.

mod api;
mod graph;
mod kernel;
mod machine;
mod memory;
mod report;
mod schedule;
mod streams;
mod world;

//! `libnccl.so.2`: NCCL 2.28's C interface to [`ignis_core::communicator::stream_rank`]. It turns C's values into the engine's, and
//! errors into codes. `docs/nccl.md` says how it differs from NVIDIA's.

mod abi;
mod calls;
mod communicators;
mod errors;
mod exports;
mod group;
mod handles;
mod memory;

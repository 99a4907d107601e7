//! The Linux calls that the standard library does not have.

pub mod clock;
pub mod datagram;
pub mod descriptors;
pub mod file_lock;
pub mod futex;
pub mod identity;
pub mod interfaces;
pub mod library;
pub mod mapping;
pub mod memory;
pub mod openmp;
pub mod poll;
pub mod process;
pub mod socket;

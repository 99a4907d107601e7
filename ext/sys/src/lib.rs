//! Everything outside the process's own code: Linux, the GPU drivers, their management libraries and UCX. The engine makes
//! no raw call to any of them.

pub mod amd_smi;
mod c_binding;
pub mod caller;
pub mod gpu;
pub mod health;
pub mod nvml;
pub mod os;
pub mod ucx;

pub use caller::Caller;

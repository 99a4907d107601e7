//! Everything outside the process's own code: Linux, the CUDA driver, UCX and NVML. The engine makes no raw call to any
//! of them.

pub mod caller;
pub mod gpu;
pub mod nvml;
pub mod os;
pub mod ucx;

pub use caller::Caller;

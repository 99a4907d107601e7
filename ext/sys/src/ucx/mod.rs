//! UCX (UCP), which carries all data between nodes: its raw interface, the loaded library, and owning types.

mod census;
mod context;
mod devices;
mod library;
mod limits;
mod sys;
mod worker;

pub use context::{Summary, summary};
pub use devices::{Available, Devices};
pub use library::{Library, drop_registrations};
pub use worker::{GpuAccess, Memory, Ticket, Worker};

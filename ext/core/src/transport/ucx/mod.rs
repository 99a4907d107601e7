//! UCX (UCP), which carries all data between hosts: its raw interface, the loaded library, and owning types.

mod context;
mod library;
mod sys;
mod worker;

pub use context::{Summary, summary};
pub use library::Library;
pub use worker::{Memory, Ticket, Worker};

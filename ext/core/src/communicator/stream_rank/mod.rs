//! A rank with NCCL's rules: a call only puts work on a stream, and returns before any other rank has made it.
//!
//! A [`super::Communicator`] agrees on each call first, so that a mismatch changes nothing. Here one is found only when the streams
//! get there, and it fails the communicator. Each rank counts as a process of its group, even if several are in one.

mod address;
mod call;
mod call_log;
mod checks;
mod ending;
mod gate;
mod health;
mod meeting;
mod ordering;
mod queue;
mod route;
mod start;
mod steps;
mod through_host;
mod through_slots;

pub use address::Address;
pub use call::{Action, Call, Shape};
pub use queue::queue_group;
pub use start::Config;

use crate::exec::gpu::Status;
use address::Reservation;
use health::Health;
use ignis_error::Result;
use ignis_sys::gpu::Context;
use queue::Queue;
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Place {
    pub rank: usize,
    pub size: usize,
}

pub struct StreamRank {
    pub place: Place,
    pub context: &'static Context,
    pub config: Config,
    timeout: Duration,
    health: Arc<Health>,
    /// Where its kernels are told to give up, if any wait for other ranks.
    status: Option<Arc<Status>>,
    /// `None` once it has ended.
    queue: Mutex<Option<Queue>>,
    /// Each rank's, for a split or a shrink. A rank that is alone has none.
    addresses: Vec<Address>,
    _reservation: Option<Reservation>,
}

impl StreamRank {
    /// Why the communicator has failed, if it has. It never waits.
    pub fn check_health(&self) -> Result<()> {
        self.health.check()
    }
}

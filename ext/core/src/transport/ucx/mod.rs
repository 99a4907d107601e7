//! Between nodes, by UCX's tagged sends and receives. They need no slot, and no copy unless they are encrypted.

mod workers;

pub use workers::{DataWorkers, distrust_gpu_memory, gpu_memory_failure};

use super::{Ticket, Transfer, Transport};
use crate::control::Members;
use crate::topology::{Ends, Link};

pub static LINKS: [Link; 1] =
    [Link { name: "ucx", is_mapped: false, reason: "their processes cannot share memory, or differ in IGNIS_HOST_ID" }];

pub struct Ucx;

impl Transport for Ucx {
    fn links(&self) -> &'static [Link] {
        &LINKS
    }

    fn connect(&self, _: &Ends) -> Option<&'static Link> {
        Some(&LINKS[0])
    }

    unsafe fn start(&self, members: &Members, &Transfer { tile, worker }: &Transfer) -> Ticket {
        let Some(mut traffic) = members.network().map(|network| network.ucx_worker(worker)) else {
            return Ticket::Failed;
        };
        // SAFETY: the caller's promise. A failure halts the worker.
        unsafe { traffic.start_tile(tile) }
    }

    fn poll(&self, members: &Members, worker: usize, ticket: Ticket) -> Ticket {
        members.network().map_or(Ticket::Failed, |network| network.ucx_worker(worker).check_tile(ticket))
    }

    /// Worker 0 is left out, since every wait drives it.
    fn progress(&self, members: &Members, worker: usize) -> bool {
        worker != 0 && members.network().is_some_and(|network| network.drive(worker))
    }
}

//! Between processes on the host of one node. Each maps the others' arenas, and signals through their control segments.

mod signals;

pub use signals::{SharedSignals, check_fits};

use super::{Mapped, PeerMemory, Transport};
use crate::control::Members;
use crate::memory::{Device, Home};
use crate::topology::{Ends, Link};
use ignis_error::Result;
use ignis_sys::Caller;

static LINKS: [Link; 1] = [Link { name: "shared_memory", is_mapped: true, reason: "their processes are on one node" }];

pub struct SharedMemory;

impl Transport for SharedMemory {
    fn links(&self) -> &'static [Link] {
        &LINKS
    }

    fn connect(&self, ends: &Ends) -> Option<&'static Link> {
        (ends.devices == [Device::Host; 2] && ends.on_one_node && ends.in_one_unit && ends.may_map).then_some(&LINKS[0])
    }

    fn map(&self, members: &Members, memory: &PeerMemory, _: &mut dyn Caller) -> Result<Option<Mapped>> {
        if memory.remote.home != Home::ARENA {
            return Ok(None);
        }
        let address = members.peer(memory.process).view(memory.remote.offset, memory.bytes)?;
        Ok(Some(Mapped { address, import: None }))
    }
}

//! Between ranks in one memory of one process, where an executor needs nothing but their addresses.

use super::Transport;
use crate::memory::Device;
use crate::topology::{Ends, Link};

static LINKS: [Link; 2] = [
    Link { name: "host_memory", is_mapped: true, reason: "they are in one process's memory" },
    Link { name: "device_memory", is_mapped: true, reason: "they share a GPU in one process" },
];

pub struct Local;

impl Transport for Local {
    fn links(&self) -> &'static [Link] {
        &LINKS
    }

    fn connect(&self, ends: &Ends) -> Option<&'static Link> {
        let [on_host, on_gpu] = &LINKS;
        let link = if ends.devices[0] == Device::Host { on_host } else { on_gpu };
        (ends.in_one_process && ends.in_one_unit && ends.may_map).then_some(link)
    }
}

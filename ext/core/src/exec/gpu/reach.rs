//! Whether the GPUs of one process can address another library's tensors. Peer access does not settle that.

use super::Engine;
use crate::memory::{Device, Span};
use crate::topology::Selector;
use ignis_error::Result;

/// An allocator that never reuses its allocations must not fill the memory with their ids.
const MOST_REMEMBERED: usize = 1 << 16;

impl Engine {
    /// Whether every unit that has peer access to a span's GPU can address that span. A yes is remembered for its allocation,
    /// while a no is not, since a pool may be opened to peers later.
    pub fn peers_reach<'a>(&mut self, spans: impl Iterator<Item = &'a Span>, selector: &Selector) -> Result<bool> {
        let units = &self.resources.units.all;
        if units.len() == 1 {
            return Ok(true);
        }
        if self.reachable.len() > MOST_REMEMBERED {
            self.reachable.clear();
        }
        for span in spans.filter(|span| span.home.is_none() && span.bytes() > 0) {
            let Device::Gpu(id) = span.device() else { continue };
            if span.allocation_id.is_some_and(|allocation| self.reachable.contains(&allocation)) {
                continue;
            }
            let has_access = |device| selector.matrix().path(device, id).is_none_or(|path| path.is_mapped());
            for unit in units.iter().filter(|unit| has_access(unit.context.device)) {
                if !unit.context.reaches(span.address())? {
                    return Ok(false);
                }
            }
            self.reachable.extend(span.allocation_id);
        }
        Ok(true)
    }
}

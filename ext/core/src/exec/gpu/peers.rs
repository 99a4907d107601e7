//! What a process must learn of the units that other processes launch for. All ask at the same points.

use crate::memory::Allocation;
use ignis_error::Result;
use ignis_sys::Caller;
use std::sync::Arc;

pub trait Peers {
    /// The least of every process's value.
    fn least(&mut self, value: usize, caller: &mut dyn Caller) -> Result<usize>;

    /// The address here of every unit's memory, or 0 for none, given the memory of this process's units.
    fn addresses(&mut self, own: &[Option<Arc<Allocation>>], caller: &mut dyn Caller) -> Result<Vec<u64>>;
}

/// For a process that launches for every unit.
pub struct Alone;

impl Peers for Alone {
    fn least(&mut self, value: usize, _: &mut dyn Caller) -> Result<usize> {
        Ok(value)
    }

    fn addresses(&mut self, own: &[Option<Arc<Allocation>>], _: &mut dyn Caller) -> Result<Vec<u64>> {
        Ok(own.iter().map(|memory| memory.as_ref().map_or(0, |memory| memory.address())).collect())
    }
}

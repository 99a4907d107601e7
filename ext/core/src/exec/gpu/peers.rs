//! What a process must learn of the units that other processes launch for. All ask at the same points.

use crate::ipc::descriptor_server::Handle;
use crate::memory::Allocation;
use ignis_error::Result;
use ignis_sys::Caller;
use std::sync::Arc;

pub trait Peers {
    /// The least of every process's value.
    fn least(&mut self, value: usize, caller: &mut dyn Caller) -> Result<usize>;

    /// The address here of every unit's memory, or 0 for none, given the memory of this process's units.
    fn addresses(&mut self, own: &[Option<Arc<Allocation>>], caller: &mut dyn Caller) -> Result<Vec<u64>>;

    /// The complaint of the first process that has one.
    fn first_complaint(&mut self, own: Option<String>, caller: &mut dyn Caller) -> Result<Option<String>>;

    /// Gives all other processes the descriptor of the one that has any.
    fn hand_round(&mut self, own: Option<Handle>, caller: &mut dyn Caller) -> Result<Option<Handle>>;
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

    fn first_complaint(&mut self, own: Option<String>, _: &mut dyn Caller) -> Result<Option<String>> {
        Ok(own)
    }

    fn hand_round(&mut self, _: Option<Handle>, _: &mut dyn Caller) -> Result<Option<Handle>> {
        Ok(None)
    }
}

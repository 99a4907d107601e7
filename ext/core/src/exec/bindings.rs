//! The addresses that a job runs on.

use ignis_plan::job::{Place, Region};

/// The address of each of a job's regions in this process.
#[derive(Clone, Copy)]
pub struct Bindings<'a> {
    tensors: &'a [u64],
    /// By rank and by [`ignis_plan::job::Memory`].
    staging: &'a [[u64; 2]],
}

impl<'a> Bindings<'a> {
    /// # Safety
    /// Every place that a job touches through these must be valid memory until the job has run, and a target writable.
    pub unsafe fn new(tensors: &'a [u64], staging: &'a [[u64; 2]]) -> Self {
        Self { tensors, staging }
    }

    #[inline]
    pub fn address(self, place: Place) -> u64 {
        let start = match place.region {
            Region::Nowhere => 0,
            Region::Tensor(number) => self.tensors[number],
            Region::Staging(memory) => self.staging[place.rank][memory as usize],
        };
        start + place.offset as u64
    }

    /// A copy, for a job that runs later or in another thread.
    pub fn to_owned(self) -> OwnedBindings {
        OwnedBindings { tensors: self.tensors.into(), staging: self.staging.into() }
    }
}

pub struct OwnedBindings {
    tensors: Vec<u64>,
    staging: Vec<[u64; 2]>,
}

impl OwnedBindings {
    pub fn get(&self) -> Bindings<'_> {
        Bindings { tensors: &self.tensors, staging: &self.staging }
    }
}

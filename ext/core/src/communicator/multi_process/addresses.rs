//! Finds the address in this process of every tensor and staging memory that a call between processes touches.

use super::MultiProcess;
use super::across::staging_share;
use super::call::Call;
use super::offer::RemoteAddress;
use super::prepare::GPU_STAGING_BYTES;
use super::schedule::Schedule;
use super::setup::Route;
use crate::communicator::request::Request;
use crate::control::Members;
use crate::exec::Bindings;
use crate::memory::{self, Home};
use crate::transport::Import;
use ignis_error::Result;
use ignis_plan::job::Region;
use ignis_sys::Caller;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::num::NonZeroU64;

/// The addresses of a prepared call's regions. One that this process never touches is 0.
pub struct Addresses {
    tensors: Vec<u64>,
    /// By rank.
    pub staging: Vec<u64>,
    /// Each of this process's tensors: its number in the whole call, and in the process's request.
    own: Vec<(usize, usize)>,
}

impl Addresses {
    /// With none of the other processes' tensors.
    pub fn new(call: &Call, me: usize, request: &Request) -> Self {
        let own = call.origins.iter().enumerate().filter(|(_, origin)| origin.process == me);
        let own = own.map(|(index, origin)| (index, origin.number)).collect();
        let mut addresses = Self { tensors: vec![0; call.origins.len()], staging: vec![], own };
        addresses.bind(request);
        addresses
    }

    /// Takes this process's tensors from a request of the prepared call's shape.
    #[inline]
    pub fn bind(&mut self, request: &Request) {
        for &(index, number) in &self.own {
            let span = request.inputs.get(number).unwrap_or_else(|| &request.outputs[number - request.inputs.len()]);
            self.tensors[index] = span.address();
        }
    }

    /// # Safety
    /// All processes must have agreed to run the prepared call, and this one must have bound its request.
    pub unsafe fn bindings(&self) -> Bindings<'_> {
        // SAFETY: the caller's promise.
        unsafe { self.with_staging(&self.staging) }
    }

    /// # Safety
    /// As for [`Self::bindings`], and `staging` must have what the job needs of each rank.
    pub unsafe fn with_staging<'a>(&'a self, staging: &'a [u64]) -> Bindings<'a> {
        // SAFETY: the caller's promise. A peer's Buffer is in that peer's key, so the call id vouches for it.
        unsafe { Bindings::new(&self.tensors, staging) }
    }
}

/// Maps other processes' memory, and keeps the GPU slabs that this takes.
struct Mapper<'a> {
    members: &'a Members,
    gpus: &'a [usize],
    imports: FxHashMap<(usize, NonZeroU64), Import>,
}

impl Mapper<'_> {
    fn map(&mut self, process: usize, remote: RemoteAddress, bytes: usize, caller: &mut dyn Caller) -> Result<u64> {
        if remote.home == Home::ARENA {
            return self.members.peer(process).view(remote.offset, bytes);
        }
        let import = match self.imports.entry((process, remote.home)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.members.import(process, remote.home, self.gpus, caller)?),
        };
        Ok(import.address() + remote.offset)
    }
}

impl MultiProcess {
    /// Maps what the schedule touches of other processes' memory. Also returns the GPU slabs that this takes. With
    /// `on_gpus`, staging memory is the GPUs' own.
    pub(super) fn map_schedule(
        &mut self,
        call: &Call,
        request: &Request,
        schedule: &Schedule,
        on_gpus: bool,
        caller: &mut dyn Caller,
    ) -> Result<(Addresses, Vec<Import>)> {
        let on_gpu_staging = if on_gpus && schedule.stages() { self.share_staging(schedule, caller)? } else { vec![] };
        let members = &*self.group.members;
        let mut mapper = Mapper { members, gpus: &self.setup.distinct, imports: FxHashMap::default() };
        let mut addresses = Addresses::new(call, members.me, request);
        addresses.staging = vec![0; self.ranks.size];

        let works = !matches!(self.setup.route, Route::CudaIpc { launches: false, .. });
        for place in schedule.places(works) {
            let process = members.ranks.process_of(place.rank);
            match place.region {
                _ if !members.is_near(process) => {}
                Region::Tensor(number) if process != members.me && addresses.tensors[number] == 0 => {
                    let origin = call.origins[number];
                    if let Some(remote) = origin.remote {
                        addresses.tensors[number] = mapper.map(process, remote, origin.bytes, caller)?;
                    }
                }
                Region::Staging if addresses.staging[place.rank] == 0 => {
                    addresses.staging[place.rank] = match on_gpu_staging.get(place.rank).copied().flatten() {
                        Some((_, address)) if process == members.me => address,
                        Some((home, address)) => mapper.map(process, RemoteAddress::new(home, address), 0, caller)?,
                        None => {
                            let share = (place.rank - members.ranks.first_of(process)) * staging_share(&members.ranks);
                            members.segment(process).staging.0.address() + share as u64
                        }
                    };
                }
                _ => {}
            }
        }
        Ok((addresses, mapper.imports.into_values().collect()))
    }

    /// Grows each local rank's staging memory to what the call needs. Returns where every rank's is.
    fn share_staging(&mut self, schedule: &Schedule, caller: &mut dyn Caller) -> Result<Vec<Option<(Home, u64)>>> {
        let needs = &schedule.staging_bytes[self.ranks.first..];
        for ((memory, &bytes), &device) in self.staging.iter_mut().zip(needs).zip(&self.ranks.devices) {
            if memory.as_ref().map_or(0, |memory| memory.bytes()) < bytes {
                *memory = Some(memory::allocate(
                    device,
                    bytes.next_power_of_two().min(GPU_STAGING_BYTES).max(bytes),
                    caller,
                )?);
            }
        }

        let own: Vec<_> = self
            .staging
            .iter()
            .map(|memory| memory.as_ref().and_then(|memory| Some((memory.home()?, memory.address()))))
            .collect();
        Ok(self.group.gather("staging memory", &own, caller)?.concat())
    }
}

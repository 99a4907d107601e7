//! Finds the address in this process of every tensor and staging memory that a call between processes touches.

use super::MultiProcess;
use super::across::staging_share;
use super::call::Call;
use super::prepare::GPU_STAGING_BYTES;
use crate::communicator::request::Request;
use crate::exec::Bindings;
use crate::ipc::Import;
use crate::memory::{self, Home};
use crate::transport::{self, PeerMemory, RemoteAddress};
use ignis_error::Result;
use ignis_plan::job::{Memory, Region};
use ignis_plan::staging::Schedule;
use ignis_sys::Caller;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The addresses of a prepared call's regions. One that this process never touches is 0.
#[derive(Default)]
pub struct Addresses {
    tensors: Vec<u64>,
    /// By rank and by [`Memory`].
    pub staging: Vec<[u64; 2]>,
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
    pub unsafe fn with_staging<'a>(&'a self, staging: &'a [[u64; 2]]) -> Bindings<'a> {
        // SAFETY: the caller's promise. A peer's Buffer is in that peer's key, so the call id vouches for it.
        unsafe { Bindings::new(&self.tensors, staging) }
    }
}

impl MultiProcess {
    /// Maps what this process's share touches of other processes' memory. Also returns the GPU slabs that this takes.
    pub(super) fn map_schedule(
        &mut self,
        call: &Call,
        request: &Request,
        schedule: &Schedule,
        caller: &mut dyn Caller,
    ) -> Result<(Addresses, Vec<Import>)> {
        let gpu_staging = if schedule.uses(Memory::Gpu) { self.share_staging(schedule, caller)? } else { vec![] };
        let (members, gpus) = (&*self.group.members, &self.setup.distinct);
        let mut imports = FxHashMap::default();
        let mut map = |process: usize, remote: RemoteAddress, bytes: usize| -> Result<u64> {
            let mapped = transport::map(members, &PeerMemory { process, remote, bytes, gpus }, caller)?;
            imports.extend(mapped.import.map(|import| (Arc::as_ptr(&import), import)));
            Ok(mapped.address)
        };
        let mut addresses = Addresses::new(call, members.me, request);
        addresses.staging = vec![[0; 2]; self.ranks.size];
        let host_share = staging_share(&members.ranks);

        for place in schedule.shares[0].places(self.setup.links.works()) {
            let process = members.ranks.process_of(place.rank);
            let [on_host, on_gpu] = &mut addresses.staging[place.rank];
            match place.region {
                _ if !members.is_near(process) => {}
                Region::Tensor(number) if process != members.me && addresses.tensors[number] == 0 => {
                    let origin = call.origins[number];
                    if let Some(remote) = origin.remote {
                        addresses.tensors[number] = map(process, remote, origin.bytes)?;
                    }
                }
                Region::Staging(Memory::Host) => {
                    let share = (place.rank - members.ranks.first_of(process)) * host_share;
                    *on_host = members.segment(process).staging.0.address() + share as u64;
                }
                Region::Staging(Memory::Gpu) if *on_gpu == 0 => {
                    if let Some((home, address)) = gpu_staging[place.rank] {
                        *on_gpu = if process == members.me {
                            address
                        } else {
                            map(process, RemoteAddress::new(home, address), 0)?
                        };
                    }
                }
                _ => {}
            }
        }
        Ok((addresses, imports.into_values().collect()))
    }

    /// Grows each local rank's staging memory on its GPU to what the call needs. Returns where every rank's is.
    fn share_staging(&mut self, schedule: &Schedule, caller: &mut dyn Caller) -> Result<Vec<Option<(Home, u64)>>> {
        let needs = &schedule.staging_bytes[self.ranks.first..];
        for ((memory, &[_, bytes]), &device) in self.staging.iter_mut().zip(needs).zip(&self.ranks.devices) {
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

//! Calls that go through slots: with a process a GPU, all that take the direct algorithm but long ones on Buffers.

use super::call::Call;
use super::gpus::Gpus;
use super::links::Links;
use super::prepare::{Agreed, Work};
use super::{Made, MultiProcess, gpu_lock};
use crate::communicator::cache::Slot;
use crate::communicator::request::Request;
use crate::control::Group;
use crate::exec::gpu::message::MessageKernel;
use crate::exec::gpu::slots::{Areas, SlotJobs, SlotLaunches, Slots};
use crate::memory::{Allocation, Span};
use crate::settings::Settings;
use crate::transport::{RemoteAddress, pinned};
use ignis_error::{Result, bail};
use ignis_plan::job::{Job, Memory};
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use std::sync::Arc;

/// From this many bytes on, addressing a peer's Buffers saves more than its two barriers cost.
pub const ADDRESSED_FROM: usize = 4 << 20;

/// A communicator's slots, and the GPU memory of this process that they lie in.
pub struct OwnSlots {
    pub slots: Slots,
    pub area: Arc<Allocation>,
    pub message_kernel: MessageKernel,
}

impl OwnSlots {
    /// Maps the areas of all ranks that this one has links to. Every process must call it.
    pub fn open(
        group: &mut Group,
        (gpus, links): (&mut Gpus, &Links),
        settings: &Settings,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let (members, context) = (group.members.clone(), gpus.own_stream().context);
        let area = Slots::new_area(context, caller)?;
        let message_kernel = gpus.engine.message_kernel(caller)?;
        let own = (area.home().map(|home| RemoteAddress::new(home, area.address())), gpus.engine.slot_blocks(caller)?);
        let all = group.gather("initialize!", &own, caller)?;

        let mut addresses = vec![[0; 2]; members.count()];
        for (process, (remote, _)) in all.iter().enumerate() {
            if links.shared_launch.is_none() {
                addresses[process][Memory::Host as usize] = context.address_of(pinned::slot_area(&members, process))?;
            }
            addresses[process][Memory::Gpu as usize] = match remote {
                _ if process == members.me => area.address(),
                Some(remote) if links.maps(members.me, process) => {
                    gpus.lasting.keep(members.import(process, remote.home, &[context.device], caller)?) + remote.offset
                }
                _ => 0,
            };
        }
        let mapped = (0..members.count()).map(|process| links.mappers_of(process)).collect();
        let blocks = all.iter().map(|&(_, blocks)| blocks).fold(usize::MAX, usize::min);
        let most_tile_bytes = settings.tile_bytes.map_or(usize::MAX, |tile| tile.saturating_mul(16));
        Ok(Self {
            slots: Slots { areas: Areas { me: members.me, addresses, mapped }, blocks, most_tile_bytes },
            area,
            message_kernel,
        })
    }
}

impl MultiProcess {
    /// Whether this process asks for slots. The call takes them if any does.
    #[inline]
    pub(super) fn asks_for_slots(&self, request: &Request) -> bool {
        let is_addressable = || {
            request.tensors().all(|span| span.home.is_some())
                && request.tensors().map(Span::bytes).sum::<usize>() >= ADDRESSED_FROM
                && self.setup.links.shared_launch.is_some()
                && request.order.capture.is_none()
        };
        self.setup.links.has_slots && request.may_be_direct() && !is_addressable()
    }

    pub fn has_slots(&self) -> bool {
        self.setup.links.has_slots
    }

    pub(super) fn prepare_slots(
        &mut self,
        (call, jobs): (&Call, &[Job]),
        request: &Request,
        caller: &mut dyn Caller,
    ) -> Result<SlotLaunches> {
        for job in jobs {
            self.setup.planner.log_slots(request.kind, job)?;
        }
        let (Some(gpus), Some(own)) = (&mut self.setup.gpus, &self.setup.slots) else { return no_slots() };
        let own_number = &|number: usize| call.origins[number].number;
        let jobs = SlotJobs { jobs, tensors: request.tensors().count(), own_number };
        gpus.engine.set_captured(request.order.capture.is_some());
        let launches = gpus.engine.prepare_slots(&own.slots, &jobs, caller);
        gpus.engine.set_captured(false);
        let launches = launches?;
        // A process that has failed above refuses this round, so all go ahead or none does.
        self.group.gather(request.kind.name(), &(), caller)?;
        Ok(launches)
    }

    pub(super) fn run_slots(
        &mut self,
        slot: Slot,
        request: &Request,
        made: &Made,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let (Some(gpus), Some(own), Some(Agreed { work: Work::Slots(launches), .. })) =
            (&mut self.setup.gpus, &self.setup.slots, &mut self.cache.get(slot).agreed)
        else {
            return no_slots();
        };
        if launches.is_empty() {
            return Ok(());
        }
        launches.sign(self.group.round());
        let held: KeepAlive = Box::new((caller.keep_alive(), made.clone(), launches.held.clone(), own.area.clone()));
        if let Some(capture) = request.order.capture {
            // A peer's replay writes here whether or not this process still has the communicator.
            self.group.members.keep_for_peers(own.area.clone());
            // SAFETY: the request is of the prepared call's shape, and `held` keeps its tensors.
            return unsafe { gpus.record_slots(launches, request, capture, held) };
        }
        let _gpu_lock = gpu_lock::take(&mut self.group, caller)?;
        let seq = self.group.take_seqs(1);
        self.group.members.commit(seq)?;
        // SAFETY: as above.
        unsafe { gpus.run_slots(launches, request, seq, held, caller) }
    }
}

fn no_slots<T>() -> Result<T> {
    bail!(Communicator, "Internal error: a call has no slots to go through; please report it")
}

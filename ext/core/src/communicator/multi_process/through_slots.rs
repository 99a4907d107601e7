//! Calls that go through slots: with a process a GPU, all that take the direct algorithm but long ones on Buffers.

use super::call::Call;
use super::gpus::{Ending, Gpus};
use super::links::Links;
use super::setup::{Others, Setup};
use super::{Made, MultiProcess, gpu_lock};
use crate::communicator::request::Request;
use crate::control::Group;
use crate::exec::gpu::Module;
use crate::exec::gpu::slots::{Areas, SlotJobs, SlotLaunches, Slots};
use crate::memory::Span;
use crate::settings::Settings;
use crate::transport::{RemoteAddress, pinned};
use ignis_error::{Result, bail};
use ignis_plan::job::{Job, Memory};
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;

/// From this many bytes on, addressing a peer's Buffers saves more than its two barriers cost.
pub const ADDRESSED_FROM: usize = 4 << 20;

/// Maps the slot areas of all ranks that this one has links to. Every process must call it.
pub fn open_slots(
    group: &mut Group,
    (gpus, links): (&mut Gpus, &Links),
    settings: &Settings,
    caller: &mut dyn Caller,
) -> Result<Slots> {
    let (members, context) = (group.members.clone(), gpus.own_stream().context);
    let area = Slots::new_area(context, caller)?;
    // A peer's message or replay writes here whether or not this process still has the communicator.
    members.keep_for_peers(area.clone());
    let message_kernel = gpus.engine.slot_kernel(Module::Message, caller)?;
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
    let mapped = (0..members.count()).map(|process| links.mappers_of(process).first_word()).collect();
    let blocks = all.iter().map(|&(_, blocks)| blocks).fold(usize::MAX, usize::min);
    let areas = Areas { me: members.me, addresses, mapped };
    Ok(Slots { areas, blocks, most_tile_bytes: settings.most_window_bytes(), message_kernel })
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
                && !self.setup.planner.may_multicast(request)
        };
        self.setup.slots.is_some() && request.may_be_direct() && !is_addressable()
    }

    /// The blocks of a launch through slots, if there are any slots.
    pub fn slot_blocks(&self) -> Option<usize> {
        self.setup.slots.as_ref().map(|slots| slots.blocks)
    }

    pub(super) fn prepare_slots(
        &mut self,
        (call, jobs): (&Call, &[Job]),
        request: &Request,
        caller: &mut dyn Caller,
    ) -> Result<SlotLaunches> {
        let Setup { gpus: Some(gpus), slots: Some(slots), planner, distinct, .. } = &mut self.setup else {
            return no_slots();
        };
        let peers = &mut Others { group: &mut self.group, lasting: &gpus.lasting, devices: distinct, launches: true };
        let multicast = planner.multicast_for((request, jobs), (&mut gpus.engine, Some(slots)), peers, caller)?;
        if multicast.is_none() {
            jobs.iter().try_for_each(|job| planner.log_slots(request.kind, job))?;
        }
        let own_number = &|number: usize| call.origins[number].number;
        let jobs = SlotJobs { jobs, tensors: request.tensors().count(), own_number };
        gpus.engine.set_captured(request.order.capture.is_some());
        let launches = match &multicast {
            Some(multicast) => gpus.engine.prepare_multicast((multicast, 0), &jobs, caller),
            None => gpus.engine.prepare_slots(slots, &jobs, caller),
        };
        gpus.engine.set_captured(false);
        let launches = launches?;
        // A process that has failed above refuses this round, so all go ahead or none does.
        self.group.gather(request.kind.name(), &(), caller)?;
        Ok(launches)
    }
}

/// Runs or records a call that the group has just agreed on. `made` are the outputs that it has made.
pub fn run(
    launches: &mut SlotLaunches,
    (group, gpus): (&mut Group, &mut Gpus),
    (request, made): (&Request, &Made),
    caller: &mut dyn Caller,
) -> Result<()> {
    if launches.is_empty() {
        return Ok(());
    }
    launches.sign(group.round());
    let held: KeepAlive =
        Box::new((caller.keep_alive(), made.clone(), launches.held.clone(), gpus.engine.multicast.clone()));
    if let Some(capture) = request.order.capture {
        // SAFETY: the request is of the prepared call's shape, and `held` keeps its tensors.
        return unsafe { gpus.record_slots(launches, request, capture, held) };
    }
    let _gpu_lock = gpu_lock::take(group, caller)?;
    let seq = group.take_seqs(1);
    group.members.commit(seq)?;
    // SAFETY: as above.
    unsafe { gpus.run_slots(launches, request, Ending::At(seq), held, caller) }
}

pub fn no_slots<T>() -> Result<T> {
    bail!(Communicator, "Internal error: a call has no slots to go through; please report it")
}

//! Makes the launches of a call through slots. It may load and allocate, but writes no tensor.

use super::abi::SlotCall;
use super::{Areas, SlotKernel, SlotLaunch, SlotLaunches, Slots, eager, tiled};
use crate::exec::gpu::Engine;
use crate::exec::gpu::abi::INLINE_WORDS;
use crate::exec::gpu::kernels::{Module, uses_hopper};
use crate::exec::gpu::launch::Arithmetic;
use crate::memory::{self, Allocation, Device};
use bytemuck::Zeroable;
use ignis_error::Result;
use ignis_plan::job::{Job, Place, Region};
use ignis_plan::{DType, Reduction};
use ignis_sys::Caller;
use std::sync::Arc;

/// A call that all processes have agreed on.
pub struct SlotJobs<'a> {
    pub jobs: &'a [Job],
    /// How many tensors this process has in it.
    pub tensors: usize,
    /// Takes a tensor's number in a job to its number among those.
    pub own_number: &'a (dyn Fn(usize) -> usize + Sync),
}

impl SlotJobs<'_> {
    /// That of the place's tensor, among this process's.
    pub(super) fn number_of(&self, place: Place) -> usize {
        match place.region {
            Region::Tensor(number) => (self.own_number)(number),
            _ => unreachable!("a job moves only tensors"),
        }
    }
}

/// How one job is launched.
pub struct Layout {
    pub module: fn(Option<DType>) -> Module,
    pub blocks: usize,
    pub threads: usize,
    pub call: SlotCall,
    pub patches: Vec<Patch>,
    /// One that names tensors by number, or none.
    pub table: Vec<u64>,
}

/// A word of the parameter that takes the address of a place.
pub struct Patch {
    pub word: usize,
    pub place: Place,
}

impl Engine {
    /// The blocks that a launch may have here. It also loads what no dtype decides, since loading waits for the GPU.
    pub fn slot_blocks(&mut self, caller: &mut dyn Caller) -> Result<usize> {
        for module in [Module::Eager(None), Module::Slots(None)] {
            self.resources.kernels(module, caller)?;
        }
        Ok(self.spinning_blocks())
    }

    pub fn slot_kernel(&mut self, module: Module, caller: &mut dyn Caller) -> Result<SlotKernel> {
        self.slot_kernel_of(0, module, caller)
    }

    fn slot_kernel_of(&mut self, unit: usize, module: Module, caller: &mut dyn Caller) -> Result<SlotKernel> {
        let may_overlap = uses_hopper(self.resources.units.all[unit].context, self.resources.settings.portable_kernels);
        Ok(SlotKernel { kernel: self.resources.kernels(module, caller)?[unit].kernel, may_overlap })
    }

    pub fn prepare_slots(&mut self, slots: &Slots, call: &SlotJobs, caller: &mut dyn Caller) -> Result<SlotLaunches> {
        let lay_out = |job: &Job, parameter| match eager::lay_out(job, slots, parameter)? {
            Some(layout) => Ok(layout),
            None => tiled::lay_out(job, slots, parameter, &|place| call.number_of(place)),
        };
        self.prepare_layouts((0, &slots.areas), call, &lay_out, caller)
    }

    /// For one of this process's units, with the areas as it sees them.
    pub(super) fn prepare_layouts(
        &mut self,
        (unit, areas): (usize, &Areas),
        call: &SlotJobs,
        lay_out: &(dyn Fn(&Job, SlotCall) -> Result<Layout> + Sync),
        caller: &mut dyn Caller,
    ) -> Result<SlotLaunches> {
        let mut prepared = SlotLaunches::default();
        for job in call.jobs.iter().filter(|job| !job.is_idle()) {
            let parameter = self.slot_call(areas, job.reduction);
            let layout = caller.once(|| lay_out(job, parameter))?;
            let module = (layout.module)(job.reduction.map(|reduction| reduction.dtype));
            let mut launch = SlotLaunch {
                kernel: self.slot_kernel_of(unit, module, caller)?,
                blocks: layout.blocks,
                threads: layout.threads,
                call: layout.call,
                addresses: layout
                    .patches
                    .iter()
                    .map(|it| [it.word, call.number_of(it.place), it.place.offset])
                    .collect(),
            };
            if !layout.table.is_empty() {
                self.place_tensors(unit, &mut launch, call.tensors, &mut prepared, caller)?;
                self.place_table(unit, &mut launch.call, &layout.table, caller)?;
            }
            prepared.launches.push(launch);
        }
        Ok(SlotLaunches { held: std::mem::take(&mut self.resources.held).into(), ..prepared })
    }

    /// The parameter as far as all slot kernels share it.
    pub(super) fn slot_call(&self, areas: &Areas, reduction: Option<Reduction>) -> SlotCall {
        let (me, ranks) = (areas.me, areas.ranks());
        let Arithmetic { op, divisor, reciprocal, scale, scales } = Arithmetic::new(reduction, ranks);
        let mut call = SlotCall {
            state: areas.mailbox(me, me),
            status: self.status().address(),
            timeout_ns: self.status().timeout_ns(),
            op,
            divisor,
            reciprocal,
            scale,
            scales,
            ranks: ranks as u32,
            me: me as u32,
            table_start: 2 * ranks as u32,
            ..SlotCall::zeroed()
        };
        for (peer, words) in call.words.chunks_mut(2).take(ranks).enumerate() {
            words.copy_from_slice(&[areas.mailbox(me, peer), areas.mailbox(peer, me)]);
        }
        call
    }

    /// Finds room for the addresses of that many tensors: in the launch, or else in memory that all of the call's launches share.
    fn place_tensors(
        &mut self,
        unit: usize,
        launch: &mut SlotLaunch,
        count: usize,
        prepared: &mut SlotLaunches,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let first = launch.call.table_start as usize;
        if first + count <= INLINE_WORDS {
            launch.addresses.extend((0..count).map(|number| [first + number, number, 0]));
            launch.call.table_start += count as u32;
            return Ok(());
        }
        let (kernel, address) = match prepared.spilled_tensors {
            Some(known) => known,
            None => (
                self.resources.kernels(Module::Spill, caller)?[unit].kernel,
                self.hold_words(unit, count, caller)?.address(),
            ),
        };
        (prepared.spilled_tensors, launch.call.spilled_tensors) = (Some((kernel, address)), address);
        Ok(())
    }

    fn place_table(&mut self, unit: usize, call: &mut SlotCall, table: &[u64], caller: &mut dyn Caller) -> Result<()> {
        if let Some(words) = call.words[call.table_start as usize..].get_mut(..table.len()) {
            words.copy_from_slice(table);
            return Ok(());
        }
        let (memory, context) = (self.hold_words(unit, table.len(), caller)?, self.resources.units.all[unit].context);
        call.spilled_table = memory.address();
        caller.once(|| memory.upload(context, bytemuck::cast_slice(table)))
    }

    /// GPU memory for the call that is being prepared.
    fn hold_words(&mut self, unit: usize, count: usize, caller: &mut dyn Caller) -> Result<Arc<Allocation>> {
        let memory = memory::allocate(Device::Gpu(self.resources.units.all[unit].context.device), 8 * count, caller)?;
        self.resources.held.push(memory.clone());
        Ok(memory)
    }
}

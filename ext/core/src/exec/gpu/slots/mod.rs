//! Calls between processes of one rank each, as one launch a job that moves the tensors through slots. No peer addresses a tensor,
//! so it may come from any allocator, and a prepared call takes its tensors' addresses anew at each launch.

mod abi;
mod area;
mod grid;
mod table;

pub use area::{AREA_BYTES, Areas};

use super::abi::INLINE_WORDS;
use super::kernels::Module;
use super::launch::{Arithmetic, spill};
use super::{Engine, fences, ordering};
use crate::memory::in_flight::Completion;
use crate::memory::{self, Allocation, Device, Span};
use abi::SlotCall;
use bytemuck::Zeroable;
use grid::{Grid, Limits};
use ignis_error::Result;
use ignis_plan::job::Job;
use ignis_plan::slots::Protocol;
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::{Capture, Context, Kernel, Stream, launch_lock};
use std::sync::Arc;
use table::Table;

/// What a communicator keeps for such calls.
pub struct Slots {
    areas: Areas,
    limits: Limits,
}

/// A call's launches, ready to run on any tensors of its shape.
#[derive(Default)]
pub struct SlotLaunches {
    launches: Vec<SlotLaunch>,
    /// For a call with too many tensors to name in a launch: the kernel that writes their addresses, and where to.
    spilled_tensors: Option<(Kernel, u64)>,
    /// The GPU memory that the launches read.
    pub held: Arc<[Arc<Allocation>]>,
}

struct SlotLaunch {
    kernel: Kernel,
    blocks: usize,
    threads: usize,
    call: SlotCall,
}

/// A call that all processes have agreed on.
pub struct SlotJobs<'a> {
    pub jobs: &'a [Job],
    /// The same in every process, and for no other call.
    pub call_id: u64,
    /// How many tensors this process has in it.
    pub tensors: usize,
    /// Takes a tensor's number in a job to its number among those.
    pub own_number: &'a (dyn Fn(usize) -> usize + Sync),
}

impl Slots {
    /// A fresh area on the context's GPU.
    pub fn new_area(context: &'static Context, caller: &mut dyn Caller) -> Result<Arc<Allocation>> {
        let memory = memory::allocate(Device::Gpu(context.device), AREA_BYTES, caller)?;
        caller.once(|| memory.upload(context, &vec![0; area::TILES_START]))?;
        Ok(memory)
    }

    /// `blocks` and `tile_bytes` limit every launch, and must be the same in all processes.
    pub fn new(areas: Areas, blocks: usize, tile_bytes: usize) -> Self {
        Self { areas, limits: Limits { blocks, tile_bytes } }
    }
}

impl SlotLaunches {
    pub fn is_empty(&self) -> bool {
        self.launches.is_empty()
    }

    /// Roughly the memory that they take.
    pub fn footprint(&self) -> usize {
        size_of_val(&self.launches[..]) + self.held.iter().map(|memory| memory.footprint()).sum::<usize>()
    }

    /// The last launch stores `sequence` to the address `receipt`, unless that is 0.
    ///
    /// # Safety
    /// The tensors must be of the prepared call's shape. They, `held` and the areas must be held until the stream has run the call.
    unsafe fn start<'a>(
        &mut self,
        tensors: impl Iterator<Item = &'a Span> + Clone,
        stream: Stream,
        (receipt, sequence): (u64, u64),
    ) -> Result<()> {
        if let Some((kernel, address)) = self.spilled_tensors {
            // SAFETY: `prepare_slots` has sized the memory for these tensors.
            unsafe { spill(kernel, stream, address, &Vec::from_iter(tensors.clone().map(Span::address)))? };
        }
        if let Some(SlotLaunch { call, .. }) = self.launches.last_mut() {
            (call.receipt, call.sequence) = (receipt, sequence);
        }
        for SlotLaunch { kernel, blocks, threads, call } in &mut self.launches {
            let words = &mut call.words[2 * call.ranks as usize..call.table_start as usize];
            words.iter_mut().zip(tensors.clone()).for_each(|(word, span)| *word = span.address());
            // SAFETY: the caller's promise, and `SlotCall` is the parameter of both kernels.
            unsafe { kernel.launch(stream, *blocks, *threads, call)? };
        }
        Ok(())
    }
}

impl Engine {
    /// The blocks that a launch may have here. It also loads what no dtype decides, since loading waits for the GPU.
    pub fn slot_blocks(&mut self, caller: &mut dyn Caller) -> Result<usize> {
        for module in [Module::Eager(None), Module::Slots(None)] {
            self.resources.kernels(module, caller)?;
        }
        let units = &self.resources.units;
        Ok((units.all[0].context.gpu.multiprocessors / units.neighbours).clamp(1, self.resources.settings.blocks_a_rank()))
    }

    pub fn prepare_slots(&mut self, slots: &Slots, call: &SlotJobs, caller: &mut dyn Caller) -> Result<SlotLaunches> {
        let context = self.resources.units.all[0].context;
        let (mut prepared, mut held) = (SlotLaunches::default(), vec![]);
        let mut allocate = |words: usize, caller: &mut dyn Caller| {
            memory::allocate(Device::Gpu(context.device), 8 * words, caller).inspect(|it| held.push(it.clone()))
        };
        let mut common = self.slot_call(&slots.areas);
        if common.table_start as usize + call.tensors <= INLINE_WORDS {
            common.table_start += call.tensors as u32;
        } else {
            common.spilled_tensors = allocate(call.tensors, caller)?.address();
            let kernel = self.resources.kernels(Module::Spill, caller)?[0].kernel;
            prepared.spilled_tensors = Some((kernel, common.spilled_tensors));
        }

        for job in call.jobs.iter().filter(|job| !job.is_idle()) {
            let (grid, table) = caller.once(|| {
                let grid = Grid::new(job, &slots.areas, slots.limits)?;
                let table = Table::new(&grid, &slots.areas, call.own_number);
                Ok((grid, table))
            })?;
            let mut parameter = SlotCall { signature: call.call_id as u32, ..fill(common, job, &grid, &table) };
            match parameter.words[common.table_start as usize..].get_mut(..table.words.len()) {
                Some(words) => words.copy_from_slice(&table.words),
                None => {
                    let memory = allocate(table.words.len(), caller)?;
                    caller.once(|| memory.upload(context, bytemuck::cast_slice(&table.words)))?;
                    parameter.spilled_table = memory.address();
                }
            }
            let module = if grid.schedule.protocol == Protocol::Eager { Module::Eager } else { Module::Slots };
            let kernel = self.resources.kernels(module(job.reduction.map(|it| it.dtype)), caller)?[0].kernel;
            prepared.launches.push(SlotLaunch { kernel, blocks: grid.blocks, threads: grid.threads, call: parameter });
        }
        Ok(SlotLaunches { held: held.into(), ..prepared })
    }

    /// What all of a communicator's launches have in common.
    fn slot_call(&self, areas: &Areas) -> SlotCall {
        let (me, ranks, status) = (areas.me, areas.ranks(), self.status());
        let mut call = SlotCall {
            state: areas.mailbox(me, me),
            status: status.address(),
            timeout_ns: status.timeout_ns(),
            ranks: ranks as u32,
            me: me as u32,
            table_start: 2 * ranks as u32,
            ..SlotCall::zeroed()
        };
        for peer in 0..ranks {
            call.words[peer] = areas.mailbox(me, peer);
            call.words[ranks + peer] = areas.mailbox(peer, me);
        }
        call
    }

    /// Queues a call whose `completion` is a count, which its last launch stores.
    ///
    /// # Safety
    /// The tensors must be of the prepared call's shape. They, its memory and the areas must be held until its completion.
    pub unsafe fn run_slots<'a>(
        &self,
        call: &mut SlotLaunches,
        tensors: impl Iterator<Item = &'a Span> + Clone,
        stream: Stream,
        receipt: (u64, u64),
        completion: &Arc<Completion>,
    ) -> Result<()> {
        let (_launching, units) = (launch_lock(), &self.resources.units);
        ordering::wait_for_other_spinners(units, &[stream])?;
        // SAFETY: the caller's promise.
        fences::between(&[stream], false, || unsafe { call.start(tensors, stream, receipt) })?;
        ordering::register_spinner(units, completion);
        Ok(())
    }

    /// Adds a call to the graph that the stream is capturing.
    ///
    /// # Safety
    /// The tensors must be of the prepared call's shape, and `held` must keep them and the areas.
    pub unsafe fn record_slots<'a>(
        &mut self,
        call: &mut SlotLaunches,
        tensors: impl Iterator<Item = &'a Span> + Clone,
        (stream, capture): (Stream, Capture),
        held: KeepAlive,
    ) -> Result<()> {
        let held = Box::new((held, call.held.clone()));
        // SAFETY: the graph holds all that the caller has promised.
        self.record_spinning(stream, capture, held, || unsafe { call.start(tensors, stream, (0, 0)) })
    }
}

fn fill(common: SlotCall, job: &Job, grid: &Grid, table: &Table) -> SlotCall {
    let Arithmetic { op, divisor, reciprocal, scale, scales } = Arithmetic::new(job.reduction, job.ranks);
    SlotCall {
        op,
        divisor,
        reciprocal,
        scale,
        scales,
        tiles: table.tiles as u64,
        batches: grid.schedule.batches.len() as u32,
        // A launch ends its phases by flags only if it has a second stage.
        stages: grid.schedule.stages.max(2) as u32,
        tile_bytes: grid.tile_bytes as u32,
        buffer_bytes: (grid.schedule.slot_count() * grid.slot_bytes) as u32,
        ..common
    }
}

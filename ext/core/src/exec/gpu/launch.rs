//! One launch on one unit, and the table that tells it where the tensors are.

use super::abi::{Call, INLINE_WORDS, SPILL_WORDS, Spill};
use super::kernels::Module;
use super::resources::Resources;
use super::table::Table;
use crate::memory::{self, Device};
use bytemuck::Zeroable;
use ignis_error::Result;
use ignis_plan::{DType, Reduction};
use ignis_sys::Caller;
use ignis_sys::gpu::{Graph, Kernel, Retired, Stream};

/// Making a graph costs about what this many launches of it save.
const RUNS_BEFORE_GRAPH: usize = 4;

/// A reduction as the kernels take it.
pub struct Arithmetic {
    pub op: u32,
    pub divisor: u32,
    pub reciprocal: u64,
    pub scale: u64,
    pub scales: u32,
}

impl Arithmetic {
    /// An average divides by `ranks`.
    pub fn new(reduction: Option<Reduction>, ranks: usize) -> Self {
        let scale = reduction.and_then(|Reduction { dtype, scale, .. }| {
            let factor = scale?.factor();
            Some(if dtype.part() == DType::Float64 { factor.to_bits() } else { (factor as f32).to_bits().into() })
        });
        Self {
            op: reduction.map_or(0, |reduction| reduction.op as u32),
            divisor: ranks as u32,
            reciprocal: (u64::MAX / ranks as u64).wrapping_add(1),
            scale: scale.unwrap_or(0),
            scales: scale.is_some().into(),
        }
    }
}

pub struct Launch {
    kernel: Kernel,
    pub blocks: usize,
    threads: usize,
    pub call: Call,
    /// A table too large to travel with the launch, until it is written, and the kernel for that.
    spill: Option<(Kernel, Vec<u64>)>,
    runs: usize,
    /// The same launch without a receipt, and with one. The inner `None` is one that the driver would not make.
    graphs: [Option<Option<Retired<Graph>>>; 2],
}

impl Launch {
    /// A launch that waits for no other. An average divides by `ranks`.
    pub fn new(
        kernel: Kernel,
        (blocks, threads): (usize, usize),
        table: &Table,
        reduction: Option<Reduction>,
        ranks: usize,
    ) -> Self {
        let Arithmetic { op, divisor, reciprocal, scale, scales } = Arithmetic::new(reduction, ranks);
        let mut call = Call {
            op,
            divisor,
            reciprocal,
            scale,
            scales,
            tiles: table.tiles as u64,
            rows: table.rows as u32,
            row_words: table.row_words() as u32,
            sources: table.shape.sources as u32,
            targets: table.shape.targets as u32,
            first_target: table.shape.first_target as u32,
            tile_bytes: table.tile_bytes as u32,
            units: 1,
            guide: table.guide.0 as u32,
            guide_shift: table.guide.1,
            ..Call::zeroed()
        };
        if let Some(words) = call.words.get_mut(..table.words.len()) {
            words.copy_from_slice(&table.words);
        }
        Self { kernel, blocks: blocks.max(1), threads, call, spill: None, runs: 0, graphs: [None, None] }
    }

    /// Finds room for a large table, and gives the launch its barrier with the other units.
    pub fn on_unit(
        mut self,
        unit: usize,
        table: Table,
        resources: &mut Resources,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        self.make_room(unit, table, resources, caller)?;
        let units = &resources.units;
        self.call.barrier = units.all[unit].barrier.address();
        self.call.units = units.count as u32;
        self.call.status = units.status.address();
        self.call.timeout_ns = units.status.timeout_ns();
        Ok(self)
    }

    fn make_room(
        &mut self,
        unit: usize,
        table: Table,
        resources: &mut Resources,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        if table.words.len() > INLINE_WORDS {
            let device = Device::Gpu(resources.units.all[unit].context.device);
            let memory = memory::allocate(device, 8 * table.words.len(), caller)?;
            self.call.spilled = memory.address();
            resources.held.push(memory);
            self.spill = Some((resources.kernels(Module::Spill, caller)?[unit].kernel, table.words.into_vec()));
        }
        Ok(())
    }

    /// Counts a run of a launch that waits for no other, and turns it into a graph once it keeps coming. The driver may
    /// wait for the GPU to make one, so none is made while `is_busy`.
    pub fn practise(&mut self, is_busy: impl FnOnce() -> bool) {
        let graph = &mut self.graphs[usize::from(self.call.receipt != 0)];
        self.runs += 1;
        if self.runs > RUNS_BEFORE_GRAPH && graph.is_none() && !is_busy() {
            // SAFETY: it is launched only by `start`.
            *graph =
                Some(unsafe { self.kernel.to_graph(self.blocks, self.threads, &self.call) }.ok().map(Retired::new));
        }
    }

    pub fn is_repeated(&self) -> bool {
        self.runs > 1
    }

    /// Must come before [`Self::start`] on the same stream. Does nothing the second time.
    ///
    /// # Safety
    /// The call's working memory must be held until the stream has run it.
    pub unsafe fn write_table(&mut self, stream: Stream) -> Result<()> {
        let Some((kernel, words)) = self.spill.take() else { return Ok(()) };
        // SAFETY: `make_room` sized the memory.
        unsafe { spill(kernel, stream, self.call.spilled, &words) }
    }

    /// # Safety
    /// The call's tensors and working memory must be held until the stream has run it.
    pub unsafe fn start(&self, stream: Stream) -> Result<()> {
        if let Some(Some(graph)) = &self.graphs[usize::from(self.call.receipt != 0)] {
            return graph.launch_alone(stream);
        }
        // SAFETY: `Call` is the parameter of both the direct and the plan kernel.
        unsafe { self.kernel.launch(stream, self.blocks, self.threads, &self.call) }
    }
}

/// Has the stream write words to GPU memory, by launches of the kernel of [`Module::Spill`].
///
/// # Safety
/// The memory must have room for them, and be held until the stream has run the launches.
pub unsafe fn spill(kernel: Kernel, stream: Stream, address: u64, words: &[u64]) -> Result<()> {
    for (words, address) in words.chunks(SPILL_WORDS).zip((address..).step_by(8 * SPILL_WORDS)) {
        let mut piece = Spill { address, count: words.len() as u64, words: [0; SPILL_WORDS] };
        piece.words[..words.len()].copy_from_slice(words);
        // SAFETY: the caller's promise, and `Spill` is that kernel's parameter.
        unsafe { kernel.launch(stream, 1, 256, &piece)? };
    }
    Ok(())
}

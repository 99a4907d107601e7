//! Runs the gem's kernels, with a coroutine for each GPU thread. A launch never blocks, so those that spin on each other
//! can take turns.

mod access;
mod block;
mod function;
mod thread;

pub use function::Function;

use crate::machine::{MACHINE, MOST_GPUS, MULTIPROCESSORS, THREADS_A_MULTIPROCESSOR};
use crate::memory::Memory;
use crate::report::{Result, log, violation};
use crate::schedule::Progress;
use access::Accesses;
use block::Block;
use std::sync::Arc;
use thread::Stack;

pub struct Launch {
    pub function: Function,
    blocks: u32,
    threads: u32,
    parameter: Vec<u64>,
    /// Whether the host watches memory for the launch's end, rather than asking the driver.
    pub is_watched: bool,
}

pub fn blocks_a_multiprocessor(threads: u32) -> u32 {
    THREADS_A_MULTIPROCESSOR / threads
}

/// What all launches of a process share.
pub struct Processors {
    pub random: fastrand::Rng,
    spare_stacks: Vec<Stack>,
    /// How many launches have ended on each GPU.
    launches: [usize; MOST_GPUS],
}

impl Default for Processors {
    fn default() -> Self {
        Self { random: fastrand::Rng::with_seed(1), spare_stacks: vec![], launches: [0; MOST_GPUS] }
    }
}

/// A launch that has begun.
pub struct Grid {
    /// Before the launch, whose parameter their threads point to.
    resident: Vec<Block>,
    launch: Arc<Launch>,
    started: u32,
    /// The GPUs whose memory it has used, apart from flags, a bit each.
    touched: u8,
}

// SAFETY: a suspended thread has only a kernel's frames on its stack, which use nothing of the host's thread.
unsafe impl Send for Grid {}

impl Grid {
    pub fn new(launch: Arc<Launch>) -> Self {
        Self { resident: vec![], launch, started: 0, touched: 0 }
    }

    /// Runs each resident block to its next barrier, as far as it gets.
    pub fn advance(&mut self, memory: &Memory, processors: &mut Processors) -> Result<Progress> {
        let Launch { ref function, blocks, threads, .. } = *self.launch;
        let device = function.context.device;
        let most_resident = *MULTIPROCESSORS * blocks_a_multiprocessor(threads);
        while self.started < blocks && self.resident.len() < most_resident as usize {
            self.resident.push(Block::new(&self.launch, self.started, processors.launches[device]));
            self.started += 1;
        }

        let mut accesses = Accesses::new(memory.seen_from(function.context));
        processors.random.shuffle(&mut self.resident);
        let mut has_moved = false;
        for block in &mut self.resident {
            has_moved |= block.advance(function, &mut accesses, processors)?;
        }
        if accesses.has_polled && blocks > most_resident {
            violation!(InvalidValue, "it polls a flag, but its {blocks} blocks cannot all be resident at once");
        }
        self.touched |= accesses.touched;
        let is_across_pcie =
            |peer| peer != device && self.touched >> peer & 1 == 1 && !MACHINE.has_nvlink(device, peer);
        if MACHINE.is_amd() && accesses.has_polled && (0..MOST_GPUS).any(is_across_pcie) {
            violation!(InvalidValue, "it trusts a flag for data across PCIe, where AMD's caches are not coherent");
        }
        self.resident.retain(|block| !block.is_done());
        if !self.resident.is_empty() || self.started < blocks {
            return Ok(if has_moved || accesses.has_written { Progress::Moved } else { Progress::Stalled });
        }

        processors.launches[device] += 1;
        let touched: String =
            (0..MOST_GPUS).filter(|id| self.touched >> id & 1 == 1).map(|id| id.to_string()).collect();
        log(format!("grid blocks={blocks}"));
        log(format!("launch kernel={} device={device} touched={touched}", function.name()));
        Ok(Progress::Done)
    }
}

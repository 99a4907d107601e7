//! Copies and folds for a thread that must not call the driver. kernels/served.cu stays on the GPU for a whole call, and takes them
//! from a ring of commands in host memory.

#[cfg(test)]
mod tests;

use super::abi::{COMMANDS, Command, CommandKind, Served};
use super::kernels::Module;
use super::launch::Arithmetic;
use super::mover::describe_mixed;
use super::{Engine, Status, fences, ordering};
use crate::memory::in_flight::Completion;
use crate::memory::{Allocation, Kind, Pool};
use crate::settings::MOST_BLOCKS;
use bytemuck::Zeroable;
use ignis_error::Result;
use ignis_reduce::{Move, Widths};
use ignis_sys::Caller;
use ignis_sys::gpu::{Kernel, Stream, launch_lock};
use smallvec::smallvec;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const THREADS: usize = 512;

/// How the ring lies in memory.
#[repr(C)]
struct Layout {
    /// The commands so far.
    posted: AtomicU64,
    /// How many of them each block has done.
    done: [AtomicU64; MOST_BLOCKS],
    commands: [Command; COMMANDS],
}

/// Only one thread posts to it.
pub struct CommandRing {
    memory: Arc<Allocation>,
    kernel: Kernel,
    blocks: usize,
    status: Arc<Status>,
}

impl CommandRing {
    fn layout(&self) -> *mut Layout {
        self.memory.address() as *mut Layout
    }

    fn posted(&self) -> &AtomicU64 {
        // SAFETY: the memory is aligned, and lives as long as `self`.
        unsafe { &(*self.layout()).posted }
    }

    fn done(&self) -> &[AtomicU64] {
        // SAFETY: as above.
        unsafe { &(&(*self.layout()).done)[..self.blocks] }
    }

    /// Whether the kernel has done that many commands.
    pub fn has_done(&self, count: u64) -> bool {
        self.done().iter().all(|done| done.load(Acquire) >= count)
    }

    pub fn count_posted(&self) -> u64 {
        self.posted().load(Relaxed)
    }

    /// A full ring empties soon, since a call's first command is waited for, and no command waits for anything.
    fn post(&self, command: Command) -> Result<()> {
        let number = self.count_posted();
        while !self.has_done((number + 1).saturating_sub(COMMANDS as u64)) {
            self.status.check()?;
            std::thread::yield_now();
        }
        // SAFETY: every block is done with the command that had this place.
        unsafe { (&raw mut (*self.layout()).commands[number as usize % COMMANDS]).write(command) };
        self.posted().store(number + 1, Release);
        Ok(())
    }

    /// A command that does nothing. Once it is done, the stream has reached the call.
    pub fn begin_call(&self) -> Result<()> {
        self.post(Command::zeroed())
    }

    /// Ends the kernel.
    pub fn end_call(&self) -> Result<()> {
        self.post(Command { kind: CommandKind::End as u32, ..Command::zeroed() })
    }

    /// # Safety
    /// As for [`super::Mover::queue`], until the command is done or the kernel has ended.
    pub unsafe fn queue(&self, work: &Move, widths: Option<Widths>) -> Result<()> {
        let reduction = work.reduction.filter(|_| work.sources.len() > 1 || widths.is_some());
        let kind = match (reduction, widths) {
            (None, _) => CommandKind::Copy,
            (Some(_), None) => CommandKind::Fold,
            (Some(_), Some(_)) => CommandKind::MixedFold,
        };
        let Arithmetic { reciprocal, scale, .. } = Arithmetic::new(reduction, work.completes.unwrap_or(1) as usize);
        let low_bits = work.sources.iter().chain(work.targets).fold(16, |bits, address| bits | address);
        self.post(Command {
            kind: kind as u32,
            element: reduction.map_or(0, |reduction| reduction.dtype.part() as u32),
            width: 1 << low_bits.trailing_zeros(),
            padding: 0,
            bytes: work.bytes as u64,
            reciprocal,
            scale,
            operands: describe_mixed(work, widths.unwrap_or_default()),
        })
    }
}

impl Engine {
    /// For the first unit.
    pub fn command_ring(&mut self, caller: &mut dyn Caller) -> Result<CommandRing> {
        let kernel = self.resources.kernels(Module::Served, caller)?[0].kernel;
        let device = self.resources.units.all[0].context.device;
        let memory = caller.once(|| Pool::of(Kind::Pinned(device))?.allocate(size_of::<Layout>()))?;
        // SAFETY: the memory is that long, and nothing else has it.
        unsafe { (memory.address() as *mut Layout).write_bytes(0, 1) };
        Ok(CommandRing { memory, kernel, blocks: self.spinning_blocks(), status: self.status().clone() })
    }

    /// Launches the kernel that carries out the ring's commands up to the next end of a call.
    ///
    /// # Safety
    /// The ring must be held until the stream has run the launch.
    pub unsafe fn serve(&mut self, ring: &CommandRing, stream: Stream) -> Result<()> {
        let (_launching, units) = (launch_lock(), &self.resources.units);
        let call = Served {
            status: ring.status.address(),
            posted: ring.posted().as_ptr() as u64,
            done: ring.done().as_ptr() as u64,
            commands: ring.memory.address() + std::mem::offset_of!(Layout, commands) as u64,
        };
        ordering::wait_for_other_spinners(units, &[stream])?;
        // SAFETY: the caller's promise, and `Served` is the kernel's parameter.
        fences::between(&[stream], false, || unsafe { ring.kernel.launch(stream, ring.blocks, THREADS, &call) })?;
        let completion = Arc::new(Completion::new(smallvec![stream.record()?]));
        ordering::register_spinner(units, &completion);
        self.previous = Some(completion);
        Ok(())
    }
}

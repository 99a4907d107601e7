//! Copies and folds for a thread that must not call the driver. kernels/served.cu stays on the GPU for a whole call, and takes them
//! from a ring of commands in host memory.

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exec::gpu::{self, Alone};
    use crate::memory::{self, Device, Span};
    use crate::settings::Settings;
    use crate::tensor;
    use ignis_plan::{DType, Op, Reduction};
    use ignis_sys::caller::Uninterruptible;
    use ignis_sys::gpu::{Context, OwnedStream};
    use std::ffi::{CStr, c_char, c_void};
    use std::time::Duration;

    unsafe extern "C" {
        fn dlsym(library: *mut c_void, name: *const c_char) -> Option<extern "C" fn(*mut u64)>;
    }

    /// ThreadSanitizer sees none of the engine's own atomics.
    fn tell_sanitizer(function: &CStr, word: &AtomicU64) {
        // SAFETY: the name is a C string, and a null library stands for the whole process.
        unsafe { dlsym(std::ptr::null_mut(), function.as_ptr()) }.inspect(|function| function(word.as_ptr()));
    }

    /// Each fold reads what the other block has written in the one before. spec/stand_in_spec.rb runs this.
    #[test]
    #[ignore = "needs the stand-in for the driver"]
    fn each_command_sees_the_one_before() -> Result<()> {
        const HALF: usize = 32 << 10;
        let (caller, timeout) = (&mut Uninterruptible, Duration::from_secs(600));
        let layout = gpu::Layout { unit_of: &[0], first_rank: 0, gpus: &[0], all_mapped: true, neighbours: 1 };
        let mut engine = Engine::new(&layout, Settings::default(), timeout, &mut Alone, caller)?;
        let (ring, stream) = (engine.command_ring(caller)?, OwnedStream::new(Context::primary(0)?, true)?);
        let memory = memory::allocate(Device::Gpu(0), 4 * HALF, caller)?;
        let [first, second, third] = [0, 1, 2].map(|index| memory.address() + (index * HALF) as u64);
        let reduction = Some(Reduction { dtype: DType::Int32, op: Op::Sum, scale: None });
        let mut found = vec![0i32; HALF];
        // SAFETY: all is held until the last copy has waited for the stream.
        unsafe {
            tensor::fill(memory.span(), &1i32.to_ne_bytes(), caller)?;
            engine.serve(&ring, stream.get())?;
            for (source, target, bytes) in [(first, third, 2 * HALF), (third + HALF as u64, second, HALF)] {
                ring.queue(
                    &Move { sources: &[source; 2], targets: &[target], bytes, reduction, completes: None },
                    None,
                )?;
                while !ring.has_done(ring.count_posted()) {}
                ring.done().iter().for_each(|done| tell_sanitizer(c"__tsan_acquire", done));
                tell_sanitizer(c"__tsan_release", ring.posted());
            }
            ring.end_call()?;
            tensor::copy(Span::new(found.as_mut_ptr() as u64, 4 * HALF, Device::Host), memory.span(), caller)?;
        }
        assert_eq!(found, [1, 4, 2, 2].map(|value| [value; HALF / 4]).concat());
        Ok(())
    }
}

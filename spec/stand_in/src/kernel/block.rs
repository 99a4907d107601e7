//! A block of GPU threads: its shared memory and its barrier.

use super::access::Accesses;
use super::thread::{Events, Outcome, Pause, Place, Running};
use super::{Function, Launch, Processors};
use crate::machine::MOST_GPUS;
use crate::report::Result;
use std::sync::atomic::AtomicU64;

/// Two addresses for each GPU, which its launches take in turn. See kernels/sanitizer.h.
static LAUNCH_EVENTS: [[AtomicU64; 2]; MOST_GPUS] = [const { [const { AtomicU64::new(0) }; 2] }; MOST_GPUS];

#[repr(C, align(16))]
struct Shared {
    /// As in kernels/thread.h.
    variables: [u8; 2 * 8192],
    barriers: [u64; 2],
}

pub struct Block {
    /// The threads that can run. One that has not begun has only its index.
    runnable: Vec<(u32, Option<Running>)>,
    at_barrier: Vec<(u32, Option<Running>)>,
    /// The votes at the barrier so far, and the outcome of the last one.
    votes: bool,
    all_voted: bool,
    place: Place,
    events: Events,
    _shared: Box<Shared>,
}

impl Block {
    /// `earlier_launches` have ended on the GPU. The launch must outlive the block.
    pub fn new(launch: &Launch, index: u32, earlier_launches: usize) -> Self {
        let mut shared = Box::new(Shared { variables: [0x5a; 2 * 8192], barriers: [0; 2] });
        let launch_event = |number: usize| LAUNCH_EVENTS[launch.function.context.device][number % 2].as_ptr().cast();
        Self {
            runnable: (0..launch.threads).map(|thread| (thread, None)).collect(),
            at_barrier: vec![],
            votes: true,
            all_voted: true,
            place: Place {
                index: 0,
                count: launch.threads,
                block_index: index,
                block_count: launch.blocks,
                shared: shared.variables.as_mut_ptr(),
                parameter: launch.parameter.as_ptr(),
            },
            events: Events {
                barriers: shared.barriers.as_ptr().cast(),
                last_launch: launch_event(earlier_launches + 1),
                this_launch: launch_event(earlier_launches),
            },
            _shared: shared,
        }
    }

    pub fn is_done(&self) -> bool {
        self.runnable.is_empty() && self.at_barrier.is_empty()
    }

    /// Gives each runnable thread a turn. Returns whether any has reached the barrier or its end.
    pub fn advance(
        &mut self,
        function: &Function,
        accesses: &mut Accesses,
        processors: &mut Processors,
    ) -> Result<bool> {
        let mut threads = std::mem::take(&mut self.runnable);
        let count = threads.len();
        if processors.random.bool() {
            threads.reverse();
        }
        for (index, running) in threads {
            let mut running = running.unwrap_or_else(|| {
                let stack = processors.spare_stacks.pop().unwrap_or_default();
                // SAFETY: the block owns its shared memory, and the launch outlives it.
                unsafe { Running::new(function.run_thread, Place { index, ..self.place }, self.events, stack) }
            });
            match running.resume(accesses, self.all_voted) {
                Outcome::Paused(Pause::Barrier { vote }) => {
                    self.votes &= vote;
                    self.at_barrier.push((index, Some(running)));
                }
                Outcome::Paused(Pause::Spinning) => self.runnable.push((index, Some(running))),
                Outcome::Paused(Pause::Fault(fault)) => return Err(fault),
                // ThreadSanitizer would take two threads' use of one stack for a race.
                Outcome::Ended(_) if function.is_sanitized => {}
                Outcome::Ended(stack) => processors.spare_stacks.push(stack),
            }
        }
        let has_moved = self.runnable.len() < count;
        if self.runnable.is_empty() {
            self.runnable = std::mem::take(&mut self.at_barrier);
            self.all_voted = std::mem::replace(&mut self.votes, true);
        }
        Ok(has_moved)
    }
}

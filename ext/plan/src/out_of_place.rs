//! Derives the out-of-place form of any in-place plan, so that an algorithm is written only once.
//!
//! A plan has no races, so under every schedule a step reads a tensor's chunk either before its first write or after it.
//! One run shows which. The first kind keeps reading the input. The second kind, and every write, goes to the output.

use crate::{Buffer, Chunk, Lane, Machine, Placement, Plan, Position, Signals, Step, Stepper};
use ignis_error::Result;
use rustc_hash::FxHashSet;
use smallvec::smallvec;

impl Plan {
    /// The plan must be a verified one of a collective that is usually in place.
    pub fn out_of_place(&self) -> Result<Self> {
        let mut rewriter = Rewriter {
            lanes: self.lanes.iter().map(|lane| Lane { rank: lane.rank, steps: vec![] }).collect(),
            written: FxHashSet::default(),
            signals: Signals::new(self),
            unreceived: vec![0; self.links.len()],
        };
        Stepper::new(self, 1).run(&mut rewriter)?;
        let Rewriter { mut lanes, written, .. } = rewriter;

        // A broadcast's root has the result from the start, and so has a lone rank.
        for rank in self.collective.targets(self.ranks, 0) {
            let unwritten = self.pieces().map(|piece| self.input(rank, piece)).filter(|chunk| !written.contains(chunk));
            let copy =
                |chunk| Step::Move { sources: smallvec![chunk], targets: smallvec![output(chunk)], completes: false };
            let steps: Vec<Step> = unwritten.map(copy).collect();
            if !steps.is_empty() {
                lanes.push(Lane { rank, steps });
            }
        }
        Ok(Self { placement: Placement::OutOfPlace, lanes, ..self.clone() })
    }
}

fn output(chunk: Chunk) -> Chunk {
    Chunk { buffer: Buffer::Output, ..chunk }
}

struct Rewriter {
    /// The new steps so far.
    lanes: Vec<Lane>,
    /// The input chunks that the in-place plan has overwritten so far.
    written: FxHashSet<Chunk>,
    signals: Signals<()>,
    /// How many sends wait on each link.
    unreceived: Vec<usize>,
}

impl Rewriter {
    fn read(&self, chunk: Chunk) -> Chunk {
        if self.written.contains(&chunk) { output(chunk) } else { chunk }
    }

    fn write(&mut self, chunk: Chunk) -> Chunk {
        if chunk.buffer == Buffer::Input {
            self.written.insert(chunk);
        }
        self.read(chunk)
    }
}

impl Machine for Rewriter {
    fn try_step(&mut self, at: Position, step: &Step) -> Result<bool> {
        let rewritten = match *step {
            Step::Move { ref sources, ref targets, completes } => {
                let new_sources = sources.iter().map(|&chunk| self.read(chunk)).collect();
                // A copy of a chunk onto itself is no write, and nothing is ordered with it.
                let changed = targets.iter().filter(|&&target| sources[..] != [target]);
                let new_targets: crate::Chunks = changed.map(|&chunk| self.write(chunk)).collect();
                if new_targets.is_empty() {
                    return Ok(true);
                }
                Step::Move { sources: new_sources, targets: new_targets, completes }
            }
            Step::Signal(channel) => {
                self.signals.signal(channel, ());
                Step::Signal(channel)
            }
            Step::Wait(channel) if self.signals.take(channel).is_none() => return Ok(false),
            Step::Wait(channel) => Step::Wait(channel),
            Step::Send { link, chunk } => {
                self.unreceived[link] += 1;
                Step::Send { link, chunk: self.read(chunk) }
            }
            Step::Recv { link, .. } if self.unreceived[link] == 0 => return Ok(false),
            Step::Recv { link, chunk } => {
                self.unreceived[link] -= 1;
                Step::Recv { link, chunk: self.write(chunk) }
            }
        };
        self.lanes[at.lane].steps.push(rewritten);
        Ok(true)
    }
}

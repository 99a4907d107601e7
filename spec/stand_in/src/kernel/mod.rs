//! The gem's kernels, run on the host. A launch never blocks, so those that spin on each other can take turns.

mod abi;
mod direct;
mod fold;
mod frame;
mod function;
mod lane;

pub use function::Function;

use crate::machine::{BLOCKS_A_MULTIPROCESSOR, DEVICES, MULTIPROCESSORS};
use crate::memory::Memory;
use crate::report::{Result, log, violation};
use crate::schedule::Progress;
use abi::Call;
use frame::Frame;
use lane::Lane;
use std::time::Instant;

const ENTRY: u64 = 1;
const EXIT: u64 = 2;

#[derive(Clone)]
enum Phase {
    Queued,
    Entering,
    /// With the blocks of a plan that have work left.
    Moving(Vec<Lane>),
    Leaving,
}

#[derive(Clone)]
pub struct Launch {
    pub function: Function,
    blocks: u32,
    call: Call,
    phase: Phase,
    stalled_since: Option<Instant>,
    touched: u8,
}

impl Launch {
    fn new(function: Function, blocks: u32, call: Call) -> Result<Self> {
        let spins = call.nodes > 1 || call.program != 0;
        if blocks == 0 || (spins && blocks > MULTIPROCESSORS * BLOCKS_A_MULTIPROCESSOR) {
            violation!(InvalidValue, "{} cannot have {blocks} blocks resident at once", function.module);
        }
        Ok(Self { function, blocks, call, phase: Phase::Queued, stalled_since: None, touched: 0 })
    }

    pub fn has_receipt(&self) -> bool {
        self.call.receipt != 0
    }

    pub fn advance(&mut self, memory: &Memory) -> Result<Progress> {
        let Self { ref function, blocks, ref call, .. } = *self;
        let (view, element) = (memory.seen_from(function.context), function.element());
        let frame = Frame { view, call, element, blocks, late: 0.into(), touched: self.touched.into() };
        let mut progress = self.phase.advance(&frame, function.name())?;
        self.touched = frame.touched.get();
        if progress != Progress::Stalled {
            self.stalled_since = None;
        } else if view.load::<u64>(call.status, 0)? != 0 {
            progress = Progress::Done;
        } else if self.stalled_since.get_or_insert_with(Instant::now).elapsed().as_nanos() > call.patience_ns.into() {
            view.store(call.status, frame.late.get() + 1)?;
        }
        if progress == Progress::Done {
            let touched: String =
                (0..DEVICES).filter(|id| self.touched >> id & 1 == 1).map(|id| id.to_string()).collect();
            log(format!("launch kernel={} device={} touched={touched}", function.name(), function.context.device));
        }
        Ok(progress)
    }
}

impl Phase {
    fn advance(&mut self, frame: &Frame, kernel: &str) -> Result<Progress> {
        let meets =
            frame.call.nodes > 1 && kernel != "aligned" && (kernel != "packets" || frame.call.stands_alone == 0);
        match self {
            Self::Queued => {
                if meets {
                    frame.announce(ENTRY)?;
                }
                *self = Self::Entering;
            }
            Self::Entering if meets && !frame.have_met(ENTRY)? => return Ok(Progress::Stalled),
            Self::Entering => *self = Self::Moving(start(frame, kernel)?),
            Self::Moving(lanes) if lanes.is_empty() => {
                if meets {
                    frame.announce(EXIT)?;
                }
                *self = Self::Leaving;
            }
            Self::Moving(lanes) => return advance_all(lanes, frame),
            Self::Leaving if meets && !frame.have_met(EXIT)? => return Ok(Progress::Stalled),
            Self::Leaving => {
                if meets {
                    frame.advance_epoch()?;
                }
                return frame.hand_in().map(|()| Progress::Done);
            }
        }
        Ok(Progress::Moved)
    }
}

/// The direct kernels wait for nothing here, so they do all their moves at once.
fn start(frame: &Frame, kernel: &str) -> Result<Vec<Lane>> {
    let tiles = match kernel {
        "aligned" => frame.blocks.into(),
        "direct" => frame.call.tiles,
        _ => return (0..frame.blocks).map(|block| Lane::new(frame, block)).collect(),
    };
    (0..tiles).try_for_each(|tile| direct::move_tile(frame, tile)).map(|()| vec![])
}

fn advance_all(lanes: &mut Vec<Lane>, frame: &Frame) -> Result<Progress> {
    let mut overall = Progress::Stalled;
    for index in (0..lanes.len()).rev() {
        match lanes[index].advance(frame)? {
            Progress::Stalled => continue,
            Progress::Moved => {}
            Progress::Done => _ = lanes.swap_remove(index),
        }
        overall = Progress::Moved;
    }
    Ok(overall)
}

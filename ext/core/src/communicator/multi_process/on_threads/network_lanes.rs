//! The backend for a plan's lanes between nodes. A send or a receive holds its lane until its transport has ended it, so the
//! data needs no slot. Other lanes go on meanwhile.

use super::gpu_queue::Mark;
use super::{Compute, ThreadRunner};
use crate::exec::{Backend, Extent};
use crate::set::Set;
use crate::transport::{self, Memory, Ticket, Tile, Transfer};
use ignis_error::{Result, bail};
use ignis_plan::Plan;
use ignis_reduce::{Move, Widths};
use rustc_hash::FxHashMap;

const HAS_SIGNALS: &str = "A plan with signals cannot run between nodes";
/// For a link's label. The largest plan sends two pieces to each of 1,024 nodes from each other one.
const LINK_BITS: u32 = 21;

/// What a lane waits for.
enum Pending<'a> {
    Transfer { ticket: Ticket, peer: usize, sends: bool },
    Gpu(Mark<'a>),
}

pub struct NetworkLanes<'a> {
    runner: &'a ThreadRunner<'a>,
    plan: &'a Plan,
    worker: usize,
    /// Tells this run of a plan from those before and after it.
    serial: u64,
    ordinal: u64,
    /// How many each link has carried, by label.
    tiles: FxHashMap<u64, u64>,
    pending: FxHashMap<usize, Pending<'a>>,
    pub awaited: Set,
}

impl<'a> NetworkLanes<'a> {
    /// `ordinal` says which of the call's plans this is.
    pub fn new(runner: &'a ThreadRunner<'a>, plan: &'a Plan, worker: usize, ordinal: u64) -> Self {
        let serial = (runner.run.round << 12 ^ ordinal) % (1 << 31);
        Self {
            runner,
            plan,
            worker,
            serial,
            ordinal,
            tiles: FxHashMap::default(),
            pending: FxHashMap::default(),
            awaited: Set::NONE,
        }
    }

    /// Must come before each pass over the lanes. Returns whether the transports have had anything to do.
    pub fn drive(&mut self) -> bool {
        self.awaited = Set::NONE;
        transport::progress(self.runner.members, self.worker)
    }

    /// # Safety
    /// As for [`Backend::try_move`].
    unsafe fn transfer(&mut self, lane: usize, index: usize, extent: Extent, sends: bool) -> Result<bool> {
        let ThreadRunner { members, resources, compute, run, .. } = *self.runner;
        let link = self.plan.links[index];
        if link.piece.is_none() {
            bail!(Plan, "A link with slots cannot run between nodes");
        }
        if extent.bytes == 0 {
            return Ok(true);
        }
        // A local process that has aborted the call may have changed the data behind this chunk, and other nodes
        // cannot tell.
        members.check_not_aborted(run.last_seq)?;
        let peer = members.ranks.process_of(self.plan.lanes[if sends { link.to } else { link.from }].rank);
        let on_gpu = matches!(compute, Compute::Gpu { .. });
        let memory = Memory { address: extent.address, bytes: extent.bytes, on_gpu };
        let label = self.serial << LINK_BITS | link.label as u64;
        let earlier_tiles = self.tiles.entry(label).or_default();
        let tile = Tile { peer, sends, label, occasion: [run.round, self.ordinal, label, *earlier_tiles], memory };
        *earlier_tiles += 1;
        let transfer = Transfer { tile, worker: self.worker };
        // SAFETY: the call holds its memory until every lane is done, or it has failed the group.
        let ticket = unsafe { resources.transports[peer].start(members, &transfer) };
        self.poll(lane, Pending::Transfer { ticket, peer, sends })
    }

    /// Returns whether it has ended. Otherwise the lane goes on waiting for it.
    fn poll(&mut self, lane: usize, pending: Pending<'a>) -> Result<bool> {
        let ThreadRunner { members, resources, run, .. } = *self.runner;
        let (process, pending) = match pending {
            Pending::Gpu(mark) if mark.is_reached()? => return Ok(true),
            Pending::Gpu(_) => (members.me, pending),
            Pending::Transfer { ticket, peer, sends } => {
                match resources.transports[peer].poll(members, self.worker, ticket) {
                    Ticket::Done => return Ok(true),
                    // The receiver has all that it needs, and has left before saying so.
                    Ticket::Failed if sends && !members.needed_in(run.round).has(peer) => {
                        return Ok(true);
                    }
                    // A failed transfer stays pending too, so that the wait finds the cause.
                    ticket => (peer, Pending::Transfer { ticket, peer, sends }),
                }
            }
        };
        self.pending.insert(lane, pending);
        self.awaited.insert(process);
        Ok(false)
    }
}

impl Backend for NetworkLanes<'_> {
    fn try_resume(&mut self, lane: usize) -> Result<Option<bool>> {
        self.pending.remove(&lane).map(|pending| self.poll(lane, pending)).transpose()
    }

    unsafe fn try_move(&mut self, lane: usize, work: &Move, widths: Option<Widths>) -> Result<bool> {
        self.runner.members.check_not_aborted(self.runner.run.last_seq)?;
        let Compute::Gpu { queue, .. } = self.runner.compute else {
            // SAFETY: the caller's promise.
            unsafe { work.run_with(widths) };
            return Ok(true);
        };
        // SAFETY: the caller's promise. The call holds its memory until the GPU is done with it.
        let mark = unsafe { queue.queue(work, widths)? };
        self.poll(lane, Pending::Gpu(mark))
    }

    fn signal(&mut self, _: usize, _: usize) -> Result<()> {
        bail!(Plan, "{HAS_SIGNALS}")
    }

    fn try_wait(&mut self, _: usize, _: usize) -> Result<bool> {
        bail!(Plan, "{HAS_SIGNALS}")
    }

    unsafe fn try_send(&mut self, lane: usize, link: usize, source: Extent) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(lane, link, source, true) }
    }

    unsafe fn try_recv(&mut self, lane: usize, link: usize, target: Extent) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(lane, link, target, false) }
    }
}

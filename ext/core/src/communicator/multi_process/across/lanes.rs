//! Gives a plan's steps their meaning between nodes. A send or a receive holds its lane until UCX has ended it, so the
//! data needs no slot and no copy. Other lanes go on meanwhile.

use super::{Execution, Runner, widening};
use crate::control::Set;
use crate::control::network::Network;
use ignis_error::{Error, Result, bail};
use ignis_plan::job::{Tile, Tiling};
use ignis_plan::{Chunk, Machine, Position, Step};
use ignis_reduce::{Move, Widths};
use ignis_sys::gpu::Event;
use ignis_sys::ucx::{Memory, Ticket};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// What a lane waits for.
enum Pending {
    Transfer(Ticket),
    Gpu(Event),
}

pub struct Lanes<'a> {
    execution: &'a Execution<'a>,
    network: &'a Network,
    tiling: &'a Tiling<'a>,
    /// The address of the scratch of each of this process's ranks.
    scratch: Vec<u64>,
    widening: usize,
    /// Which pipeline this is, and of how many.
    pipeline: (usize, usize),
    ucx_worker: usize,
    /// Tells this run of a plan from those before and after it.
    serial: u64,
    pending: FxHashMap<usize, Pending>,
    pub awaited: Set,
}

impl<'a> Lanes<'a> {
    pub fn new(
        execution: &'a Execution<'a>,
        tiling: &'a Tiling<'a>,
        pipeline: (usize, usize),
        ucx_worker: usize,
        ordinal: u64,
    ) -> Result<Self> {
        let (members, network) = (execution.members, execution.members.network().ok_or(Error::Interrupted)?);
        let base = match execution.runner {
            Runner::Gpu(_, gpu_resources) => gpu_resources.scratch.address(),
            _ => members.mine().scratch.0.address(),
        };
        let (starts, chunks) = tiling.plan.pack_scratch(members.count(), |rank| rank / members.each);
        let widening = widening(tiling.plan, tiling.job);
        let scratch = starts
            .iter()
            .map(|start| base + ((pipeline.0 * chunks[members.me] + start) * tiling.tile_bytes * widening) as u64)
            .collect();
        let serial = (execution.terms.round << 12 ^ ordinal) % (1 << 36);
        Ok(Self {
            execution,
            network,
            tiling,
            scratch,
            widening,
            pipeline,
            ucx_worker,
            serial,
            pending: FxHashMap::default(),
            awaited: 0,
        })
    }

    /// Must come before each pass over the lanes. Returns whether UCX has had anything to do. Worker 0 is left out,
    /// since every wait drives it.
    pub fn drive(&mut self) -> bool {
        self.awaited = 0;
        self.ucx_worker != 0 && self.network.drive(self.ucx_worker)
    }

    fn tile(&self, at: Position) -> Tile {
        self.tiling.tile(at.tile * self.pipeline.1 + self.pipeline.0)
    }

    /// The chunk's address, and its length if it is a tensor's.
    fn locate(&self, at: Position, chunk: Chunk) -> (u64, Option<usize>) {
        let scratch = || self.scratch[chunk.rank] + (chunk.index * self.tiling.tile_bytes * self.widening) as u64;
        let tensor = self.execution.bindings.locate(self.tiling, self.tile(at), chunk);
        tensor.map_or_else(|| (scratch(), None), |(address, bytes)| (address, Some(bytes)))
    }

    /// On a GPU, returns the event that marks the move's end.
    fn start_move(&self, at: Position, sources: &[Chunk], targets: &[Chunk], completes: bool) -> Result<Option<Event>> {
        let (&Tiling { plan, job, tile_bytes, .. }, Execution { members, runner, .. }) = (self.tiling, *self.execution);
        let places: SmallVec<[_; 16]> = sources.iter().chain(targets).map(|&chunk| self.locate(at, chunk)).collect();
        let bytes = places.iter().filter_map(|(_, bytes)| *bytes).fold(tile_bytes, usize::min);
        if bytes == 0 {
            return Ok(None);
        }
        members.check_not_aborted(self.execution.last_seq())?;
        let wide_sources = sources.iter().rev().fold(0, |bits, chunk| bits << 1 | u64::from(plan.wide.contains(chunk)));
        let widths = Some(Widths { sources: wide_sources, targets: plan.wide.contains(&targets[0]) });
        let addresses: SmallVec<[u64; 16]> = places.iter().map(|(address, _)| *address).collect();
        let ((sources, targets), completes) =
            (addresses.split_at(sources.len()), completes.then_some(job.ranks as u32));
        let work = Move { sources, targets, bytes, reduction: job.reduction, completes };
        // SAFETY: the move fits every chunk, the verifier has ruled out races, and the call holds its memory until
        // the stream is idle.
        unsafe {
            match (runner, widths.filter(|&widths| widths != Widths::default())) {
                (Runner::Gpu(stream, gpu_resources), widths) => {
                    let mover = gpu_resources.movers[&job.reduction.map(|reduction| reduction.dtype)];
                    widths.map_or_else(
                        || mover.queue(stream, &work),
                        |widths| mover.queue_mixed(stream, &work, widths),
                    )?;
                    return stream.record().map(Some);
                }
                (_, Some(widths)) => work.run_mixed(widths),
                (_, None) => work.run(),
            }
        }
        Ok(None)
    }

    fn fold(&mut self, at: Position, sources: &[Chunk], targets: &[Chunk], completes: bool) -> Result<bool> {
        let event = match self.pending.remove(&at.lane) {
            Some(Pending::Gpu(event)) => Some(event),
            _ => self.start_move(at, sources, targets, completes)?,
        };
        let Some(event) = event else { return Ok(true) };
        let is_done = event.is_done()?;
        if !is_done {
            self.pending.insert(at.lane, Pending::Gpu(event));
            self.awaited |= 1 << self.execution.members.me;
        }
        Ok(is_done)
    }

    fn transfer(&mut self, at: Position, index: usize, chunk: Chunk, sends: bool) -> Result<bool> {
        let (Execution { members, runner, terms, .. }, plan) = (*self.execution, self.tiling.plan);
        let link = plan.links[index];
        let peer = plan.lanes[if sends { link.to } else { link.from }].rank / members.each;
        let ticket = match (self.pending.remove(&at.lane), link.piece) {
            (Some(Pending::Transfer(ticket)), _) => ticket,
            (_, None) => bail!(Plan, "A link with slots cannot run between hosts"),
            (_, Some(piece)) => {
                let (bytes, (address, _)) = (self.tiling.length(self.tile(at), piece), self.locate(at, chunk));
                let bytes = if plan.wide.contains(&chunk) { bytes * self.widening } else { bytes };
                if bytes == 0 {
                    return Ok(true);
                }
                // A local process that has aborted the call may have changed the data behind this chunk, and other
                // nodes cannot tell.
                members.check_not_aborted(self.execution.last_seq())?;
                let memory = Memory { address, bytes, on_gpu: matches!(runner, Runner::Gpu(..)) };
                let (label, mut traffic) = (self.serial << 20 | index as u64, self.network.ucx_worker(self.ucx_worker));
                // SAFETY: the call holds its memory until every lane is done, or it has failed and halted the worker.
                unsafe { if sends { traffic.send(peer, label, memory) } else { traffic.receive(peer, label, memory) } }
            }
        };
        match self.network.ucx_worker(self.ucx_worker).check(ticket) {
            Ticket::Done => return Ok(true),
            // The receiver has all that it needs, and has left before saying so.
            Ticket::Failed if sends && self.network.finished(terms.round) >> peer & 1 == 1 => return Ok(true),
            // A failed transfer stays pending too, so that the wait finds the cause.
            ticket => self.pending.insert(at.lane, Pending::Transfer(ticket)),
        };
        self.awaited |= 1 << peer;
        Ok(false)
    }
}

impl Machine for Lanes<'_> {
    fn try_step(&mut self, at: Position, step: &Step) -> Result<bool> {
        match *step {
            Step::Move { ref sources, ref targets, completes } => self.fold(at, sources, targets, completes),
            Step::Send { link, chunk } => self.transfer(at, link, chunk, true),
            Step::Recv { link, chunk } => self.transfer(at, link, chunk, false),
            Step::Signal(_) | Step::Wait(_) => bail!(Plan, "A plan with signals cannot run between hosts"),
        }
    }
}

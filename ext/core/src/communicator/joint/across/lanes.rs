//! Gives a plan's steps their meaning between hosts. A send or a receive holds its lane until UCX has ended it, so
//! the data needs no slot and no copy. Other lanes go on meanwhile.

use super::{Hands, Passage};
use crate::device::Event;
use crate::group::Set;
use crate::group::network::Network;
use crate::host::Mover;
use crate::job::Tiling;
use crate::plan::{Chunk, Machine, Position, Step};
use crate::transport::ucx::{Memory, Ticket};
use crate::{Error, Result, bail};
use rustc_hash::FxHashMap;

/// What a lane waits for.
enum Pending {
    Transfer(Ticket),
    Gpu(Event),
}

pub struct Lanes<'a> {
    passage: &'a Passage<'a>,
    network: &'a Network,
    tiling: &'a Tiling<'a>,
    /// The address of the scratch of each of this process's ranks.
    scratch: Vec<u64>,
    /// Tells this run of a plan from those before and after it.
    serial: u64,
    pending: FxHashMap<usize, Pending>,
    pub awaited: Set,
}

impl<'a> Lanes<'a> {
    /// `ordinal` says which of the call's plans this is.
    pub fn new(passage: &'a Passage<'a>, tiling: &'a Tiling<'a>, ordinal: u64) -> Result<Self> {
        let (members, network) = (passage.members, passage.members.network().ok_or(Error::Interrupted)?);
        let base = match passage.hands {
            Hands::Gpu(_, workshop) => workshop.scratch.address(),
            _ => members.mine().scratch.0.address(),
        };
        let (starts, _) = tiling.plan.pack_scratch(members.count(), |rank| rank / members.each);
        let scratch = starts.iter().map(|start| base + (start * tiling.tile_bytes) as u64).collect();
        let serial = (passage.terms.round << 12 ^ ordinal) % (1 << 36);
        Ok(Self { passage, network, tiling, scratch, serial, pending: FxHashMap::default(), awaited: 0 })
    }

    pub fn afresh(&mut self) -> &mut Self {
        self.awaited = 0;
        self
    }

    fn mover(&self) -> Mover<'_> {
        Mover { tiling: self.tiling, first: 0, scratch: &self.scratch }
    }

    fn fold(&mut self, at: Position, sources: &[Chunk], targets: &[Chunk], completes: bool) -> Result<bool> {
        let Passage { members, hands, .. } = *self.passage;
        let Hands::Gpu(stream, workshop) = hands else {
            members.check_unspoiled(self.passage.last_mark())?;
            self.mover().run(at, sources, targets, completes);
            return Ok(true);
        };
        let event = match self.pending.remove(&at.lane) {
            Some(Pending::Gpu(event)) => event,
            _ => {
                members.check_unspoiled(self.passage.last_mark())?;
                let dtype = self.tiling.job.reduction.map(|reduction| reduction.dtype);
                let (_, mover) = workshop.movers.iter().find(|(known, _)| *known == dtype).ok_or(Error::Interrupted)?;
                // SAFETY: the call holds its memory until the stream is idle, and the verifier has ruled out races.
                let queued = self.mover().describe(at, sources, targets, completes, |work| unsafe {
                    (work.bytes > 0).then(|| mover.queue(stream, work))
                });
                let Some(queued) = queued else { return Ok(true) };
                queued.and_then(|()| stream.record())?
            }
        };
        let is_done = event.is_done()?;
        if !is_done {
            self.pending.insert(at.lane, Pending::Gpu(event));
            self.awaited |= 1 << members.me;
        }
        Ok(is_done)
    }

    fn transfer(&mut self, at: Position, index: usize, chunk: Chunk, sends: bool) -> Result<bool> {
        let (Passage { members, hands, terms, .. }, plan) = (*self.passage, self.tiling.plan);
        let link = plan.links[index];
        let peer = plan.lanes[if sends { link.to } else { link.from }].rank / members.each;
        let ticket = match (self.pending.remove(&at.lane), link.piece) {
            (Some(Pending::Transfer(ticket)), _) => ticket,
            (_, None) => bail!(Plan, "A link with slots cannot run between hosts"),
            (_, Some(piece)) => {
                let (bytes, (address, _)) =
                    (self.tiling.length(self.tiling.tile(at.tile), piece), self.mover().locate(at, chunk));
                if bytes == 0 {
                    return Ok(true);
                }
                // A process that has given up may have changed what was folded into this, and other hosts cannot tell.
                members.check_unspoiled(self.passage.last_mark())?;
                let memory = Memory { address, bytes, on_gpu: matches!(hands, Hands::Gpu(..)) };
                let (label, mut traffic) = (self.serial << 20 | index as u64, self.network.traffic());
                // SAFETY: the call holds its memory until every lane is done, or it has failed and halted the worker.
                unsafe { if sends { traffic.send(peer, label, memory) } else { traffic.receive(peer, label, memory) } }
            }
        };
        match self.network.traffic().check(ticket) {
            Ticket::Done => return Ok(true),
            // The receiver has all that it needs, and has left before saying so.
            Ticket::Failed if sends && self.network.finished(terms.round) >> peer & 1 == 1 => return Ok(true),
            // For one that has failed, the wait finds out why.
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

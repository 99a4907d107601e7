//! What a communicator keeps on each GPU for its whole life.

use super::Status;
use super::abi::Meeting;
use crate::device::{Context, OwnedStream, Stream};
use crate::memory::{Allocation, Kind, Pool};
use crate::settings::Isolate;
use crate::{Error, Result};
use bytemuck::Zeroable;
use std::sync::Arc;
use std::time::Duration;

/// What one launch covers: a GPU, or the ranks that `IGNIS_ISOLATE` treats as one.
pub struct Node {
    pub context: &'static Context,
    /// The default stream that the node's tensors are produced on.
    pub home: Stream,
    /// Our own. Only a stepped plan needs more than the first.
    pub streams: Vec<OwnedStream>,
    pub meeting: Arc<Allocation>,
}

/// Where a communicator's ranks are.
pub struct Layout<'a> {
    /// Nodes are numbered in the order of their first ranks. That rank's process launches for the node.
    pub node_of: &'a [usize],
    pub first_rank: usize,
    /// The GPU of each of this process's ranks.
    pub gpus: &'a [usize],
    pub all_mapped: bool,
}

pub struct Nodes {
    /// Those that this process launches for. There may be none.
    pub all: Vec<Node>,
    /// The number that the first of them has among the `count` of all processes.
    pub first: usize,
    pub count: usize,
    pub of_rank: Vec<usize>,
    pub status: Arc<Status>,
}

impl Nodes {
    pub fn new(layout: &Layout, isolate: Isolate, timeout: Duration) -> Result<Self> {
        let nodes_before = |rank: usize| layout.node_of[..rank].iter().max().map_or(0, |last| last + 1);
        let (first, mut all) = (nodes_before(layout.first_rank), Vec::<Node>::new());
        for (&node, &id) in layout.node_of[layout.first_rank..].iter().zip(layout.gpus) {
            if node != first + all.len() {
                continue;
            }
            let primary = Context::primary(id)?;
            let sharers = all.iter().filter(|other| other.context.device == id).count();
            let context = if isolate == Isolate::Contexts { Context::isolated(id, sharers)? } else { primary };
            let streams = (0..if layout.all_mapped { 1 } else { super::stepped::INSTANCES })
                .map(|_| OwnedStream::new(context, false));
            let meeting = Pool::of(Kind::Gpu(id))?.allocate(size_of::<Meeting>())?;
            all.push(Node {
                context,
                home: Stream::default_of(primary),
                streams: streams.collect::<Result<_>>()?,
                meeting,
            });
        }
        let status = Arc::new(Status::new(layout.gpus[0], layout.node_of, timeout)?);
        Ok(Self { all, first, count: nodes_before(layout.node_of.len()), of_rank: layout.node_of.to_vec(), status })
    }

    /// Tells each node here where the `meetings` of all nodes are.
    pub fn introduce(&self, meetings: &[u64]) -> Result<()> {
        for (node, me) in self.all.iter().zip(self.first..) {
            let mut meeting = Meeting { me: me as u64, nodes: self.count as u64, ..Meeting::zeroed() };
            for (peer, theirs) in meetings.iter().enumerate() {
                meeting.outbox[peer] = theirs + (std::mem::offset_of!(Meeting, inbox) + 8 * me) as u64;
            }
            node.context.upload(&node.meeting, bytemuck::bytes_of(&meeting))?;
        }
        Ok(())
    }

    /// A node's index in `all`, if it is there.
    pub fn local(&self, node: usize) -> Option<usize> {
        node.checked_sub(self.first).filter(|&index| index < self.all.len())
    }

    /// `is_late` is asked about indices in `all`.
    pub fn timed_out(&self, is_late: impl Fn(usize) -> bool) -> Error {
        self.status.timed_out(|node| self.local(node).is_some_and(&is_late))
    }

    /// The indices in `all` of the nodes that share a GPU with the one at `node`, itself included.
    pub fn sharing(&self, node: usize) -> impl Iterator<Item = usize> {
        (0..self.all.len()).filter(move |&other| self.all[other].context.device == self.all[node].context.device)
    }
}

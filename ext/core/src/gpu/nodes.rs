//! What a communicator keeps on each GPU for its whole life.

use super::Status;
use super::abi::Meeting;
use crate::device::{Context, OwnedStream, Stream};
use crate::memory::{Allocation, Kind, Pool};
use crate::settings::Isolate;
use crate::topology::Selector;
use crate::{Device, Result};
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

pub struct Nodes {
    pub all: Vec<Node>,
    pub of_rank: Vec<usize>,
    pub status: Arc<Status>,
}

impl Nodes {
    pub fn new(selector: &Selector, isolate: Isolate, timeout: Duration) -> Result<Self> {
        let (of_rank, mapped) = (selector.node_of().to_vec(), selector.all_mapped());
        let mut all: Vec<Node> = vec![];
        for (&node, &device) in of_rank.iter().zip(selector.devices()) {
            let (Device::Gpu(id), true) = (device, node == all.len()) else { continue };
            let primary = Context::primary(id)?;
            let sharers = all.iter().filter(|other| other.context.device == id).count();
            let context = if isolate == Isolate::Contexts { Context::isolated(id, sharers)? } else { primary };
            let streams =
                (0..if mapped { 1 } else { super::stepped::INSTANCES }).map(|_| OwnedStream::new(context, false));
            let meeting = Pool::of(Kind::Gpu(id))?.allocate(size_of::<Meeting>())?;
            all.push(Node {
                context,
                home: Stream::default_of(primary),
                streams: streams.collect::<Result<_>>()?,
                meeting,
            });
        }

        let meetings: Vec<_> = all.iter().map(|node| &node.meeting).collect();
        for (me, memory) in meetings.iter().enumerate() {
            let mut meeting = Meeting { me: me as u64, nodes: all.len() as u64, ..Meeting::zeroed() };
            for (peer, theirs) in meetings.iter().enumerate() {
                meeting.outbox[peer] = theirs.address() + (std::mem::offset_of!(Meeting, inbox) + 8 * me) as u64;
            }
            all[me].context.upload(memory, bytemuck::bytes_of(&meeting))?;
        }
        let status = Arc::new(Status::new(all[0].context.device, &of_rank, timeout)?);
        Ok(Self { all, of_rank, status })
    }

    /// The nodes that share a GPU with `node`, itself included.
    pub fn sharing(&self, node: usize) -> impl Iterator<Item = usize> {
        (0..self.all.len()).filter(move |&other| self.all[other].context.device == self.all[node].context.device)
    }
}

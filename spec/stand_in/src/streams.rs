//! Streams and events, as the tasks that later work comes after.

use crate::graph::Node;
use crate::report::{Result, violation};
use crate::schedule::{TaskId, Work};
use crate::world::{Context, Handle, World, current, find};

/// Tasks, or nodes of the graph that is being captured.
#[derive(Clone, Default)]
pub struct Front {
    pub capture: Option<Handle>,
    pub after: Vec<usize>,
}

pub struct Stream {
    pub context: Context,
    /// Whether it is ordered with its context's default stream.
    is_blocking: bool,
    pub tail: Vec<TaskId>,
    pub captured: Front,
}

impl Stream {
    pub fn new(context: Context, is_blocking: bool) -> Self {
        Self { context, is_blocking, tail: vec![], captured: Front::default() }
    }
}

pub struct Event {
    pub context: Context,
    pub front: Front,
}

impl World {
    /// Stricter than the driver, which lets some calls name a stream of a context that is not current.
    pub fn stream(&mut self, handle: Handle) -> Result<&mut Stream> {
        let context = current()?;
        let stream = find(&mut self.streams, if handle <= 2 { context.stream } else { handle }, "stream")?;
        context.must_own("stream", stream.context)?;
        Ok(stream)
    }

    pub fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        find(&mut self.events, handle, "event")
    }

    /// Whether it is a default stream, and a stream that is ordered with it is being captured.
    pub fn would_spoil_capture(&mut self, handle: Handle) -> Result<bool> {
        let context = self.stream(handle)?.context;
        let mut blocking = self.streams.values().filter(|other| other.context == context && other.is_blocking);
        Ok(handle <= 2 && blocking.any(|other| other.captured.capture.is_some()))
    }

    /// What the stream's next task comes after.
    pub fn front(&mut self, handle: Handle) -> Result<Vec<TaskId>> {
        let Stream { context, is_blocking, ref tail, ref captured } = *self.stream(handle)?;
        if captured.capture.is_some() {
            violation!(CaptureUnsupported, "the stream is being captured");
        }
        let mut front = tail.clone();
        if handle <= 2 {
            let blocking = self.streams.values().filter(|other| other.context == context && other.is_blocking);
            front.extend(blocking.flat_map(|other| &other.tail));
        } else if is_blocking {
            front.extend(&self.streams[&context.stream].tail);
        }
        Ok(front)
    }

    pub fn queue(&mut self, handle: Handle, node: Node) -> Result {
        if let Front { capture: Some(graph), after } = self.stream(handle)?.captured.clone() {
            self.stream(handle)?.captured.after = vec![self.graphs.add(graph, node, after)?];
        } else {
            let after = self.front(handle)?;
            self.stream(handle)?.tail = vec![self.submit(node, after)?];
        }
        Ok(())
    }

    pub fn submit(&mut self, node: Node, mut after: Vec<TaskId>) -> Result<TaskId> {
        Ok(match node {
            Node::Work(work) => self.schedule.add(work, after),
            Node::Wait(event) => {
                let front = &self.event(event)?.front;
                if front.capture.is_some() {
                    violation!(CaptureUnsupported, "the event was last recorded in a capture");
                }
                after.extend(&front.after);
                self.schedule.add(Work::Join, after)
            }
            Node::Record(event) => {
                let task = self.schedule.add(Work::Join, after);
                self.event(event)?.front = Front { capture: None, after: vec![task] };
                task
            }
        })
    }

    /// In a capture, only an `external` record becomes a node.
    pub fn record(&mut self, event: Handle, handle: Handle, external: bool) -> Result {
        let Stream { context, captured, .. } = self.stream(handle)?;
        let (context, captured) = (*context, captured.clone());
        context.must_own("event", self.event(event)?.context)?;
        if captured.capture.is_none() || external {
            return self.queue(handle, Node::Record(event));
        }
        self.event(event).map(|event| event.front = captured)
    }

    /// The event may be of any context. One from a capture draws the stream into that.
    pub fn wait(&mut self, handle: Handle, event: Handle, external: bool) -> Result {
        let front = self.event(event)?.front.clone();
        let captured = &mut self.stream(handle)?.captured;
        match (captured.capture, front.capture) {
            (None, None) => self.queue(handle, Node::Wait(event)),
            (Some(_), None) if external => self.queue(handle, Node::Wait(event)),
            (ours, Some(theirs)) if ours.is_none_or(|ours| ours == theirs) && handle > 2 => {
                captured.capture = Some(theirs);
                captured.after.extend(front.after);
                Ok(())
            }
            _ => violation!(CaptureUnsupported, "the wait crosses the edge of a capture"),
        }
    }
}

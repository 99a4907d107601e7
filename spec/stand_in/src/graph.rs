//! Graphs, captured or built by hand.

use crate::report::{Result, log, violation};
use crate::schedule::{TaskId, Work};
use crate::streams::Front;
use crate::world::{Context, Handle, World, current, find, new_handle};
use std::collections::HashMap;
use std::sync::Arc;

#[derive(Clone)]
pub enum Node {
    Work(Work),
    Record(Handle),
    Wait(Handle),
}

/// Calls its destructor when the last reference goes.
pub struct UserObject(pub extern "C" fn(usize), pub usize);

impl Drop for UserObject {
    fn drop(&mut self) {
        self.0(self.1);
    }
}

#[derive(Clone)]
pub struct Graph {
    context: Context,
    /// Each with the earlier ones that it comes after.
    nodes: Vec<(Node, Vec<usize>)>,
    pub objects: Vec<Arc<UserObject>>,
}

#[derive(Default)]
pub struct Graphs {
    pub all: HashMap<Handle, Graph>,
    pub objects: HashMap<Handle, Arc<UserObject>>,
    /// The last task of each launch, with what must outlive it.
    launches: Vec<(TaskId, Vec<Arc<UserObject>>)>,
}

impl Graphs {
    pub fn create(&mut self) -> Result<Handle> {
        let handle = new_handle();
        self.all.insert(handle, Graph { context: current()?, nodes: vec![], objects: vec![] });
        Ok(handle)
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut Graph> {
        find(&mut self.all, handle, "graph")
    }

    pub fn add(&mut self, graph: Handle, node: Node, after: Vec<usize>) -> Result<usize> {
        let nodes = &mut self.get(graph)?.nodes;
        nodes.push((node, after));
        Ok(nodes.len() - 1)
    }
}

impl World {
    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let Front { capture: Some(handle), after: mut unvisited } = self.stream(stream)?.captured.clone() else {
            violation!(CaptureUnsupported, "the stream is not being captured")
        };
        let members = self.streams.values_mut().filter(|stream| stream.captured.capture == Some(handle));
        members.for_each(|stream| stream.captured = Front::default());
        let nodes = &self.graphs.get(handle)?.nodes;
        let mut joined = vec![false; nodes.len()];
        while let Some(node) = unvisited.pop() {
            if !std::mem::replace(&mut joined[node], true) {
                unvisited.extend(&nodes[node].1);
            }
        }
        if joined.contains(&false) {
            violation!(CaptureUnsupported, "a stream has not rejoined the one that began the capture");
        }
        Ok(handle)
    }

    pub fn launch_graph(&mut self, handle: Handle, stream: Handle) -> Result {
        let (Graph { context, nodes, objects }, front) = (self.graphs.get(handle)?.clone(), self.front(stream)?);
        current()?.must_own("graph", context)?;
        log(format!("graph device={} nodes={}", context.device, nodes.len()));
        let mut tasks: Vec<TaskId> = vec![];
        for (node, after) in nodes {
            let after = after.iter().map(|&node| tasks[node]).chain(front.iter().copied()).collect();
            tasks.push(self.submit(node, after)?);
        }
        let last = self.schedule.add(Work::Join, [tasks, front].concat());
        self.stream(stream)?.tail = vec![last];
        self.graphs.launches.push((last, objects));
        Ok(())
    }

    pub fn forget_finished_launches(&mut self) {
        self.graphs.launches.retain(|&(last, _)| self.schedule.is_pending(last));
    }
}

//! `Native::Graph`: what a `Stream` has captured.

use crate::errors::Result;
use crate::stream::{self, Stream};
use crate::tensor::Pins;
use crate::{gvl, wrapper};
use ignis_core::exec::gpu::{DefaultStreams, Order, Status};
use ignis_core::memory::Device;
use ignis_error::bail;
use ignis_sys::gpu::{self, Context, Retired};
use ignis_sys::os::process::Process;
use magnus::{Module, RModule, Ruby, Value, method};
use std::cell::RefCell;
use std::sync::Arc;

#[magnus::wrap(class = "Ignis::Collective::Native::Graph", free_immediately)]
pub struct Graph {
    graph: RefCell<Option<Arc<Retired<gpu::Graph>>>>,
    gpu: usize,
    /// The devices of its calls' ranks.
    devices: Vec<Device>,
    /// Where its calls report a failure.
    statuses: Vec<Arc<Status>>,
    process: Process,
}

impl Graph {
    pub fn new(graph: Retired<gpu::Graph>, gpu: usize, devices: Vec<Device>, statuses: Vec<Arc<Status>>) -> Self {
        Self { graph: Some(graph.into()).into(), gpu, devices, statuses, process: Process::current() }
    }

    fn launch(ruby: &Ruby, this: &Self, on: Value) -> Result<()> {
        this.process.check("Graph")?;
        let mut pins = Pins::new(ruby);
        let order = stream::order(ruby, on, &[Device::Gpu(this.gpu)], None, &mut pins)?;
        let Some(graph) = this.graph.borrow().clone() else { bail!(Argument, "The Graph has been destroyed") };
        for status in &this.statuses {
            if let Some(await_turn) = status.turn.get() {
                gvl::call(ruby, await_turn)?;
            }
            status.report()?;
        }
        let default = gpu::Stream::default_of(Context::primary(this.gpu)?);
        let stream = order.streams.first().copied().unwrap_or(default);
        let defaults = DefaultStreams::of(&Order { streams: [stream].into(), ..order }, &this.devices);
        // A launch blocks while the driver's queues are full.
        let outcome = gvl::once(ruby, || defaults.around(|| graph.launch(stream)));
        if let Some(stream) = wrapper::contents::<Stream>(&on) {
            this.statuses.iter().for_each(|status| stream.watch(status));
        }
        outcome
    }
}

pub fn init(ruby: &Ruby, native: RModule) -> std::result::Result<(), magnus::Error> {
    let class = wrapper::define::<Graph>(ruby, native, "Graph")?;
    class.define_method("launch", method!(Graph::launch, 1))?;
    class.define_method("destroy", method!(|this: &Graph| drop(this.graph.take()), 0))?;
    class.define_method("destroyed?", method!(|this: &Graph| this.graph.borrow().is_none(), 0))?;
    Ok(())
}

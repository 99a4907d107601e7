//! `Stream`, and the `stream:` of a call.

use crate::errors::{Result, namespace};
use crate::graph::Graph;
use crate::tensor::Pins;
use crate::{call_lock, gvl, names, wrapper};
use ignis_core::exec::gpu::{Order, Status};
use ignis_core::memory::{Device, in_flight};
use ignis_error::bail;
use ignis_sys::gpu::{self, Context, OwnedStream, Retired};
use ignis_sys::os::process::Process;
use magnus::typed_data::Obj;
use magnus::value::ReprValue;
use magnus::{Module, Object, RArray, RModule, Ruby, Value, function, method};
use smallvec::SmallVec;
use std::cell::{Cell, RefCell};
use std::sync::Arc;

#[magnus::wrap(class = "Ignis::Collective::Stream", free_immediately)]
pub struct Stream {
    device: Device,
    /// `None` on the host, where a call is done when it returns.
    owned: RefCell<Option<OwnedStream>>,
    /// Where the calls queued since the last `synchronize` report a failure.
    watched: RefCell<Vec<Arc<Status>>>,
    /// How often work has been queued that reports there.
    queued: Cell<u64>,
    /// Whether another library has captured a call here. The gem sees none of its replays.
    has_foreign_graph: Cell<bool>,
    /// During a capture of ours, what was watched before it.
    before_capture: RefCell<Option<Vec<Arc<Status>>>>,
    /// The devices of the calls in that capture, each once.
    captured_devices: RefCell<Vec<Device>>,
    destroyed: Cell<bool>,
    process: Process,
}

impl Stream {
    fn create(ruby: &Ruby, device: Value) -> Result<Self> {
        let device = names::device(ruby, device)?;
        // Ordered with the default stream, so that reading a Buffer cannot overtake a call on this one.
        let owned = match device {
            Device::Gpu(id) => Some(gvl::once(ruby, || OwnedStream::new(Context::primary(id)?, true))?),
            Device::Host => None,
        };
        Ok(Self {
            device,
            owned: owned.into(),
            watched: RefCell::default(),
            queued: Cell::new(0),
            has_foreign_graph: Cell::new(false),
            before_capture: RefCell::default(),
            captured_devices: RefCell::default(),
            destroyed: Cell::new(false),
            process: Process::current(),
        })
    }

    fn get(&self) -> Result<Option<gpu::Stream>> {
        self.process.check("Stream")?;
        if self.destroyed.get() {
            bail!(Argument, "The Stream has been destroyed");
        }
        Ok(self.owned.borrow().as_ref().map(OwnedStream::get))
    }

    fn synchronize(ruby: &Ruby, this: Obj<Self>) -> Result<()> {
        let Some(stream) = this.get()? else { return Ok(()) };
        let (watched, queued) = (this.watched.borrow().clone(), this.queued.get());
        let may_be_queueing = call_lock::is_any_held();
        gvl::call(ruby, |caller| stream.synchronize(caller))?;
        in_flight::reap_all();
        // A communicator that fails later has not failed this stream's calls, unless another thread has queued more meanwhile.
        let may_have_more = may_be_queueing || this.queued.get() != queued || this.has_foreign_graph.get();
        this.watched.borrow_mut().retain(|status| may_have_more && status.check().is_ok());
        Ok(watched.iter().filter(|status| !status.is_dismissed()).try_for_each(|status| status.report())?)
    }

    /// Orders a call of a rank on `device`, whose failure will show in `status`.
    pub fn for_call(&self, rank: usize, device: Device, status: Option<&Arc<Status>>) -> Result<Option<gpu::Stream>> {
        if (self.device == Device::Host) != (device == Device::Host) {
            bail!(
                Argument,
                "The stream is on {}, but rank {rank} is on {device}. Use Stream.new(device: {}).",
                self.device,
                device.literal()
            );
        }
        status.into_iter().for_each(|status| self.watch(status));
        self.get()
    }

    pub fn watch(&self, status: &Arc<Status>) {
        self.queued.set(self.queued.get() + 1);
        let mut watched = self.watched.borrow_mut();
        if !watched.iter().any(|known| Arc::ptr_eq(known, status)) {
            watched.retain(|known| Arc::strong_count(known) > 1 || known.check().is_err());
            watched.push(status.clone());
        }
    }

    /// For a call on this stream, whose ranks are on those devices, while it is capturing.
    fn note_captured(&self, devices: &[Device]) {
        if self.before_capture.borrow().is_none() {
            return self.has_foreign_graph.set(true);
        }
        let mut known = self.captured_devices.borrow_mut();
        for device in devices {
            if !known.contains(device) {
                known.push(*device);
            }
        }
    }

    fn begin_capture(&self) -> Result<()> {
        let Some(stream) = self.get()? else {
            bail!(Capture, "A Stream on :cpu cannot capture a graph: calls on host ranks run when they are made")
        };
        if stream.capture()?.is_some() {
            bail!(Capture, "The Stream is capturing a graph already");
        }
        stream.begin_capture()?;
        self.before_capture.replace(Some(self.watched.take()));
        Ok(())
    }

    /// `None` if no capture of ours is under way.
    fn end_capture(this: &Self) -> Result<Option<Graph>> {
        let (Some(stream), Some(before)) = (this.get()?, this.before_capture.take()) else { return Ok(None) };
        let statuses = this.watched.replace(before);
        let devices = this.captured_devices.take();
        // With the GVL, so that no interrupt can leave the stream capturing.
        let graph = Retired::new(stream.end_capture()?);
        Ok(Some(Graph::new(graph, stream.context.device, devices, statuses)))
    }

    fn destroy(&self) -> Result<()> {
        if self.before_capture.borrow().is_some() {
            bail!(Capture, "The Stream is capturing a graph, and cannot be destroyed until that ends");
        }
        self.destroyed.set(true);
        self.owned.take();
        Ok(())
    }
}

/// Reads `stream:`: nil, one stream, or an Array with one a rank.
pub fn order(
    ruby: &Ruby,
    streams: Value,
    devices: &[Device],
    status: Option<&Arc<Status>>,
    pins: &mut Pins,
) -> Result<Order> {
    if streams.is_nil() {
        return Ok(Order::default());
    }
    let list = RArray::from_value(streams);
    let count = list.map_or(1, RArray::len);
    if count != 1 && count != devices.len() {
        bail!(Argument, "Expected 1 stream or {}, got {count}", devices.len());
    }
    let (mut all, mut all_null) = (SmallVec::new(), true);
    for (rank, &device) in devices.iter().enumerate().take(count) {
        let object = list.map_or(Ok(streams), |list| list.entry(rank as isize))?;
        pins.root(object);
        let stream = if let Some(ours) = wrapper::contents::<Stream>(&object) {
            ours.for_call(rank, device, status)?
        } else {
            let adapters: RModule = namespace(ruby).const_get("Tensor")?;
            match (adapters.funcall("stream_handle", (object,))?, device) {
                (0, Device::Host) => None,
                (_, Device::Host) => bail!(
                    Argument,
                    "A GPU stream cannot order ranks on the host. Pass no stream, or Stream.new(device: :cpu)."
                ),
                // SAFETY: a program that lies about a raw pointer is beyond help. Its owner is rooted.
                (handle, Device::Gpu(id)) => Some(unsafe { gpu::Stream::from_handle(handle, id)? }),
            }
        };
        all_null &= stream.is_none_or(|stream| stream.handle() == 0);
        all.extend(stream);
    }
    // One null stream stands for the default stream of every GPU.
    let order = if all_null { Order::default() } else { Order::on(all)? };
    if order.capture.is_some() {
        for rank in 0..count {
            let object = list.map_or(Ok(streams), |list| list.entry(rank as isize))?;
            wrapper::contents::<Stream>(&object).inspect(|ours| ours.note_captured(devices));
        }
    }
    Ok(order)
}

pub fn init(ruby: &Ruby, collective: RModule) -> std::result::Result<(), magnus::Error> {
    let class = wrapper::define::<Stream>(ruby, collective, "Stream")?;
    class.define_singleton_method("create", function!(Stream::create, 1))?;
    class.define_method("device", method!(|ruby: &Ruby, this: &Stream| names::device_value(ruby, this.device), 0))?;
    class.define_method(
        "handle",
        method!(|this: &Stream| -> Result<usize> { Ok(this.get()?.map_or(0, gpu::Stream::handle)) }, 0),
    )?;
    class.define_method(
        "completed?",
        method!(|this: &Stream| -> Result<bool> { Ok(this.get()?.map_or(Ok(true), gpu::Stream::is_idle)?) }, 0),
    )?;
    class.define_method("destroyed?", method!(|this: &Stream| this.destroyed.get(), 0))?;
    class.define_method("destroy!", method!(Stream::destroy, 0))?;
    class.define_private_method("begin_capture", method!(Stream::begin_capture, 0))?;
    class.define_private_method("end_capture", method!(Stream::end_capture, 0))?;
    class.define_private_method("wait", method!(Stream::synchronize, 0))
}

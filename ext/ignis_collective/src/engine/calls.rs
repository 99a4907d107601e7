//! The calls of `Native::Engine`.

use super::{Engine, duration};
use crate::buffer::Buffer;
use crate::errors::{Result, describe};
use crate::names::{self, Symbols};
use crate::tensor::{Access, Call, Pins};
use crate::work::{self, Work};
use crate::{gvl, plan, stream};
use ignis_core::communicator::{self, Communicator, Kind, Method, Pair, Request, shard_range};
use ignis_core::exec::gpu::Order;
use ignis_error::bail;
use ignis_plan::{Reduction, Scale};
use ignis_sys::Caller;
use magnus::value::ReprValue;
use magnus::{
    IntoValue, Module, Object, RArray, RClass, RModule, RString, Ruby, Symbol, TryConvert, Value, function, method,
};
use std::sync::Arc;

/// Its version and transports, and whether it is given GPU memory: at all, and on streams.
type UcxFacts = (String, Vec<String>, bool, bool, &'static str);
/// The algorithm unless it is a plan, the transports, the predicted microseconds, and why the switch is not used.
type Explained = (Option<Symbol>, RArray, f64, Option<UcxFacts>, Option<String>);

/// Builds a kind from its root, or from the pairs of ranks that send and receive.
type Shape = for<'a> fn(usize, &'a [Pair], &'a [Pair]) -> Kind<'a>;

static KINDS: Symbols<Shape> = Symbols::new(|| {
    vec![
        ("all_reduce", |_, _, _| Kind::AllReduce),
        ("broadcast", |root, _, _| Kind::Broadcast { root }),
        ("reduce", |root, _, _| Kind::Reduce { root }),
        ("all_gather", |_, _, _| Kind::AllGather),
        ("reduce_scatter", |_, _, _| Kind::ReduceScatter),
        ("all_to_all", |_, _, _| Kind::AllToAll),
        ("gather", |root, _, _| Kind::Gather { root }),
        ("scatter", |root, _, _| Kind::Scatter { root }),
        ("send_recv", |_, sends, _| Kind::SendRecv(sends.first().copied().unwrap_or(Pair { from: 0, to: 0 }))),
        ("exchange", |_, sends, recvs| Kind::Exchange { sends, recvs }),
    ]
});

const ALLOCATES: &str = "it must allocate its result. Give it tensors to write to, with into: or broadcast!.";

/// A call's root, or the pairs of ranks that it sends and receives between, and perhaps a label for each send.
#[derive(Default)]
pub(super) struct Parties {
    root: usize,
    sends: Vec<Pair>,
    recvs: Vec<Pair>,
    pub labels: Option<Arc<[String]>>,
}

impl Parties {
    #[inline]
    pub fn read(ranks: Value) -> Result<Self> {
        Ok(match RArray::from_value(ranks) {
            Some(lists) => {
                let labels = lists.entry::<Option<Vec<String>>>(2)?.map(Into::into);
                Self { root: 0, sends: pairs(lists.entry(0)?), recvs: pairs(lists.entry(1)?), labels }
            }
            None => Self { root: names::natural(ranks, "root")?, ..Self::default() },
        })
    }

    #[inline]
    pub fn kind(&self, ruby: &Ruby, name: Value) -> Result<Kind<'_>> {
        Ok(KINDS.expect(ruby, name, "collective")?(self.root, &self.sends, &self.recvs))
    }
}

/// The Ruby values of one call.
pub(super) struct Tensors<'a> {
    pub kind: Kind<'a>,
    pub inputs: RArray,
    pub outputs: Option<RArray>,
    pub size: Option<usize>,
}

impl Tensors<'_> {
    /// Returns how many inputs and outputs it has added. `first` is the process's first rank.
    pub fn add_to(&self, pins: &mut Pins, first: usize) -> Result<[usize; 2]> {
        let (start, count) = (pins.spans().len(), self.inputs.len());
        let has_outputs = self.outputs.is_some_and(|outputs| !outputs.is_empty());
        for index in 0..count {
            let access = match (self.kind.writes_input(first + index, has_outputs), self.kind.collective().folds()) {
                (false, _) => Access::Read,
                (true, false) => Access::Write,
                (true, true) => Access::ReadWrite,
            };
            pins.add(self.inputs.entry(index as isize)?, access, self.size)?;
        }
        if let Some(outputs) = self.outputs {
            pins.add_all(outputs, Access::Write, self.size)?;
        }
        Ok([count, pins.spans().len() - start - count])
    }
}

/// Holds the streams, and the tensors that `add` gives. Those that cannot wait in a queue are held only once it is empty.
#[inline]
pub(super) fn pin<T>(
    ruby: &Ruby,
    communicator: &Communicator,
    streams: Value,
    is_async: bool,
    add: impl Fn(&mut Pins) -> Result<T>,
) -> Result<(Pins<'static>, Order, T)> {
    work::unpin_done(ruby);
    let mut pins = Pins::for_call(work::lasting(ruby), Call { is_async, has_peers: !communicator.ranks.are_all() });
    let order = stream::order(ruby, streams, &communicator.ranks.devices, communicator.status(), &mut pins)?;
    let added = add(&mut pins)?;
    pins.hold()?;
    if pins.are_fragile() && communicator.is_busy() {
        drop(pins);
        gvl::call_among_fibers(ruby, None, |caller| communicator.await_queue(caller))?;
        return pin(ruby, communicator, streams, is_async, add);
    }
    if order.capture.is_some() {
        pins.allocations().iter().for_each(|allocation| allocation.fix_address());
    }
    Ok((pins, order, added))
}

impl Engine {
    /// Makes a blocking call, notes its outcome, and lets go of the asynchronous calls that have ended before it.
    #[inline]
    pub(super) fn call_and_note<T>(
        &self,
        ruby: &Ruby,
        pins: Option<&Pins>,
        call: impl FnOnce(&mut dyn Caller) -> ignis_error::Result<T>,
    ) -> Result<T> {
        let outcome = self.note(ruby, gvl::call_among_fibers(ruby, pins, call));
        work::unpin_done(ruby);
        outcome
    }

    /// Returns nil, or with `is_async` a `Work`.
    #[allow(clippy::too_many_arguments)]
    fn reduce(
        ruby: &Ruby,
        this: &Self,
        kind: Value,
        inputs: RArray,
        outputs: RArray,
        root: Value,
        op: Value,
        scale: Value,
        dtype: Value,
        algorithm: Value,
        streams: Value,
        is_async: Value,
    ) -> Result<Value> {
        let kind = KINDS.expect(ruby, kind, "collective")?(names::natural(root, "root")?, &[], &[]);
        let mut request = options(ruby, kind, dtype, algorithm)?;
        (request.op, request.scale) = (names::op(ruby, op)?, read_scale(ruby, scale)?);
        let tensors = Tensors { kind, inputs, outputs: Some(outputs), size: None };
        Self::run(ruby, this, request, &tensors, streams, is_async.to_bool())
    }

    /// Without an Array of `outputs`, the call makes them; a String there has a line to label each input.
    /// `ranks` is the root, or the Arrays of `[from, to]` that send and that receive. `size` is in bytes.
    /// Returns what it has made, or with `is_async` a `Work`.
    #[allow(clippy::too_many_arguments)]
    fn transfer(
        ruby: &Ruby,
        this: &Self,
        kind: Value,
        inputs: RArray,
        outputs: Value,
        ranks: Value,
        size: Value,
        dtype: Value,
        algorithm: Value,
        streams: Value,
        is_async: Value,
    ) -> Result<Value> {
        let size = names::optional_natural(size, "A size in bytes")?;
        let parties = Parties::read(ranks)?;
        let kind = parties.kind(ruby, kind)?;
        let mut request = options(ruby, kind, dtype, algorithm)?;
        request.labels = parties.labels.clone();
        if let Some(labels) = RString::from_value(outputs) {
            request.labels = Some(labels.to_string()?.split('\n').take(inputs.len()).map(String::from).collect());
        }
        let tensors = Tensors { kind, inputs, outputs: RArray::from_value(outputs), size };
        Self::run(ruby, this, request, &tensors, streams, is_async.to_bool())
    }

    #[inline]
    fn run(
        ruby: &Ruby,
        this: &Self,
        options: Request,
        tensors: &Tensors,
        streams: Value,
        is_async: bool,
    ) -> Result<Value> {
        let (_guard, communicator) = this.lock_for_call(ruby)?;
        let (pins, order, [input_count, _]) =
            pin(ruby, &communicator, streams, is_async, |pins| tensors.add_to(pins, communicator.ranks.first))?;
        let (inputs, outputs) = pins.spans().split_at(input_count);
        let request = Request { inputs, outputs, makes_outputs: tensors.outputs.is_none(), order, ..options };
        let obstacle = is_async.then_some("async: true gives a Work that the host waits for. Leave it out.");
        let obstacle = communicator.obstacle_to_graph(&request).or(obstacle);
        communicator.check_capture(&request.order, obstacle.or(request.makes_outputs.then_some(ALLOCATES)))?;
        // A call on a stream must be queued there before the caller's next work.
        if is_async && request.order.waits() && !pins.are_fragile() {
            let (key, work) = work::prepare();
            let work = communicator.start(request, pins.keep_alive(), work)?;
            let written = pins.written.clone();
            let work = this.note(ruby, Ok(Work::pinning(key, work, communicator, pins)))?;
            written.report(ruby)?;
            return Ok(work.into_value_with(ruby));
        }
        let made = pins.finish(this.call_and_note(ruby, Some(&pins), |caller| communicator.run(&request, caller)))?;
        if is_async {
            return Ok(Work::new(communicator::Work::on_streams(made, &request.order, communicator.status())?)
                .into_value_with(ruby));
        }
        Ok(Buffer::all_of(ruby, made).into_value_with(ruby))
    }

    /// A barrier waits for every stream and needs no algorithm, but bad ones are refused as anywhere else.
    fn barrier(
        ruby: &Ruby,
        this: &Self,
        seconds: f64,
        algorithm: Value,
        streams: Value,
        is_async: Value,
    ) -> Result<Option<Work>> {
        plan::refuse(names::algorithm(ruby, algorithm)?, "barrier")?;
        let order = stream::order(ruby, streams, &this.devices, None, &mut Pins::new(ruby))?;
        let (_guard, communicator) = this.lock_for_call(ruby)?;
        communicator.check_capture(&order, Some("a barrier waits on the host."))?;
        communicator.check_capture(&Order::default(), None)?;
        if is_async.to_bool() {
            let (key, work) = work::prepare();
            let work = communicator.start_barrier(duration(seconds), work)?;
            return this.note(ruby, Ok(Some(Work::pinning(key, work, communicator, Pins::new(work::lasting(ruby))))));
        }
        this.call_and_note(ruby, None, |caller| communicator.barrier(duration(seconds), caller)).map(|()| None)
    }

    /// For a call whose results lib/ is about to allocate.
    fn check_may_allocate(ruby: &Ruby, this: &Self, streams: Value) -> Result<()> {
        let communicator = this.started()?;
        let order = stream::order(ruby, streams, &this.devices, None, &mut Pins::new(ruby))?;
        Ok(communicator.check_capture(&order, Some(ALLOCATES))?)
    }

    /// Waits for a call that has been queued on those streams.
    fn await_streams(ruby: &Ruby, this: &Self, streams: Value) -> Result<()> {
        let (communicator, mut pins) = (this.started()?, Pins::new(ruby));
        let order = stream::order(ruby, streams, &this.devices, None, &mut pins)?;
        let work = communicator::Work::on_streams(Default::default(), &order, communicator.status())?;
        gvl::call(ruby, |caller| work.wait(caller).map(drop))
    }

    /// Tells the other processes of a call that has raised before it reached them. It was a collective, or had `ranks`.
    fn refuse(ruby: &Ruby, this: &Self, reason: String, ranks: Option<(RubyPairs, RubyPairs)>) -> Result<()> {
        if !this.is_ready() {
            return Ok(());
        }
        let (_guard, communicator) = this.lock_for_call(ruby)?;
        this.note_success(ruby, false)?;
        // The call's own error is the one to raise. A failure here shows at the next call.
        gvl::call(ruby, |caller| {
            Ok(_ = communicator.refuse(&reason, ranks.map(|(sends, recvs)| [pairs(sends), pairs(recvs)]), caller))
        })
    }

    /// The bytes, the dtype and the label of the next message between two ranks, which stays pending.
    fn probe(ruby: &Ruby, this: &Self, from: usize, to: usize) -> Result<(usize, Option<Symbol>, String)> {
        let (_guard, communicator) = this.lock_for_call(ruby)?;
        // A success is not noted, since the other processes know nothing of it.
        let heading = gvl::call_among_fibers(ruby, None, |caller| communicator.probe(Pair { from, to }, caller))
            .or_else(|error| this.note(ruby, Err(error)))?;
        Ok((heading.bytes, heading.dtype.map(|dtype| ruby.to_symbol(dtype.to_string())), heading.label))
    }

    /// Every process's String.
    fn gather(ruby: &Ruby, this: &Self, subject: String, string: RString) -> Result<RArray> {
        // SAFETY: the bytes are copied at once.
        let bytes = unsafe { string.as_slice() }.to_vec();
        let (_guard, communicator) = this.lock_for_call(ruby)?;
        let all = this.call_and_note(ruby, None, |caller| communicator.gather_bytes(&subject, &bytes, caller))?;
        Ok(ruby.ary_from_iter(all.iter().map(|bytes| ruby.str_from_slice(bytes))))
    }

    fn explain(
        ruby: &Ruby,
        this: &Self,
        kind: Value,
        bytes: Value,
        dtype: Value,
        op: Value,
        algorithm: Value,
    ) -> Result<Explained> {
        let (shape, bytes) = (KINDS.expect(ruby, kind, "collective")?, names::natural(bytes, "bytes")?);
        let (reduction, algorithm) = (
            Reduction { dtype: names::dtype(ruby, dtype)?, op: names::op(ruby, op)?, scale: None },
            names::algorithm(ruby, algorithm)?,
        );
        let (_guard, communicator) = this.take_lock(ruby)?;
        let neighbours = [Pair { from: 0, to: 1 % communicator.ranks.size }];
        let explanation = gvl::call(ruby, |caller| {
            communicator.with_planner(caller, |planner| {
                planner.explain(shape(0, &neighbours, &[]), bytes, algorithm.as_ref(), reduction)
            })
        })?;
        let transports = ruby.ary_from_iter(explanation.transports.iter().map(|name| ruby.to_symbol(name)));
        Ok((
            match explanation.algorithm {
                Method::Custom(_) => None,
                named => Some(ruby.to_symbol(named.name())),
            },
            transports,
            explanation.predicted_us,
            explanation
                .ucx
                .map(|ucx| (ucx.version, ucx.transports, ucx.takes_gpu_memory, ucx.serves_streams, ucx.encrypted)),
            explanation.no_multicast,
        ))
    }
}

/// What a tuning file knows the ranks by, and whether `:auto` has a choice there.
fn arrangement(ruby: &Ruby, engine: &Engine) -> Result<(String, bool)> {
    let (_guard, communicator) = engine.take_lock(ruby)?;
    gvl::call(ruby, |caller| {
        communicator
            .with_planner(caller, |planner| Ok((planner.selector.arrangement().to_json(), planner.weighs_costs())))
    })
}

#[inline]
fn options<'a>(ruby: &Ruby, kind: Kind<'a>, dtype: Value, algorithm: Value) -> Result<Request<'a>> {
    let (dtype, algorithm) = (names::optional_dtype(ruby, dtype)?, names::algorithm(ruby, algorithm)?);
    Ok(Request { dtype, algorithm, ..Request::new(kind, &[]) })
}

pub(super) fn read_scale(ruby: &Ruby, scale: Value) -> Result<Option<Scale>> {
    if scale.is_nil() {
        return Ok(None);
    }
    match scale.is_kind_of(ruby.class_numeric()).then(|| f64::try_convert(scale)) {
        Some(Ok(factor)) => Ok(Scale::new(factor)?),
        _ => bail!(Argument, "scale: must be a real number, got {}", describe(scale)),
    }
}

type RubyPairs = Vec<(usize, usize)>;

fn pairs(list: RubyPairs) -> Vec<Pair> {
    list.into_iter().map(|(from, to)| Pair { from, to }).collect()
}

fn shard(count: Value, ranks: usize, rank: usize) -> Result<(usize, usize)> {
    Ok(shard_range(names::natural(count, "count")?, ranks.max(1), rank))
}

pub fn init(class: RClass, native: RModule) -> std::result::Result<(), magnus::Error> {
    native.define_singleton_method("shard_range", function!(shard, 3))?;
    class.define_method("reduce", method!(Engine::reduce, 10))?;
    class.define_method("transfer", method!(Engine::transfer, 9))?;
    class.define_method("check_may_allocate", method!(Engine::check_may_allocate, 1))?;
    class.define_method("await_streams", method!(Engine::await_streams, 1))?;
    class.define_method("barrier", method!(Engine::barrier, 4))?;
    class.define_method("refuse", method!(Engine::refuse, 2))?;
    class.define_method("probe", method!(Engine::probe, 2))?;
    class.define_method("gather", method!(Engine::gather, 2))?;
    class.define_method("fallbacks", method!(|this: &Engine| this.started().map(|it| it.fallbacks.clone()), 0))?;
    class.define_method("arrangement", method!(arrangement, 0))?;
    class.define_method("explain", method!(Engine::explain, 5))
}

//! `Native::Engine`: the communicator behind `Communicator`, and the lock that lets threads share it.

use crate::errors::Result;
use crate::names::{self, Symbols};
use crate::tensor::{Access, Pins};
use crate::{gvl, stream};
use ignis_core::communicator::{Communicator, Kind, Options, Pair, Request, shard_range};
use ignis_core::dtype::Reduction;
use ignis_core::process::Process;
use ignis_core::settings::Settings;
use ignis_core::{Device, bail};
use magnus::typed_data::Obj;
use magnus::value::Opaque;
use magnus::{
    DataTypeFunctions, Module, Mutex, Object, RArray, RModule, Ruby, Symbol, TypedData, Value, function, gc, method,
};
use std::cell::Cell;
use std::time::Duration;

#[derive(TypedData)]
#[magnus(class = "Ignis::Collective::Native::Engine", mark, free_immediately)]
pub struct Engine {
    devices: Vec<Device>,
    timeout: Duration,
    reproducible: bool,
    /// Ruby's own, so that waiting for it can be interrupted and lets other fibers run.
    turn: Opaque<Mutex>,
    /// Held by the next in line while it waits. Ruby's locks are not fair: without this, a thread that
    /// calls in a loop would take every turn.
    queue: Opaque<Mutex>,
    /// Whether a call was left half done.
    failed: Cell<bool>,
    /// The process that initialized the engine, if one has.
    started: Cell<Option<Process>>,
    /// Out with the `Turn` during a call.
    communicator: Cell<Option<Box<Communicator>>>,
}

impl DataTypeFunctions for Engine {
    fn mark(&self, marker: &gc::Marker) {
        marker.mark(self.turn);
        marker.mark(self.queue);
    }
}

struct Turn<'a> {
    engine: &'a Engine,
    mutex: Mutex,
    communicator: Option<Box<Communicator>>,
}

impl Turn<'_> {
    fn communicator(&mut self) -> Result<&mut Communicator> {
        self.engine.check_started()?;
        self.communicator.as_deref_mut().ok_or_else(uninitialized)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.engine.failed.set(self.communicator.as_ref().is_some_and(|communicator| communicator.has_failed()));
        self.engine.communicator.set(self.communicator.take());
        _ = self.mutex.unlock();
    }
}

/// A trap handler may try a lock, but not wait for one.
fn acquire(ruby: &Ruby, mutex: Mutex) -> Result<()> {
    match if mutex.trylock() { Ok(()) } else { mutex.lock() } {
        Err(error) if error.is_kind_of(ruby.exception_thread_error()) => {
            bail!(
                Communicator,
                "The communicator is in the middle of a call, and a trap handler or a tensor's own method cannot wait for that. Use a new Thread."
            )
        }
        outcome => Ok(outcome?),
    }
}

fn uninitialized() -> crate::errors::Error {
    ignis_core::Error::Communicator("Communicator not initialized. Call initialize! first.".into()).into()
}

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

impl Engine {
    fn new(ruby: &Ruby, devices: RArray, timeout: f64, reproducible: bool) -> Result<Obj<Self>> {
        let devices = devices.into_iter().map(|device| names::device(ruby, device)).collect::<Result<_>>()?;
        let (turn, queue) = (ruby.mutex_new(), ruby.mutex_new());
        let engine = ruby.obj_wrap(Self {
            devices,
            timeout: Duration::try_from_secs_f64(timeout).unwrap_or(Duration::MAX),
            reproducible,
            turn: turn.into(),
            queue: queue.into(),
            failed: Cell::new(false),
            started: Cell::new(None),
            communicator: Cell::new(None),
        });
        // Until then only the stack keeps the mutexes alive.
        std::hint::black_box((turn, queue));
        Ok(engine)
    }

    fn check_started(&self) -> Result<()> {
        Ok(self.started.get().ok_or_else(uninitialized)?.check("communicator")?)
    }

    fn take_turn(&self, ruby: &Ruby) -> Result<Turn<'_>> {
        let (mutex, queue) = (ruby.get_inner(self.turn), ruby.get_inner(self.queue));
        acquire(ruby, queue)?;
        let taken = acquire(ruby, mutex);
        _ = queue.unlock();
        taken?;
        Ok(Turn { engine: self, mutex, communicator: self.communicator.take() })
    }

    fn start(ruby: &Ruby, this: &Self) -> Result<()> {
        let mut turn = this.take_turn(ruby)?;
        if this.started.get().is_some() && !turn.communicator()?.has_failed() {
            return Ok(());
        }
        let options = Options {
            devices: this.devices.clone(),
            timeout: this.timeout,
            reproducible: this.reproducible,
            settings: Settings::from_env()?,
        };
        turn.communicator = Some(gvl::call(ruby, |caller| Communicator::new(options, caller))?.into());
        this.started.set(Some(Process::current()));
        Ok(())
    }

    fn stop(ruby: &Ruby, this: &Self) -> Result<()> {
        let mut turn = this.take_turn(ruby)?;
        match (this.started.take(), turn.communicator.take()) {
            (Some(process), Some(mut communicator)) if process.is_current() => {
                gvl::call(ruby, |caller| communicator.finish(caller))
            }
            _ => Ok(()),
        }
    }

    /// `ranks` is the root, or the Arrays of `[from, to]` that send and that receive. `size` is in bytes.
    #[allow(clippy::too_many_arguments)]
    fn run(
        ruby: &Ruby,
        this: &Self,
        kind: Value,
        inputs: RArray,
        outputs: RArray,
        ranks: Value,
        op: Value,
        dtype: Value,
        size: Value,
        algorithm: Value,
        streams: Value,
    ) -> Result<()> {
        let (op, dtype, algorithm) =
            (names::op(ruby, op)?, names::optional_dtype(ruby, dtype)?, names::algorithm(ruby, algorithm)?);
        let size = names::optional_natural(size, "A size in bytes")?;
        let (root, (sends, recvs)) = match RArray::from_value(ranks) {
            Some(lists) => (0, (pairs(lists.entry(0)?), pairs(lists.entry(1)?))),
            None => (names::natural(ranks, "root")?, Default::default()),
        };
        let kind = KINDS.expect(ruby, kind, "collective")?(root, &sends, &recvs);

        let mut turn = this.take_turn(ruby)?;
        let communicator = turn.communicator()?;
        let mut pins = Pins::new(ruby);
        let order = stream::order(ruby, streams, &this.devices, communicator.status(), &mut pins)?;
        let input_count = inputs.len();
        for index in 0..input_count {
            pins.add(
                inputs.entry(index as isize)?,
                if kind.writes_input(index) { Access::Write } else { Access::Read },
                size,
            )?;
        }
        for index in 0..outputs.len() {
            pins.add(outputs.entry(index as isize)?, Access::Write, size)?;
        }
        pins.hold()?;
        let (inputs, outputs) = pins.spans().split_at(input_count);
        let request = Request { kind, inputs, outputs, op, dtype, algorithm, order };
        gvl::call_with(ruby, Some(&pins), |caller| communicator.run(&request, caller))
    }

    /// A barrier waits for every stream and needs no algorithm, but bad ones are refused as anywhere else.
    fn barrier(ruby: &Ruby, this: &Self, algorithm: Value, streams: Value) -> Result<()> {
        names::algorithm(ruby, algorithm)?;
        stream::order(ruby, streams, &this.devices, None, &mut Pins::new(ruby))?;
        let mut turn = this.take_turn(ruby)?;
        let communicator = turn.communicator()?;
        gvl::call(ruby, |caller| communicator.barrier(caller))
    }

    /// The algorithm, the transports and the predicted microseconds.
    fn explain(
        ruby: &Ruby,
        this: &Self,
        kind: Value,
        bytes: Value,
        dtype: Value,
        op: Value,
        algorithm: Value,
    ) -> Result<(Symbol, RArray, f64)> {
        let neighbours = [Pair { from: 0, to: 1 % this.devices.len().max(1) }];
        let (kind, bytes) =
            (KINDS.expect(ruby, kind, "collective")?(0, &neighbours, &[]), names::natural(bytes, "bytes")?);
        let (reduction, algorithm) = (
            Reduction { dtype: names::dtype(ruby, dtype)?, op: names::op(ruby, op)? },
            names::algorithm(ruby, algorithm)?,
        );
        let explanation = this.take_turn(ruby)?.communicator()?.planner().explain(kind, bytes, algorithm, reduction)?;
        let transports =
            ruby.ary_from_iter(explanation.transports.iter().map(|transport| ruby.to_symbol(transport.name())));
        Ok((ruby.to_symbol(explanation.algorithm.name()), transports, explanation.predicted_us))
    }

    fn shard_range(&self, count: Value, rank: usize) -> Result<(usize, usize)> {
        Ok(shard_range(names::natural(count, "count")?, self.devices.len().max(1), rank))
    }
}

fn pairs(list: Vec<(usize, usize)>) -> Vec<Pair> {
    list.into_iter().map(|(from, to)| Pair { from, to }).collect()
}

pub fn init(ruby: &Ruby, native: RModule) -> std::result::Result<(), magnus::Error> {
    let class = native.define_class("Engine", ruby.class_object())?;
    class.define_singleton_method("new", function!(Engine::new, 3))?;
    class.define_method("start", method!(Engine::start, 0))?;
    class.define_method("stop", method!(Engine::stop, 0))?;
    class.define_method(
        "ready?",
        method!(|this: &Engine| this.started.get().is_some_and(Process::is_current) && !this.failed.get(), 0),
    )?;
    class.define_method("check_started", method!(Engine::check_started, 0))?;
    class.define_method("run", method!(Engine::run, 9))?;
    class.define_method("barrier", method!(Engine::barrier, 2))?;
    class.define_method("explain", method!(Engine::explain, 5))?;
    class.define_method("shard_range", method!(Engine::shard_range, 2))?;
    // Finds the class by name while `Native` is still public.
    _ = <Engine as TypedData>::class(ruby);
    Ok(())
}

//! Calls on Buffers, and between processes also barriers and calls on Strings and Floats. The general call costs more than the
//! launch or the few cache misses that a small collective takes, so these skip lib/, and all but long Strings skip the pins. They
//! leave anything else to the general call, and also anything that they would have to refuse.

mod keywords;
mod tensors;
mod value;

use super::Engine;
use crate::errors::Result;
use crate::{gvl, work, wrapper};
use ignis_core::communicator::{Kind, Pair};
use ignis_core::exec::gpu::Order;
use keywords::{Keyword, Keywords};
use magnus::rb_sys::{AsRawId, AsRawValue, FromRawValue, protect};
use magnus::value::{LazyId, ReprValue};
use magnus::{Module, RArray, RClass, RHash, RModule, Ruby, Value, method};

/// `None` if nothing has happened yet.
type Attempt<T> = Option<Result<T>>;

const REDUCING: &[Keyword] =
    &[Keyword::Op, Keyword::DType, Keyword::Algorithm, Keyword::Stream, Keyword::Async, Keyword::Into];
const GATHERING: &[Keyword] = &[Keyword::Into, Keyword::DType, Keyword::Algorithm, Keyword::Stream, Keyword::Async];
const ROOTED: &[Keyword] = &[Keyword::Root, Keyword::DType, Keyword::Algorithm, Keyword::Stream, Keyword::Async];
const EXCHANGING: &[Keyword] = &[Keyword::To, Keyword::Into, Keyword::From, Keyword::DType, Keyword::Stream];

/// `all_reduce` within one process. Returns whether it has made the call. Ruby passes these arguments without the Hash
/// that keywords would take.
fn positional(
    ruby: &Ruby,
    engine: &Engine,
    given: Value,
    op: Value,
    dtype: Value,
    algorithm: Value,
    stream: Value,
) -> Result<bool> {
    let mut keywords = Keywords::new();
    let all = [(Keyword::Op, op), (Keyword::DType, dtype), (Keyword::Algorithm, algorithm), (Keyword::Stream, stream)];
    let understood = all.into_iter().try_for_each(|(keyword, value)| keywords.take(ruby, keyword, value));
    match understood.and_then(|()| tensors::attempt(ruby, engine, Kind::AllReduce, given, keywords)) {
        Some(outcome) => engine.note(ruby, outcome).map(|_| true),
        None => Ok(false),
    }
}

fn all_reduce(ruby: &Ruby, communicator: Value, arguments: &[Value]) -> Result<Value> {
    with_one_argument(ruby, communicator, arguments, REDUCING, |engine, given, keywords| {
        tensors::attempt(ruby, engine, Kind::AllReduce, given, keywords)
    })
}

fn reduce_scatter(ruby: &Ruby, communicator: Value, arguments: &[Value]) -> Result<Value> {
    with_one_argument(ruby, communicator, arguments, REDUCING, |engine, given, keywords| {
        keywords.into?;
        tensors::attempt(ruby, engine, Kind::ReduceScatter, given, keywords)
    })
}

fn all_gather(ruby: &Ruby, communicator: Value, arguments: &[Value]) -> Result<Value> {
    with_one_argument(ruby, communicator, arguments, GATHERING, |engine, given, keywords| {
        keywords.into?;
        tensors::attempt(ruby, engine, Kind::AllGather, given, keywords)
    })
}

fn all_to_all(ruby: &Ruby, communicator: Value, arguments: &[Value]) -> Result<Value> {
    with_one_argument(ruby, communicator, arguments, GATHERING, |engine, given, keywords| {
        keywords.into.filter(|_| engine.devices.len() == 1)?;
        tensors::attempt(ruby, engine, Kind::AllToAll, given, keywords)
    })
}

fn broadcast(ruby: &Ruby, communicator: Value, arguments: &[Value]) -> Result<Value> {
    with_one_argument(ruby, communicator, arguments, ROOTED, |engine, given, keywords| {
        let size = engine.started().ok()?.ranks.size;
        let root = Some(keywords.root).filter(|&root| root < size)?;
        tensors::attempt(ruby, engine, Kind::Broadcast { root }, given, keywords)
    })
}

fn exchange(ruby: &Ruby, communicator: Value, arguments: &[Value]) -> Result<Value> {
    with_one_argument(ruby, communicator, arguments, EXCHANGING, |engine, given, keywords| {
        let (me, size) = engine.started().ok().map(|started| (started.ranks.first, started.ranks.size))?;
        let (to, from) = (keywords.to?, keywords.from?);
        if to.max(from) >= size || RArray::from_value(given).or(RArray::from_value(keywords.into?)).is_some() {
            return None;
        }
        let kind = Kind::Exchange { sends: &[Pair { from: me, to }], recvs: &[Pair { from, to: me }] };
        tensors::attempt(ruby, engine, kind, given, keywords)
    })
}

fn all_reduce_value(ruby: &Ruby, communicator: Value, arguments: &[Value]) -> Result<Value> {
    with_one_argument(ruby, communicator, arguments, &[Keyword::Op], |engine, given, keywords| {
        value::attempt(ruby, communicator, engine, given, keywords.op)
    })
}

fn barrier(ruby: &Ruby, owner: Value, arguments: &[Value]) -> Result<Value> {
    or_general(ruby, owner, arguments, |engine| {
        arguments.is_empty().then_some(())?;
        let (_guard, communicator) = engine.try_lock(ruby)?;
        communicator.check_capture(&Order::default(), None).ok()?;
        let outcome = gvl::call(ruby, |caller| communicator.barrier(engine.timeout, caller));
        work::unpin_done(ruby);
        Some(outcome.map(|()| ruby.qnil().as_value()))
    })
}

/// [`or_general`], for a method that takes one argument and the `allowed` keywords.
#[inline(always)]
fn with_one_argument(
    ruby: &Ruby,
    communicator: Value,
    arguments: &[Value],
    allowed: &[Keyword],
    attempt: impl FnOnce(&Engine, Value, Keywords) -> Attempt<Value>,
) -> Result<Value> {
    or_general(ruby, communicator, arguments, |engine| {
        parse(arguments, allowed).and_then(|(given, keywords)| attempt(engine, given, keywords))
    })
}

/// The body of a method of a communicator of several processes. If `attempt` makes no call, it passes the arguments on to the
/// module that tells the other processes of refusals.
#[inline(always)]
fn or_general(
    ruby: &Ruby,
    communicator: Value,
    arguments: &[Value],
    attempt: impl FnOnce(&Engine) -> Attempt<Value>,
) -> Result<Value> {
    static ENGINE: LazyId = LazyId::new("@engine");
    // SAFETY: reading an instance variable cannot raise.
    let engine = unsafe {
        Value::from_raw(rb_sys::rb_ivar_get(communicator.as_raw(), LazyId::get_inner_with(&ENGINE, ruby).as_raw()))
    };
    if let Some(engine) = wrapper::contents::<Engine>(&engine).filter(|_| !ruby.block_given())
        && let Some(outcome) = attempt(engine)
    {
        let result = outcome?;
        // Ruby would raise a pending interrupt as this method returns, and the program take the call for one that never ran.
        if gvl::has_interrupt() {
            ruby.thread_check_ints().inspect_err(|_| engine.give_up())?;
        }
        return Ok(result);
    }
    // SAFETY: a `Value` is a `VALUE`, and these are this very method's arguments.
    let result = protect(|| unsafe {
        rb_sys::rb_call_super_kw(arguments.len() as _, arguments.as_ptr().cast(), rb_sys::rb_keyword_given_p())
    })?;
    // SAFETY: Ruby has just returned it.
    Ok(unsafe { Value::from_raw(result) })
}

#[inline(always)]
fn parse(arguments: &[Value], allowed: &[Keyword]) -> Option<(Value, Keywords)> {
    // SAFETY: only looks at the current frame.
    match (arguments, unsafe { rb_sys::rb_keyword_given_p() } != 0) {
        (&[given], false) => Some((given, Keywords::new())),
        (&[given, hash], true) => Some((given, Keywords::read(RHash::from_value(hash)?, allowed)?)),
        _ => None,
    }
}

pub fn init(class: RClass, native: RModule) -> std::result::Result<(), magnus::Error> {
    class.define_method("fast_path", method!(positional, 5))?;
    let module = native.define_module("FastPath")?;
    module.define_method("all_reduce", method!(all_reduce, -1))?;
    module.define_method("reduce_scatter", method!(reduce_scatter, -1))?;
    module.define_method("all_gather", method!(all_gather, -1))?;
    module.define_method("all_to_all", method!(all_to_all, -1))?;
    module.define_method("broadcast!", method!(broadcast, -1))?;
    module.define_method("exchange", method!(exchange, -1))?;
    module.define_method("barrier", method!(barrier, -1))?;
    module.define_method("all_reduce_value", method!(all_reduce_value, -1))
}

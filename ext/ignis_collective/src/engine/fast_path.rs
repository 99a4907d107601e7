//! `all_reduce` of Buffers, or of one short String between processes. The general call costs more than the launch or the
//! few cache misses that such a collective takes, so this one skips the pins. It leaves anything else to the
//! general call, and also anything that it would have to refuse.

use super::Engine;
use crate::buffer::Buffer;
use crate::errors::Result;
use crate::names::{self, Symbols};
use crate::plan::Plan;
use crate::stream::Stream;
use crate::tensor::make_writable;
use crate::{gvl, work};
use ignis_core::communicator::{Kind, Method, Request};
use ignis_core::exec::gpu::Order;
use ignis_core::memory::{Device, Span};
use ignis_error::bail;
use magnus::rb_sys::{AsRawValue, FromRawValue, protect};
use magnus::value::{LazyId, ReprValue};
use magnus::{Module, RArray, RClass, RHash, RModule, RString, Ruby, Value, method};
use rb_sys::VALUE;
use smallvec::SmallVec;
use std::ffi::c_int;

/// Copying a String this short in and out is faster than locking it.
const SHORT: usize = 4096;

#[derive(Clone, Copy)]
enum Keyword {
    Op,
    DType,
    Algorithm,
    Stream,
    Async,
}

static KEYWORDS: Symbols<Keyword> = Symbols::new(|| {
    vec![
        ("op", Keyword::Op),
        ("dtype", Keyword::DType),
        ("algorithm", Keyword::Algorithm),
        ("stream", Keyword::Stream),
        ("async", Keyword::Async),
    ]
});

/// Returns whether it has made the call. Ruby passes these without the Hash that keywords would take.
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
    match understood.and_then(|()| attempt(ruby, engine, given, keywords)) {
        Some(outcome) => engine.note(ruby, outcome).map(|()| true),
        None => Ok(false),
    }
}

/// A method of the communicator itself. Between processes it comes before the module that tells them of refusals.
fn all_reduce(ruby: &Ruby, communicator: Value, arguments: &[Value]) -> Result<Value> {
    if !ruby.block_given()
        && let Some(outcome) = attempt_with(ruby, communicator, arguments)
    {
        return outcome.map(|()| arguments[0]);
    }
    // SAFETY: a `Value` is a `VALUE`, and these are this very method's arguments.
    let result = protect(|| unsafe {
        rb_sys::rb_call_super_kw(arguments.len() as _, arguments.as_ptr().cast(), rb_sys::rb_keyword_given_p())
    })?;
    // SAFETY: Ruby has just returned it.
    Ok(unsafe { Value::from_raw(result) })
}

fn attempt_with(ruby: &Ruby, owner: Value, arguments: &[Value]) -> Option<Result<()>> {
    static ENGINE: LazyId = LazyId::new("@engine");
    let mut keywords = Keywords::new();
    // SAFETY: only looks at the current frame.
    let given = match (arguments, unsafe { rb_sys::rb_keyword_given_p() } != 0) {
        (&[given], false) => given,
        (&[given, hash], true) => keywords.read(RHash::from_value(hash)?).then_some(given)?,
        _ => return None,
    };
    // SAFETY: reading an instance variable cannot raise.
    let engine = unsafe {
        Value::from_raw(rb_sys::rb_ivar_get(
            owner.as_raw(),
            magnus::rb_sys::AsRawId::as_raw(LazyId::get_inner_with(&ENGINE, ruby)),
        ))
    };
    let engine = names::wrapped::<Engine>(&engine)?;
    let outcome = attempt(ruby, engine, given, keywords)?;
    // Ruby would raise a pending interrupt as this method returns, and the program take the call for one that never ran.
    Some(outcome.and_then(|()| Ok(ruby.thread_check_ints().inspect_err(|_| engine.give_up())?)))
}

/// `None` if nothing has happened yet.
#[inline(always)]
fn attempt(ruby: &Ruby, engine: &Engine, given: Value, keywords: Keywords) -> Option<Result<()>> {
    let (_guard, communicator) = (engine.call_lock.try_take(ruby)?, engine.started().ok()?);
    let is_busy = communicator.is_busy();
    work::unpin_done(ruby);
    let list = RArray::from_value(given);
    // SAFETY: no Ruby code runs while the slice is in use.
    let tensors = list.as_ref().map_or(std::slice::from_ref(&given), |list| unsafe { list.as_slice() });
    if engine.devices.len() != tensors.len() || is_busy || tensors.iter().any(|it| it.is_frozen()) {
        return None;
    }
    let (first, mut request) = (tensors[0], keywords.request);
    if let Some(stream) = &keywords.stream {
        let stream = names::wrapped::<Stream>(stream)?.for_call(0, engine.devices[0], communicator.status()).ok()?;
        request.order = Order::on(stream.into_iter().collect()).ok().filter(|order| order.capture.is_none())?;
    }
    communicator.check_capture(&request.order, None).ok()?;

    if Buffer::from_value(&first).is_some() {
        let (mut spans, mut memory) = (SmallVec::<[Span; 8]>::new(), gvl::Memory::new());
        for tensor in tensors {
            let buffer = Buffer::from_value(tensor).filter(|buffer| buffer.check_usable().is_ok())?;
            let allocation = buffer.allocation().filter(|allocation| !allocation.must_move())?;
            // SAFETY: the allocation is held, and is the call's keep-alive.
            let mut span = unsafe { allocation.span() };
            span.dtype = Some(buffer.dtype);
            if engine.has_peers.get() && !allocation.is_revocable() {
                span.home = None;
            }
            spans.push(span);
            memory.push(allocation);
        }
        let request = Request { inputs: &spans, ..request };
        return Some(gvl::call_on(ruby, &memory, |caller| communicator.run(&request, caller).map(drop)));
    }

    let string = RString::from_value(first).filter(|string| string.len() <= SHORT && tensors.len() == 1)?;
    (!communicator.ranks.are_all() && engine.devices[0] == Device::Host).then_some(())?;
    make_writable(string).ok()?;
    let mut copy = engine.string_copy.take();
    copy.clear();
    // SAFETY: the bytes are copied at once.
    copy.extend_from_slice(unsafe { string.as_slice() });
    // SAFETY: the copy outlives the call, and no other process ever addresses it.
    let span = unsafe { Span::new(copy.as_mut_ptr() as u64, copy.len(), Device::Host) };
    let request = Request { inputs: &[span], ..request };
    let outcome = gvl::call(ruby, |caller| communicator.run(&request, caller).map(drop));
    // The other processes have their results, so this one's call must not be made again.
    let outcome = outcome.and_then(|()| write_back(string, &copy).inspect_err(|_| communicator.give_up()));
    engine.string_copy.set(copy);
    Some(outcome)
}

struct Keywords<'a> {
    request: Request<'a>,
    /// The call's arguments keep it alive.
    stream: Option<Value>,
    are_understood: bool,
}

impl Keywords<'_> {
    fn new() -> Self {
        Self { request: Request::new(Kind::AllReduce, &[]), stream: None, are_understood: true }
    }

    fn read(&mut self, hash: RHash) -> bool {
        unsafe extern "C" fn each(key: VALUE, value: VALUE, this: VALUE) -> c_int {
            // SAFETY: Ruby passes a live pair, with the GVL, and `this` is the pointer from below.
            unsafe {
                let (this, ruby) = (&mut *(this as *mut Keywords), &Ruby::get_unchecked());
                let keyword = KEYWORDS.find(ruby, Value::from_raw(key));
                this.are_understood &= keyword.and_then(|it| this.take(ruby, it, Value::from_raw(value))).is_some();
            }
            0
        }
        // SAFETY: `each` has the type that Ruby calls, raises nothing and leaves the Hash alone.
        unsafe { rb_sys::rb_hash_foreach(hash.as_raw(), Some(each), std::ptr::from_mut(self) as VALUE) };
        self.are_understood
    }

    #[inline(always)]
    fn take(&mut self, ruby: &Ruby, keyword: Keyword, value: Value) -> Option<()> {
        match keyword {
            Keyword::DType | Keyword::Stream if value.is_nil() => {}
            Keyword::Op => self.request.op = names::OPS.find(ruby, value)?,
            Keyword::DType => self.request.dtype = Some(names::DTYPES.find(ruby, value)?),
            Keyword::Algorithm => {
                let built_in = names::ALGORITHMS.find(ruby, value).map(|algorithm| algorithm.map(Method::BuiltIn));
                self.request.algorithm = built_in.or_else(|| Some(Some(Method::Custom(Plan::inside(ruby, value)?))))?;
            }
            Keyword::Stream => self.stream = Some(value),
            Keyword::Async => return (!value.to_bool()).then_some(()),
        }
        Some(())
    }
}

/// Another thread may have had the String during the wait.
fn write_back(string: RString, result: &[u8]) -> Result<()> {
    make_writable(string)?;
    if string.len() != result.len() {
        bail!(Argument, "The String was resized during the call");
    }
    // SAFETY: the String has that many bytes of its own.
    unsafe {
        std::ptr::copy_nonoverlapping(
            result.as_ptr(),
            rb_sys::RSTRING_PTR(string.as_raw()).cast_mut().cast(),
            result.len(),
        )
    };
    Ok(())
}

pub fn init(class: RClass, native: RModule) -> std::result::Result<(), magnus::Error> {
    class.define_method("fast_path", method!(positional, 5))?;
    native.define_module("FastPath")?.define_method("all_reduce", method!(all_reduce, -1))
}

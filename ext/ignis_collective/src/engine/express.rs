//! `all_reduce` of one Buffer or one short String between processes. The general call costs more than the few
//! cache misses that such a collective takes, so this one skips Ruby and the pins. It gives way to `super` for
//! anything else, and for anything that it would have to refuse.

use super::Engine;
use crate::buffer::Buffer;
use crate::errors::Result;
use crate::names::{self, Symbols};
use crate::tensor::make_writable;
use crate::{gvl, work};
use ignis_core::communicator::{Kind, Method, Request};
use ignis_core::{Device, Span, bail};
use magnus::rb_sys::{AsRawValue, FromRawValue, protect};
use magnus::value::{LazyId, ReprValue};
use magnus::{Module, RArray, RHash, RModule, RString, Ruby, Value, method};
use rb_sys::VALUE;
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

fn all_reduce(ruby: &Ruby, communicator: Value, arguments: &[Value]) -> Result<Value> {
    if let Some(outcome) = attempt(ruby, communicator, arguments) {
        return outcome.map(|()| arguments[0]);
    }
    // SAFETY: a `Value` is a `VALUE`, and these are this very method's arguments.
    let result = protect(|| unsafe {
        rb_sys::rb_call_super_kw(arguments.len() as _, arguments.as_ptr().cast(), rb_sys::rb_keyword_given_p())
    })?;
    // SAFETY: Ruby has just returned it.
    Ok(unsafe { Value::from_raw(result) })
}

/// `None` if nothing has happened yet.
fn attempt(ruby: &Ruby, owner: Value, arguments: &[Value]) -> Option<Result<()>> {
    static ENGINE: LazyId = LazyId::new("@engine");
    let mut request = Request::new(Kind::AllReduce, &[]);
    // SAFETY: only looks at the current frame.
    let tensor = match (arguments, unsafe { rb_sys::rb_keyword_given_p() } != 0) {
        (&[tensor], false) => tensor,
        (&[tensor, keywords], true) => read_keywords(RHash::from_value(keywords)?, &mut request).map(|()| tensor)?,
        _ => return None,
    };
    // SAFETY: the element is copied at once.
    let tensor = RArray::from_value(tensor)
        .map_or(Some(tensor), |list| unsafe { <[Value; 1]>::try_from(list.as_slice()) }.ok().map(|[only]| only))?;
    // SAFETY: reading an instance variable cannot raise.
    let engine = unsafe {
        Value::from_raw(rb_sys::rb_ivar_get(
            owner.as_raw(),
            magnus::rb_sys::AsRawId::as_raw(LazyId::get_inner_with(&ENGINE, ruby)),
        ))
    };
    let engine: &Engine = names::wrapped(&engine)?;
    let (_turn, communicator) = (engine.turns.try_take(ruby)?, engine.started().ok()?);
    if engine.devices.len() != 1 || communicator.is_busy() || tensor.is_frozen() {
        return None;
    }
    work::unpin_done(ruby);

    if let Some(buffer) = Buffer::from_value(&tensor) {
        let memory = buffer.check_usable().ok().and_then(|()| buffer.allocation())?;
        // SAFETY: the allocation is held, and is the call's keepsake.
        let mut span = unsafe { memory.span() };
        span.dtype = Some(buffer.dtype);
        let request = Request { inputs: &[span], ..request };
        let outcome = gvl::call_on(ruby, &memory, |caller| communicator.run(&request, caller).map(drop));
        return Some(outcome.map_err(|error| error.heard(ruby)));
    }

    let string = RString::from_value(tensor).filter(|string| string.len() <= SHORT)?;
    make_writable(string).ok()?;
    let mut copy = engine.string_copy.take();
    copy.clear();
    // SAFETY: the bytes are copied at once.
    copy.extend_from_slice(unsafe { string.as_slice() });
    // SAFETY: the copy outlives the call, and no other process ever addresses it.
    let span = unsafe { Span::new(copy.as_mut_ptr() as u64, copy.len(), Device::Host) };
    let request = Request { inputs: &[span], ..request };
    let outcome =
        gvl::call(ruby, |caller| communicator.run(&request, caller).map(drop)).map_err(|error| error.heard(ruby));
    let outcome = outcome.and_then(|()| write_back(string, &copy));
    engine.string_copy.set(copy);
    Some(outcome)
}

fn read_keywords(keywords: RHash, request: &mut Request) -> Option<()> {
    unsafe extern "C" fn read(key: VALUE, value: VALUE, state: VALUE) -> c_int {
        // SAFETY: Ruby passes a live pair, with the GVL, and `state` is the pointer from below.
        let (ruby, key, value, (request, is_understood)) = unsafe {
            (
                &Ruby::get_unchecked(),
                Value::from_raw(key),
                Value::from_raw(value),
                &mut *(state as *mut (&mut Request, bool)),
            )
        };
        let read = KEYWORDS.find(ruby, key).and_then(|keyword| match keyword {
            Keyword::Op => names::OPS.find(ruby, value).map(|op| request.op = op),
            Keyword::DType if value.is_nil() => Some(()),
            Keyword::DType => names::DTYPES.find(ruby, value).map(|dtype| request.dtype = Some(dtype)),
            Keyword::Algorithm => {
                names::ALGORITHMS.find(ruby, value).map(|algorithm| request.algorithm = algorithm.map(Method::BuiltIn))
            }
            Keyword::Stream => value.is_nil().then_some(()),
            Keyword::Async => (!value.to_bool()).then_some(()),
        });
        *is_understood &= read.is_some();
        0
    }
    let mut state = (request, true);
    // SAFETY: `read` has the type that Ruby calls, raises nothing and leaves the Hash alone.
    unsafe { rb_sys::rb_hash_foreach(keywords.as_raw(), Some(read), &raw mut state as VALUE) };
    state.1.then_some(())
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

pub fn init(native: RModule) -> std::result::Result<(), magnus::Error> {
    native.define_module("Express")?.define_method("all_reduce", method!(all_reduce, -1))
}

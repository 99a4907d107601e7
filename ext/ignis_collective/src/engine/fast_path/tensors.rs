//! A call whose tensors are all whole Buffers, or all short Strings.

use super::Attempt;
use super::keywords::Keywords;
use crate::buffer::Buffer;
use crate::engine::Engine;
use crate::errors::Result;
use crate::stream::Stream;
use crate::tensor::{lock_for_writing, make_writable};
use crate::{gvl, names, work};
use ignis_core::communicator::{Communicator, Kind, Request};
use ignis_core::exec::gpu::Order;
use ignis_core::memory::{Device, Span};
use ignis_error::bail;
use magnus::rb_sys::AsRawValue;
use magnus::value::ReprValue;
use magnus::{RArray, RString, Ruby, Value};
use smallvec::SmallVec;

/// Copying a String this short in and out is faster than pinning it.
const SHORT: usize = 8 << 10;
const CACHE_LINE: usize = 64;

/// Returns what the call returns: the keyword `into`, or else the tensors that were `given`.
#[inline(always)]
pub fn attempt(ruby: &Ruby, engine: &Engine, kind: Kind, given: Value, keywords: Keywords) -> Attempt<Value> {
    let (_guard, communicator) = (engine.call_lock.try_take(ruby)?, engine.started().ok()?);
    let is_busy = communicator.is_busy();
    work::unpin_done(ruby);
    let Keywords { op, dtype, algorithm, stream, into, .. } = keywords;
    let (inputs, outputs) =
        (per_rank(engine, &given)?, into.as_ref().map_or(Some(&[][..]), |into| per_rank(engine, into))?);
    let mut request = Request { op, dtype, algorithm, ..Request::new(kind, &[]) };
    if let Some(stream) = &stream {
        let stream = names::wrapped::<Stream>(stream)?.for_call(0, engine.devices[0], communicator.status()).ok()?;
        request.order = Order::on(stream.into_iter().collect()).ok().filter(|order| order.capture.is_none())?;
    }
    communicator.check_capture(&request.order, None).ok().filter(|()| !is_busy)?;

    let outcome = match RString::from_value(inputs[0]) {
        None => on_buffers(ruby, engine, &communicator, request, [inputs, outputs])?,
        Some(input) => on_strings(ruby, engine, &communicator, request, input, outputs.first().copied())?,
    };
    Some(outcome.map(|()| into.unwrap_or(given)))
}

/// One tensor a local rank, none of them frozen. The slice holds until Ruby code runs.
#[inline(always)]
fn per_rank<'a>(engine: &Engine, given: &'a Value) -> Option<&'a [Value]> {
    let tensors = match RArray::from_value(*given) {
        // SAFETY: `given` keeps the Array alive, and nothing changes it while the slice is in use.
        Some(array) => unsafe { std::slice::from_raw_parts(array.as_slice().as_ptr(), array.len()) },
        None => std::slice::from_ref(given),
    };
    (tensors.len() == engine.devices.len() && !tensors.iter().any(|tensor| tensor.is_frozen())).then_some(tensors)
}

#[inline(always)]
fn on_buffers(
    ruby: &Ruby,
    engine: &Engine,
    communicator: &Communicator,
    request: Request,
    inputs_and_outputs: [&[Value]; 2],
) -> Attempt<()> {
    let (tensors, mut spans) = (|| inputs_and_outputs.into_iter().flatten(), SmallVec::<[Span; 8]>::new());
    for tensor in tensors() {
        let buffer = Buffer::from_value(tensor).filter(|buffer| buffer.check_usable().is_ok())?;
        let allocation = buffer.peek_allocation().filter(|allocation| !allocation.must_move())?;
        // SAFETY: the call holds the allocation before any Ruby code can free it.
        let mut span = unsafe { allocation.span() };
        span.dtype = Some(buffer.dtype);
        if engine.has_peers.get() && !allocation.is_revocable() {
            span.home = None;
        }
        spans.push(span);
    }
    let (inputs, outputs) = spans.split_at(engine.devices.len());
    let request = Request { inputs, outputs, ..request };
    let find_memory = || tensors().filter_map(|tensor| Buffer::from_value(tensor)?.allocation()).collect();
    Some(gvl::call_on(ruby, &find_memory, |caller| communicator.run(&request, caller).map(drop)))
}

/// For one host rank among several processes. The call runs on copies.
#[inline(always)]
fn on_strings(
    ruby: &Ruby,
    engine: &Engine,
    communicator: &Communicator,
    request: Request,
    input: RString,
    output: Option<Value>,
) -> Attempt<()> {
    (engine.has_peers.get() && engine.devices[..] == [Device::Host]).then_some(())?;
    let output = match output {
        Some(output) => Some(RString::from_value(output).filter(|_| output.as_raw() != input.as_raw())?),
        None => None,
    };
    // A String that cannot be made writable is locked, and another call may be writing it.
    let is_short_and_free = |&string: &RString| string.len() <= SHORT && make_writable(string).is_ok();
    [input].iter().chain(&output).all(is_short_and_free).then_some(())?;
    let written = output.or(request.kind.writes_input(communicator.ranks.first, false).then_some(input));
    // SAFETY: the String is on the stack for as long as the lock.
    let lock =
        written.filter(|_| !ruby.thread_alone()).map(|string| unsafe { lock_for_writing(string) }).transpose().ok()?;

    let mut copy = engine.string_copy.take();
    copy.clear();
    // SAFETY: the bytes are copied at once.
    copy.extend_from_slice(unsafe { input.as_slice() });
    let (mut ranges, count) = ([0..input.len(), 0..0], 1 + usize::from(output.is_some()));
    if let Some(output) = output {
        let start = input.len().next_multiple_of(CACHE_LINE);
        ranges[1] = start..start + output.len();
        copy.resize(ranges[1].end, 0);
    }
    let base = copy.as_mut_ptr() as u64;
    // SAFETY: the copy outlives the call, and no other process ever addresses it.
    let spans = ranges.clone().map(|range| unsafe { Span::new(base + range.start as u64, range.len(), Device::Host) });
    let request = Request { inputs: &spans[..1], outputs: &spans[1..count], ..request };
    let mut outcome = gvl::call(ruby, |caller| communicator.run(&request, caller).map(drop));
    drop(lock);

    if let Some(written) = written.filter(|_| outcome.is_ok()) {
        // The other processes have their results, so this one's call must not be made again.
        outcome = write_back(written, &copy[ranges[count - 1].clone()]).inspect_err(|_| communicator.give_up());
    }
    engine.string_copy.set(copy);
    Some(outcome)
}

/// A trap handler may have had the String during the wait.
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

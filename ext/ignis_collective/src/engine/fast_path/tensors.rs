//! A call whose tensors are all Buffers, or all Strings. A Buffer may be a view of another, or of an address on a GPU.

use super::Attempt;
use super::keywords::Keywords;
use crate::buffer::Buffer;
use crate::engine::Engine;
use crate::stream::Stream;
use crate::tensor::{Access, Call, Pins, lock_for_writing, make_writable, overwrite};
use crate::{gvl, work, wrapper};
use ignis_core::communicator::{Communicator, Kind, Request};
use ignis_core::exec::gpu::Order;
use ignis_core::memory::{self, Device, Span};
use ignis_reduce::copy_bytes;
use magnus::rb_sys::AsRawValue;
use magnus::value::ReprValue;
use magnus::{Fixnum, RArray, RString, Ruby, Value};
use smallvec::SmallVec;
use std::cell::OnceCell;

/// Copying a String this short in and out is faster than pinning it.
const SHORT: usize = 8 << 10;
const CACHE_LINE: usize = 64;

/// Returns what the call returns: the keyword `into`, or else the tensors that were `given`.
#[inline(always)]
pub fn attempt(ruby: &Ruby, engine: &Engine, kind: Kind, given: Value, keywords: Keywords) -> Attempt<Value> {
    let (_guard, communicator) = engine.try_lock(ruby)?;
    let is_busy = communicator.is_busy();
    work::unpin_done(ruby);
    let Keywords { op, dtype, algorithm, stream, into, .. } = keywords;
    // The only rank of a process gives an all-to-all a tensor for each peer.
    let count = if kind == Kind::AllToAll { communicator.ranks.size } else { engine.devices.len() };
    let (inputs, outputs) =
        (exactly(count, &given)?, into.as_ref().map_or(Some(&[][..]), |into| exactly(count, into))?);
    let mut request = Request { op, dtype, algorithm, ..Request::new(kind, &[]) };
    if let Some(stream) = &stream {
        let stream = wrapper::contents::<Stream>(stream)?.for_call(0, engine.devices[0], communicator.status()).ok()?;
        request.order = Order::on(stream.into_iter().collect()).ok().filter(|order| order.capture.is_none())?;
    }
    communicator.check_capture(&request.order, None).ok().filter(|()| !is_busy)?;

    let outcome = match RString::from_value(inputs[0]) {
        None => on_buffers(ruby, engine, &communicator, request, [inputs, outputs])?,
        Some(_) if count > 1 => return None,
        Some(input) => on_strings(ruby, engine, &communicator, request, input, outputs.first().copied())?,
    };
    Some(outcome.map(|()| into.unwrap_or(given)))
}

/// That many tensors, none of them frozen. The slice holds until Ruby code runs.
#[inline(always)]
fn exactly(count: usize, given: &Value) -> Option<&[Value]> {
    let tensors = match RArray::from_value(*given) {
        // SAFETY: `given` keeps the Array alive, and nothing changes it while the slice is in use.
        Some(array) => unsafe { std::slice::from_raw_parts(array.as_slice().as_ptr(), array.len()) },
        None => std::slice::from_ref(given),
    };
    (tensors.len() == count && !tensors.iter().any(|tensor| tensor.is_frozen())).then_some(tensors)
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
        spans.push(span_of(ruby, *tensor, engine.has_peers.get())?);
    }
    let (inputs, outputs) = spans.split_at(inputs_and_outputs[0].len());
    let request = Request { inputs, outputs, ..request };
    let allocation =
        |tensor: &Value| Buffer::chain(ruby, *tensor).find_map(|object| Buffer::from_value(&object)?.allocation());
    let hold = || tensors().filter_map(allocation).collect();
    Some(gvl::call_on(ruby, &hold, |caller| communicator.run(&request, caller).map(drop)))
}

/// `None` unless the tensor is a Buffer whose memory can be found without running Ruby code.
#[inline(always)]
fn span_of(ruby: &Ruby, tensor: Value, has_peers: bool) -> Option<Span> {
    let (&Buffer { bytes, dtype, .. }, mut offset) = (Buffer::from_value(&tensor)?, 0);
    for object in Buffer::chain(ruby, tensor) {
        let Some(buffer) = Buffer::from_value(&object) else {
            let address = Fixnum::from_value(object)?.to_u64().ok()?;
            // SAFETY: a program that lies about a raw pointer is beyond help.
            let Ok((whole, None)) = (unsafe { memory::resolve(address, offset + bytes) }) else { return None };
            let span = whole.slice(offset, bytes).filter(|span| span.device() != Device::Host)?;
            return Some(span.with_dtype(Some(dtype)));
        };
        (buffer.check_usable().is_ok() && !object.is_frozen()).then_some(())?;
        offset += buffer.offset;
        if let Some(allocation) = buffer.peek_allocation() {
            // SAFETY: the call holds the allocation before any Ruby code can free it.
            let mut span = unsafe { allocation.span() }.slice(offset, bytes).filter(|_| !allocation.must_move())?;
            if has_peers && !allocation.is_revocable() {
                span.home = None;
            }
            return Some(span.with_dtype(Some(dtype)));
        }
    }
    None
}

/// For one host rank among several processes.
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
    let written = output.or(request.kind.writes_input(communicator.ranks.first, false).then_some(input));
    let strings = Strings { input, output, written };
    if strings.all().all(|string| string.len() <= SHORT) {
        on_copies(ruby, engine, communicator, request, strings)
    } else {
        in_place(ruby, communicator, request, strings)
    }
}

#[derive(Clone, Copy)]
struct Strings {
    input: RString,
    output: Option<RString>,
    /// One of the two, unless the call only reads.
    written: Option<RString>,
}

impl Strings {
    fn all(self) -> impl Iterator<Item = RString> {
        [self.input].into_iter().chain(self.output)
    }
}

#[inline(never)]
fn in_place(ruby: &Ruby, communicator: &Communicator, request: Request, strings: Strings) -> Attempt<()> {
    let mut pins = Pins::for_call(ruby, Call { is_async: false, has_peers: true });
    for string in strings.all() {
        let is_written = strings.written.is_some_and(|written| written.as_raw() == string.as_raw());
        pins.add(string.as_value(), if is_written { Access::ReadWrite } else { Access::Read }, None).ok()?;
    }
    pins.hold().ok()?;
    let (inputs, outputs) = pins.spans().split_at(1);
    let request = Request { inputs, outputs, ..request };
    let outcome = gvl::call_with(ruby, Some(&pins), |caller| communicator.run(&request, caller));
    // The other processes have their results, so this one's call must not be made again.
    Some(outcome.and_then(|_| pins.write_back().inspect_err(|_| communicator.give_up())))
}

#[inline(always)]
fn on_copies(
    ruby: &Ruby,
    engine: &Engine,
    communicator: &Communicator,
    request: Request,
    strings: Strings,
) -> Attempt<()> {
    // A String that cannot be made writable is locked, and another call may be writing it.
    strings.all().try_for_each(make_writable).ok()?;
    let Strings { input, output, written } = strings;
    let mut copy = engine.string_copy.take();
    let (input, output) = copy_in(&mut copy, input, output);
    let request = Request { inputs: &[input], outputs: output.as_slice(), ..request };
    // Locking cannot fail: no Ruby code runs between the test above and this.
    let lock = OnceCell::new();
    let lock_written = || {
        // SAFETY: the String is on the stack for as long as the lock.
        lock.get_or_init(|| written.map(|string| unsafe { lock_for_writing(string) }));
        gvl::Memory::new()
    };
    let mut outcome = gvl::call_on(ruby, &lock_written, |caller| communicator.run(&request, caller).map(drop));
    let has_ruby_run = lock.into_inner().is_some();

    if let Some(written) = written.filter(|_| outcome.is_ok()) {
        let result = output.unwrap_or(input);
        if has_ruby_run {
            // The other processes have their results, so this one's call must not be made again.
            outcome = overwrite(written, result).inspect_err(|_| communicator.give_up());
        } else {
            // SAFETY: the String is still writable, and as long as its part of the copy.
            unsafe { copy_bytes(rb_sys::RSTRING_PTR(written.as_raw()) as u64, result.address(), result.bytes()) };
        }
    }
    engine.string_copy.set(copy);
    Some(outcome)
}

/// Fills `copy` with the input and with room for the output. Their spans hold until it changes.
#[inline(always)]
fn copy_in(copy: &mut Vec<u8>, input: RString, output: Option<RString>) -> (Span, Option<Span>) {
    let output_start = input.len().next_multiple_of(CACHE_LINE);
    copy.clear();
    // SAFETY: the bytes are copied at once.
    copy.extend_from_slice(unsafe { input.as_slice() });
    copy.resize(output.map_or(input.len(), |output| output_start + output.len()), 0);
    let base = copy.as_mut_ptr() as usize;
    // SAFETY: both lie within the copy, which no other process ever addresses.
    let span = |start: usize, string: RString| unsafe { Span::new((base + start) as u64, string.len(), Device::Host) };
    (span(0, input), output.map(|output| span(output_start, output)))
}

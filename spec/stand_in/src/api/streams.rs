//! Streams, events and capture.

use super::{Status, call, fetch, query, status, wait_for};
use crate::graph::Node;
use crate::report::{Code, Fault, violation};
use crate::schedule::Work;
use crate::streams::{Event, Front, Stream};
use crate::world::{Handle, current, find, new_handle};
use std::cell::Cell;

const NON_BLOCKING: u32 = 1;
const EXTERNAL: u32 = 1;

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(handle: &mut Handle, flags: u32) -> Status {
    fetch("cuStreamCreate", handle, |world| {
        let handle = new_handle();
        world.streams.insert(handle, Stream::new(current()?, flags != NON_BLOCKING));
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(stream: Handle, context: &mut Handle) -> Status {
    fetch("cuStreamGetCtx", context, |world| Ok(find(&mut world.streams, stream, "stream")?.context.handle))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetId(stream: Handle, id: &mut usize) -> Status {
    fetch("cuStreamGetId", id, |world| {
        world.stream(stream).map(|found| if stream <= 2 { found.context.stream } else { stream })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    status("cuStreamQuery", query(|world| world.front(stream)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    status("cuStreamSynchronize", wait_for(|world| world.front(stream)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Status {
    call("cuStreamWaitEvent", |world| world.wait(stream, event, flags == EXTERNAL))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(handle: &mut Handle, _flags: u32) -> Status {
    fetch("cuEventCreate", handle, |world| {
        let handle = new_handle();
        world.events.insert(handle, Event { context: current()?, front: Front::default() });
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    cuEventRecordWithFlags(event, stream, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) -> Status {
    call("cuEventRecord", |world| world.record(event, stream, flags == EXTERNAL))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: Handle) -> Status {
    let outcome = query(|world| match world.event(event)?.front.clone() {
        Front { capture: None, after } => Ok(after),
        _ => violation!(CaptureUnsupported, "the event was last recorded in a capture"),
    });
    status("cuEventQuery", outcome)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWriteValue64_v2(stream: Handle, address: u64, value: u64, _flags: u32) -> Status {
    call("cuStreamWriteValue64", |world| {
        world.memory.seen_from(current()?).for_access(address, 8)?;
        world.queue(stream, Node::Work(Work::StoreWord { target: (current()?, address), value }))
    })
}

/// Only waits for "at least".
fn await_word(stream: Handle, address: u64, bytes: usize, value: u64) -> Status {
    call("cuStreamWaitValue", |world| {
        world.memory.seen_from(current()?).for_access(address, bytes)?;
        world.queue(stream, Node::Work(Work::AwaitWord { word: (current()?, address), bytes, value }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitValue64_v2(stream: Handle, address: u64, value: u64, _flags: u32) -> Status {
    await_word(stream, address, 8, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitValue32_v2(stream: Handle, address: u64, value: u32, _flags: u32) -> Status {
    await_word(stream, address, 4, value.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: Handle, _mode: u32) -> Status {
    call("cuStreamBeginCapture", |world| {
        if stream <= 1 || world.stream(stream)?.captured.capture.is_some() {
            violation!(CaptureUnsupported, "the stream is the default one, or is being captured already");
        }
        world.stream(stream)?.captured.capture = Some(world.graphs.create()?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) -> Status {
    fetch("cuStreamEndCapture", graph, |world| world.end_capture(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamIsCapturing(stream: Handle, state: &mut u32) -> Status {
    fetch("cuStreamIsCapturing", state, |world| {
        if world.would_spoil_capture(stream)? {
            return Err(Fault::Answer(Code::CaptureImplicit));
        }
        Ok(world.stream(stream)?.captured.capture.is_some().into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(stream: Handle, state: &mut u32, id: &mut usize, graph: &mut Handle) -> Status {
    call("cuStreamGetCaptureInfo", |world| {
        let capture = world.stream(stream)?.captured.capture;
        (*state, *id, *graph) = (capture.is_some().into(), capture.unwrap_or(0), capture.unwrap_or(0));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status {
    thread_local!(static MODE: Cell<u32> = const { Cell::new(0) });
    *mode = MODE.replace(*mode);
    0
}

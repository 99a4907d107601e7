//! Streams, events and capture.

use super::{Status, call, fetch, poll, status, wait_for};
use crate::report::violation;
use crate::streams::{Event, Front, Stream};
use crate::world::{Handle, current, find, new_handle};
use std::cell::Cell;

const NON_BLOCKING: u32 = 1;
const EXTERNAL: u32 = 1;

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(handle: &mut Handle, flags: u32) -> Status {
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
extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    call("cuStreamQuery", |world| world.front(stream).and_then(|tasks| poll(world, &tasks)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    status("cuStreamSynchronize", wait_for(|world| world.front(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Status {
    call("cuStreamWaitEvent", |world| world.wait(stream, event, flags == EXTERNAL))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(handle: &mut Handle, _flags: u32) -> Status {
    fetch("cuEventCreate", handle, |world| {
        let handle = new_handle();
        world.events.insert(handle, Event { context: current()?, front: Front::default() });
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    cuEventRecordWithFlags(event, stream, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) -> Status {
    call("cuEventRecord", |world| world.record(event, stream, flags == EXTERNAL))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    call("cuEventQuery", |world| match world.event(event)?.front.clone() {
        Front { capture: None, after } => poll(world, &after),
        _ => violation!(CaptureUnsupported, "the event was last recorded in a capture"),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, _mode: u32) -> Status {
    call("cuStreamBeginCapture", |world| {
        if stream <= 1 || world.stream(stream)?.captured.capture.is_some() {
            violation!(CaptureUnsupported, "the stream is the default one, or is being captured already");
        }
        world.stream(stream)?.captured.capture = Some(world.graphs.create()?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) -> Status {
    fetch("cuStreamEndCapture", graph, |world| world.end_capture(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, state: &mut u32) -> Status {
    fetch("cuStreamIsCapturing", state, |world| Ok(world.stream(stream)?.captured.capture.is_some().into()))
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

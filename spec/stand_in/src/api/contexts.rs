//! Contexts, and the peer access between them.

use super::devices::{device, ordinal};
use super::sharing::check_link;
use super::{Status, call, everything, fetch, status, wait_for};
use crate::report::{Code, Fault};
use crate::world::{Handle, STACK, current};

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(handle: &mut Handle, ordinal: i32) -> Status {
    fetch("cuDevicePrimaryCtxRetain", handle, |world| {
        let device = device(ordinal)?;
        let context = world.primaries[device].unwrap_or_else(|| world.new_context(device));
        Ok(world.primaries[device].insert(context).handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(handle: &mut Handle, _flags: u32, ordinal: i32) -> Status {
    fetch("cuCtxCreate", handle, |world| {
        let context = world.new_context(device(ordinal)?);
        STACK.with_borrow_mut(|stack| stack.push(context));
        Ok(context.handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(handle: &mut Handle) -> Status {
    *handle = STACK.with_borrow(|stack| stack.last().map_or(0, |context| context.handle));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(handle: Handle) -> Status {
    call("cuCtxPushCurrent", |world| {
        world.context(handle).map(|context| STACK.with_borrow_mut(|stack| stack.push(context)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(handle: &mut Handle) -> Status {
    fetch("cuCtxPopCurrent", handle, |_| {
        current().inspect(|_| _ = STACK.with_borrow_mut(Vec::pop)).map(|context| context.handle)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(handle: Handle) -> Status {
    STACK.with_borrow_mut(Vec::pop);
    if handle == 0 { 0 } else { cuCtxPushCurrent_v2(handle) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetDevice(out: &mut i32) -> Status {
    fetch("cuCtxGetDevice", out, |_| Ok(ordinal(current()?.device).expect("a context's GPU is visible")))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> Status {
    status("cuCtxSynchronize", wait_for(everything))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxEnablePeerAccess(peer: Handle, _flags: u32) -> Status {
    call("cuCtxEnablePeerAccess", |world| {
        let (context, peer) = (current()?, world.context(peer)?);
        check_link(context.device, peer.device, Code::PeerAccessUnsupported)?;
        world.memory.peers.insert((context, peer)).then_some(()).ok_or(Fault::Answer(Code::PeerAccessAlreadyEnabled))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxDisablePeerAccess(peer: Handle) -> Status {
    call("cuCtxDisablePeerAccess", |world| {
        let pair = (current()?, world.context(peer)?);
        world.memory.peers.remove(&pair).then_some(()).ok_or(Fault::Answer(Code::PeerAccessNotEnabled))
    })
}

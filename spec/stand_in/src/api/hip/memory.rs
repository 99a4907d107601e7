//! Memory and its grain, what is known of a pointer, and copies.

use super::devices::with_context;
use super::{runtime, version};
use crate::api::copies::{cuMemcpyAsync, cuMemcpyPeerAsync};
use crate::api::devices::{device, ordinal};
use crate::api::memory::{cuMemAlloc_v2, cuMemHostAlloc};
use crate::api::sharing::{IpcHandle, cuIpcOpenMemHandle_v2, cuMemImportFromShareableHandle};
use crate::api::{Status, call, fetch, status};
use crate::machine::{Link, MACHINE, VISIBLE};
use crate::memory::{Kind, Region};
use crate::report::{Code, Fault, Result, log, violation};
use crate::world::{Handle, World};
use std::ffi::c_void;

/// Changes the region that a call has just made, if it has succeeded.
fn amend(outcome: Status, start: u64, change: impl FnOnce(&mut Region)) -> Status {
    if outcome == 0 { call("HIP", |world| world.memory.whole(start).map(change)) } else { outcome }
}

fn refuse(name: &str, text: String) -> Status {
    status(name, Err(Fault::Violation(Code::InvalidValue, text)))
}

fn region_at(world: &World, address: u64) -> Result<&Region> {
    world.memory.live(address).ok_or(Fault::Answer(Code::InvalidValue))
}

#[unsafe(no_mangle)]
extern "C" fn hipMalloc(address: &mut u64, bytes: usize) -> Status {
    hipExtMallocWithFlags(address, bytes, 0)
}

#[unsafe(no_mangle)]
extern "C" fn hipExtMallocWithFlags(address: &mut u64, bytes: usize, flags: u32) -> Status {
    const FINE_GRAINED: u32 = 1;
    const UNCACHED: u32 = 3;
    let is_fine_grained = matches!(flags, FINE_GRAINED | UNCACHED);
    runtime(|| amend(cuMemAlloc_v2(address, bytes), *address, |region| region.is_fine_grained = is_fine_grained))
}

#[unsafe(no_mangle)]
extern "C" fn hipHostMalloc(address: &mut u64, bytes: usize, flags: u32) -> Status {
    const COHERENT: u32 = 0x4000_0000;
    let is_coherent = flags & COHERENT != 0;
    runtime(|| amend(cuMemHostAlloc(address, bytes, flags), *address, |region| region.is_fine_grained = is_coherent))
}

/// The memory keeps its grain, and is mapped for every GPU that has a link to it.
#[unsafe(no_mangle)]
extern "C" fn hipIpcOpenMemHandle(address: &mut u64, handle: IpcHandle, flags: u32) -> Status {
    runtime(|| {
        if handle.process == std::process::id() {
            return refuse("hipIpcOpenMemHandle", "a process cannot open its own handle".into());
        }
        let is_fine_grained = handle.is_fine_grained;
        amend(cuIpcOpenMemHandle_v2(address, handle, flags), *address, |region| {
            region.is_fine_grained = is_fine_grained;
            if let Kind::Mapped { device, granted, .. } = &mut region.kind {
                let peers = VISIBLE.iter().filter(|&&peer| MACHINE.link(peer, *device) != Link::Absent);
                *granted = peers.map(|peer| 1 << peer).sum();
            }
        })
    })
}

/// Before 7.1 it takes a pointer to the descriptor, and crashes on the descriptor itself.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemImportFromShareableHandle(handle: &mut Handle, name: usize, kind: u32) -> Status {
    runtime(|| {
        let is_pointer = name > i32::MAX as usize;
        if is_pointer != (version() < 7010) {
            return refuse("hipMemImportFromShareableHandle", format!("{name:#x} is not what HIP {} takes", version()));
        }
        // SAFETY: the caller's promise.
        let descriptor = if is_pointer { unsafe { *(name as *const i32) as usize } } else { name };
        cuMemImportFromShareableHandle(handle, descriptor, kind)
    })
}

/// Each of these has 32 bits, but for the pointer. An unknown address is no error here.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipDrvPointerGetAttributes(
    count: u32,
    names: *const u32,
    values: *const *mut c_void,
    at: u64,
) -> Status {
    const HOST: u32 = 1;
    const DEVICE: u32 = 2;
    log("pointer query".into());
    runtime(|| {
        call("hipDrvPointerGetAttributes", |world| {
            if at == 0 {
                return Err(Fault::Answer(Code::InvalidValue));
            }
            let region = world.memory.live(at);
            for index in 0..count as usize {
                // SAFETY: the caller's promise.
                unsafe {
                    let value = *values.add(index);
                    match *names.add(index) {
                        2 => *value.cast() = region.map_or(0, |region| region.device().map_or(HOST, |_| DEVICE)),
                        3 => *value.cast() = region.filter(|region| region.kind != Kind::ForCopies).map_or(0, |_| at),
                        7 => *value.cast() = region.map_or(0, |region| region.id as u32),
                        9 => *value.cast() = region.map_or(-2, |region| region.device().and_then(ordinal).unwrap_or(0)),
                        other => violation!(NotSupported, "the attribute {other} does not mean what CUDA's does"),
                    }
                }
            }
            Ok(())
        })
    })
}

/// Of virtual memory, it is one mapping.
#[unsafe(no_mangle)]
extern "C" fn hipMemGetAddressRange(start: &mut u64, bytes: &mut usize, address: u64) -> Status {
    runtime(|| {
        call("hipMemGetAddressRange", |world| {
            region_at(world, address).map(|region| (*start, *bytes) = (region.start, region.bytes))
        })
    })
}

/// It fails for all but virtual memory. The location is a kind and an ordinal.
#[unsafe(no_mangle)]
extern "C" fn hipMemGetAccess(flags: &mut u64, location: &[i32; 2], address: u64) -> Status {
    const READ_WRITE: u64 = 3;
    runtime(|| {
        fetch("hipMemGetAccess", flags, |world| match region_at(world, address)?.kind {
            Kind::Mapped { granted, .. } => Ok(READ_WRITE * u64::from(granted >> device(location[1])? & 1)),
            _ => Err(Fault::Answer(Code::InvalidValue)),
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemcpyAsync(target: u64, source: u64, bytes: usize, kind: u32, stream: Handle) -> Status {
    const BY_ADDRESS: u32 = 4;
    runtime(|| match kind {
        // SAFETY: the caller's promise.
        BY_ADDRESS => unsafe { cuMemcpyAsync(target, source, bytes, stream) },
        _ => refuse("hipMemcpyAsync", format!("the stand-in does not know the kind {kind}")),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemcpy2DAsync(
    target: u64,
    target_pitch: u64,
    source: u64,
    source_pitch: u64,
    width: usize,
    height: u64,
    kind: u32,
    stream: Handle,
) -> Status {
    const HOST_TO_DEVICE: u32 = 1;
    runtime(|| {
        if kind != HOST_TO_DEVICE {
            return refuse("hipMemcpy2DAsync", format!("the stand-in does not know the kind {kind}"));
        }
        // SAFETY: the caller's promise.
        let copy =
            |row| unsafe { cuMemcpyAsync(target + row * target_pitch, source + row * source_pitch, width, stream) };
        (0..height).map(copy).find(|&outcome| outcome != 0).unwrap_or(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemcpyPeerAsync(target: u64, to: i32, source: u64, from: i32, bytes: usize, on: Handle) -> Status {
    runtime(|| with_context(to, |to| with_context(from, |from| cuMemcpyPeerAsync(target, to, source, from, bytes, on))))
}

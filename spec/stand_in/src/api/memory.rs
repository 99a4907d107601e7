//! Allocation, mapping, and what is known of a pointer.

use super::devices::{device, ordinal};
use super::sharing::{DESCRIPTOR, check_link};
use super::{Status, call, everything, fetch, status, wait_for};
use crate::machine::{MACHINE, MEMORY_BYTES, Machine};
use crate::memory::{Allocation, GPU_ADDRESS, GRANULARITY, Kind};
use crate::pages::{self, Physical};
use crate::report::{Code, Fault, Result, log, violation};
use crate::world::{Handle, World, current, find, new_handle};
use std::ffi::c_void;

/// The start of a `CUmemAllocationProp`.
#[repr(C)]
pub struct Properties {
    kind: u32,
    handle_types: u32,
    location_kind: u32,
    device: i32,
    for_windows: usize,
    compression: u8,
    is_for_rdma: u8,
}

#[repr(C)]
pub struct Access {
    location_kind: u32,
    device: i32,
    flags: u32,
}

/// Host memory, from the flags of `cuMemHostAlloc` or `cuMemHostRegister`.
pub fn pinned(flags: u32) -> Result<Kind> {
    const PORTABLE: u32 = 1;
    Ok(Kind::Pinned((flags & PORTABLE == 0).then_some(current()?)))
}

fn check_room(bytes: usize) -> Result {
    if bytes >= MEMORY_BYTES { Err(Fault::Answer(Code::OutOfMemory)) } else { Ok(()) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: &mut u64, bytes: usize) -> Status {
    fetch("cuMemAlloc", address, |world| {
        check_room(bytes)?;
        Ok(world.memory.allocate(Kind::Plain(current()?), bytes))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> Status {
    status("cuMemFree", wait_for(everything).and_then(|()| World::lock().memory.free(address)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostAlloc(address: &mut u64, bytes: usize, flags: u32) -> Status {
    fetch("cuMemHostAlloc", address, |world| Ok(world.memory.allocate(pinned(flags)?, bytes)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeHost(address: u64) -> Status {
    status("cuMemFreeHost", wait_for(everything).and_then(|()| World::lock().memory.free(address)))
}

impl Properties {
    /// The GPU, unless the handles that are asked for are not to be had.
    fn device(&self) -> Result<usize> {
        if self.handle_types > DESCRIPTOR {
            return Err(Fault::Answer(Code::NotSupported));
        }
        device(self.device)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAllocationGranularity(bytes: &mut usize, properties: &Properties, _option: u32) -> Status {
    fetch("cuMemGetAllocationGranularity", bytes, |_| properties.device().map(|_| GRANULARITY))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemCreate(handle: &mut Handle, bytes: usize, properties: &Properties, _flags: u64) -> Status {
    fetch("cuMemCreate", handle, |world| {
        check_room(bytes)?;
        if !bytes.is_multiple_of(GRANULARITY) {
            violation!(InvalidValue, "{bytes} bytes are not a multiple of the granularity");
        }
        let allocation = Allocation {
            physical: Physical::new(properties.device()?, bytes),
            is_exportable: properties.handle_types == DESCRIPTOR,
            is_for_rdma: properties.is_for_rdma != 0,
            mapped_at: None,
        };
        let handle = new_handle();
        world.memory.allocations.insert(handle, allocation);
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRelease(handle: Handle) -> Status {
    call("cuMemRelease", |World { memory, multicast_objects, .. }| {
        if let Some(object) = multicast_objects.remove(&handle) {
            return object.release();
        }
        find(&mut memory.allocations, handle, "allocation")?;
        memory.allocations.remove(&handle);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressReserve(
    address: &mut u64,
    bytes: usize,
    _align: usize,
    _hint: u64,
    _flags: u64,
) -> Status {
    fetch("cuMemAddressReserve", address, |_| Ok(pages::reserve(bytes, GRANULARITY) | GPU_ADDRESS))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressFree(address: u64, _bytes: usize) -> Status {
    call("cuMemAddressFree", |world| match world.memory.live(address) {
        Some(_) => violation!(InvalidValue, "{address:#x} is still mapped"),
        None => Ok(()),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemMap(address: u64, bytes: usize, _offset: usize, handle: Handle, _flags: u64) -> Status {
    call("cuMemMap", |World { memory, multicast_objects, .. }| {
        if let Some(object) = multicast_objects.get(&handle) {
            return object.map(address, bytes).map(|(kind, host)| memory.add(kind, address, host, bytes));
        }
        let Allocation { physical, is_for_rdma, mapped_at, .. } = find(&mut memory.allocations, handle, "allocation")?;
        if bytes != physical.bytes || address & GPU_ADDRESS == 0 {
            violation!(InvalidValue, "{bytes} bytes are mapped at {address:#x} of an allocation of {}", physical.bytes);
        }
        physical.map_at(*mapped_at.insert(address ^ GPU_ADDRESS));
        let kind = Kind::Mapped { device: physical.gpu, granted: 0, is_for_rdma: *is_for_rdma };
        memory.add(kind, address, address ^ GPU_ADDRESS, bytes);
        Ok(())
    })
}

/// Unlike `cuMemFree`, it need not wait for queued work.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemUnmap(address: u64, _bytes: usize) -> Status {
    call("cuMemUnmap", |world| world.memory.free(address))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemSetAccess(address: u64, bytes: usize, access: &Access, count: usize) -> Status {
    call("cuMemSetAccess", |world| {
        let user = device(access.device)?;
        let mut next = address;
        while next < address + bytes as u64 {
            let region = world.memory.whole(next)?;
            if let Kind::Multicast { granted, .. } = &mut region.kind {
                return super::multicast::inject("cuMemSetAccess", user).map(|()| *granted |= 1 << user);
            }
            let (Kind::Mapped { device, granted, is_for_rdma }, 1) = (&mut region.kind, count) else {
                violation!(NotSupported, "the stand-in grants whole mappings to one GPU at a time")
            };
            // Drivers for WSL2 before 615 advertise such memory, make it, and fail here.
            if *is_for_rdma && *MACHINE == Machine::Wsl2 {
                return Err(Fault::Answer(Code::Unknown));
            }
            check_link(user, *device, Code::InvalidDevice)?;
            *granted |= 1 << user;
            next += region.bytes as u64;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(value: *mut c_void, attribute: u32, address: u64) -> Status {
    log("pointer query".into());
    // SAFETY: the caller's promise.
    unsafe { pointer_attribute(value, attribute, address) }
}

/// # Safety
/// The value must have the attribute's type.
unsafe fn pointer_attribute(value: *mut c_void, attribute: u32, address: u64) -> Status {
    const HOST: u32 = 1;
    const DEVICE: u32 = 2;
    const READ_WRITE: u32 = 3;
    call("cuPointerGetAttribute", |World { memory, .. }| {
        let region = memory.live(address).ok_or(Fault::Answer(Code::InvalidValue))?;
        let reaches = |context| memory.seen_from(context).check(address, 1).is_ok();
        // SAFETY: the caller's promise that the value has the attribute's type.
        unsafe {
            match attribute {
                2 => *value.cast() = region.device().map_or(HOST, |_| DEVICE),
                7 => *value.cast() = region.id,
                9 => *value.cast() = region.device().and_then(ordinal).unwrap_or(0),
                11 | 19 => *value.cast() = region.start,
                12 => *value.cast() = memory.run_from(region).map(|part| part.bytes).sum::<usize>(),
                16 => *value.cast() = if reaches(current()?) { READ_WRITE } else { 0 },
                18 => *value.cast() = region.bytes,
                _ => violation!(NotSupported, "the stand-in does not know the attribute {attribute}"),
            }
        }
        Ok(())
    })
}

/// An unknown pointer is no error here.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    count: u32,
    names: *const u32,
    values: *const *mut c_void,
    at: u64,
) -> Status {
    log("pointer query".into());
    for index in 0..count as usize {
        // SAFETY: the caller's promise.
        unsafe { pointer_attribute(*values.add(index), *names.add(index), at) };
    }
    0
}

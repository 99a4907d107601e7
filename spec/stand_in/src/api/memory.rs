//! Allocation, mapping, and what is known of a pointer.

use super::devices::device;
use super::{Status, call, everything, fetch, status, wait_for};
use crate::machine::are_linked;
use crate::memory::{GRANULARITY, Kind};
use crate::report::{Code, Fault, violation};
use crate::world::{Handle, World, current, find, new_handle};
use std::ffi::c_void;

/// The start of a `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location_kind: u32,
    device: i32,
}

#[repr(C)]
struct Access {
    location_kind: u32,
    device: i32,
    flags: u32,
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: &mut u64, bytes: usize) -> Status {
    fetch("cuMemAlloc", address, |World { memory, .. }| {
        let start = memory.reserve(bytes);
        Ok(memory.add(Kind::Plain(current()?), Some(start), bytes))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    status("cuMemFree", wait_for(everything).and_then(|()| World::lock().memory.free(address)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: &mut u64, bytes: usize, flags: u32) -> Status {
    const PORTABLE: u32 = 1;
    fetch("cuMemHostAlloc", address, |world| {
        Ok(world.memory.add(Kind::Pinned((flags & PORTABLE == 0).then_some(current()?)), None, bytes))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> Status {
    status("cuMemFreeHost", wait_for(everything).and_then(|()| World::lock().memory.free(address)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(bytes: &mut usize, properties: &Properties, _option: u32) -> Status {
    fetch("cuMemGetAllocationGranularity", bytes, |_| device(properties.device).map(|_| GRANULARITY))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(handle: &mut Handle, bytes: usize, properties: &Properties, _flags: u64) -> Status {
    fetch("cuMemCreate", handle, |world| {
        if properties.handle_types != 0 {
            return Err(Fault::Answer(Code::NotSupported));
        }
        if !bytes.is_multiple_of(GRANULARITY) {
            violation!(InvalidValue, "{bytes} bytes are not a multiple of the granularity");
        }
        let handle = new_handle();
        world.memory.physical.insert(handle, (device(properties.device)?, bytes));
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: Handle) -> Status {
    call("cuMemRelease", |World { memory, .. }| {
        find(&mut memory.physical, handle, "allocation")?;
        memory.physical.remove(&handle);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(address: &mut u64, bytes: usize, _align: usize, _hint: u64, _flags: u64) -> Status {
    fetch("cuMemAddressReserve", address, |world| Ok(world.memory.reserve(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: u64, _bytes: usize) -> Status {
    call("cuMemAddressFree", |world| match world.memory.live(address) {
        Some(_) => violation!(InvalidValue, "{address:#x} is still mapped"),
        None => Ok(()),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: u64, bytes: usize, _offset: usize, handle: Handle, _flags: u64) -> Status {
    call("cuMemMap", |World { memory, .. }| {
        let (device, size) = *find(&mut memory.physical, handle, "allocation")?;
        if bytes != size {
            violation!(InvalidValue, "{bytes} bytes are mapped of an allocation of {size}");
        }
        memory.add(Kind::Mapped { device, granted: 0 }, Some(address), bytes);
        Ok(())
    })
}

/// Unlike `cuMemFree`, it need not wait for queued work.
#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: u64, _bytes: usize) -> Status {
    call("cuMemUnmap", |world| world.memory.free(address))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(address: u64, bytes: usize, access: &Access, count: usize) -> Status {
    call("cuMemSetAccess", |world| {
        let (user, region) = (device(access.device)?, world.memory.whole(address)?);
        let (Kind::Mapped { device, granted }, true) = (&mut region.kind, region.bytes == bytes && count == 1) else {
            violation!(NotSupported, "the stand-in grants one whole mapping to one GPU at a time")
        };
        if user != *device && !are_linked(user, *device) {
            violation!(InvalidDevice, "GPU {user} is granted memory of GPU {device}, to which it has no link");
        }
        *granted |= 1 << user;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(value: *mut c_void, attribute: u32, address: u64) -> Status {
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
                9 => *value.cast() = region.device().unwrap_or(0) as i32,
                11 => *value.cast() = region.start,
                12 => *value.cast() = region.bytes,
                16 => *value.cast() = if reaches(current()?) { READ_WRITE } else { 0 },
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
    for index in 0..count as usize {
        // SAFETY: the caller's promise.
        unsafe { cuPointerGetAttribute(*values.add(index), *names.add(index), at) };
    }
    0
}

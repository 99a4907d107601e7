//! Memory that comes from elsewhere: other processes' GPU memory, and registered host memory.

use super::{Status, call, everything, fetch, multicast, status, wait_for};
use crate::machine::{Link, MACHINE, Machine};
use crate::memory::{Allocation, GPU_ADDRESS, GRANULARITY, Kind};
use crate::pages::{self, Physical};
use crate::report::{Code, Fault, Result, violation};
use crate::world::{Handle, World, current, find, new_handle};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;

pub const DESCRIPTOR: u32 = 1;

/// A `CUipcMemHandle`.
#[repr(C)]
pub struct IpcHandle {
    pub process: u32,
    descriptor: i32,
    pub is_fine_grained: bool,
    unused: [u8; 55],
}

/// What the driver answers when a GPU is to be given another's memory.
pub fn check_link(from: usize, to: usize, if_absent: Code) -> Result {
    match MACHINE.link(from, to) {
        Link::Absent => Err(Fault::Answer(if_absent)),
        Link::Refused => Err(Fault::Answer(Code::MapFailed)),
        _ => Ok(()),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemExportToShareableHandle(descriptor: &mut i32, handle: Handle, kind: u32, _flags: u64) -> Status {
    fetch("cuMemExportToShareableHandle", descriptor, |world| {
        let (file, is_exportable) = match world.multicast_objects.get(&handle) {
            Some(object) => {
                multicast::inject("cuMemExportToShareableHandle", current()?.device)?;
                (&object.file, object.is_exportable)
            }
            None => {
                let allocation = find(&mut world.memory.allocations, handle, "allocation")?;
                (&allocation.physical.file, allocation.is_exportable)
            }
        };
        if kind != DESCRIPTOR || !is_exportable {
            violation!(InvalidValue, "the allocation was not made for handles of type {kind}");
        }
        file.try_clone().map(IntoRawFd::into_raw_fd).or(Err(Fault::Answer(Code::InvalidValue)))
    })
}

/// Memory of a GPU that the process cannot see may be imported too.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemImportFromShareableHandle(handle: &mut Handle, descriptor: usize, kind: u32) -> Status {
    fetch("cuMemImportFromShareableHandle", handle, |world| {
        if let (DESCRIPTOR, Some(object)) = (kind, multicast::Object::import(descriptor as i32)) {
            multicast::inject("cuMemImportFromShareableHandle", current()?.device)?;
            let handle = new_handle();
            world.multicast_objects.insert(handle, object);
            return Ok(handle);
        }
        let (DESCRIPTOR, Some(physical)) = (kind, Physical::open("self", descriptor as i32)) else {
            violation!(InvalidValue, "{descriptor} is not a descriptor of GPU memory")
        };
        let handle = new_handle();
        world
            .memory
            .allocations
            .insert(handle, Allocation { physical, is_exportable: false, is_for_rdma: false, mapped_at: None });
        Ok(handle)
    })
}

/// The memory moves to a file, the first time.
#[unsafe(no_mangle)]
pub extern "C" fn cuIpcGetMemHandle(handle: &mut IpcHandle, address: u64) -> Status {
    fetch("cuIpcGetMemHandle", handle, |World { memory, .. }| {
        let region = *memory.whole(address)?;
        let Kind::Plain(owner) = region.kind else { return Err(Fault::Answer(Code::InvalidValue)) };
        let physical = memory.exported.entry(address).or_insert_with(|| {
            let physical = Physical::new(owner.device, region.bytes);
            // SAFETY: the region is live.
            let contents = unsafe { std::slice::from_raw_parts(region.host as *const u8, region.bytes) };
            physical.file.write_all_at(contents, 0).expect("cannot move GPU memory");
            physical.map_at(region.host);
            physical
        });
        Ok(IpcHandle {
            process: std::process::id(),
            descriptor: physical.file.as_raw_fd(),
            is_fine_grained: region.is_fine_grained,
            unused: [0; 55],
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcOpenMemHandle_v2(address: &mut u64, handle: IpcHandle, _flags: u32) -> Status {
    fetch("cuIpcOpenMemHandle", address, |world| {
        let physical = Physical::open(&handle.process.to_string(), handle.descriptor);
        let (physical, user) = (physical.ok_or(Fault::Answer(Code::InvalidHandle))?, current()?.device);
        check_link(user, physical.gpu, Code::PeerAccessUnsupported)?;
        let host = pages::reserve(physical.bytes, GRANULARITY);
        physical.map_at(host);
        let kind = Kind::Mapped { device: physical.gpu, granted: 1 << user, is_for_rdma: false };
        world.memory.add(kind, host | GPU_ADDRESS, host, physical.bytes);
        Ok(host | GPU_ADDRESS)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcCloseMemHandle(address: u64) -> Status {
    call("cuIpcCloseMemHandle", |world| world.memory.free(address))
}

/// Under WSL2 and HIP each GPU has an address of its own for registered memory.
fn alias(address: u64, device: usize) -> u64 {
    address | (device as u64 + 1) << 51
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostRegister_v2(address: u64, bytes: usize, flags: u32) -> Status {
    call("cuMemHostRegister", |World { memory, .. }| {
        let kind = super::memory::pinned(flags)?;
        if memory.overlaps(address, bytes) {
            violation!(InvalidValue, "a part of the {bytes} bytes at {address:#x} is registered already");
        }
        if *MACHINE != Machine::Wsl2 && !MACHINE.is_amd() {
            memory.add(kind, address, address, bytes);
            return Ok(());
        }
        memory.add(Kind::ForCopies, address, address, bytes);
        (0..MACHINE.gpus()).for_each(|device| memory.add(Kind::Alias(device), alias(address, device), address, bytes));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostGetDevicePointer_v2(on_gpu: &mut u64, address: u64, _flags: u32) -> Status {
    fetch("cuMemHostGetDevicePointer", on_gpu, |world| {
        let context = current()?;
        let kind = world.memory.seen_from(context).for_copy(address, 1)?.kind;
        Ok(if kind == Kind::ForCopies { alias(address, context.device) } else { address })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostUnregister(address: u64) -> Status {
    status("cuMemHostUnregister", wait_for(everything).and_then(|()| World::lock().memory.unregister(address)))
}

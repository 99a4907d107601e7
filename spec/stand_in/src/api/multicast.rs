//! Multicast objects, with the driver's rules of order. An object is an anonymous file: a page that says which GPUs have been added
//! and bound, and then each GPU's copy. Memory that is bound moves there.
//!
//! `STAND_IN_MULTICAST_FAULT` is `FUNCTION GPU`, and has that function fail there. With `add` for a function, the switch leaves the
//! GPU out of its sums, and with `exit` the process ends as it adds the GPU.

use super::devices::device;
use super::sharing::DESCRIPTOR;
use super::{Status, call, fetch};
use crate::machine::{MACHINE, MOST_GPUS};
use crate::memory::{GPU_ADDRESS, GRANULARITY, Kind, Region};
use crate::pages;
use crate::report::{Code, Fault, Result, log, violation};
use crate::world::{Handle, World, current, find, new_handle};
use std::fs::File;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};

const NAME: &str = "stand-in-multicast";

/// A `CUmulticastObjectProp`.
#[repr(C)]
pub struct Properties {
    gpus: u32,
    bytes: usize,
    handle_types: u64,
}

/// What all processes share. The sets of GPUs have a bit each.
#[repr(C)]
struct Team {
    size: AtomicUsize,
    bytes: AtomicUsize,
    added: AtomicU8,
    bound: AtomicU8,
}

pub struct Object {
    pub file: File,
    /// Where the host keeps the whole file, for good.
    host: u64,
    pub is_exportable: bool,
    /// The GPUs that were bound through this handle.
    bound_here: u8,
}

impl Team {
    fn at(host: u64) -> &'static Self {
        // SAFETY: an object's file starts with one, and stays mapped.
        unsafe { &*(host as *const Self) }
    }

    fn offset_of(&self, gpu: usize) -> usize {
        GRANULARITY + gpu * self.bytes.load(SeqCst)
    }

    fn check_complete(&self) -> Result {
        if (self.added.load(SeqCst).count_ones() as usize) < self.size.load(SeqCst) {
            violation!(InvalidValue, "the driver would wait here until all GPUs have been added");
        }
        Ok(())
    }
}

impl Object {
    fn new(file: File, is_exportable: bool) -> Self {
        let bytes = file.metadata().expect("a file has a size").len() as usize;
        let host = pages::reserve(bytes, GRANULARITY);
        pages::map_file(host, bytes, &file, 0);
        Self { file, host, is_exportable, bound_here: 0 }
    }

    /// `None` unless the descriptor is an object's.
    pub fn import(descriptor: i32) -> Option<Self> {
        pages::reopen("self", descriptor, NAME).map(|(file, _)| Self::new(file, false))
    }

    fn team(&self) -> &'static Team {
        Team::at(self.host)
    }

    /// Its region at that address.
    pub fn map(&self, address: u64, bytes: usize) -> Result<(Kind, u64)> {
        self.team().check_complete()?;
        if bytes != self.team().bytes.load(SeqCst) || address & GPU_ADDRESS == 0 {
            violation!(InvalidValue, "{bytes} bytes at {address:#x} are not the whole multicast object");
        }
        inject("cuMemMap", current()?.device)?;
        Ok((Kind::Multicast { team: self.host, granted: 0 }, address ^ GPU_ADDRESS))
    }

    pub fn release(self) -> Result {
        if self.bound_here != 0 {
            violation!(InvalidValue, "a multicast object is released while memory is bound to it");
        }
        log("multicast released".into());
        Ok(())
    }
}

fn is_faulty(function: &str, gpu: usize) -> bool {
    static FAULT: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("STAND_IN_MULTICAST_FAULT").ok());
    FAULT.as_ref().is_some_and(|fault| *fault == format!("{function} {gpu}"))
}

pub fn inject(function: &str, gpu: usize) -> Result {
    if is_faulty(function, gpu) { Err(Fault::Answer(Code::SystemNotReady)) } else { Ok(()) }
}

/// Lists where the host keeps each GPU's copy of a multicast address, and ends the list with a null pointer. As on a switch, the
/// order is not that of the GPUs.
pub fn list_copies(region: &Region, address: u64, writes: bool, copies: &mut [*mut u8; MOST_GPUS + 1]) -> Result {
    let Kind::Multicast { team: host, .. } = region.kind else {
        violation!(IllegalAddress, "a multimem instruction uses {address:#x}, which is no multicast address")
    };
    let (team, offset) = (Team::at(host), (address - region.start) as usize);
    let added = team.added.load(SeqCst);
    if team.bound.load(SeqCst) != added {
        violation!(IllegalAddress, "{address:#x} is used while some GPU has no memory bound to it");
    }
    let gpus = (0..MOST_GPUS).rev().map(|gpu| (gpu + offset / 512) % MOST_GPUS).filter(|gpu| added >> gpu & 1 == 1);
    let mut listed = gpus.filter(|&gpu| writes || !is_faulty("add", gpu));
    copies.fill_with(|| listed.next().map_or(0, |gpu| host as usize + team.offset_of(gpu) + offset) as *mut u8);
    Ok(())
}

fn object(world: &mut World, handle: Handle) -> Result<&mut Object> {
    find(&mut world.multicast_objects, handle, "multicast object")
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastGetGranularity(bytes: &mut usize, _properties: &Properties, _option: u32) -> Status {
    fetch("cuMulticastGetGranularity", bytes, |_| Ok(GRANULARITY))
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastCreate(handle: &mut Handle, properties: &Properties) -> Status {
    fetch("cuMulticastCreate", handle, |world| {
        let &Properties { gpus, bytes, handle_types } = properties;
        if !MACHINE.has_multicast() || bytes == 0 || !bytes.is_multiple_of(GRANULARITY) {
            violation!(InvalidValue, "no multicast object of {bytes} bytes can be made on this machine");
        }
        if gpus < 2 {
            return Err(Fault::Answer(Code::InvalidValue));
        }
        inject("cuMulticastCreate", current()?.device)?;
        let file = pages::new_file(NAME, GRANULARITY + MOST_GPUS * bytes);
        let object = Object::new(file, handle_types == DESCRIPTOR.into());
        object.team().size.store(gpus as usize, SeqCst);
        object.team().bytes.store(bytes, SeqCst);
        let handle = new_handle();
        world.multicast_objects.insert(handle, object);
        log("multicast created".into());
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastAddDevice(handle: Handle, ordinal: i32) -> Status {
    call("cuMulticastAddDevice", |world| {
        let (team, gpu) = (object(world, handle)?.team(), device(ordinal)?);
        inject("cuMulticastAddDevice", gpu)?;
        if is_faulty("exit", gpu) {
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(1) };
        }
        let before = team.added.fetch_or(1 << gpu, SeqCst);
        if before >> gpu & 1 == 1 || before.count_ones() as usize >= team.size.load(SeqCst) {
            violation!(InvalidValue, "GPU {gpu} is added twice, or to a team that is complete");
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastBindMem(
    handle: Handle,
    offset: usize,
    memory: Handle,
    start: usize,
    bytes: usize,
    _flags: u64,
) -> Status {
    call("cuMulticastBindMem", |world| {
        let allocation = find(&mut world.memory.allocations, memory, "allocation")?;
        let object = find(&mut world.multicast_objects, handle, "multicast object")?;
        let (team, gpu) = (object.team(), allocation.physical.gpu);
        team.check_complete()?;
        if team.added.load(SeqCst) >> gpu & 1 == 0 || !allocation.is_exportable {
            violation!(InvalidValue, "the memory is not shareable, or its GPU {gpu} is not in the team");
        }
        let is_whole = (offset, start, bytes) == (0, 0, team.bytes.load(SeqCst)) && bytes <= allocation.physical.bytes;
        let (Some(address), true) = (allocation.mapped_at, is_whole) else {
            violation!(NotSupported, "the stand-in binds only memory that is mapped, and to a whole object")
        };
        inject("cuMulticastBindMem", gpu)?;
        let copy = object.host + team.offset_of(gpu) as u64;
        // SAFETY: both ranges are mapped, and at least that long.
        unsafe { (copy as *mut u8).copy_from(address as *const u8, bytes) };
        pages::map_file(address, bytes, &object.file, team.offset_of(gpu));
        object.bound_here |= 1 << gpu;
        team.bound.fetch_or(1 << gpu, SeqCst);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastUnbind(handle: Handle, ordinal: i32, offset: usize, bytes: usize) -> Status {
    call("cuMulticastUnbind", |world| {
        let (object, gpu) = (object(world, handle)?, device(ordinal)?);
        if object.bound_here >> gpu & 1 == 0 || (offset, bytes) != (0, object.team().bytes.load(SeqCst)) {
            violation!(InvalidValue, "GPU {gpu} has not been bound like that");
        }
        object.bound_here &= !(1 << gpu);
        object.team().bound.fetch_and(!(1 << gpu), SeqCst);
        Ok(())
    })
}

//! What the driver says of its GPUs.

use super::{Status, call, fetch};
use crate::machine::{self, Link, MACHINE, MEMORY_BYTES, MULTIPROCESSORS, Machine, VISIBLE};
use crate::report::{Code, Fault, Result, violation};

/// The physical number of a GPU.
pub fn device(ordinal: i32) -> Result<usize> {
    let Some(&device) = VISIBLE.get(ordinal as usize) else { violation!(InvalidDevice, "there is no GPU {ordinal}") };
    Ok(device)
}

pub fn ordinal(device: usize) -> Option<i32> {
    VISIBLE.iter().position(|&visible| visible == device).map(|position| position as i32)
}

/// # Safety
/// `out` must have `room` bytes.
pub unsafe fn write_text(out: *mut u8, room: i32, text: &str) {
    // SAFETY: the caller's promise.
    let out = unsafe { std::slice::from_raw_parts_mut(out, room as usize) };
    out.iter_mut().zip(text.bytes().chain([0])).for_each(|(slot, byte)| *slot = byte);
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: &mut i32) -> Status {
    fetch("cuDriverGetVersion", version, |_| Ok(crate::setting("STAND_IN_DRIVER_VERSION").unwrap_or(12040) as i32))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: &mut i32) -> Status {
    fetch("cuDeviceGetCount", count, |_| Ok(VISIBLE.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(handle: &mut i32, ordinal: i32) -> Status {
    fetch("cuDeviceGet", handle, |_| device(ordinal).map(|_| ordinal))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(out: *mut u8, room: i32, ordinal: i32) -> Status {
    // SAFETY: the caller's promise.
    call("cuDeviceGetName", |_| device(ordinal).map(|_| unsafe { write_text(out, room, "Stand-in") }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetPCIBusId(out: *mut u8, room: i32, ordinal: i32) -> Status {
    // SAFETY: the caller's promise.
    call("cuDeviceGetPCIBusId", |_| device(ordinal).map(|gpu| unsafe { write_text(out, room, &machine::bus_id(gpu)) }))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], ordinal: i32) -> Status {
    fetch("cuDeviceGetUuid", uuid, |_| device(ordinal).map(machine::uuid))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: &mut usize, ordinal: i32) -> Status {
    fetch("cuDeviceTotalMem", bytes, |_| device(ordinal).map(|_| MEMORY_BYTES))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, ordinal: i32) -> Status {
    fetch("cuDeviceGetAttribute", value, |_| {
        device(ordinal)?;
        Ok(match attribute {
            16 => *MULTIPROCESSORS as i32,
            36 => 1_215_000, // memory clock, in kHz
            37 => 5120,      // memory bus, in bits
            75 => 8,         // compute capability, major
            76 => 0,         // and minor
            // Whether registered memory keeps its host address.
            91 => (*MACHINE != Machine::Wsl2).into(),
            // Virtual memory, and its export as a file descriptor.
            102 | 103 => 1,
            // Virtual memory for network adapters.
            110 => (*MACHINE != Machine::GeForces).into(),
            132 => MACHINE.has_multicast().into(),
            133 => crate::setting("STAND_IN_MPS").unwrap_or(0) as i32,
            134 if MACHINE.gpus() > 4 && *MACHINE != Machine::NvSwitchGuest => device(ordinal)? as i32 / 4, // NUMA node
            _ => return Err(Fault::Answer(Code::InvalidValue)),
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceCanAccessPeer(can: &mut i32, from: i32, to: i32) -> Status {
    fetch("cuDeviceCanAccessPeer", can, |_| {
        Ok((from != to && MACHINE.link(device(from)?, device(to)?) != Link::Absent).into())
    })
}

/// The gem asks only about atomics, which NVLink has and PCIe lacks.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetP2PAttribute(value: &mut i32, _attribute: u32, from: i32, to: i32) -> Status {
    fetch("cuDeviceGetP2PAttribute", value, |_| {
        if from == to {
            violation!(InvalidDevice, "GPU {from} is not its own peer");
        }
        Ok(MACHINE.has_nvlink(device(from)?, device(to)?).into())
    })
}

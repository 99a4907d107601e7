//! What the driver says of its GPUs.

use super::{Status, call, fetch};
use crate::machine::{DEVICES, MULTIPROCESSORS, are_linked};
use crate::report::{Code, Fault, Result, violation};

pub fn device(ordinal: i32) -> Result<usize> {
    if !(0..DEVICES as i32).contains(&ordinal) {
        violation!(InvalidDevice, "there is no GPU {ordinal}");
    }
    Ok(ordinal as usize)
}

/// # Safety
/// `out` must have `room` bytes.
unsafe fn write_text(out: *mut u8, room: i32, text: &str) {
    // SAFETY: the caller's promise.
    let out = unsafe { std::slice::from_raw_parts_mut(out, room as usize) };
    out.iter_mut().zip(text.bytes().chain([0])).for_each(|(slot, byte)| *slot = byte);
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: &mut i32) -> Status {
    fetch("cuDriverGetVersion", version, |_| Ok(12040))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut i32) -> Status {
    fetch("cuDeviceGetCount", count, |_| Ok(DEVICES as i32))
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

/// In a domain that NVML will not find among a machine's real GPUs.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(out: *mut u8, room: i32, ordinal: i32) -> Status {
    let text = format!("FFFE:{ordinal:02X}:00.0");
    // SAFETY: the caller's promise.
    call("cuDeviceGetPCIBusId", |_| device(ordinal).map(|_| unsafe { write_text(out, room, &text) }))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], ordinal: i32) -> Status {
    fetch("cuDeviceGetUuid", uuid, |_| Ok([device(ordinal)? as u8 + 1; 16]))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: &mut usize, ordinal: i32) -> Status {
    fetch("cuDeviceTotalMem", bytes, |_| device(ordinal).map(|_| 16 << 30))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, ordinal: i32) -> Status {
    fetch("cuDeviceGetAttribute", value, |_| {
        device(ordinal)?;
        Ok(match attribute {
            16 => MULTIPROCESSORS as i32,
            36 => 1_215_000, // memory clock, in kHz
            37 => 5120,      // memory bus, in bits
            75 => 8,         // compute capability, major
            76 => 0,         // and minor
            102 => 1,        // virtual memory
            103 => 0,        // its export as a file descriptor
            _ => return Err(Fault::Answer(Code::InvalidValue)),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(can: &mut i32, from: i32, to: i32) -> Status {
    fetch("cuDeviceCanAccessPeer", can, |_| Ok(are_linked(device(from)?, device(to)?).into()))
}

/// Every link is an NVLink, and has all that can be asked about.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetP2PAttribute(value: &mut i32, _attribute: u32, from: i32, to: i32) -> Status {
    fetch("cuDeviceGetP2PAttribute", value, |_| {
        if from == to {
            violation!(InvalidDevice, "GPU {from} is not its own peer");
        }
        Ok(are_linked(device(from)?, device(to)?).into())
    })
}

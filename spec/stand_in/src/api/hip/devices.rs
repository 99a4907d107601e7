//! What HIP says of its GPUs, a thread's device, and peer access.

use super::runtime;
use crate::api::contexts::{cuCtxDisablePeerAccess, cuCtxEnablePeerAccess, cuCtxSetCurrent, cuDevicePrimaryCtxRetain};
use crate::api::devices::device;
use crate::api::{Status, fetch};
use crate::machine::{self, MACHINE, MEMORY_BYTES, MULTIPROCESSORS, Machine};
use crate::report::violation;
use crate::world::Handle;

/// A GPU's one context, which HIP does not show.
pub fn with_context(ordinal: i32, body: impl FnOnce(Handle) -> Status) -> Status {
    let mut context = 0;
    match cuDevicePrimaryCtxRetain(&mut context, ordinal) {
        0 => body(context),
        failure => failure,
    }
}

pub fn set_device(ordinal: i32) -> Status {
    with_context(ordinal, |context| cuCtxSetCurrent(context))
}

#[unsafe(no_mangle)]
extern "C" fn hipSetDevice(ordinal: i32) -> Status {
    runtime(|| set_device(ordinal))
}

/// The argument is a `hipDeviceProp_tR0600`.
#[unsafe(no_mangle)]
extern "C" fn hipGetDevicePropertiesR0600(out: &mut [u8; 1472], ordinal: i32) -> Status {
    runtime(|| {
        fetch("hipGetDeviceProperties", out, |_| {
            let gpu = device(ordinal)?;
            let serial = if *MACHINE == Machine::Radeons {
                "XX".into()
            } else {
                format!("{:02x}", machine::uuid(gpu)[0]).repeat(8)
            };
            let architecture = format!("{}:sramecc+:xnack-", MACHINE.architecture());
            let fields: [(usize, &[u8]); 4] = [
                (0, b"Stand-in"),
                (256, serial.as_bytes()),
                (288, &MEMORY_BYTES.to_ne_bytes()),
                (1160, architecture.as_bytes()),
            ];
            let mut properties = [0; 1472];
            for (offset, bytes) in fields {
                properties[offset..][..bytes.len()].copy_from_slice(bytes);
            }
            Ok(properties)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetAttribute(value: &mut u32, attribute: u32, ordinal: i32) -> Status {
    runtime(|| {
        fetch("hipDeviceGetAttribute", value, |_| {
            device(ordinal)?;
            Ok(match attribute {
                23 => 9,         // compute capability, major, which must not be taken for Hopper's
                61 => 4,         // and minor
                59 => 8192,      // memory bus, in bits
                60 => 1_300_000, // memory clock, in kHz
                63 => *MULTIPROCESSORS,
                89 => 1, // virtual memory
                10017 => 1_000_000 / MACHINE.nanoseconds_a_tick(),
                _ => violation!(InvalidValue, "the stand-in does not know the attribute {attribute}"),
            })
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipExtGetLinkTypeAndHopCount(from: i32, to: i32, kind: &mut u32, hops: &mut u32) -> Status {
    const PCIE: u32 = 2;
    const XGMI: u32 = 4;
    *hops = 1;
    runtime(|| {
        fetch("hipExtGetLinkTypeAndHopCount", kind, |_| {
            Ok(if MACHINE.has_nvlink(device(from)?, device(to)?) { XGMI } else { PCIE })
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceEnablePeerAccess(peer: i32, flags: u32) -> Status {
    runtime(|| with_context(peer, |peer| cuCtxEnablePeerAccess(peer, flags)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceDisablePeerAccess(peer: i32) -> Status {
    runtime(|| with_context(peer, |peer| cuCtxDisablePeerAccess(peer)))
}

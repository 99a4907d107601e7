//! The functions of nvml.h that the gem calls. A GPU's handle is one more than its number. The variables that give a
//! GPU's condition are read at every call, so that a spec can change them.

use crate::api::write_text;
use crate::machine::{FarEnd, MACHINE, MEMORY_BYTES, Machine, PRESENT, bus_id};
use crate::setting;
use std::ffi::{CStr, c_char};

type Status = u32;
const SUCCESS: Status = 0;
const INVALID_ARGUMENT: Status = 2;
const NOT_SUPPORTED: Status = 3;
const NOT_FOUND: Status = 6;
const DRIVER_NOT_LOADED: Status = 9;
const TIMEOUT: Status = 10;

#[repr(C)]
struct PciInfo {
    legacy_bus_id: [u8; 16],
    numbers: [u32; 5],
    bus_id: [u8; 32],
}

#[repr(C)]
struct MemoryInfo {
    version: u32,
    total: usize,
    reserved: usize,
    free: usize,
    used: usize,
}

#[repr(C)]
struct EventData {
    device: usize,
    kind: u64,
    xid: u64,
}

struct EventSet {
    device: usize,
    delivered: usize,
}

fn answer<T>(out: &mut T, value: Option<T>, failure: Status) -> Status {
    value.map_or(failure, |value| {
        *out = value;
        SUCCESS
    })
}

fn pci_info(bus_id: &str) -> PciInfo {
    let mut info = PciInfo { legacy_bus_id: [0; 16], numbers: [0; 5], bus_id: [0; 32] };
    info.bus_id[..bus_id.len()].copy_from_slice(bus_id.as_bytes());
    info
}

/// NVML writes a domain with eight digits, where the driver has four.
fn long_bus_id(gpu: usize) -> String {
    format!("0000{}", bus_id(gpu))
}

fn is_geforce() -> bool {
    matches!(*MACHINE, Machine::GeForces | Machine::Wsl2)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Status {
    if MACHINE.has_nvml() { SUCCESS } else { DRIVER_NOT_LOADED }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetDriverVersion(out: *mut u8, room: i32) -> Status {
    // SAFETY: the caller's promise.
    unsafe { write_text(out, room, "550.0") };
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(name: *const c_char, device: &mut usize) -> Status {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().to_uppercase();
    answer(device, PRESENT.iter().find(|&&gpu| name.ends_with(&bus_id(gpu))).map(|gpu| gpu + 1), NOT_FOUND)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPciInfo_v3(device: usize, info: &mut PciInfo) -> Status {
    *info = pci_info(&long_bus_id(device - 1));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkState(device: usize, link: u32, is_active: &mut u32) -> Status {
    let failure = if MACHINE.far_end(device - 1, 0).is_some() { INVALID_ARGUMENT } else { NOT_SUPPORTED };
    answer(is_active, MACHINE.far_end(device - 1, link as usize).map(|_| 1), failure)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemoteDeviceType(device: usize, link: u32, kind: &mut u32) -> Status {
    let found = MACHINE.far_end(device - 1, link as usize).map(|end| match end {
        FarEnd::Gpu(_) => 0,
        FarEnd::Switch => 2,
        FarEnd::Hidden => 0xff,
    });
    answer(kind, found, INVALID_ARGUMENT)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemotePciInfo_v2(device: usize, link: u32, info: &mut PciInfo) -> Status {
    let found = MACHINE.far_end(device - 1, link as usize).map(|end| match end {
        FarEnd::Gpu(gpu) => pci_info(&long_bus_id(gpu)),
        FarEnd::Switch => pci_info(&format!("00000000:{:02X}:00.0", 0xc4 + link % 4)),
        FarEnd::Hidden => pci_info("FFFFFFFF:FFFF:FF.0"),
    });
    answer(info, found, INVALID_ARGUMENT)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTopologyCommonAncestor(one: usize, other: usize, level: &mut u32) -> Status {
    answer(level, MACHINE.common_ancestor(one - 1, other - 1), NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTemperature(_device: usize, _sensor: u32, celsius: &mut u32) -> Status {
    *celsius = setting("STAND_IN_CELSIUS").unwrap_or(40);
    SUCCESS
}

/// Only the threshold at which the GPU slows down.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTemperatureThreshold(_device: usize, kind: u32, celsius: &mut u32) -> Status {
    let threshold = match *MACHINE {
        Machine::Wsl2 => None,
        Machine::GeForces => Some(95),
        _ => Some(87),
    };
    answer(celsius, threshold.filter(|_| kind == 1), NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(_device: usize, info: &mut MemoryInfo) -> Status {
    *info = MemoryInfo { version: info.version, total: MEMORY_BYTES, reserved: 0, free: MEMORY_BYTES, used: 0 };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTotalEccErrors(_device: usize, kind: u32, _counter: u32, count: &mut u64) -> Status {
    let errors = setting(if kind == 0 { "STAND_IN_ECC_CORRECTED" } else { "STAND_IN_ECC_UNCORRECTED" }).unwrap_or(0);
    answer(count, (!is_geforce()).then_some(errors.into()), NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetCreate(set: &mut *mut EventSet) -> Status {
    *set = Box::into_raw(Box::new(EventSet { device: 0, delivered: 0 }));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetFree(_set: Box<EventSet>) -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceRegisterEvents(device: usize, _kinds: u64, set: &mut EventSet) -> Status {
    set.device = device;
    if *MACHINE == Machine::Wsl2 { NOT_SUPPORTED } else { SUCCESS }
}

/// `STAND_IN_XIDS` lists every Xid error so far. Each set gets each once.
#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetWait_v2(set: &mut EventSet, event: &mut EventData, _milliseconds: u32) -> Status {
    const XID_ERROR: u64 = 8;
    let xids = std::env::var("STAND_IN_XIDS").unwrap_or_default();
    let next = xids.split(',').nth(set.delivered).and_then(|xid| xid.parse().ok());
    set.delivered += usize::from(next.is_some());
    answer(event, next.map(|xid| EventData { device: set.device, kind: XID_ERROR, xid }), TIMEOUT)
}

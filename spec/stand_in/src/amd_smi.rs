//! The functions of amdsmi.h that the gem calls. A GPU's handle is one more than its number. The variables that give a GPU's condition
//! are read at every call, so that a spec can change them.

use crate::machine::{MACHINE, MEMORY_BYTES, PRESENT};
use crate::setting;

type Status = u32;
const SUCCESS: Status = 0;
const INVALID: Status = 1;
const NOT_SUPPORTED: Status = 2;
const NOT_FOUND: Status = 31;
const DRIVER_NOT_LOADED: Status = 34;

fn answer<T>(out: &mut T, value: Option<T>, failure: Status) -> Status {
    value.map(|value| *out = value).map_or(failure, |()| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn amdsmi_init(_flags: u64) -> Status {
    if setting("STAND_IN_WITHOUT_SMI").is_some() { DRIVER_NOT_LOADED } else { SUCCESS }
}

#[unsafe(no_mangle)]
extern "C" fn amdsmi_get_processor_handle_from_bdf(address: u64, handle: &mut usize) -> Status {
    let gpu = PRESENT.iter().find(|&&gpu| address == 0xfffe << 16 | (gpu as u64) << 8);
    answer(handle, gpu.map(|gpu| gpu + 1), NOT_FOUND)
}

#[unsafe(no_mangle)]
extern "C" fn amdsmi_get_minmax_bandwidth_between_processors(
    from: usize,
    to: usize,
    least: &mut u64,
    most: &mut u64,
) -> Status {
    const MEGABYTES_A_SECOND: u64 = 64_000;
    *least = MEGABYTES_A_SECOND;
    answer(most, (from != to && MACHINE.has_nvlink(from - 1, to - 1)).then_some(MEGABYTES_A_SECOND), INVALID)
}

/// As on an MI300, there is no sensor at the edge.
#[unsafe(no_mangle)]
extern "C" fn amdsmi_get_temp_metric(_gpu: usize, sensor: u32, metric: u32, celsius: &mut i64) -> Status {
    const HOT_SPOT: u32 = 1;
    const CURRENT: u32 = 0;
    const CRITICAL: u32 = 5;
    let value = match (sensor, metric) {
        (HOT_SPOT, CURRENT) => Some(setting("STAND_IN_CELSIUS").unwrap_or(40).into()),
        (HOT_SPOT, CRITICAL) => Some(100),
        _ => None,
    };
    answer(celsius, value, NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn amdsmi_get_gpu_memory_total(_gpu: usize, kind: u32, bytes: &mut usize) -> Status {
    answer(bytes, (kind == 0).then_some(MEMORY_BYTES), NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn amdsmi_get_gpu_memory_usage(_gpu: usize, kind: u32, bytes: &mut usize) -> Status {
    answer(bytes, (kind == 0).then_some(MEMORY_BYTES / 4), NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn amdsmi_get_gpu_total_ecc_count(_gpu: usize, counts: &mut [u64; 8]) -> Status {
    let count = |name| setting(name).unwrap_or(0).into();
    *counts = [count("STAND_IN_ECC_CORRECTED"), count("STAND_IN_ECC_UNCORRECTED"), 0, 0, 0, 0, 0, 0];
    SUCCESS
}

//! The part of `amdsmi.h` that we use. It leaves out the structures and numbers that have changed between versions.

use crate::c_binding::{constants, functions, structs};
use std::ffi::c_uint;

pub type Status = u32;
pub type Handle = usize;

constants! {
    AMDSMI_STATUS_SUCCESS: Status = 0;
    AMDSMI_INIT_AMD_GPUS: u64 = 2;
    AMDSMI_MEM_TYPE_VRAM: c_uint = 0;
    AMDSMI_TEMPERATURE_TYPE_HOTSPOT: c_uint = 1;
    AMDSMI_TEMP_CURRENT: c_uint = 0;
    AMDSMI_TEMP_CRITICAL: c_uint = 5;
}

structs! {
    ErrorCounts = "amdsmi_error_count_t" {
        correctable_count: u64, uncorrectable_count: u64, deferred_count: u64, reserved: [u64; 5],
    }
}

functions! {
    amdsmi_init(u64) -> Status;
    amdsmi_get_processor_handle_from_bdf(u64, *mut Handle) -> Status;
    amdsmi_get_minmax_bandwidth_between_processors(Handle, Handle, *mut u64, *mut u64) -> Status;
    amdsmi_get_temp_metric(Handle, c_uint, c_uint, *mut i64) -> Status;
    amdsmi_get_gpu_memory_total(Handle, c_uint, *mut u64) -> Status;
    amdsmi_get_gpu_memory_usage(Handle, c_uint, *mut u64) -> Status;
    amdsmi_get_gpu_total_ecc_count(Handle, *mut ErrorCounts) -> Status;
}

/// `rake hip:check` runs this, with AMD's header.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::c_binding::Claims;

    #[test]
    #[ignore = "needs AMD SMI's header"]
    fn layouts_constants_and_signatures_are_those_of_the_header() {
        Claims::new(CONSTANTS, FIELDS, Functions::SIGNATURES)
            .and(format!("sizeof(amdsmi_status_t) == {}", size_of::<Status>()))
            .and(format!("sizeof(amdsmi_error_count_t) == {}", size_of::<ErrorCounts>()))
            .assert_after("#include <amd_smi/amdsmi.h>");
    }
}

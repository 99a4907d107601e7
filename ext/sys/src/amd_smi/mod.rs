//! AMD's management library, which is loaded on first use.

mod sys;

use crate::gpu::Driver;
use crate::health::{Health, new_ecc_errors};
use crate::os::library::open_rocm;
use crate::os::process::PerProcess;
use ignis_error::{Error, Result};
use std::sync::OnceLock;
use sys::*;

/// The numbers are those of ROCm 6.3 and later. The bare name comes only with the headers.
const NAMES: [&str; 5] =
    ["libamd_smi.so.27", "libamd_smi.so.26", "libamd_smi.so.25", "libamd_smi.so.24", "libamd_smi.so"];

static LIBRARY: PerProcess<OnceLock<std::result::Result<Functions, String>>> = PerProcess::new();

fn load() -> std::result::Result<Functions, String> {
    // SAFETY: the library is AMD's, and it is leaked.
    unsafe {
        let library = Box::leak(Box::new(open_rocm(&NAMES).ok_or("libamd_smi.so cannot be loaded")?));
        let functions = Functions::find(library).map_err(|error| error.to_string())?;
        match (functions.amdsmi_init)(AMDSMI_INIT_AMD_GPUS) {
            AMDSMI_STATUS_SUCCESS => Ok(functions),
            status => Err(format!("amdsmi_init failed with status {status}")),
        }
    }
}

fn functions() -> Result<&'static Functions> {
    LIBRARY
        .get()
        .get_or_init(load)
        .as_ref()
        .map_err(|cause| Error::Topology(format!("AMD SMI cannot be used: {cause}")))
}

/// A `Topology` error says why the library cannot be used.
pub fn check() -> Result<()> {
    functions().map(drop)
}

/// What a function leaves in its last argument, if it succeeds.
fn answer<T: Default>(ask: impl FnOnce(&mut T) -> Status) -> Option<T> {
    let mut value = T::default();
    (ask(&mut value) == AMDSMI_STATUS_SUCCESS).then_some(value)
}

/// An `amdsmi_bdf_t`, from a bus id such as `0000:c1:00.0`.
fn packed(bus_id: &str) -> Option<u64> {
    let mut numbers = bus_id.split([':', '.']).map(|digits| u64::from_str_radix(digits, 16).ok());
    [16, 8, 3, 0].into_iter().map(|shift| Some(numbers.next()?? << shift)).sum()
}

pub struct Gpu {
    functions: &'static Functions,
    handle: Handle,
}

impl Gpu {
    /// The library knows a GPU by its bus id, whatever HIP_VISIBLE_DEVICES says. `None` without it, or if a container hides the GPU.
    pub fn find(bus_id: &str) -> Option<Self> {
        let (functions, address) = (functions().ok()?, packed(bus_id)?);
        // SAFETY: the pointer is to a local.
        let handle = answer(|handle| unsafe { (functions.amdsmi_get_processor_handle_from_bdf)(address, handle) })?;
        Some(Self { functions, handle })
    }

    /// Megabytes a second in one direction, if xGMI joins the two GPUs directly.
    pub fn xgmi_bandwidth(&self, other: &Self) -> Option<u64> {
        let ask = self.functions.amdsmi_get_minmax_bandwidth_between_processors;
        // SAFETY: the handles are the library's, and the pointers are to locals.
        answer(|most| unsafe { ask(self.handle, other.handle, &mut 0, most) }).filter(|&most| most > 0)
    }

    /// At the hottest spot, which is the only sensor that every card has.
    fn celsius(&self, metric: u32) -> Option<u32> {
        let ask = self.functions.amdsmi_get_temp_metric;
        // SAFETY: the handle is the library's, and the pointer is to a local.
        answer(|degrees| unsafe { ask(self.handle, AMDSMI_TEMPERATURE_TYPE_HOTSPOT, metric, degrees) })?.try_into().ok()
    }

    /// Free and in all.
    fn memory(&self) -> Option<(u64, u64)> {
        let bytes = |ask: unsafe extern "C" fn(Handle, u32, *mut u64) -> Status| {
            // SAFETY: the handle is the library's, and the pointer is to a local.
            answer(|bytes| unsafe { ask(self.handle, AMDSMI_MEM_TYPE_VRAM, bytes) })
        };
        let total = bytes(self.functions.amdsmi_get_gpu_memory_total)?;
        Some((total.saturating_sub(bytes(self.functions.amdsmi_get_gpu_memory_usage)?), total))
    }

    /// Corrected and uncorrected.
    fn ecc_counts(&self) -> Option<(u64, u64)> {
        // SAFETY: the handle is the library's, and the pointer is to a local.
        let counts: ErrorCounts =
            answer(|counts| unsafe { (self.functions.amdsmi_get_gpu_total_ecc_count)(self.handle, counts) })?;
        Some((counts.correctable_count, counts.uncorrectable_count))
    }
}

pub(crate) fn health(id: usize) -> Result<Health> {
    check()?;
    let unreadable = |cause| Error::Device(format!("AMD SMI cannot read GPU {id}: {cause}"));
    let gpu = Gpu::find(&Driver::gpu(id)?.pci_bus_id).ok_or_else(|| unreadable("it does not list its bus id"))?;
    Ok(Health {
        celsius: gpu.celsius(AMDSMI_TEMP_CURRENT),
        slowdown_celsius: gpu.celsius(AMDSMI_TEMP_CRITICAL).filter(|&degrees| degrees > 0),
        // Every card reports its memory, unless it has been lost.
        memory: Some(gpu.memory().ok_or_else(|| unreadable("it does not answer"))?),
        ecc_errors: gpu.ecc_counts().map(|counts| new_ecc_errors(id, counts)),
        xid_errors: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packs_a_bus_id_as_the_header_lays_it_out() {
        assert_eq!(packed("0002:c1:1f.7"), Some(0x2_c1_ff));
        assert_eq!([packed("c1:00.0"), packed("")], [None, None]);
    }
}

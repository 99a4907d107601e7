//! A GPU's condition, from its vendor's management library.

use crate::gpu::{Driver, Vendor};
use crate::os::process::{PerProcess, lock};
use crate::{amd_smi, nvml};
use ignis_error::Result;
use std::collections::BTreeMap;
use std::sync::Mutex;

/// A field is `None` where the GPU does not report it.
pub struct Health {
    pub celsius: Option<u32>,
    /// The temperature at which the card slows itself down.
    pub slowdown_celsius: Option<u32>,
    /// Free and in all, in bytes.
    pub memory: Option<(u64, u64)>,
    /// Corrected and uncorrected, since this process's first reading.
    pub ecc_errors: Option<(u64, u64)>,
    /// How often each has come since this process's first reading. Only NVIDIA has these.
    pub xid_errors: Option<Vec<(u64, u64)>>,
}

impl Health {
    /// A `Topology` error says that there is no such library, and a `Device` error that it cannot read this GPU.
    pub fn read(id: usize) -> Result<Self> {
        match Driver::gpu(id)?.vendor {
            Vendor::Nvidia => nvml::health(id),
            Vendor::Amd => amd_smi::health(id),
        }
    }
}

/// Each GPU's ECC counts at the first reading. The libraries count from when the driver was loaded, over all earlier jobs.
static FIRST_ECC_COUNTS: PerProcess<Mutex<BTreeMap<usize, (u64, u64)>>> = PerProcess::new();

pub(crate) fn new_ecc_errors(id: usize, (corrected, uncorrected): (u64, u64)) -> (u64, u64) {
    let mut firsts = lock(FIRST_ECC_COUNTS.get());
    let first = firsts.entry(id).or_insert((corrected, uncorrected));
    // An administrator may have reset the counts.
    *first = (first.0.min(corrected), first.1.min(uncorrected));
    (corrected - first.0, uncorrected - first.1)
}

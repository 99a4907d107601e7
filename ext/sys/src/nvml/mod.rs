//! NVIDIA's management library, which is loaded on first use.

mod health;
mod links;

pub(crate) use health::health;
pub use links::{Gpu, Nvlink, TopologyLevel};

use crate::os::process::PerProcess;
use nvml_wrapper::Nvml;
use std::sync::OnceLock;

static NVML: PerProcess<OnceLock<Result<Nvml, String>>> = PerProcess::new();

fn nvml() -> &'static Result<Nvml, String> {
    NVML.get().get_or_init(|| {
        Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().map_err(|error| match error {
            nvml_wrapper::error::NvmlError::LibloadingError(_) => "libnvidia-ml.so.1 cannot be loaded".into(),
            other => other.to_string(),
        })
    })
}

/// The driver's version according to NVML, or why NVML cannot be used.
pub fn status() -> Result<String, String> {
    nvml().as_ref().map_err(String::clone)?.sys_driver_version().map_err(|error| error.to_string())
}

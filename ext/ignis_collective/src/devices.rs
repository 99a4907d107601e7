//! The functions behind `DeviceManager`, and what `info` reports.

use crate::errors::Result;
use crate::{gvl, names};
use ignis_core::memory::{self, Pool, in_flight};
use ignis_core::settings::is_peer_access_off;
use ignis_core::{peer_access, threads};
use ignis_reduce::instruction_set;
use ignis_sys::gpu::{self, Context, DeviceManager, Driver};
use ignis_sys::os::openmp;
use ignis_sys::{amd_smi, health, nvml};
use magnus::{Object, RModule, Ruby, Value, function};
use std::time::Duration;

fn gpu_count(ruby: &Ruby) -> Result<usize> {
    gvl::once(ruby, gpu::gpu_count)
}

fn check_gpu_ids(ruby: &Ruby, ids: Vec<i64>) -> Result<()> {
    gvl::once(ruby, || Driver::check_ids(&ids))
}

fn driver_version(ruby: &Ruby) -> Result<i32> {
    gvl::once(ruby, || Ok(gpu::driver()?.version))
}

/// The path of AMD's runtime, if the GPUs are AMD's.
fn hip_library(ruby: &Ruby) -> Result<Option<String>> {
    let is_amd = gvl::once(ruby, || Ok(gpu::driver()?.vendor == gpu::Vendor::Amd))?;
    Ok(if is_amd { gpu::hip_path().map(|path| path.display().to_string()) } else { None })
}

fn check_amd_smi(ruby: &Ruby) -> Result<()> {
    gvl::once(ruby, amd_smi::check)
}

fn gpu_architecture(id: usize) -> Result<String> {
    Ok(Driver::gpu(id)?.architecture.clone())
}

fn nvml_version(ruby: &Ruby) -> Result<String> {
    gvl::once(ruby, || nvml::status().map_err(ignis_error::Error::Topology))
}

/// The name, UUID, bus id, memory, compute capability and multiprocessors.
type Properties = (String, String, String, usize, (i32, i32), usize);

fn gpu_properties(id: usize) -> Result<Properties> {
    let gpu = Driver::gpu(id)?.clone();
    Ok((gpu.name, gpu.uuid, gpu.pci_bus_id, gpu.memory, gpu.compute_capability, gpu.multiprocessors))
}

/// The degrees Celsius now and at which the card slows down, the free and the whole memory, the corrected and the
/// uncorrected ECC errors, and the count of each Xid.
type Health = (Option<u32>, Option<u32>, Option<(u64, u64)>, Option<(u64, u64)>, Option<Vec<(u64, u64)>>);

fn gpu_health(ruby: &Ruby, id: usize) -> Result<Health> {
    let health = gvl::once(ruby, || health::Health::read(id))?;
    Ok((health.celsius, health.slowdown_celsius, health.memory, health.ecc_errors, health.xid_errors))
}

fn context(ruby: &Ruby, id: usize) -> Result<&'static Context> {
    gvl::once(ruby, || Context::primary(id))
}

fn make_current(ruby: &Ruby, id: usize) -> Result<()> {
    Ok(context(ruby, id)?.make_current()?)
}

fn synchronize_gpu(ruby: &Ruby, id: usize) -> Result<()> {
    let context = context(ruby, id)?;
    gvl::call(ruby, |caller| context.synchronize(Duration::MAX, caller)).map(drop)
}

fn enable_peer_access(ruby: &Ruby, ids: Vec<usize>) -> Result<Vec<((usize, usize), bool)>> {
    let devices = DeviceManager::new(&ids);
    if is_peer_access_off()? {
        return Ok(devices.pairs().map(|pair| (pair, false)).collect());
    }
    gvl::call(ruby, |caller| peer_access::enable_all(&devices, caller))
}

fn disable_peer_access(ruby: &Ruby, ids: Vec<usize>) -> Result<()> {
    gvl::once(ruby, || DeviceManager::new(&ids).disable_peer_access())
}

/// The bytes in use, and the bytes taken from the system.
fn memory_usage(ruby: &Ruby, device: Value) -> Result<(usize, usize)> {
    let device = names::device(ruby, device)?;
    in_flight::reap_all();
    let usage = Pool::existing(device.into()).map(Pool::usage).unwrap_or_default();
    Ok((usage.used, usage.reserved))
}

fn release_memory(ruby: &Ruby) -> Result<()> {
    gvl::call(ruby, memory::release_all)
}

pub fn init(native: RModule) -> std::result::Result<(), magnus::Error> {
    native.define_singleton_method("gpu_count", function!(gpu_count, 0))?;
    native.define_singleton_method("check_gpu_ids", function!(check_gpu_ids, 1))?;
    native.define_singleton_method("driver_version", function!(driver_version, 0))?;
    native.define_singleton_method("hip_library", function!(hip_library, 0))?;
    native.define_singleton_method("check_amd_smi", function!(check_amd_smi, 0))?;
    native.define_singleton_method("gpu_architecture", function!(gpu_architecture, 1))?;
    native.define_singleton_method("gpu_memory?", function!(|address: u64| gpu::locate(address).is_some(), 1))?;
    native.define_singleton_method("nvml_version", function!(nvml_version, 0))?;
    native.define_singleton_method("gpu_properties", function!(gpu_properties, 1))?;
    native.define_singleton_method("gpu_health", function!(gpu_health, 1))?;
    native.define_singleton_method("make_current", function!(make_current, 1))?;
    native.define_singleton_method("synchronize_gpu", function!(synchronize_gpu, 1))?;
    native.define_singleton_method("enable_peer_access", function!(enable_peer_access, 1))?;
    native.define_singleton_method("disable_peer_access", function!(disable_peer_access, 1))?;
    native.define_singleton_method("memory_usage", function!(memory_usage, 1))?;
    native.define_singleton_method("release_memory", function!(release_memory, 0))?;
    native.define_singleton_method(
        "die_with_parent",
        function!(|| -> Result<()> { Ok(ignis_sys::os::process::die_with_parent()?) }, 0),
    )?;
    native.define_singleton_method("cuda_started?", function!(gpu::has_started, 0))?;
    native.define_singleton_method("pause_openmp", function!(openmp::pause, 0))?;
    native.define_singleton_method("use_openmp_threads", function!(openmp::set_threads, 1))?;
    native.define_singleton_method("host_threads", function!(threads::count, 0))?;
    native.define_singleton_method("instruction_set", function!(instruction_set, 0))
}

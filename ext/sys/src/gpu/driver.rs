//! Loading the driver, its errors, and what it knows without a context.

use super::api::Status;
use super::hip;
use crate::os::process::{Process, variable};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use ignis_error::{Error, Result, bail};
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// The oldest driver that compiles our PTX.
const MINIMUM_VERSION: i32 = 12040;

/// Calls a function that only NVIDIA's driver has, and turns its status into a `Result` that names it. On AMD that is an error.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => {
        if $crate::gpu::driver::is_amd() {
            Err($crate::gpu::driver::lacking(stringify!($function)))
        } else {
            $crate::gpu::driver::check(cudarc::driver::sys::$function($($argument),*), stringify!($function))
        }
    };
}
pub(super) use cuda;

pub(super) fn check(status: CUresult, function: &'static str) -> Result<()> {
    Status { code: status as u32, function }.check()
}

#[cold]
pub(super) fn lacking(function: &str) -> Error {
    Error::Device(format!("This needs {function}, which only NVIDIA's driver has"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Nvidia,
    Amd,
}

/// Set before the driver is handed out, and so before any call that depends on it.
static IS_AMD: AtomicBool = AtomicBool::new(false);

/// Whether this process has taken AMD's GPUs. Asking starts no driver.
#[inline]
pub fn is_amd() -> bool {
    IS_AMD.load(Ordering::Relaxed)
}

pub struct Driver {
    pub vendor: Vendor,
    /// Of CUDA or of HIP, such as 12040 for 12.4.
    pub version: i32,
    pub gpus: Vec<Properties>,
}

#[derive(Clone, Debug)]
pub struct Properties {
    pub vendor: Vendor,
    pub name: String,
    /// Such as `sm_90` or `gfx942`.
    pub architecture: String,
    pub uuid: String,
    pub pci_bus_id: String,
    pub memory: usize,
    /// AMD's numbers are no measure of NVIDIA's features.
    pub compute_capability: (i32, i32),
    pub multiprocessors: usize,
    pub memory_gbps: f64,
    pub(super) handle: sys::CUdevice,
    /// Of the kernels' clock, if they have to be told.
    pub(super) nanoseconds_a_tick: Option<u32>,
    pub(super) virtual_memory: bool,
    pub(super) exports_descriptors: bool,
    /// Whether a network adapter can be given virtual memory that was made for that.
    pub(super) offers_rdma: bool,
    /// Whether a kernel that is running sees all that an adapter has finished writing.
    pub orders_rdma_writes: bool,
    /// Whether registered host memory has the host's own addresses on the GPU. Under WSL2 it has not, and HIP does not promise it.
    pub(super) keeps_host_addresses: bool,
    /// Whether this process's kernels run beside those of other processes, rather than in turns.
    pub is_under_mps: bool,
    /// Whether it is behind an NVSwitch that can fold and copy.
    pub has_multicast: bool,
    /// The NUMA node of the host that is nearest.
    pub numa_node: Option<i32>,
}

pub(super) enum State {
    Ready(Driver),
    /// There is no driver, or it has no GPU to show.
    Absent(String),
    /// With the driver's name.
    Failed(&'static str, Error),
}

static DRIVER: OnceLock<(Process, State)> = OnceLock::new();

fn state() -> &'static (Process, State) {
    DRIVER.get_or_init(|| (Process::current(), choose()))
}

/// Takes the vendor that `IGNIS_VENDOR` names or that the process has started already, and else the first that has a GPU.
fn choose() -> State {
    let nvidia = || load().unwrap_or_else(|cause| State::Failed("NVIDIA", cause));
    let amd = || {
        let state = hip::start().unwrap_or_else(|cause| State::Failed("AMD", cause));
        IS_AMD.store(matches!(state, State::Ready(_)), Ordering::Relaxed);
        state
    };
    match variable("IGNIS_VENDOR").as_deref() {
        Some("nvidia") => nvidia(),
        Some("amd") => match amd() {
            State::Absent(reason) => State::Absent(format!("IGNIS_VENDOR chooses among the drivers, and {reason}")),
            state => state,
        },
        Some(other) => {
            State::Failed("GPU", Error::Argument(format!("IGNIS_VENDOR must be nvidia or amd, not {other:?}")))
        }
        None if hip::has_started() && !cuda_has_started() => match amd() {
            State::Absent(_) => either(nvidia(), amd),
            state => state,
        },
        None => either(nvidia(), amd),
    }
}

fn either(nvidia: State, amd: impl FnOnce() -> State) -> State {
    let State::Absent(first_reason) = nvidia else { return nvidia };
    match amd() {
        State::Absent(reason) => State::Absent(format!("{first_reason}, and {reason}")),
        state => state,
    }
}

/// Initializes the driver on first use. The error says why no GPU can be used.
pub fn driver() -> Result<&'static Driver> {
    const ON_THE_HOST: &str = "To work in host memory instead, pass device: :cpu or host_ranks:.";
    match state() {
        (_, State::Absent(reason)) => bail!(Device, "{reason}"),
        (_, State::Failed(name, cause)) => bail!(Device, "The {name} driver cannot be used: {cause}. {ON_THE_HOST}"),
        (process, State::Ready(driver)) if process.is_current() => Ok(driver),
        _ => bail!(
            Device,
            "{} cannot be used in a child forked after its parent used it; fork first, or spawn. {ON_THE_HOST}",
            if is_amd() { "HIP" } else { "CUDA" }
        ),
    }
}

/// A driver that fails is an error: taken for no GPU, it would move a job to the CPU unnoticed.
pub fn gpu_count() -> Result<usize> {
    if let (_, State::Absent(_)) = state() { Ok(0) } else { Ok(driver()?.gpus.len()) }
}

/// Whether a pointer may be an AMD GPU's. If another library has started HIP, the vendor is chosen now.
pub(super) fn uses_hip() -> bool {
    if DRIVER.get().is_none() && hip::has_started() {
        state();
    }
    is_amd()
}

/// Whether anything in this process has loaded NVIDIA's driver. If not, no pointer can be one of its GPUs'.
pub(super) fn is_loaded() -> bool {
    static LOADED: OnceLock<()> = OnceLock::new();
    // SAFETY: RTLD_NOLOAD runs no initializer. The reference that it takes is kept on purpose.
    let find = || unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if LOADED.get().is_none() && !find().is_null() {
        LOADED.get_or_init(|| ());
    }
    LOADED.get().is_some()
}

/// Whether anything in this process has initialized a driver, after which a forked child cannot use it. Asking does not do so.
pub fn has_started() -> bool {
    cuda_has_started() || hip::has_started()
}

fn cuda_has_started() -> bool {
    let mut count = 0;
    // SAFETY: the library is loaded, every version has this function, and the pointer is to a local.
    is_loaded() && unsafe { sys::cuDeviceGetCount(&raw mut count) } == CUresult::CUDA_SUCCESS
}

/// Why the driver's library cannot be loaded, unless that is because there is none.
fn fault_of_library() -> Option<String> {
    // SAFETY: the name is a C string, and the message is copied before the thread's next call of the loader.
    let message = unsafe {
        let has_failed = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY).is_null();
        let message = Some(libc::dlerror()).filter(|message| has_failed && !message.is_null())?;
        std::ffi::CStr::from_ptr(message).to_string_lossy().into_owned()
    };
    // The loader names a file that it has found by its path, and a missing one by its bare name.
    (message.contains('/') || !message.contains("libcuda.so.1")).then_some(message)
}

fn load() -> Result<State> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: the library is NVIDIA's, and each pointer is to a local. cudarc panics on a missing symbol,
    // so the version is checked before any recent function is called.
    unsafe {
        if !sys::is_culib_present() {
            if let Some(fault) = fault_of_library() {
                bail!(Device, "its library cannot be loaded ({fault})");
            }
            return Ok(State::Absent("the NVIDIA driver (libcuda.so.1) is not installed".into()));
        }
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => return Ok(State::Absent("the NVIDIA driver shows none".into())),
            // The stub cannot even name its error.
            CUresult::CUDA_ERROR_STUB_LIBRARY => {
                bail!(Device, "libcuda is the CUDA toolkit's stub, so take its stubs folder off LD_LIBRARY_PATH")
            }
            status => check(status, "cuInit")?,
        }
        cuda!(cuDriverGetVersion(&mut version))?;
        if version < MINIMUM_VERSION {
            bail!(
                Device,
                "it supports CUDA {}.{}, and 12.4 (driver 550) is needed",
                version / 1000,
                version % 1000 / 10
            );
        }
        cuda!(cuDeviceGetCount(&mut count))?;
    }
    let gpus = (0..count).map(properties).collect::<Result<_>>()?;
    Ok(State::Ready(Driver { vendor: Vendor::Nvidia, version, gpus }))
}

/// A C string in a buffer.
pub(super) fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

fn properties(ordinal: i32) -> Result<Properties> {
    let (mut handle, mut memory) = (0, 0);
    let (mut name, mut bus, mut uuid) = ([0u8; 256], [0u8; 32], sys::CUuuid { bytes: [0; 16] });
    // SAFETY: each pointer is to a local of the stated length.
    unsafe {
        cuda!(cuDeviceGet(&mut handle, ordinal))?;
        cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))?;
        cuda!(cuDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 31, handle))?;
        cuda!(cuDeviceGetUuid_v2(&mut uuid, handle))?;
        cuda!(cuDeviceTotalMem_v2(&mut memory, handle))?;
    }
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { cuda!(cuDeviceGetAttribute(&mut value, attribute, handle)) }.map(|()| value)
    };
    let hex: String = uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    let kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
    let bus_bits = attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Properties {
        vendor: Vendor::Nvidia,
        name: text(&name),
        architecture: format!("sm_{major}{minor}"),
        uuid: format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]),
        pci_bus_id: text(&bus),
        memory,
        compute_capability: (major, minor),
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        memory_gbps: 2.0 * f64::from(kilohertz) * f64::from(bus_bits / 8) / 1e6,
        handle,
        nanoseconds_a_tick: None,
        virtual_memory: attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? != 0,
        exports_descriptors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)?
            != 0,
        offers_rdma: attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
            .is_ok_and(|yes| yes != 0),
        orders_rdma_writes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
            .is_ok_and(|scope| scope != 0),
        keeps_host_addresses: attribute(Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)
            .is_ok_and(|yes| yes != 0),
        is_under_mps: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED).is_ok_and(|yes| yes != 0),
        has_multicast: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED).is_ok_and(|yes| yes != 0),
        numa_node: attribute(Attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID).ok().filter(|&node| node >= 0),
    })
}

impl Driver {
    /// The original gem's error for ids that name no GPU.
    pub fn check_ids(ids: &[i64]) -> Result<()> {
        let count = if ids.is_empty() { 0 } else { gpu_count()? as i64 };
        let invalid: Vec<_> = ids.iter().filter(|id| !(0..count).contains(id)).collect();
        if invalid.is_empty() {
            return Ok(());
        }
        if count > 0 {
            bail!(Argument, "Invalid GPU IDs: {invalid:?}. Valid range: 0-{}", count - 1);
        }
        let reason = driver().err().map_or("the driver lists none".into(), |error| error.to_string());
        bail!(
            Argument,
            "Invalid GPU IDs: {invalid:?}. Valid range: none, as there is no GPU: {reason}. Use host_ranks: (or device: :cpu) to work in host memory."
        )
    }

    pub fn gpu(id: usize) -> Result<&'static Properties> {
        match driver()?.gpus.get(id) {
            Some(gpu) => Ok(gpu),
            None => bail!(Argument, "Invalid GPU IDs: [{id}]. Valid range: 0-{}", gpu_count()?.saturating_sub(1)),
        }
    }
}

//! Loading the driver, its errors, and what it knows without a context.

use crate::os::process::Process;
use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use ignis_error::{Error, Result, bail};
use std::ffi::CStr;
use std::sync::OnceLock;

/// The oldest driver that compiles our PTX.
const MINIMUM_VERSION: i32 = 12040;

/// Calls a driver function, and turns its status into a `Result` that names it.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::gpu::driver::check(cudarc::driver::sys::$function($($argument),*), stringify!($function))
    };
}
pub(super) use cuda;

pub(super) fn check(status: CUresult, function: &str) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(status, function)) }
}

#[cold]
fn failure(status: CUresult, function: &str) -> Error {
    let error = DriverError(status);
    let text = |text: std::result::Result<&CStr, _>| {
        text.map_or(format!("error {}", status as u32), |text| text.to_string_lossy().into())
    };
    let message = format!("{function} failed with {} ({})", text(error.error_name()), text(error.error_string()));
    if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY { Error::OutOfMemory(message) } else { Error::Device(message) }
}

pub struct Driver {
    pub version: i32,
    pub gpus: Vec<Properties>,
}

#[derive(Clone, Debug)]
pub struct Properties {
    pub name: String,
    pub uuid: String,
    pub pci_bus_id: String,
    pub memory: usize,
    pub compute_capability: (i32, i32),
    pub multiprocessors: usize,
    pub memory_gbps: f64,
    pub(super) handle: sys::CUdevice,
    pub(super) virtual_memory: bool,
    pub(super) exports_descriptors: bool,
    /// Whether a network adapter can be given virtual memory that was made for that.
    pub(super) offers_rdma: bool,
    /// Whether a kernel that is running sees all that an adapter has finished writing.
    pub orders_rdma_writes: bool,
    /// Whether registered host memory has the host's own addresses on the GPU. Under WSL2 it has not.
    pub(super) keeps_host_addresses: bool,
    /// Whether this process's kernels run beside those of other processes, rather than in turns.
    pub is_under_mps: bool,
    /// The NUMA node of the host that is nearest.
    pub numa_node: Option<i32>,
}

enum State {
    Ready(Driver),
    /// There is no driver, or it has no GPU to show.
    Absent(&'static str),
    Failed(Error),
}

static DRIVER: OnceLock<(Process, State)> = OnceLock::new();

fn state() -> &'static (Process, State) {
    DRIVER.get_or_init(|| (Process::current(), load().unwrap_or_else(State::Failed)))
}

/// Initializes the driver on first use. The error says why no GPU can be used.
pub fn driver() -> Result<&'static Driver> {
    const ON_THE_HOST: &str = "To work in host memory instead, pass device: :cpu or host_ranks:.";
    match state() {
        (_, State::Absent(reason)) => bail!(Device, "{reason}"),
        (_, State::Failed(cause)) => bail!(Device, "The NVIDIA driver cannot be used: {cause}. {ON_THE_HOST}"),
        (process, State::Ready(driver)) if process.is_current() => Ok(driver),
        _ => bail!(
            Device,
            "CUDA cannot be used in a child forked after its parent used it; fork first, or spawn. {ON_THE_HOST}"
        ),
    }
}

/// A driver that fails is an error: taken for no GPU, it would move a job to the CPU unnoticed.
pub fn gpu_count() -> Result<usize> {
    if let (_, State::Absent(_)) = state() { Ok(0) } else { Ok(driver()?.gpus.len()) }
}

/// Whether anything in this process has loaded the driver. If not, no pointer can be a GPU's.
pub(super) fn is_loaded() -> bool {
    static LOADED: OnceLock<()> = OnceLock::new();
    // SAFETY: RTLD_NOLOAD runs no initializer. The reference that it takes is kept on purpose.
    let find = || unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if LOADED.get().is_none() && !find().is_null() {
        LOADED.get_or_init(|| ());
    }
    LOADED.get().is_some()
}

/// Whether anything in this process has initialized the driver, after which a forked child cannot use it. Asking does not do so.
pub fn has_started() -> bool {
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
            return Ok(State::Absent("the NVIDIA driver (libcuda.so.1) is not installed"));
        }
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => return Ok(State::Absent("the NVIDIA driver shows none")),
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
    Ok(State::Ready(Driver { version, gpus: (0..count).map(properties).collect::<Result<_>>()? }))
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
    let text = |bytes: &[u8]| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned();
    let hex: String = uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    let kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
    let bus_bits = attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
    Ok(Properties {
        name: text(&name),
        uuid: format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]),
        pci_bus_id: text(&bus),
        memory,
        compute_capability: (
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        memory_gbps: 2.0 * f64::from(kilohertz) * f64::from(bus_bits / 8) / 1e6,
        handle,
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

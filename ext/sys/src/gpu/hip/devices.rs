//! Starting HIP, and what it says of its GPUs.

use super::sys::{self, DeviceProperties};
use super::{Library, hip};
use crate::gpu::driver::{Driver, Properties, State, Vendor, text};
use ignis_error::Result;

/// The GPUs that the kernels are compiled for.
pub const TARGETS: [&str; 3] = ["gfx90a", "gfx942", "gfx1100"];
const MINIMUM_VERSION: i32 = 6030;

/// A HIP that is too old, or that shows only GPUs such as a processor's own graphics, counts as absent: the machine may well have
/// it for another purpose.
pub fn start() -> Result<State> {
    if let Err(reason) = Library::get() {
        return Ok(State::Absent(reason.into()));
    }
    let (mut version, mut count) = (0, 0);
    // SAFETY: each pointer is to a local.
    unsafe {
        let status = hip!(hipInit(0));
        if status.code == sys::hipErrorNoDevice {
            return Ok(State::Absent("AMD's shows no GPU, or this user may not open /dev/kfd".into()));
        }
        status.check()?;
        hip!(hipRuntimeGetVersion(&mut version)).check()?;
        hip!(hipGetDeviceCount(&mut count)).check()?;
    }
    let (major, minor) = (version / 10_000_000, version / 100_000 % 100);
    let version = 1000 * major + 10 * minor;
    if version < MINIMUM_VERSION {
        return Ok(State::Absent(format!("AMD's is HIP {major}.{minor}, and 6.3 is needed")));
    }
    let gpus: Vec<_> = (0..count).map(properties).collect::<Result<_>>()?;
    if !gpus.iter().any(|gpu| TARGETS.contains(&gpu.architecture.as_str())) {
        let shown = Vec::from_iter(gpus.iter().map(|gpu| gpu.architecture.as_str())).join(", ");
        return Ok(State::Absent(format!(
            "AMD's shows only {shown}, while the kernels are for {}",
            TARGETS.join(", ")
        )));
    }
    Ok(State::Ready(Driver { vendor: Vendor::Amd, version, gpus }))
}

fn properties(ordinal: i32) -> Result<Properties> {
    // SAFETY: all zeros is a valid value.
    let mut device: DeviceProperties = unsafe { std::mem::zeroed() };
    let mut bus = [0u8; 32];
    // SAFETY: each pointer is to a local of the stated length.
    unsafe {
        hip!(hipGetDevicePropertiesR0600(&mut device, ordinal)).check()?;
        hip!(hipDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 31, ordinal)).check()?;
    }
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { hip!(hipDeviceGetAttribute(&mut value, attribute, ordinal)) }.check().map(|()| value)
    };
    let pci_bus_id = text(&bus);
    let kilohertz = attribute(sys::hipDeviceAttributeMemoryClockRate)?;
    let bus_bits = attribute(sys::hipDeviceAttributeMemoryBusWidth)?;
    let virtual_memory = attribute(sys::hipDeviceAttributeVirtualMemoryManagementSupported)? != 0;
    let clock_kilohertz = attribute(sys::hipDeviceAttributeWallClockRate)?;
    Ok(Properties {
        vendor: Vendor::Amd,
        name: text(&device.name),
        // Features follow, as in gfx942:sramecc+:xnack-. The code objects run with any.
        architecture: text(&device.gcnArchName).split(':').next().unwrap_or_default().into(),
        uuid: uuid(&device.uuid, &pci_bus_id),
        memory: device.totalGlobalMem,
        compute_capability: (
            attribute(sys::hipDeviceAttributeComputeCapabilityMajor)?,
            attribute(sys::hipDeviceAttributeComputeCapabilityMinor)?,
        ),
        multiprocessors: attribute(sys::hipDeviceAttributeMultiprocessorCount)? as usize,
        memory_gbps: 2.0 * f64::from(kilohertz) * f64::from(bus_bits / 8) / 1e6,
        handle: ordinal,
        nanoseconds_a_tick: (clock_kilohertz > 0).then(|| (1e6 / f64::from(clock_kilohertz)).round().max(1.0) as u32),
        virtual_memory,
        exports_descriptors: virtual_memory,
        offers_rdma: false,
        orders_rdma_writes: false,
        keeps_host_addresses: false,
        is_under_mps: false,
        has_multicast: false,
        numa_node: numa_node(&pci_bus_id),
        pci_bus_id,
    })
}

/// HIP's is 16 hexadecimal digits, or XX for a card without a serial number. Processes tell by it whether they share a GPU.
fn uuid(digits: &[u8; 16], pci_bus_id: &str) -> String {
    let has_serial = digits.iter().all(u8::is_ascii_hexdigit);
    format!("GPU-{}", if has_serial { String::from_utf8_lossy(digits) } else { pci_bus_id.into() })
}

fn numa_node(pci_bus_id: &str) -> Option<i32> {
    let text = std::fs::read_to_string(format!("/sys/bus/pci/devices/{pci_bus_id}/numa_node")).ok()?;
    text.trim().parse().ok().filter(|&node| node >= 0)
}

/// Whether AMD's own link joins two GPUs, by their ordinals.
pub fn is_xgmi(from: i32, to: i32) -> bool {
    let (mut kind, mut hops) = (0, 0);
    // SAFETY: the pointers are to locals.
    let status = unsafe { hip!(hipExtGetLinkTypeAndHopCount(from, to, &mut kind, &mut hops)) };
    status.is_ok() && kind == sys::HSA_AMD_LINK_INFO_TYPE_XGMI
}

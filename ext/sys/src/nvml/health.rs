//! What NVML says of a GPU's condition.

use super::nvml;
use crate::gpu::Driver;
use crate::health::{Health, new_ecc_errors};
use crate::os::process::{PerProcess, lock};
use ignis_error::{Error, Result};
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor, TemperatureThreshold};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet};
use std::collections::BTreeMap;
use std::sync::Mutex;

/// NVML's number for an Xid error that it cannot name.
const UNKNOWN_XID: u64 = 999;
/// A GPU that keeps on reporting must not keep a reading from ending.
const MOST_EVENTS: usize = 1000;

struct XidWatch {
    events: EventSet<'static>,
    counts: BTreeMap<u64, u64>,
}

static WATCHES: PerProcess<Mutex<BTreeMap<usize, Option<XidWatch>>>> = PerProcess::new();

fn optional<T>(answer: std::result::Result<T, NvmlError>) -> std::result::Result<Option<T>, NvmlError> {
    match answer {
        Err(NvmlError::NotSupported | NvmlError::NoPermission) => Ok(None),
        answer => answer.map(Some),
    }
}

pub fn health(id: usize) -> Result<Health> {
    let bus_id = Driver::gpu(id)?.pci_bus_id.as_str();
    let nvml = nvml().as_ref().map_err(|cause| Error::Topology(format!("NVML cannot be used: {cause}")))?;
    let read = |device: Device<'static>| {
        let ecc = |kind| optional(device.total_ecc_errors(kind, EccCounter::Volatile));
        let ecc_counts = ecc(MemoryError::Corrected)?.zip(ecc(MemoryError::Uncorrected)?);
        Ok(Health {
            celsius: optional(device.temperature(TemperatureSensor::Gpu))?,
            slowdown_celsius: device.temperature_threshold(TemperatureThreshold::Slowdown).ok(),
            memory: optional(device.memory_info())?.map(|memory| (memory.free, memory.total)),
            ecc_errors: ecc_counts.map(|counts| new_ecc_errors(id, counts)),
            xid_errors: xid_errors(id, &device),
        })
    };
    let health = nvml.device_by_pci_bus_id(bus_id).and_then(read);
    health.map_err(|error| Error::Device(format!("NVML cannot read GPU {id}: {error}")))
}

fn xid_errors(id: usize, device: &Device<'static>) -> Option<Vec<(u64, u64)>> {
    let mut watches = lock(WATCHES.get());
    let watch = watches.entry(id).or_insert_with(|| {
        let events = device.register_events(EventTypes::CRITICAL_XID_ERROR, device.nvml().create_event_set().ok()?);
        Some(XidWatch { events: events.ok()?, counts: BTreeMap::new() })
    });
    let XidWatch { events, counts } = watch.as_mut()?;
    for event in std::iter::from_fn(|| events.wait(0).ok()).take(MOST_EVENTS) {
        let xid = if let Some(XidError::Value(xid)) = event.event_data { xid } else { UNKNOWN_XID };
        *counts.entry(xid).or_default() += 1;
    }
    Some(counts.iter().map(|(&xid, &count)| (xid, count)).collect())
}

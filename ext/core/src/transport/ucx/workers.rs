//! The UCX workers that a communicator has besides its first, for the data of plans.

use crate::control::Group;
use crate::control::network::Access;
use crate::settings::{GpuDirect, Isolate, Settings};
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::gpu::Context;
use ignis_sys::os::process::{PerProcess, lock};
use ignis_sys::ucx::{GpuAccess, Library, Worker};
use std::sync::Mutex;

const MOST_PIPELINES: usize = 4;

static GPU_MEMORY_FAILURE: PerProcess<Mutex<Option<String>>> = PerProcess::new();

/// From now on, this process gives UCX no GPU memory.
pub fn distrust_gpu_memory(cause: &str) {
    *lock(GPU_MEMORY_FAILURE.get()) = Some(cause.into());
}

/// How a test has failed in which UCX was given GPU memory, if one has.
pub fn gpu_memory_failure() -> Option<String> {
    lock(GPU_MEMORY_FAILURE.get()).clone()
}

/// Worker 0 is the group's own, and each pipeline has one after it. The last may be one for GPU memory. No other calls
/// the CUDA driver, where a stream that is blocked in a staged call could hold it up.
#[derive(Clone, Copy)]
pub struct DataWorkers {
    /// The number of pipelines: 0, or at least 2.
    pub pipelines: usize,
    pub takes_gpu_memory: bool,
    /// Whether the one for GPU memory may be used while a stream waits for it.
    pub serves_streams: bool,
}

impl DataWorkers {
    /// `gpus` are those of this process's ranks, and `threads` is what it has to spare for TCP.
    pub fn open(
        group: &mut Group,
        settings: &Settings,
        gpus: &[usize],
        threads: usize,
        is_tcp: bool,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let (members, library) = (group.members.clone(), Library::get()?);
        let network = members.network().ok_or(Error::Interrupted)?;
        let Access { devices, peers, .. } = &network.access;
        let open = |gpu: Option<GpuAccess>| Worker::new(library, devices, *peers, gpu);
        // Only the host encrypts.
        let access = if network.access.seals_all_data() { None } else { gpu_access(settings, gpus, is_tcp, library)? };
        let for_gpu = access.map(|gpu| caller.once(|| open(Some(gpu)))).transpose()?.filter(Worker::takes_gpu_memory);
        let serves_streams = access.is_some_and(|gpu| gpu.avoids_copies);

        // Tiny tiles stand in for a long call.
        let least = if settings.tile_bytes.is_some() { 2 } else { 0 };
        let wish = (if is_tcp { threads.clamp(least, MOST_PIPELINES) } else { 0 }, for_gpu.is_some(), serves_streams);
        let wishes = group.gather("initialize!", &wish, caller)?;
        let pipelines = wishes.iter().map(|wish| wish.0).min().filter(|&count| count > 1).unwrap_or(0);
        let data_workers = Self {
            pipelines,
            takes_gpu_memory: wishes.iter().all(|wish| wish.1),
            serves_streams: wishes.iter().all(|wish| wish.2),
        };
        let (workers, addresses) = caller.once(|| {
            let mut workers = (0..pipelines).map(|_| open(None)).collect::<Result<Vec<_>>>()?;
            workers.extend(for_gpu.filter(|_| data_workers.takes_gpu_memory));
            let addresses = workers.iter_mut().map(Worker::address).collect::<Result<Vec<_>>>()?;
            Ok((workers, addresses))
        })?;
        network.add_workers(workers, &group.gather("initialize!", &addresses, caller)?).map(|()| data_workers)
    }

    pub fn for_gpu(self) -> usize {
        1 + self.pipelines
    }
}

/// `None` unless UCX is to be given this process's GPU memory.
fn gpu_access(settings: &Settings, gpus: &[usize], is_tcp: bool, library: &Library) -> Result<Option<GpuAccess>> {
    let is_wanted = match settings.gpu_direct {
        // Over TCP, UCX stages GPU memory itself, and far more slowly.
        GpuDirect::Auto => !is_tcp,
        GpuDirect::Off => false,
        GpuDirect::On | GpuDirect::Streams => true,
    };
    let is_possible =
        settings.isolate != Isolate::Contexts && (is_tcp || library.forgets_slabs) && gpu_memory_failure().is_none();
    // Before 1.19, UCX serves one GPU a process.
    let Some(&gpu) = gpus.first().filter(|first| is_wanted && is_possible && gpus.iter().all(|id| id == *first)) else {
        return Ok(None);
    };
    let context = Context::primary(gpu)?;
    // A kernel that is running must see what the adapter has written.
    let suits_streams = library.can_avoid_copies(!is_tcp) && (is_tcp || context.gpu.orders_rdma_writes);
    Ok(Some(GpuAccess { context, avoids_copies: settings.gpu_direct == GpuDirect::Streams && suits_streams }))
}

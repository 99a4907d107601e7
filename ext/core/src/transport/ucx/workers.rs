//! The UCX workers that a communicator has besides its first, for the data of plans.

use crate::control::Group;
use crate::control::network::Access;
use crate::settings::{Isolate, Settings};
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::gpu::Context;
use ignis_sys::ucx::{Library, Worker};

const MOST_PIPELINES: usize = 4;

/// Worker 0 is the group's own, and each pipeline has one after it. The last may be one for GPU memory. No other calls
/// the CUDA driver, where a stream that is blocked in a staged call could hold it up.
#[derive(Clone, Copy)]
pub struct DataWorkers {
    /// The number of pipelines: 0, or at least 2.
    pub pipelines: usize,
    pub takes_gpu_memory: bool,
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
        let open = |gpu: Option<usize>| Worker::new(library, devices, *peers, gpu.map(Context::primary).transpose()?);
        // Over TCP, UCX stages GPU memory itself, and far more slowly. Before 1.19 it serves one GPU a process.
        let wants_gpu = settings.gpu_direct.unwrap_or(!is_tcp) && settings.isolate != Isolate::Contexts;
        let wants_gpu = wants_gpu && (is_tcp || library.forgets_slabs);
        let gpu = gpus.first().copied().filter(|first| wants_gpu && gpus.iter().all(|id| id == first));
        let for_gpu = gpu.map(|id| caller.once(|| open(Some(id)))).transpose()?.filter(Worker::takes_gpu_memory);

        // Tiny tiles stand in for a long call.
        let least = if settings.tile_bytes.is_some() { 2 } else { 0 };
        let wish = (if is_tcp { threads.clamp(least, MOST_PIPELINES) } else { 0 }, for_gpu.is_some());
        let wishes = group.gather("initialize!", &wish, caller)?;
        let pipelines = wishes.iter().map(|wish| wish.0).min().filter(|&count| count > 1).unwrap_or(0);
        let data_workers = Self { pipelines, takes_gpu_memory: wishes.iter().all(|wish| wish.1) };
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

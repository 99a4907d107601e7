//! The start of a communicator that spans nodes.

use super::workers::DataWorkers;
use crate::communicator::Options;
use crate::communicator::multi_process::links::can_map_each_other;
use crate::communicator::multi_process::offer;
use crate::communicator::multi_process::on_threads::{ProxyThread, Resources};
use crate::communicator::multi_process::setup::{Route, Setup, open_gpus};
use crate::communicator::planner::{Planner, UcxReport};
use crate::control::Group;
use crate::memory::Device;
use crate::observe::Log;
use crate::settings::Isolate;
use crate::topology::{Cluster, Fabric, Matrix, Selector};
use ignis_error::Result;
use ignis_sys::Caller;
use ignis_sys::ucx::Library;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

impl Setup {
    /// `devices` are those of all ranks, and `distinct` this process's GPUs.
    pub(in crate::communicator::multi_process) fn across_nodes(
        group: &mut Group,
        options: &Options,
        (devices, distinct): (Vec<Device>, Vec<usize>),
        threads: usize,
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let (members, settings) = (group.members.clone(), options.settings);
        let own = members.network().map(|network| network.traffic().transports()).unwrap_or_default();
        let transports = Vec::from_iter(BTreeSet::from_iter(group.gather("initialize!", &own, caller)?.concat()));
        let is_tcp = transports.iter().all(|name| name.starts_with("tcp/"));
        let data_workers = DataWorkers::open(group, options, threads, is_tcp, caller)?;
        let gpu_direct = data_workers.takes_gpu_memory && can_map_each_other(group, options, &distinct, caller)?;

        let (route, ranks_of) = (Route::Nodes { gpu_direct }, |process: &usize| members.ranks.ranks_of(*process));
        let nodes = members.nodes().iter().map(|processes| processes.iter().flat_map(ranks_of).collect()).collect();
        let fabric =
            if is_tcp { Fabric { threads: data_workers.pipelines.max(1), ..Fabric::TCP } } else { Fabric::RDMA };
        let (has_gpus, isolated) = (members.has_gpus.load(Relaxed), settings.isolate == Isolate::Contexts);
        let selector = Selector::new(devices, Matrix::default(), Isolate::Off)
            .across_processes(members.ranks.clone(), isolated || (has_gpus && !gpu_direct))
            .across_nodes(Cluster { nodes, fabric });
        let gpus = open_gpus(group, options, route, &selector, &distinct, caller)?;
        let resources =
            Resources { settings, threads: data_workers.pipelines.max(1), gpu_worker: data_workers.for_gpu() };
        let proxy_thread =
            gpus.as_ref().map(|gpus| ProxyThread::start(&members, resources, &gpus.watchdog)).transpose()?;
        group.gather("initialize!", &(), caller)?;

        let mut planner = Planner::new(
            selector,
            options.reproducible,
            options.tuning.as_deref(),
            Log::new(settings.log, members.own_ranks().start),
        );
        planner.ucx =
            Some(UcxReport { version: Library::get()?.version.clone(), transports, takes_gpu_memory: gpu_direct });
        let may_inline = !has_gpus && !isolated;
        planner.inline_bytes = if may_inline { offer::inline_bytes(members.count()) / members.ranks.most() } else { 0 };
        planner.log_start(
            members.count(),
            Some(if isolated { "IGNIS_ISOLATE is contexts" } else { "UCX is not given GPU memory" }),
        );
        Ok(Self { route, planner, gpus, proxy_thread, resources, may_inline, distinct })
    }
}

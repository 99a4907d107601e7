//! The start of a communicator that spans nodes.

use crate::communicator::multi_process::links::Links;
use crate::communicator::multi_process::offer::{self, Inlining};
use crate::communicator::multi_process::on_threads::{ProxyThread, Resources};
use crate::communicator::multi_process::setup::{Setup, open_gpus, ranks_by_node, transports_to_peers};
use crate::communicator::multi_process::sharing::Sharing;
use crate::communicator::planner::{Planner, UcxReport};
use crate::communicator::{Options, multicast};
use crate::control::{Group, Members};
use crate::memory::Device;
use crate::observe::Log;
use crate::set::Set;
use crate::settings::{Encrypt, Isolate};
use crate::topology::{Cluster, Fabric, Matrix, Selector};
use crate::transport::ucx::DataWorkers;
use crate::transport::{self, peer_access};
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
        (threads, sharing): (usize, Sharing),
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        let (members, settings) = (group.members.clone(), options.settings);
        let own = members.network().map(|network| network.traffic().transports()).unwrap_or_default();
        let transports = Vec::from_iter(BTreeSet::from_iter(group.gather("initialize!", &own, caller)?.concat()));
        let is_tcp = transports.iter().all(|name| name.starts_with("tcp/"));
        let data_workers = DataWorkers::open(group, &settings, &options.gpus(), threads, is_tcp, caller)?;
        let node_mates = |process: usize| members.all_where(|other| members.share_a_node(process, other));
        let by_node = Vec::from_iter((0..members.count()).map(node_mates));
        let gpu_direct = data_workers.takes_gpu_memory && {
            let advertised = if may_map_node(&members, &devices, options) { members.near() } else { Set::NONE };
            peer_access::test_links(group, &distinct, advertised, caller)? == by_node
        };

        let fabric =
            if is_tcp { Fabric { threads: data_workers.pipelines.max(1), ..Fabric::TCP } } else { Fabric::RDMA };
        let encrypted = match settings.encrypt {
            Encrypt::Off => "nothing",
            Encrypt::Auto if !is_tcp => "all_but_rdma",
            Encrypt::Auto | Encrypt::All => "all",
        };
        let fabric = if encrypted == "all" { fabric.sealed() } else { fabric };
        let (has_gpus, isolated) = (members.has_gpus.load(Relaxed), settings.isolate == Isolate::Contexts);
        // A node leader's lanes reach all tensors of its node, so those are all mapped or all staged.
        let mapped: Vec<Set> =
            if isolated || (has_gpus && !gpu_direct) { vec![Set::NONE; members.count()] } else { by_node };
        let selector = Selector::new(devices, Matrix::default(), Isolate::Off, transport::connect)
            .across_processes(members.ranks.clone(), mapped.clone())
            .across_nodes(Cluster::new(ranks_by_node(&members), fabric));
        let links = Links::across_nodes(&members, &selector, mapped, gpu_direct);
        let mut gpus = open_gpus(group, options, (&links, &selector), (&distinct, sharing.neighbours), caller)?;
        let serves_streams = gpu_direct && data_workers.serves_streams && sharing.may_spin;
        let command_ring = match &mut gpus {
            Some(gpus) if serves_streams => Some(gpus.engine.command_ring(caller)?.into()),
            _ => None,
        };
        let resources = Resources {
            settings,
            threads: data_workers.pipelines.max(1),
            gpu_worker: data_workers.for_gpu(),
            transports: transports_to_peers(&members, &selector),
        };
        let proxy_thread =
            gpus.as_ref().map(|gpus| ProxyThread::start(&members, resources.clone(), &gpus.watchdog)).transpose()?;
        group.gather("initialize!", &(), caller)?;

        let mut planner = Planner::new(
            selector,
            options.reproducible,
            options.tuning.as_deref(),
            Log::new(settings.log, members.own_ranks().start),
        );
        planner.no_multicast = multicast::obstacle(&planner.selector, options, false);
        planner.ucx = Some(UcxReport {
            version: Library::get()?.version.clone(),
            transports,
            takes_gpu_memory: gpu_direct,
            serves_streams,
            encrypted,
        });
        let may_inline = !has_gpus && !isolated && members.count() <= offer::MOST_RELAYED_PROCESSES;
        planner.inline_bytes = if may_inline { offer::inline_bytes(members.count()) / members.ranks.most() } else { 0 };
        planner.log_start(
            members.count(),
            Some(if isolated { "IGNIS_ISOLATE is contexts" } else { "UCX is not given GPU memory" }),
        );
        let inlining = if may_inline { Inlining::Relayed } else { Inlining::Never };
        Ok(Self { links, planner, gpus, slots: None, proxy_thread, command_ring, resources, inlining, distinct })
    }
}

/// With `IGNIS_P2P=off`, only if all ranks of this node share one GPU.
fn may_map_node(members: &Members, devices: &[Device], options: &Options) -> bool {
    let mut near = (0..devices.len()).filter(|&rank| members.is_near(members.ranks.process_of(rank)));
    !options.settings.no_peer_access || near.all(|rank| devices[rank] == devices[members.own_ranks().start])
}

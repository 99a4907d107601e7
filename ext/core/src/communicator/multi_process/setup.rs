//! What the processes find out about each other when a communicator starts, and the links that follow.

use super::gpus::{Gpus, Lasting};
use super::links::{self, Links};
use super::offer::Inlining;
use super::on_threads::{ProxyThread, Resources};
use super::sharing::Sharing;
use super::through_slots::{ADDRESSED_FROM, open_slots};
use crate::communicator::checks::check_gpu_ranks;
use crate::communicator::planner::Planner;
use crate::communicator::{Options, multicast};
use crate::control::{Group, Members};
use crate::exec::gpu::{self, slots::Slots};
use crate::ipc::descriptor_server::{DescriptorRequest, DescriptorServer, Handle};
use crate::memory::{Allocation, Device};
use crate::observe::Log;
use crate::set::Set;
use crate::settings::{Isolate, Settings};
use crate::topology::Selector;
use crate::transport::{self, Transport, peer_access};
use ignis_error::{Error, Result};
use ignis_plan::{RankMap, slots};
use ignis_sys::Caller;
use ignis_sys::gpu::{DeviceManager, Driver};
use ignis_sys::os::identity;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Serialize, Deserialize)]
struct Profile {
    /// The UUID and the bus id of each rank's GPU. A process's own numbers mean nothing to another.
    gpus: Vec<(String, String)>,
    /// Whether its kernels run beside those of other processes on its GPUs.
    is_under_mps: bool,
    has_multicast: bool,
    /// Nodes that are only namespaces of one machine share its cores.
    machine: String,
    cores: Vec<usize>,
    threads: usize,
}

pub struct Setup {
    pub links: Links,
    pub planner: Planner,
    pub gpus: Option<Gpus>,
    pub slots: Option<Slots>,
    pub proxy_thread: Option<ProxyThread>,
    /// Between nodes, if calls on streams give UCX GPU memory.
    pub command_ring: Option<Arc<gpu::CommandRing>>,
    pub resources: Resources,
    pub inlining: Inlining,
    /// This process's GPUs, each once.
    pub distinct: Vec<usize>,
}

impl Setup {
    /// The other processes are told of a failure.
    pub fn new(group: &mut Group, options: &Options, caller: &mut dyn Caller) -> Result<Self> {
        Self::connect(group, options, caller).inspect_err(|error| {
            // Every process sees a mismatch for itself, and must not hear of a lost peer first.
            if !matches!(error, Error::Mismatch(_)) {
                super::report(&group.members, error);
            }
        })
    }

    fn connect(group: &mut Group, options: &Options, caller: &mut dyn Caller) -> Result<Self> {
        let (members, ids) = (group.members.clone(), options.gpus());
        let distinct = DeviceManager::new(&ids).ids().to_vec();
        let profiles = group.gather("initialize!", &Profile::of(options)?, caller)?;
        let nearby: Vec<&Profile> =
            profiles.iter().filter(|other| other.machine == profiles[members.me].machine).collect();
        let cores = usable_cores(&nearby);
        members.crowded.store(nearby.len() > cores, Relaxed);
        members.has_gpus.store(profiles.iter().any(|profile| !profile.gpus.is_empty()), Relaxed);

        let (devices, bus_ids) = number_devices(&profiles, &members.ranks);
        check_gpu_ranks(&devices, &ranks_by_node(&members))?;
        let is_under_mps = profiles.iter().all(|profile| profile.is_under_mps);
        let sharing = Sharing::new(&members, &devices, options.settings.isolate, is_under_mps);
        if members.network().is_some() {
            // With GPUs, the caller's thread waits while another works.
            let threads = (cores / nearby.len()).saturating_sub(usize::from(!ids.is_empty()));
            return Self::across_nodes(group, options, (devices, distinct), (threads, sharing), caller);
        }
        let matrix = links::discover(group, options, &devices, &bus_ids, caller)?;
        let selector = Selector::new(devices, matrix, sharing.isolate, transport::connect)
            .across_processes(members.ranks.clone(), vec![Set::ALL; members.count()]);
        let why_staged = why_staged(&selector, &options.settings, bus_ids.len());
        let is_isolated = options.settings.isolate == Isolate::Contexts;
        let advertised = if is_isolated { Set::NONE } else { links::advertised(&members, &selector) };
        let mapped = peer_access::test_links(group, &distinct, advertised, caller)?;
        let selector = selector.across_processes(members.ranks.clone(), mapped.clone());
        let links = Links::on_one_node(&members, &selector, mapped, sharing.may_spin);
        let mut gpus = open_gpus(group, options, (&links, &selector), (&distinct, sharing.neighbours), caller)?;
        let slots = match &mut gpus {
            Some(gpus) if links.has_slots => Some(open_slots(group, (gpus, &links), &options.settings, caller)?),
            _ => None,
        };
        group.gather("initialize!", &(), caller)?;

        let threads = profiles.iter().map(|profile| profile.threads).fold(cores / profiles.len(), usize::min).max(1);
        let transports = transports_to_peers(&members, &selector);
        let resources = Resources { settings: options.settings, threads, gpu_worker: 0, transports };
        // Where some links are staged, one process runs the whole of any plan, so only the direct algorithm is worth choosing.
        let is_direct_only = options.reproducible || !(links.share_host_memory || links.shared_launch.is_some());
        let log = Log::new(options.settings.log, members.own_ranks().start);
        let mut planner = Planner::new(selector, is_direct_only, options.tuning.as_deref(), log);
        planner.slots_below = if links.has_slots { ADDRESSED_FROM } else { 0 };
        let has_multicast = profiles.iter().all(|profile| profile.has_multicast);
        planner.no_multicast = multicast::obstacle(&planner.selector, options, has_multicast);
        planner.log_start(members.count(), Some(why_staged));
        let inlining = if links.share_host_memory { Inlining::InSharedMemory } else { Inlining::Never };
        Ok(Self { inlining, links, planner, gpus, slots, proxy_thread: None, command_ring: None, resources, distinct })
    }
}

/// Whether processes of one rank on a GPU would get slots, found without setting anything up. Every process must ask.
pub fn could_have_slots(group: &mut Group, options: &Options, caller: &mut dyn Caller) -> Result<bool> {
    let profiles = group.gather("initialize!", &Profile::of(options)?, caller)?;
    let (members, is_under_mps) = (&group.members, profiles.iter().all(|profile| profile.is_under_mps));
    let (devices, _) = number_devices(&profiles, &members.ranks);
    Ok(members.network().is_none()
        && members.count() <= slots::MOST_RANKS
        && Sharing::new(members, &devices, options.settings.isolate, is_under_mps).may_spin)
}

/// For the log, which shows it only if some link is staged.
fn why_staged(selector: &Selector, settings: &Settings, gpus: usize) -> &'static str {
    let causes = [
        (settings.isolate == Isolate::Contexts, "IGNIS_ISOLATE is contexts"),
        (gpus > 0 && selector.devices().contains(&Device::Host), "some processes are on GPUs and some on the host"),
        (settings.no_peer_access && gpus > 1, "IGNIS_P2P is off"),
        (!selector.all_mapped(), "some GPUs lack peer access or are on different sockets"),
    ];
    let cause = causes.into_iter().find_map(|(holds, cause)| holds.then_some(cause));
    cause.unwrap_or("peer access between their GPUs is missing or fails a test")
}

pub fn ranks_by_node(members: &Members) -> Vec<Vec<usize>> {
    let ranks_of = |process: &usize| members.ranks.ranks_of(*process);
    members.nodes().iter().map(|processes| processes.iter().flat_map(ranks_of).collect()).collect()
}

pub fn transports_to_peers(members: &Members, selector: &Selector) -> Vec<&'static dyn Transport> {
    let link = |process: usize| selector.link(members.own_ranks().start, members.ranks.first_of(process));
    (0..members.count()).map(|process| transport::of(link(process))).collect()
}

/// `None` for a process on the host. `distinct` are its GPUs, and `neighbours` is as in [`gpu::Layout`].
pub fn open_gpus(
    group: &mut Group,
    options: &Options,
    (links, selector): (&Links, &Selector),
    (distinct, neighbours): (&[usize], usize),
    caller: &mut dyn Caller,
) -> Result<Option<Gpus>> {
    let (members, ids) = (group.members.clone(), options.gpus());
    let Some(&first) = ids.first() else { return Ok(None) };
    let lasting = Arc::new(caller.once(|| Lasting::new(&members, first, links))?);
    let (settings, timeout) = (Settings { isolate: Isolate::Off, ..options.settings }, options.timeout);
    let engine = if links.shared_launch.is_some() {
        let layout = gpu::Layout {
            unit_of: selector.unit_of(),
            first_rank: members.own_ranks().start,
            gpus: &ids,
            all_mapped: true,
            neighbours,
        };
        gpu::Engine::new(
            &layout,
            settings,
            timeout,
            &mut Others { group, lasting: &lasting, devices: distinct, launches: links.works() },
            caller,
        )?
    } else {
        let layout = gpu::Layout {
            unit_of: &vec![0; selector.devices().len()],
            first_rank: 0,
            gpus: &[first],
            all_mapped: true,
            neighbours,
        };
        gpu::Engine::new(&layout, settings, timeout, &mut gpu::Alone, caller)?
    };
    Gpus::new(engine, lasting, &members, &ids, distinct).map(Some)
}

impl Profile {
    fn of(options: &Options) -> Result<Self> {
        let ids = options.gpus();
        Ok(Self {
            gpus: ids
                .iter()
                .map(|&id| Driver::gpu(id).map(|gpu| (gpu.uuid.clone(), gpu.pci_bus_id.clone())))
                .collect::<Result<_>>()?,
            is_under_mps: ids.iter().all(|&id| Driver::gpu(id).is_ok_and(|gpu| gpu.is_under_mps)),
            has_multicast: options.have_multicast(),
            machine: DescriptorServer::get()?.contact.host.0.clone(),
            cores: identity::allowed_cores(),
            threads: std::thread::available_parallelism().map_or(1, usize::from),
        })
    }
}

/// A launcher may bind each process to cores of its own, and a container's quota may cover fewer than it sees.
fn usable_cores(profiles: &[&Profile]) -> usize {
    let allowed: rustc_hash::FxHashSet<_> = profiles.iter().flat_map(|profile| &profile.cores).collect();
    let quota =
        profiles.iter().filter(|profile| profile.threads < profile.cores.len()).map(|profile| profile.threads).max();
    allowed.len().min(quota.unwrap_or(usize::MAX)).max(1)
}

/// Every rank's device, with GPUs numbered as they first appear, and those GPUs' bus ids.
fn number_devices<'a>(profiles: &'a [Profile], ranks: &RankMap) -> (Vec<Device>, Vec<&'a str>) {
    let (mut devices, mut known) = (vec![], Vec::<&(String, String)>::new());
    for gpu in
        profiles.iter().zip(ranks.counts()).flat_map(|(profile, count)| (0..count).map(|rank| profile.gpus.get(rank)))
    {
        known.extend(gpu.filter(|gpu| !known.contains(gpu)));
        devices.push(known.iter().position(|&known| Some(known) == gpu).map_or(Device::Host, Device::Gpu));
    }
    (devices, known.into_iter().map(|(_, bus_id)| bus_id.as_str()).collect())
}

/// The other processes, as the GPU engine sees them.
pub struct Others<'a> {
    pub group: &'a mut Group,
    pub lasting: &'a Lasting,
    pub devices: &'a [usize],
    pub launches: bool,
}

impl gpu::Peers for Others<'_> {
    fn least(&mut self, value: usize, caller: &mut dyn Caller) -> Result<usize> {
        Ok(self.group.gather("the limits of its GPUs", &value, caller)?.into_iter().min().unwrap_or(value))
    }

    fn addresses(&mut self, own: &[Option<Arc<Allocation>>], caller: &mut dyn Caller) -> Result<Vec<u64>> {
        let describe = |memory: &Option<Arc<Allocation>>| {
            memory.as_ref().and_then(|memory| Some((memory.home()?, memory.address())))
        };
        let all = self.group.gather("working memory", &Vec::from_iter(own.iter().map(describe)), caller)?;
        let (members, mut addresses) = (&self.group.members, vec![]);
        for (process, memory) in
            all.iter().enumerate().flat_map(|(process, list)| list.iter().map(move |memory| (process, memory)))
        {
            addresses.push(match *memory {
                Some((_, address)) if process == members.me => address,
                Some((home, address)) if self.launches => {
                    self.lasting.keep(members.import(process, home.id, self.devices, caller)?) + home.offset_of(address)
                }
                _ => 0,
            });
        }
        Ok(addresses)
    }

    fn first_complaint(&mut self, own: Option<String>, caller: &mut dyn Caller) -> Result<Option<String>> {
        Ok(self.group.gather("a vote", &own, caller)?.into_iter().flatten().next())
    }

    fn hand_round(&mut self, own: Option<Handle>, caller: &mut dyn Caller) -> Result<Option<Handle>> {
        let server = DescriptorServer::get()?;
        let offer = own.map(|handle| server.offer(handle));
        let ids = self.group.gather("a descriptor", &offer.as_ref().map(|offer| offer.id), caller)?;
        let members = &self.group.members;
        let giver = ids.into_iter().enumerate().find_map(|(process, id)| Some((process, id?)));
        let received = giver.filter(|_| offer.is_none()).map_or(Ok(None), |(process, id)| {
            members.await_reply(process, DescriptorRequest::ask(&members.peer(process).contact, id)?, caller)
        });
        // The offer must last until all have asked.
        self.group.gather("a descriptor", &(), caller)?;
        received
    }
}

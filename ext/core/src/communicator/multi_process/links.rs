//! Which of a communicator's processes can address each other's memory, and what follows from that for its calls.

use crate::communicator::Options;
use crate::control::{Group, Members};
use crate::memory::Device;
use crate::set::Set;
use crate::topology::{Matrix, Selector, Wiring};
use ignis_error::Result;
use ignis_plan::job::Memory;
use ignis_plan::slots;
use ignis_sys::Caller;
use ignis_sys::gpu::{Driver, is_amd};

pub struct Links {
    /// For each process, those whose Buffers it can address. Its own bit is for the links between its own ranks.
    mapped: Vec<Set>,
    on_gpus: Set,
    /// The processes to and from which a message stays on the GPUs.
    gpu_messages: Set,
    /// Whether all processes are on the host of one node, and map each other.
    pub share_host_memory: bool,
    /// If all are on the GPUs of one node and map each other, one launch spans them.
    pub shared_launch: Option<SharedLaunch>,
    /// Whether each process has one rank, on a GPU where its kernels may wait for the others'.
    pub has_slots: bool,
    /// Whether all ranks are on one GPU, which their processes take turns on.
    pub take_turns: bool,
    /// Between nodes, whether UCX is given GPU memory. The GPUs of each node then map each other.
    pub ucx_takes_gpu_memory: bool,
}

#[derive(Clone, Copy)]
pub struct SharedLaunch {
    /// False if an earlier process launches for all of this one's GPUs.
    pub is_launcher: bool,
    /// Whether no GPU is shared between processes, so that kernels may wait for each other.
    pub has_kernel_barriers: bool,
}

impl Links {
    /// `may_spin` says that no processes take turns on a GPU.
    pub fn on_one_node(members: &Members, selector: &Selector, mapped: Vec<Set>, may_spin: bool) -> Self {
        let (on_gpus, everyone) = (processes_on_gpus(members, selector), members.near());
        let all_mapped = mapped.iter().all(|&set| set == everyone);
        let shared_launch = (all_mapped && on_gpus == everyone).then(|| SharedLaunch::new(members, selector));
        Self {
            on_gpus,
            // A sender may end before its message is taken, and HIP cannot map the memory of a process that has ended.
            gpu_messages: mapped[members.me] & on_gpus & if is_amd() { Set::of(members.me) } else { Set::ALL },
            share_host_memory: all_mapped && on_gpus.is_empty(),
            shared_launch,
            has_slots: may_spin
                && on_gpus == everyone
                && members.ranks.most() == 1
                && members.count() <= slots::MOST_RANKS
                && shared_launch.is_none_or(|shared| shared.has_kernel_barriers),
            take_turns: shared_launch.is_some() && selector.units() == 1,
            ucx_takes_gpu_memory: false,
            mapped,
        }
    }

    pub fn across_nodes(members: &Members, selector: &Selector, mapped: Vec<Set>, ucx_takes_gpu_memory: bool) -> Self {
        let on_gpus = processes_on_gpus(members, selector);
        Self {
            mapped,
            on_gpus,
            gpu_messages: Set::NONE,
            share_host_memory: false,
            shared_launch: None,
            has_slots: false,
            take_turns: false,
            ucx_takes_gpu_memory,
        }
    }

    /// Whether each of two processes can address the other's Buffers.
    pub fn maps(&self, one: usize, other: usize) -> bool {
        self.mapped[one].has(other)
    }

    /// The processes that can address the Buffers of that one.
    pub fn mappers_of(&self, process: usize) -> Set {
        self.mapped[process]
    }

    /// Where one process stages a tensor for another.
    pub fn staging_between(&self, one: usize, other: usize) -> Memory {
        if (self.mapped[one] & self.on_gpus).has(other) { Memory::Gpu } else { Memory::Host }
    }

    pub fn keeps_messages_on_gpus(&self, peer: usize) -> bool {
        self.gpu_messages.has(peer)
    }

    /// Whether this process does any of a call's work itself.
    pub fn works(&self) -> bool {
        self.shared_launch.is_none_or(|shared| shared.is_launcher)
    }
}

impl SharedLaunch {
    fn new(members: &Members, selector: &Selector) -> Self {
        let unit_of = selector.unit_of();
        let launcher = |rank: usize| {
            members.ranks.process_of(unit_of.iter().position(|&unit| unit == unit_of[rank]).unwrap_or(rank))
        };
        Self {
            is_launcher: members.own_ranks().any(|rank| launcher(rank) == members.me),
            has_kernel_barriers: (0..unit_of.len()).all(|rank| launcher(rank) == members.ranks.process_of(rank)),
        }
    }
}

fn processes_on_gpus(members: &Members, selector: &Selector) -> Set {
    members.all_where(|process| selector.devices()[members.ranks.first_of(process)] != Device::Host)
}

/// The processes with which all of this one's ranks would have mapped links, if those pass their tests.
pub fn advertised(members: &Members, selector: &Selector) -> Set {
    members.all_where(|process| {
        let maps = |own: usize| members.ranks.ranks_of(process).all(|rank| selector.link(own, rank).is_mapped);
        members.own_ranks().all(maps)
    })
}

/// How the GPUs of all processes are wired. `devices` are those of all ranks, with GPUs numbered as in `bus_ids`.
pub fn discover(
    group: &mut Group,
    options: &Options,
    devices: &[Device],
    bus_ids: &[&str],
    caller: &mut dyn Caller,
) -> Result<Matrix> {
    let read = |id: &usize| Ok(Wiring::read(Driver::gpu(*id)?, bus_ids));
    let own = caller.once(|| options.gpus().iter().map(read).collect::<Result<Vec<_>>>())?;
    // A process on the host reports no wiring, so the list has one entry for each rank on a GPU.
    let of_ranks = group.gather("initialize!", &own, caller)?.concat();
    let numbers =
        devices.iter().filter_map(|device| if let Device::Gpu(number) = device { Some(*number) } else { None });
    let mut wirings = vec![Wiring::default(); bus_ids.len()];
    for (number, wiring) in numbers.zip(of_ranks) {
        wirings[number] = wiring;
    }
    Matrix::of_wirings(&wirings, !options.settings.no_peer_access)
}

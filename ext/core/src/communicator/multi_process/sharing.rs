//! How the processes of a node share its GPUs: not at all, in turns, or side by side under MPS.

use crate::control::Members;
use crate::memory::Device;
use crate::set::Set;
use crate::settings::Isolate;
use crate::topology::MOST_ISOLATED;
use ignis_sys::os::process::variable;
use rustc_hash::FxHashMap;

pub struct Sharing {
    /// Under MPS, processes of one rank take the route of distinct GPUs.
    pub isolate: Isolate,
    /// Whether a kernel may wait for another process's. If they took turns on a GPU, it would waste its whole turn.
    pub may_spin: bool,
    /// The processes whose kernels compete for the multiprocessors that this one sees, itself included.
    pub neighbours: usize,
}

impl Sharing {
    /// `devices` are those of all ranks. `asked` is what `IGNIS_ISOLATE` says.
    pub fn new(members: &Members, devices: &[Device], asked: Isolate, is_under_mps: bool) -> Self {
        let mut users = FxHashMap::<usize, Set>::default();
        let gpu_of = |rank: usize| if let Device::Gpu(gpu) = devices[rank] { Some(gpu) } else { None };
        for (rank, gpu) in (0..devices.len()).filter_map(|rank| Some((rank, gpu_of(rank)?))) {
            users.entry(gpu).or_default().insert(members.ranks.process_of(rank));
        }
        let sharers = |process: usize| {
            members.ranks.ranks_of(process).filter_map(gpu_of).fold(Set::NONE, |all, gpu| all | users[&gpu]).len()
        };
        let most = (0..members.count()).map(sharers).max().unwrap_or(0);
        let is_side_by_side = is_under_mps && (2..=MOST_ISOLATED).contains(&most) && members.ranks.most() == 1;
        Self {
            isolate: if is_side_by_side && asked == Isolate::Off { Isolate::Streams } else { asked },
            may_spin: most <= 1 || is_side_by_side || asked == Isolate::Streams,
            neighbours: if is_under_mps { (sharers(members.me) * own_percentage()).div_ceil(100).max(1) } else { 1 },
        }
    }
}

/// The share of a GPU that MPS gives this process, and is all that the driver shows it.
fn own_percentage() -> usize {
    let given = variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").and_then(|text| text.parse().ok());
    given.filter(|percentage| (1..=100).contains(percentage)).unwrap_or(100)
}

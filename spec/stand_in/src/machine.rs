//! The machines that the stand-in can be: their GPUs, and the links between them. GPUs have their physical numbers
//! here, whatever a process calls them.

use std::sync::LazyLock;

pub const MOST_GPUS: usize = 8;
pub static MULTIPROCESSORS: LazyLock<u32> = LazyLock::new(|| crate::setting("STAND_IN_MULTIPROCESSORS").unwrap_or(2));
pub const THREADS_A_MULTIPROCESSOR: u32 = 2048;
pub const MEMORY_BYTES: usize = 16 << 30;

#[derive(Clone, Copy, PartialEq)]
pub enum Machine {
    /// Eight GPUs and no NVML, with peer access between all, between none, or within 0 to 3 and within 4 to 7.
    All,
    None,
    Islands,
    NvSwitch,
    /// The same server as a virtual machine, which sees neither the switches nor the sockets.
    NvSwitchGuest,
    CubeMesh,
    TwoSockets,
    GeForces,
    /// Four GPUs on PCIe that all advertise peer access, which works only between 0 and 1.
    Broken,
    Wsl2,
    /// Eight AMD GPUs, with xGMI between all.
    Mi300x,
    /// Four on PCIe, with an xGMI bridge for each pair. Their clock runs at 25 MHz.
    Mi210,
    /// Two on PCIe, which advertise peer access and have no serial numbers.
    Radeons,
}

/// What happens when one GPU addresses another's memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Absent,
    Working,
    /// Advertised, but it cannot be enabled.
    Refused,
    /// A lost read gives all ones, and a lost write goes nowhere.
    Lossy {
        reads_arrive: bool,
        writes_arrive: bool,
    },
}

pub enum FarEnd {
    Gpu(usize),
    Switch,
    Hidden,
}

/// The two GPUs of each NVLink of a DGX-1 with V100s.
#[rustfmt::skip]
const CUBE_MESH: [[usize; 2]; 24] = [
    [0, 1], [0, 2], [0, 3], [0, 3], [0, 4], [0, 4], [1, 2], [1, 2], [1, 3], [1, 5], [1, 5], [2, 3],
    [2, 3], [2, 6], [3, 7], [4, 5], [4, 6], [4, 7], [4, 7], [5, 6], [5, 6], [5, 7], [6, 7], [6, 7],
];

pub static MACHINE: LazyLock<Machine> = LazyLock::new(|| match std::env::var("STAND_IN_PEERS").as_deref() {
    Ok("all") => Machine::All,
    Ok("none") => Machine::None,
    Ok("islands") => Machine::Islands,
    Ok("nvswitch") => Machine::NvSwitch,
    Ok("nvswitch_guest") => Machine::NvSwitchGuest,
    Ok("cube_mesh") => Machine::CubeMesh,
    Ok("two_sockets") => Machine::TwoSockets,
    Ok("geforces") => Machine::GeForces,
    Ok("broken") => Machine::Broken,
    Ok("wsl2") => Machine::Wsl2,
    Ok("mi300x") => Machine::Mi300x,
    Ok("mi210") => Machine::Mi210,
    Ok("radeons") => Machine::Radeons,
    other => panic!("STAND_IN_PEERS names no machine: {other:?}"),
});

/// The GPUs of this process's container, which NVML sees.
pub static PRESENT: LazyLock<Vec<usize>> =
    LazyLock::new(|| chosen("NVIDIA_VISIBLE_DEVICES", &Vec::from_iter(0..MACHINE.gpus())));

/// The GPUs that the driver shows, by ordinal.
pub static VISIBLE: LazyLock<Vec<usize>> = LazyLock::new(|| chosen("CUDA_VISIBLE_DEVICES", &PRESENT));

/// Those of `gpus` that a variable lists, by position or UUID. The list ends at its first unknown name.
fn chosen(variable: &str, gpus: &[usize]) -> Vec<usize> {
    let Ok(names) = std::env::var(variable) else { return gpus.to_vec() };
    let find = |name: &str| match name.parse::<usize>() {
        Ok(position) => gpus.get(position).copied(),
        Err(_) => gpus.iter().copied().find(|&gpu| name.starts_with(&format!("GPU-{:02x}", uuid(gpu)[0]))),
    };
    names.split(',').map_while(find).collect()
}

pub fn uuid(gpu: usize) -> [u8; 16] {
    [gpu as u8 + 1; 16]
}

/// In a domain that no real GPU has.
pub fn bus_id(gpu: usize) -> String {
    format!("FFFE:{gpu:02X}:00.0")
}

impl Machine {
    pub fn gpus(self) -> usize {
        match self {
            Self::GeForces | Self::Wsl2 | Self::Radeons => 2,
            Self::Broken | Self::Mi210 => 4,
            _ => MOST_GPUS,
        }
    }

    pub fn is_amd(self) -> bool {
        matches!(self, Self::Mi300x | Self::Mi210 | Self::Radeons)
    }

    /// Of AMD's GPUs.
    pub fn architecture(self) -> String {
        let own = match self {
            Self::Mi210 => "gfx90a",
            Self::Radeons => "gfx1100",
            _ => "gfx942",
        };
        std::env::var("STAND_IN_ARCHITECTURE").unwrap_or(own.into())
    }

    pub fn nanoseconds_a_tick(self) -> u32 {
        if self == Self::Mi210 { 40 } else { 10 }
    }

    pub fn has_multicast(self) -> bool {
        self == Self::NvSwitch
    }

    pub fn has_nvml(self) -> bool {
        !matches!(self, Self::All | Self::None | Self::Islands)
    }

    pub fn link(self, from: usize, to: usize) -> Link {
        let lossy = |reads_arrive, writes_arrive| Link::Lossy { reads_arrive, writes_arrive };
        match self {
            _ if from == to || self.is_amd() => Link::Working,
            Self::All | Self::NvSwitch | Self::NvSwitchGuest | Self::TwoSockets => Link::Working,
            Self::Islands if from / 4 == to / 4 => Link::Working,
            Self::CubeMesh if self.has_nvlink(from, to) => Link::Working,
            Self::Broken => match (from, to) {
                (0, 2) | (2, 0) => lossy(false, false),
                (0, 3) | (3, 0) => lossy(false, true),
                (1, 3) | (3, 1) => lossy(true, false),
                (1, 2) | (2, 1) => Link::Refused,
                (3, 2) => lossy(false, false),
                _ => Link::Working,
            },
            _ => Link::Absent,
        }
    }

    /// Or xGMI.
    pub fn has_nvlink(self, from: usize, to: usize) -> bool {
        match self {
            Self::All | Self::Islands | Self::NvSwitch | Self::NvSwitchGuest => self.link(from, to) == Link::Working,
            Self::CubeMesh => CUBE_MESH.contains(&[from.min(to), from.max(to)]),
            Self::Mi300x => true,
            Self::Mi210 => from / 2 == to / 2,
            _ => false,
        }
    }

    /// Where one of a GPU's NVLinks leads, if it has that many.
    pub fn far_end(self, gpu: usize, link: usize) -> Option<FarEnd> {
        match self {
            Self::NvSwitch if link < 18 => Some(FarEnd::Switch),
            Self::NvSwitchGuest if link < 18 => Some(FarEnd::Hidden),
            Self::CubeMesh => {
                let [one, other] = CUBE_MESH.into_iter().filter(|ends| ends.contains(&gpu)).nth(link)?;
                Some(FarEnd::Gpu(if one == gpu { other } else { one }))
            }
            _ => None,
        }
    }

    /// What lies between two GPUs on PCIe, as an `nvmlGpuTopologyLevel_t`.
    pub fn common_ancestor(self, one: usize, other: usize) -> Option<u32> {
        const ONE_SWITCH: u32 = 10;
        const HOST_BRIDGE: u32 = 30;
        const SOCKETS: u32 = 50;
        match self {
            Self::Wsl2 => None,
            Self::NvSwitchGuest | Self::GeForces | Self::Broken => Some(HOST_BRIDGE),
            _ if one / 2 == other / 2 => Some(ONE_SWITCH),
            _ if one / 4 == other / 4 => Some(HOST_BRIDGE),
            _ => Some(SOCKETS),
        }
    }
}

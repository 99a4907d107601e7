//! The environment variables, read whenever a communicator is initialized.

use crate::observe::Level;
use ignis_error::{Result, bail};
use ignis_sys::os::process::variable;
use std::ops::RangeInclusive;
use std::time::Duration;

/// How far ranks that share a device are treated as if they did not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Isolate {
    #[default]
    Off,
    /// A stream, a launch and flags for each rank.
    Streams,
    /// A context for each rank, and every link proxied.
    Contexts,
}

/// In which calls UCX is given GPU memory, if it can take it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GpuDirect {
    /// In those without a stream, over RDMA.
    #[default]
    Auto,
    Off,
    /// In those without a stream.
    On,
    /// In those on a stream too.
    Streams,
}

/// What is encrypted of all that UCX carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encrypt {
    /// All but the bulk data that RDMA moves.
    #[default]
    Auto,
    All,
    Off,
}

/// The most that `IGNIS_MAX_BLOCKS` may be.
pub const MOST_BLOCKS: usize = 128;
const DEFAULT_BLOCKS: usize = 32;

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub isolate: Isolate,
    /// An upper limit on a plan's tiles.
    pub tile_bytes: Option<usize>,
    pub max_blocks: Option<usize>,
    /// Use the compute_70 kernels on every GPU.
    pub portable_kernels: bool,
    /// Stage between any two GPUs, whatever their link.
    pub no_peer_access: bool,
    pub gpu_direct: GpuDirect,
    pub encrypt: Encrypt,
    pub log: Level,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        let isolate = match variable("IGNIS_ISOLATE").as_deref() {
            None => Isolate::Off,
            Some("streams") => Isolate::Streams,
            Some("contexts") => Isolate::Contexts,
            Some(other) => bail!(Argument, "IGNIS_ISOLATE is {other:?}. Set it to streams or contexts, or unset it."),
        };
        let tile_bytes = match variable("IGNIS_TILE_BYTES") {
            None => None,
            Some(text) => match text.parse::<usize>() {
                Ok(bytes) if bytes > 0 && bytes % 16 == 0 => Some(bytes),
                _ => bail!(Argument, "IGNIS_TILE_BYTES is {text:?}. Set it to a positive multiple of 16, or unset it."),
            },
        };
        let max_blocks = match variable("IGNIS_MAX_BLOCKS") {
            None => None,
            Some(text) => match text.parse() {
                Ok(blocks @ 1..=MOST_BLOCKS) => Some(blocks),
                _ => bail!(
                    Argument,
                    "IGNIS_MAX_BLOCKS is {text:?}. Set it to a number from 1 to {MOST_BLOCKS}, or unset it."
                ),
            },
        };
        let portable_kernels = match variable("IGNIS_KERNELS").as_deref() {
            None => false,
            Some("portable") => true,
            Some(other) => bail!(Argument, "IGNIS_KERNELS is {other:?}. Set it to portable, or unset it."),
        };
        let log = match variable("IGNIS_LOG").map(|level| level.to_lowercase()).as_deref() {
            None | Some("off") => Level::Off,
            Some("info") => Level::Info,
            Some("debug") => Level::Debug,
            Some(other) => bail!(Argument, "IGNIS_LOG is {other:?}. Set it to info, debug or off, or unset it."),
        };
        let gpu_direct = match variable("IGNIS_GPU_DIRECT").as_deref() {
            None => GpuDirect::Auto,
            Some("off") => GpuDirect::Off,
            Some("on") => GpuDirect::On,
            Some("streams") => GpuDirect::Streams,
            Some(other) => {
                bail!(Argument, "IGNIS_GPU_DIRECT is {other:?}. Set it to on or off, or to streams, or unset it.")
            }
        };
        let encrypt = match variable("IGNIS_ENCRYPT").as_deref() {
            None | Some("auto") => Encrypt::Auto,
            Some("all") => Encrypt::All,
            Some("off") => Encrypt::Off,
            Some(other) => bail!(Argument, "IGNIS_ENCRYPT is {other:?}. Set it to auto, all or off, or unset it."),
        };
        let no_peer_access = is_peer_access_off()?;
        Ok(Self { isolate, tile_bytes, max_blocks, portable_kernels, no_peer_access, gpu_direct, encrypt, log })
    }

    /// The blocks that a launch may take for each of its ranks, if it waits for another. The rest of the GPU is the program's.
    pub fn blocks_a_rank(&self) -> usize {
        self.max_blocks.unwrap_or(DEFAULT_BLOCKS)
    }

    /// The limit that `IGNIS_TILE_BYTES` puts on a window of staging memory, or on a slot.
    pub fn most_window_bytes(&self) -> usize {
        self.tile_bytes.map_or(usize::MAX, |tile| tile.saturating_mul(16))
    }

    /// The largest tile up to `wanted` of which `tiles` fit in a rank's scratch.
    pub fn tile_bytes(&self, wanted: usize, tiles: usize) -> usize {
        let most = wanted.min(crate::SCRATCH_BUDGET / tiles.max(1)).min(self.tile_bytes.unwrap_or(usize::MAX));
        (if most >= 512 { most / 512 * 512 } else { most / 16 * 16 }).max(16)
    }
}

pub fn is_peer_access_off() -> Result<bool> {
    match variable("IGNIS_P2P").as_deref() {
        None | Some("on") => Ok(false),
        Some("off") => Ok(true),
        Some(other) => bail!(Argument, "IGNIS_P2P is {other:?}. Set it to on or off, or unset it."),
    }
}

/// The time within which a link that has gone silent is reported.
pub fn link_timeout() -> Result<Duration> {
    seconds("IGNIS_LINK_TIMEOUT", 2.0..=86_400.0, 10)
}

/// How long a rank of NCCL's interface waits for another. That interface has no argument for it.
pub fn nccl_timeout() -> Result<Duration> {
    seconds("IGNIS_TIMEOUT", 0.1..=31_536_000.0, 1800)
}

fn seconds(name: &str, allowed: RangeInclusive<f64>, default: u64) -> Result<Duration> {
    let Some(text) = variable(name) else { return Ok(Duration::from_secs(default)) };
    match text.parse() {
        Ok(seconds) if allowed.contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => {
            let (least, most) = allowed.into_inner();
            bail!(Argument, "{name} is {text:?}. Set it to a number of seconds from {least} to {most}, or unset it.")
        }
    }
}

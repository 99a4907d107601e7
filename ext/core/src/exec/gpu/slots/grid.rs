//! Chooses a job's protocol, and cuts it into tiles for the blocks of a launch. Every rank comes to the same result.

use super::abi::{BUFFERS, PACKET_SET_BYTES, SERVICE_WARPS, WARP};
use super::area::{Areas, PACKETS_START, TILES_BYTES, TILES_START};
use ignis_error::Result;
use ignis_plan::job::Job;
use ignis_plan::slots::{Protocol, Schedule, Terms};

/// The longest move that goes as packets. Each rank's whole input goes to every target, and takes twice its bytes.
const MOST_EAGER_BYTES: usize = 64 << 10;
/// The most that a rank takes in as packets across PCIe, where each poll is a round trip.
const MOST_EAGER_BYTES_ON_HOST: usize = 32 << 10;
const DATA_WARPS: usize = 16;
/// What one warp copies at once.
const PIECE_BYTES: usize = 4 << 10;

pub fn tune(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

pub struct Grid {
    pub schedule: Schedule,
    pub blocks: usize,
    pub threads: usize,
    pub tile_bytes: usize,
    /// Where the slots start in an area, and how far apart they are.
    pub slots_start: usize,
    pub slot_bytes: usize,
}

/// What the ranks have agreed on for all their launches.
#[derive(Clone, Copy)]
pub struct Limits {
    pub blocks: usize,
    pub tile_bytes: usize,
}

impl Grid {
    /// The first rank proves the schedule.
    pub fn new(job: &Job, areas: &Areas, limits: Limits) -> Result<Self> {
        let are_mapped = &|one, other| areas.are_mapped(one, other);
        let schedule = |protocol| Schedule::new(job, &Terms { protocol, are_mapped }, areas.me, areas.me == 0);
        let longest = job.transfers().map(|transfer| transfer.bytes).max().unwrap_or(0);
        if longest <= tune("T_EAGER", MOST_EAGER_BYTES).min(limits.tile_bytes) {
            let eager = schedule(Protocol::Eager)?;
            let room = if areas.are_all_mapped() { PACKET_SET_BYTES / 2 } else { tune("T_EAGER_HOST", MOST_EAGER_BYTES_ON_HOST) };
            if eager.batches.len() == 1 && eager.slot_count() * longest.next_multiple_of(64) <= room {
                return Ok(Self::of_packets(eager, limits));
            }
        }
        Ok(Self::of_tiles(schedule(Protocol::Sliced)?, limits))
    }

    /// A thread for each pack in each slot, if there are that many.
    fn of_packets(schedule: Schedule, limits: Limits) -> Self {
        let (longest, slots) = (schedule.batches[0].bytes, schedule.slot_count());
        let least = (16 * WARP * tune("T_EAGER_WARPS", DATA_WARPS) / slots).max(longest.div_ceil(limits.blocks));
        let tile_bytes = least.min(longest).next_multiple_of(16 * WARP);
        Self {
            blocks: longest.div_ceil(tile_bytes),
            threads: WARP * (1 + (slots * tile_bytes / (16 * WARP)).min(DATA_WARPS)),
            tile_bytes,
            slots_start: PACKETS_START,
            slot_bytes: 2 * longest.next_multiple_of(64),
            schedule,
        }
    }

    fn of_tiles(schedule: Schedule, limits: Limits) -> Self {
        let pieces = tune("T_ROOM", TILES_BYTES) / (BUFFERS * PIECE_BYTES * schedule.slot_count().max(1));
        let blocks = limits.blocks.min(pieces);
        let total: usize = schedule.batches.iter().map(|batch| batch.bytes).sum();
        let wanted = total.div_ceil(blocks * tune("T_TURNS", 1)).next_multiple_of(PIECE_BYTES);
        let tile_bytes = wanted.min(pieces / blocks * PIECE_BYTES).min(limits.tile_bytes);
        let tiles = schedule.batches.iter().map(|batch| batch.bytes.div_ceil(tile_bytes)).sum();
        Self {
            blocks: blocks.min(tiles),
            threads: WARP * (SERVICE_WARPS + tune("T_WARPS", DATA_WARPS)),
            tile_bytes,
            slots_start: TILES_START,
            slot_bytes: tile_bytes,
            schedule,
        }
    }
}

//! Lays a short job out for kernels/eager.cu, which sends it as packets.

use super::Slots;
use super::abi::{EAGER_WORDS, SlotCall, WARP};
use super::prepare::{Layout, Patch};
use crate::exec::gpu::kernels::Module;
use ignis_error::Result;
use ignis_plan::job::Job;
use ignis_plan::slots::{Move, Operand, Protocol};

/// The longest move. Each rank's whole input goes to every target, and takes twice its bytes.
const MOST_BYTES: usize = 64 << 10;
/// The most that a rank takes in across PCIe, where each poll is a round trip.
const MOST_BYTES_ON_HOST: usize = 64 << 10;
/// A block has more only if the call is too long for the blocks that it may take.
const USUAL_DATA_WARPS: usize = 8;
const MOST_DATA_WARPS: usize = 16;
const BYTES_A_PACK: usize = 32;
const FIRST_PACK_SHIFT: u32 = 18;

/// `None` if the job is too long. Every rank comes to the same answer.
pub fn lay_out(job: &Job, slots: &Slots, mut call: SlotCall) -> Result<Option<Layout>> {
    let (areas, longest) = (&slots.areas, job.transfers().map(|transfer| transfer.bytes).max().unwrap_or(0));
    // Each transfer is a move of some rank, and each move takes words of the parameter.
    if longest > MOST_BYTES.min(slots.most_tile_bytes) || job.transfers().len() > areas.ranks() * EAGER_WORDS / 4 {
        return Ok(None);
    }
    let (schedule, packs) = (slots.areas.schedule(job, Protocol::Eager)?, longest.div_ceil(16).next_multiple_of(WARP));
    let fits = schedule.batches.len() == 1
        && 2 * areas.ranks() + 4 * schedule.most_moves <= EAGER_WORDS
        && schedule.slot_count() * packs * BYTES_A_PACK <= areas.packet_set_bytes()
        && (areas.are_all_mapped() || areas.ranks() * schedule.slot_count() * longest <= MOST_BYTES_ON_HOST);
    if !fits {
        return Ok(None);
    }

    let of_stage = |stage| schedule.batches[0].moves.iter().filter(move |step| step.stage == stage);
    let mut patches = vec![];
    for (step, word) in of_stage(0).chain(of_stage(1)).zip((2 * areas.ranks()..).step_by(2)) {
        call.words[word + 1] = describe(step, packs);
        for operand in step.sources.iter().chain(&step.targets) {
            if let Operand::Tensor(place) = operand {
                patches.push(Patch { word, place: *place });
            }
        }
    }
    // Each thread has one pack, if there are that many.
    let a_block = (WARP * USUAL_DATA_WARPS / schedule.most_moves.next_power_of_two()).min(packs);
    let a_block = a_block.max(packs.div_ceil(slots.blocks)).max(WARP).next_power_of_two();
    (call.sends, call.receives) = (of_stage(0).count() as u32, of_stage(1).count() as u32);
    (call.tile_shift, call.buffer_bytes) = (a_block.ilog2(), areas.packet_set_bytes() as u32);
    Ok(Some(Layout {
        module: Module::Eager,
        blocks: packs.div_ceil(a_block),
        threads: WARP + (schedule.most_moves * a_block).min(WARP * MOST_DATA_WARPS),
        call,
        patches,
        table: vec![],
    }))
}

/// A move's second word. A slot takes that many packs.
fn describe(step: &Move, packs: usize) -> u64 {
    let slots = Vec::from_iter(step.sources.iter().chain(&step.targets).filter_map(Operand::slot));
    assert!(slots.iter().all(|slot| slot.index == slots[0].index), "the transfers of a job are alike");
    let peers = slots.iter().fold(0, |set, slot| set | 1 << if step.stage == 0 { slot.holder } else { slot.sender });
    (step.bytes | (slots[0].index * packs) << FIRST_PACK_SHIFT | peers << 32) as u64
}

//! MSCCL++'s switch channels, each of which is one multicast address for a buffer on every rank of a group. A load from
//! it folds all those buffers and a store writes them all, so each of its ops is a move with an operand for each rank.

use super::{Gpu, Iteration, Reader, Reference, Step, Way, common_size};
use crate::Buffer;
use crate::custom::script::{Move, Op, Operand};
use ignis_error::{Result, bail};
use rustc_hash::FxHashMap;

/// The buffers behind one multicast address, in the order of their ranks.
type Multicast = Vec<(u32, Buffer)>;

pub(super) struct Switches {
    multicasts: Vec<Multicast>,
    /// For each rank, the index of the multicast behind each of its switch channels.
    of_rank: Vec<Vec<usize>>,
}

impl Switches {
    /// A rank's nth switch channel for a group is the nth of every other rank in that group. Each binds its own buffer.
    pub(super) fn connect(gpus: &[Gpu]) -> Result<Self> {
        let mut switches = Self { multicasts: vec![], of_rank: vec![] };
        let mut groups = vec![];
        let mut indices_by_group = FxHashMap::<Vec<u32>, Vec<usize>>::default();
        for gpu in gpus {
            let mut own = vec![];
            let mut seen = FxHashMap::default();
            for (group, buffer) in declared_by(gpu, gpus.len())? {
                let indices = indices_by_group.entry(group.clone()).or_default();
                let nth = seen.entry(group.clone()).or_insert(0);
                if *nth == indices.len() {
                    indices.push(groups.len());
                    groups.push(group);
                    switches.multicasts.push(vec![]);
                }
                switches.multicasts[indices[*nth]].push((gpu.id, buffer));
                own.push(indices[*nth]);
                *nth += 1;
            }
            switches.of_rank.push(own);
        }
        for (group, multicast) in groups.iter().zip(&switches.multicasts) {
            if let Some(absent) = group.iter().find(|&&rank| multicast.iter().all(|&(bound, _)| bound != rank)) {
                bail!(
                    Plan,
                    "Rank {} has a switch channel for ranks {group:?}, and rank {absent} has none to match it",
                    multicast[0].0
                );
            }
        }
        Ok(switches)
    }

    fn find(&self, rank: u32, channel: usize) -> Option<&Multicast> {
        self.of_rank[rank as usize].get(channel).map(|&index| &self.multicasts[index])
    }
}

/// The sorted ranks and the buffer of each switch channel of a GPU. Each of an entry's `rank_groups` is a channel.
fn declared_by(gpu: &Gpu, ranks: usize) -> Result<Vec<(Vec<u32>, Buffer)>> {
    let mut declared = vec![];
    for entry in gpu.channels.iter().filter(|entry| entry.channel_type == Way::Switch) {
        let Some(letter) = entry.buffer_type else {
            bail!(Plan, "A switch channel of rank {} has no buffer_type", gpu.id)
        };
        for listed in &entry.rank_groups {
            let mut group = listed.ranks.clone();
            group.sort_unstable();
            if let Some(stranger) = group.last().filter(|&&last| last as usize >= ranks) {
                bail!(Plan, "Rank {stranger} is out of range in a switch channel of rank {}", gpu.id);
            }
            if let Some(pair) = group.windows(2).find(|pair| pair[0] == pair[1]) {
                bail!(Plan, "Rank {} comes twice in a switch channel of rank {}", pair[0], gpu.id);
            }
            if !group.contains(&gpu.id) {
                bail!(Plan, "Rank {} has a switch channel for ranks {group:?}, and is not among them", gpu.id);
            }
            declared.push((group, letter.buffer()));
        }
    }
    Ok(declared)
}

impl Reader<'_> {
    /// `glres`, `gstore` or `gstorepkt`. Each stores on all ranks of its channel, the one that runs it included.
    pub(super) fn switch_store(&self, step: &Step, within: Option<Iteration>) -> Result<Vec<Op>> {
        let ([source], [target]) = (&step.src_buff[..], &step.dst_buff[..]) else {
            bail!(Plan, "It needs one src_buff and one dst_buff")
        };
        let count = common_size([source.size, target.size], within)?;
        let from = match &*step.name {
            "glres" => self.on_every_rank(source.switch_channel_id, source.index)?,
            _ => vec![local(self.gpu.id, source)?],
        };
        let mut targets = self.on_every_rank(target.switch_channel_id, target.index)?;
        let store = Move { from, count, share: step.share(), ..Move::default() };
        if step.name != "gstorepkt" {
            return Ok(vec![Op::Move(Move { to: targets, ..store })]);
        }
        // Storing packets over themselves changes no bit, so it cannot race with a reader of them.
        targets.retain(|target| *target != store.from[0]);
        if targets.is_empty() {
            return Ok(vec![]);
        }
        Ok(vec![Op::Move(Move { packets: targets, unpacks: true, ..store })])
    }

    /// `glre`, which MSCCL++'s DSL writes for a `reduce` that it cannot fuse with a `broadcast`. It has fields of its own.
    pub(super) fn switch_reduce(&self, step: &Step, within: Option<Iteration>) -> Result<Vec<Op>> {
        let (&[channel], Some(offset), Some(size), Some(target)) =
            (&step.channel_ids[..], step.buffer_offset, step.size, &step.dst_chunk)
        else {
            bail!(Plan, "It needs one of channel_ids, a buffer_offset, a size and a dst_chunk")
        };
        let count = common_size([size, target.size], within)?;
        let from = self.on_every_rank(Some(channel), offset)?;
        let to = vec![local(target.rank.unwrap_or(self.gpu.id), target)?];
        Ok(vec![Op::Move(Move { from, to, count, share: step.share(), ..Move::default() })])
    }

    /// The chunk at `index` in each buffer behind one of the thread block's switch channels.
    fn on_every_rank(&self, channel: Option<usize>, index: u32) -> Result<Vec<Operand>> {
        let Some(channel) = channel else { bail!(Plan, "A buffer lacks its switch_channel_id") };
        let of_gpu = self.own_channels.get(&Way::Switch).and_then(|ids| ids.get(channel));
        let Some(multicast) = of_gpu.and_then(|&id| self.switches.find(self.gpu.id, id)) else {
            bail!(Plan, "Switch channel {channel} is out of range")
        };
        Ok(multicast.iter().map(|&(rank, buffer)| Operand(rank, buffer, index)).collect())
    }
}

/// The side of a switch op that does not go through the switch.
fn local(rank: u32, reference: &Reference) -> Result<Operand> {
    match (reference.r#type, reference.buffer_id, reference.switch_channel_id) {
        (Some(letter), None, None) => Ok(Operand(rank, letter.buffer(), reference.index)),
        _ => bail!(Plan, "Its local buffer needs a type, and neither a buffer_id nor a switch_channel_id"),
    }
}

//! Reads the JSON of MSCCL++ 0.9. A step's channels and remote buffers index its thread block's lists, and those
//! index its GPU's.

mod switch;

use super::Source;
use crate::custom::MOST_RANKS;
use crate::custom::proof::acts::MOST_SIZE;
use crate::custom::script::{Block, Header, Move, Op, Operand, Script, Sites};
use crate::{Buffer, Collective};
use ignis_error::{Error, Result, bail};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::value::RawValue;
use switch::Switches;

#[derive(Deserialize)]
struct File<'a> {
    name: Option<String>,
    collective: String,
    inplace: bool,
    #[serde(default)]
    use_double_scratch_buffer: bool,
    #[serde(borrow)]
    gpus: Vec<Gpu<'a>>,
}

#[derive(Deserialize)]
struct Gpu<'a> {
    id: u32,
    input_chunks: u32,
    output_chunks: u32,
    scratch_chunks: u32,
    #[serde(borrow)]
    threadblocks: Vec<ThreadBlock<'a>>,
    #[serde(default)]
    channels: Vec<Channels>,
    #[serde(default)]
    remote_buffers: Vec<RemoteBuffer>,
    #[serde(default)]
    semaphores: Vec<Semaphore>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Way {
    Memory,
    Port,
    Switch,
    None,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Letter {
    I,
    O,
    S,
}

impl Letter {
    fn buffer(self) -> Buffer {
        match self {
            Self::I => Buffer::Input,
            Self::O => Buffer::Output,
            Self::S => Buffer::Scratch,
        }
    }
}

#[derive(Deserialize)]
struct Channels {
    channel_type: Way,
    #[serde(default)]
    connected_to: Vec<u32>,
    /// Of a switch channel. Some of MSCCL++'s own files have the older name.
    #[serde(alias = "buff")]
    buffer_type: Option<Letter>,
    #[serde(default)]
    rank_groups: Vec<RankGroup>,
}

#[derive(Deserialize)]
struct RankGroup {
    ranks: Vec<u32>,
}

#[derive(Deserialize)]
struct RemoteBuffer {
    rank: u32,
    r#type: Letter,
}

#[derive(Deserialize)]
struct Semaphore {
    init_value: u32,
}

#[derive(Deserialize)]
struct ThreadBlock<'a> {
    id: u32,
    #[serde(borrow)]
    ops: Vec<&'a RawValue>,
    #[serde(default)]
    channels: Vec<Ids>,
    #[serde(default)]
    remote_buffer_refs: Vec<Ids>,
}

#[derive(Deserialize)]
struct Ids {
    #[serde(alias = "access_channel_type")]
    channel_type: Way,
    #[serde(alias = "remote_buffer_ids")]
    channel_ids: Vec<usize>,
}

#[derive(Deserialize)]
struct Step<'a> {
    name: String,
    #[serde(default)]
    src_buff: Vec<Reference>,
    #[serde(default)]
    dst_buff: Vec<Reference>,
    channel_type: Option<Way>,
    #[serde(default)]
    channel_ids: Vec<usize>,
    #[serde(default)]
    semaphore_ids: Vec<u32>,
    tbg_info: Option<Group>,
    barrier_id: Option<u32>,
    num_threadblocks: Option<usize>,
    iter_context: Option<Iteration>,
    #[serde(default, borrow)]
    ops: Vec<&'a RawValue>,
    // Only `glre` has these three.
    buffer_offset: Option<u32>,
    size: Option<u32>,
    dst_chunk: Option<Reference>,
}

impl Step<'_> {
    fn share(&self) -> Option<(u32, u32)> {
        self.tbg_info.map(|group| (group.tb_id, group.tbg_size))
    }
}

#[derive(Deserialize)]
struct Reference {
    index: u32,
    size: u32,
    r#type: Option<Letter>,
    buffer_id: Option<usize>,
    switch_channel_id: Option<usize>,
    /// Counts only in a `dst_chunk`.
    rank: Option<u32>,
}

#[derive(Clone, Copy, Deserialize)]
struct Group {
    tb_id: u32,
    tbg_size: u32,
}

#[derive(Clone, Copy, Deserialize)]
struct Iteration {
    unit_size: u64,
    num_chunks: u32,
}

pub(super) fn read(source: &Source) -> Result<Script> {
    let file: File = source.whole()?;
    let header = header(&file)?;
    let switches = Switches::connect(&file.gpus)?;
    let mut blocks = vec![];
    let mut size = 0;
    for gpu in &file.gpus {
        let (channels, mut barriers) = (number_channels(gpu), FxHashMap::default());
        for block in &gpu.threadblocks {
            let [own_channels, remotes] = [&block.channels, &block.remote_buffer_refs]
                .map(|lists| lists.iter().map(|ids| (ids.channel_type, &ids.channel_ids[..])).collect());
            let mut reader = Reader {
                source,
                gpu,
                tb: block.id,
                channels: &channels,
                switches: &switches,
                own_channels,
                remotes,
                barriers: &mut barriers,
                size: &mut size,
                steps: vec![],
            };
            block.ops.iter().try_for_each(|step| reader.read(step, None))?;
            blocks.push(Block { rank: gpu.id, tb: block.id, steps: reader.steps });
        }
        if let Some(((id, size), tbs)) = barriers.iter().find(|((_, size), tbs)| tbs.len() != *size) {
            bail!(Plan, "Barrier {id} of rank {} is for {size} thread blocks, but {} reach it", gpu.id, tbs.len());
        }
    }
    Ok(Script { name: file.name, header, blocks, origin: source.origin.into(), sites: Sites::Lines })
}

fn header(file: &File) -> Result<Header> {
    let collective = match &*file.collective {
        "allreduce" => Collective::AllReduce,
        "allgather" => Collective::AllGather,
        "reducescatter" => Collective::ReduceScatter,
        "alltoall" => Collective::AllToAll,
        other => bail!(
            Plan,
            "The plan's collective is \"{other:.40}\", and only allreduce, allgather, reducescatter and alltoall are supported"
        ),
    };
    let ranks = file.gpus.len();
    if !(1..=MOST_RANKS).contains(&ranks) {
        bail!(Plan, "The number of gpus is out of range: it must be from 1 to {MOST_RANKS}, and is {ranks}");
    }
    let chunks = file.gpus[0].input_chunks as usize;
    let outputs = match collective {
        Collective::AllGather => chunks * ranks,
        Collective::ReduceScatter => chunks / ranks,
        _ => chunks,
    };
    for (rank, gpu) in file.gpus.iter().enumerate() {
        // A plan in place that names only its input may leave the output's chunks uncounted.
        let own_outputs = if file.inplace && gpu.output_chunks == 0 { outputs } else { gpu.output_chunks as usize };
        if [gpu.id as usize, gpu.input_chunks as usize, own_outputs] != [rank, chunks, outputs] {
            bail!(
                Plan,
                "Entry {rank} of gpus must have id {rank}, {chunks} input_chunks and {outputs} output_chunks, but has {}, {} and {}",
                gpu.id,
                gpu.input_chunks,
                gpu.output_chunks
            );
        }
    }
    Ok(Header {
        in_place: file.inplace,
        overwrites_input: true,
        double_scratch: file.use_double_scratch_buffer,
        scratch: file.gpus.iter().map(|gpu| gpu.scratch_chunks).collect(),
        semaphores: file.gpus.iter().map(|gpu| gpu.semaphores.iter().map(|it| it.init_value).collect()).collect(),
        ..Header::new(collective, ranks, chunks)
    })
}

/// The peer and our number of each channel. The nth of one type to a peer pairs with that peer's nth back.
/// A rank's channels to itself count as one: in a ring of one, it signals on one of them and waits on another.
fn number_channels(gpu: &Gpu) -> FxHashMap<Way, Vec<(u32, u32)>> {
    let (mut all, mut seen) = (FxHashMap::<_, Vec<_>>::default(), FxHashMap::default());
    for &Channels { channel_type: way, ref connected_to, .. } in &gpu.channels {
        for &peer in connected_to {
            let earlier = seen.entry((way, peer)).or_insert(0);
            all.entry(way).or_default().push((peer, 2 * *earlier + u32::from(way == Way::Port)));
            *earlier += u32::from(peer != gpu.id);
        }
    }
    all
}

/// The chunks that a step moves, given the size of each of its buffers.
fn common_size(sizes: impl IntoIterator<Item = u32>, within: Option<Iteration>) -> Result<u32> {
    let mut sizes = sizes.into_iter();
    let count = sizes.next().unwrap_or(0);
    if sizes.any(|size| size != count) {
        bail!(Plan, "Its buffers differ in size");
    }
    if let Some(Iteration { num_chunks, .. }) = within.filter(|iteration| iteration.num_chunks < count) {
        bail!(Plan, "It moves {count} chunks in a pipeline that covers only {num_chunks}");
    }
    Ok(count)
}

/// Reads the steps of one thread block.
struct Reader<'a> {
    source: &'a Source<'a>,
    gpu: &'a Gpu<'a>,
    tb: u32,
    channels: &'a FxHashMap<Way, Vec<(u32, u32)>>,
    switches: &'a Switches,
    own_channels: FxHashMap<Way, &'a [usize]>,
    remotes: FxHashMap<Way, &'a [usize]>,
    /// The thread blocks that reach each barrier, by its id and stated size.
    barriers: &'a mut FxHashMap<(u32, usize), Vec<u32>>,
    /// The operands in the file so far.
    size: &'a mut usize,
    steps: Vec<(Op, usize)>,
}

impl<'a> Reader<'a> {
    fn read(&mut self, value: &'a RawValue, within: Option<Iteration>) -> Result<()> {
        let (step, line): (Step, _) = (self.source.part(value)?, self.source.line_of(value));
        if let ("pipeline", Some(iteration), None) = (&*step.name, step.iter_context, within) {
            self.steps.push((Op::Loop { unit: iteration.unit_size }, line));
            step.ops.iter().try_for_each(|inner| self.read(inner, Some(iteration)))?;
            self.steps.push((Op::End, line));
            return Ok(());
        }
        let ops = self.translate(&step, within);
        let ops = ops.map_err(|error| Error::Plan(format!("{error} (the {:.20} at line {line})", step.name)))?;
        for op in ops {
            // A short switch op stands for many operands, which must not fill the memory before the proof counts them.
            if let Op::Move(step) = &op {
                *self.size += step.from.len() + step.targets().count();
            }
            if *self.size > MOST_SIZE {
                bail!(Plan, "The plan is too large: by line {line}, its steps touch over {MOST_SIZE} chunks");
            }
            self.steps.push((op, line));
        }
        Ok(())
    }

    fn translate(&mut self, step: &Step, within: Option<Iteration>) -> Result<Vec<Op>> {
        let signals = || self.ends(step, |peer, channel| Op::Signal { peer, channel });
        let semaphores = step.semaphore_ids.iter();
        match (&*step.name, step.barrier_id.zip(step.num_threadblocks)) {
            // Every step here ends with its block in step and its transfers done.
            ("nop" | "flush", _) => Ok(vec![]),
            ("signal" | "rlxsignal", _) => signals(),
            ("wait" | "rlxwait", _) => self.ends(step, |peer, channel| Op::Wait { peer, channel }),
            ("sem_release", _) => Ok(semaphores.map(|&semaphore| Op::Release { semaphore }).collect()),
            ("sem_acquire", _) => Ok(semaphores.map(|&semaphore| Op::Acquire { semaphore }).collect()),
            ("barrier", Some((barrier, size))) => {
                let members = self.barriers.entry((barrier, size)).or_default();
                members.extend((members.last() != Some(&self.tb)).then_some(self.tb));
                Ok(vec![Op::Barrier { barrier }])
            }
            ("barrier", None) => bail!(Plan, "A barrier needs barrier_id and num_threadblocks"),
            ("pipeline", _) => bail!(Plan, "A pipeline needs iter_context, and cannot be inside another"),
            ("glres" | "gstore" | "gstorepkt", _) => self.switch_store(step, within),
            ("glre", _) => self.switch_reduce(step, within),
            ("pws" | "pwsf", _) => Ok([self.moves(step, within)?, signals()?].concat()),
            _ => self.moves(step, within),
        }
    }

    fn ends(&self, step: &Step, op: fn(u32, u32) -> Op) -> Result<Vec<Op>> {
        let find = |way, id: usize| self.channels.get(&way)?.get(*self.own_channels.get(&way)?.get(id)?);
        let end = |&id| match step.channel_type.and_then(|way| find(way, id)) {
            Some(&(peer, channel)) => Ok(op(peer, channel)),
            None => bail!(Plan, "Channel {id} is out of range for its channel_type"),
        };
        step.channel_ids.iter().map(end).collect()
    }

    fn operand(&self, way: Option<Way>, reference: &Reference) -> Result<Operand> {
        if reference.switch_channel_id.is_some() {
            bail!(Plan, "Only glres, gstore and gstorepkt take a switch_channel_id");
        }
        let find = |id: usize| self.gpu.remote_buffers.get(*self.remotes.get(&way?)?.get(id)?);
        let (rank, letter) = match (reference.r#type, reference.buffer_id.map(|id| (id, find(id)))) {
            (Some(letter), None) => (self.gpu.id, letter),
            (None, Some((_, Some(remote)))) => (remote.rank, remote.r#type),
            (None, Some((id, None))) => bail!(Plan, "Remote buffer {id} is out of range for its channel_type"),
            _ => bail!(Plan, "A buffer needs either a type or a buffer_id"),
        };
        Ok(Operand(rank, letter.buffer(), reference.index))
    }

    fn moves(&self, step: &Step, within: Option<Iteration>) -> Result<Vec<Op>> {
        // Whether it is a list of copies, whether it unpacks, and how many targets come before those for packets.
        let (is_list, unpacks, plain) = match &*step.name {
            "copy" | "put" | "get" | "pws" | "pwsf" => (true, false, 1),
            "cpkt" | "ppkt" => (true, false, 0),
            "upkt" => (true, true, 1),
            "rppkt" => (step.src_buff.len() > 1, true, 0),
            "re" | "res" | "rre" | "rres" => (false, false, usize::MAX),
            "repkt" | "recpkt" | "respkt" | "recspkt" => (false, true, 1),
            _ => bail!(Plan, "Unknown op"),
        };
        let one = |sources: &[Reference], targets: &[Reference]| {
            let count = common_size(sources.iter().chain(targets).map(|reference| reference.size), within)?;
            let all = |list: &[Reference]| -> Result<Vec<_>> {
                list.iter().map(|reference| self.operand(step.channel_type, reference)).collect()
            };
            let (mut from, mut to) = (all(sources)?, all(targets)?);
            // A port cannot make packets, so it forwards those in scratch.
            let forwards = step.channel_type == Some(Way::Port) && plain == 0;
            let unpacks = unpacks || (forwards && from.iter().all(|operand| operand.1 == Buffer::Scratch));
            // MSCCL++ adds the plain operand last.
            if unpacks && from.len() > 1 {
                from.rotate_left(1);
            }
            let packets = to.split_off(plain.min(to.len()));
            Ok(Op::Move(Move { from, to, packets, unpacks, count, share: step.share() }))
        };
        if !is_list {
            return Ok(vec![one(&step.src_buff, &step.dst_buff)?]);
        }
        if step.src_buff.len() != step.dst_buff.len() || step.src_buff.is_empty() {
            bail!(Plan, "It needs a dst_buff for each src_buff, and at least one");
        }
        step.src_buff.chunks(1).zip(step.dst_buff.chunks(1)).map(|(source, target)| one(source, target)).collect()
    }
}

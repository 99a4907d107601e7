//! The slot kernels of three ranks in one process, since ThreadSanitizer cannot look into several. spec/stand_in_spec.rb runs this.

use super::*;
use crate::exec::gpu::{Alone, Layout, Module};
use crate::memory::{Device, Pool};
use crate::settings::Settings;
use crate::{peer_access, tensor};
use ignis_plan::job::Place;
use ignis_plan::{Collective, DType, Op, Placement, Reduction};
use ignis_sys::caller::Uninterruptible;
use ignis_sys::gpu::OwnedStream;
use std::time::Duration;

const RANKS: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(600);
const TILE_BYTES: usize = 1024;
/// Each of two blocks goes round its buffers more than once.
const LONG: usize = RANKS * 12 * TILE_BYTES;
const SHORT: usize = 64;

struct Rank {
    engine: Engine,
    slots: Slots,
    stream: OwnedStream,
    tensor: Arc<Allocation>,
    /// The launches so far, which hold their tables.
    calls: Vec<SlotLaunches>,
}

/// GPUs 0 and 1 map each other, and reach GPU 2 through the host. Also returns the memory of the areas.
fn open() -> Result<(Vec<Rank>, Vec<Arc<Allocation>>)> {
    let caller = &mut Uninterruptible;
    assert!(peer_access::connect(0, 1, TIMEOUT, caller)?);
    let mut areas = vec![];
    for gpu in 0..RANKS {
        let on_host = Pool::of(Kind::Pinned(gpu))?.allocate(HOST_AREA_BYTES)?;
        // SAFETY: the allocation is held.
        tensor::fill(unsafe { on_host.span() }, &[0], caller)?;
        areas.extend([on_host, Slots::new_area(Context::primary(gpu)?, caller)?]);
    }
    let addresses = Vec::from_iter(areas.chunks(2).map(|both| [both[0].address(), both[1].address()]));
    let open_rank = |me: usize| {
        let layout = Layout { unit_of: &[0], first_rank: 0, gpus: &[me], all_mapped: true, neighbours: 1 };
        let tensor = memory::allocate(Device::Gpu(me), LONG, caller)?;
        // SAFETY: the allocation is held.
        tensor::fill(unsafe { tensor.span() }, &(me as i32 + 1).to_ne_bytes(), caller)?;
        let areas = Areas { me, addresses: addresses.clone(), mapped: vec![0b011, 0b011, 0b100] };
        let mut engine = Engine::new(&layout, Settings::default(), TIMEOUT, &mut Alone, caller)?;
        let message_kernel = engine.slot_kernel(Module::Message, caller)?;
        Ok(Rank {
            engine,
            slots: Slots { areas, blocks: 2, most_tile_bytes: TILE_BYTES, message_kernel },
            stream: OwnedStream::new(Context::primary(me)?, true)?,
            tensor,
            calls: vec![],
        })
    };
    Ok(((0..RANKS).map(open_rank).collect::<Result<_>>()?, areas))
}

fn job(collective: Collective, bytes: usize) -> Job {
    let sum = Reduction { dtype: DType::Int32, op: Op::Sum, scale: None };
    let mut job = Job::new(collective, Placement::Usual, RANKS, collective.folds().then_some(sum));
    job.push(bytes, (0..RANKS).map(|rank| Place::tensor(rank, rank)));
    job
}

/// The copy waits for the streams.
fn contents(memory: &Allocation) -> Result<Vec<i32>> {
    let mut found = vec![0; LONG / 4];
    // SAFETY: both outlive the copy.
    let (target, source) = unsafe { (Span::new(found.as_mut_ptr() as u64, LONG, Device::Host), memory.span()) };
    tensor::copy(target, source, &mut Uninterruptible).map(|()| found)
}

#[test]
#[ignore = "needs the stand-in for the driver"]
fn a_burst_of_launches_gives_the_sums() -> Result<()> {
    let (mut ranks, _areas) = open()?;
    let (sum, copy) = (Collective::AllReduce, Collective::Broadcast { root: 0 });
    let burst = [(sum, LONG), (copy, LONG), (copy, LONG), (sum, SHORT), (copy, SHORT), (sum, SHORT), (sum, LONG)];
    for (collective, bytes) in burst {
        let call = SlotJobs { jobs: &[job(collective, bytes)], tensors: 1, own_number: &|_| 0 };
        for rank in &mut ranks {
            rank.calls.push(rank.engine.prepare_slots(&rank.slots, &call, &mut Uninterruptible)?);
        }
    }
    for Rank { stream, tensor, calls, .. } in &mut ranks {
        // SAFETY: all is held until the copies below have waited for the streams.
        calls.iter_mut().try_for_each(|call| unsafe { call.start([&[tensor.span()], &[]], stream.get(), None) })?;
    }

    let expected = Vec::from_iter((0..LONG).step_by(4).map(|byte| if byte < SHORT { 6 * 27 } else { 6 * 3 }));
    ranks.iter().for_each(|rank| assert_eq!(contents(&rank.tensor), Ok(expected.clone())));
    Ok(())
}

#[test]
#[ignore = "needs the stand-in for the driver"]
fn messages_go_round_a_ring() -> Result<()> {
    let (mut ranks, _areas) = open()?;
    let mut spares = vec![];
    for (me, Rank { engine, slots, stream, tensor, .. }) in ranks.iter_mut().enumerate() {
        // Each lane goes round its slots more than once.
        slots.most_tile_bytes = 256;
        spares.push(memory::allocate(Device::Gpu(me), LONG, &mut Uninterruptible)?);
        for (signature, [sent, received]) in [[&*tensor, &spares[me]], [&spares[me], &*tensor]].into_iter().enumerate()
        {
            let leg = |step: usize, memory: &Allocation| Leg {
                peer: (me + step) % RANKS,
                sends: step == 1,
                address: memory.address(),
                bytes: LONG,
                signature: signature as u32,
            };
            let mut call = engine.lay_out_messages(slots, &[leg(1, sent), leg(RANKS - 1, received)]);
            // SAFETY: all is held until the copies below have waited for the streams.
            unsafe { call.start([&[], &[]], stream.get(), None)? };
        }
    }
    for (me, rank) in ranks.iter().enumerate() {
        assert_eq!(contents(&rank.tensor)?, vec![((me + 1) % RANKS + 1) as i32; LONG / 4]);
    }
    Ok(())
}

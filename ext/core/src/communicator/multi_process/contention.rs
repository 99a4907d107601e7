//! The host engine under contention, with threads standing for processes. `bin/threadcheck` runs this under
//! ThreadSanitizer. The threads share nothing of the tests' own, so only the engine orders their accesses.

use crate::bootstrap::{BootstrapSettings, Job};
use crate::communicator::body::Body;
use crate::communicator::{Communicator, Kind, Method, Options, Pair, Request, shard_range};
use crate::control::segment::RING_ENTRIES;
use crate::memory::{self, Allocation, Device, Span};
use crate::settings::{Isolate, Settings};
use ignis_error::Error;
use ignis_plan::{Algorithm, DType};
use ignis_sys::caller::Uninterruptible;
use ignis_sys::os::process::{lock, random_bytes};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
enum Memory {
    /// Peers address it.
    Shared,
    /// It is staged.
    Private,
}

struct Tensor(Arc<Allocation>);

impl Tensor {
    fn new(memory: Memory, count: usize) -> Self {
        Self(match memory {
            Memory::Shared => memory::allocate(Device::Host, 4 * count, &mut Uninterruptible).unwrap(),
            Memory::Private => {
                let mut numbers = vec![0i32; count];
                let address = numbers.as_mut_ptr() as u64;
                // SAFETY: moving a vector leaves its elements where they are.
                unsafe { Allocation::adopt(numbers, address, 4 * count, Device::Host) }.into()
            }
        })
    }

    fn span(&self) -> Span {
        // SAFETY: every test keeps its tensors until the call is over.
        unsafe { self.0.span() }
    }

    fn numbers(&mut self) -> &mut [i32] {
        // SAFETY: between calls, the engine must leave a tensor to its owner. That is what is being tested.
        unsafe { std::slice::from_raw_parts_mut(self.0.address() as *mut i32, self.0.bytes() / 4) }
    }

    fn fill(&mut self, iteration: usize, rank: usize) {
        self.numbers().iter_mut().enumerate().for_each(|(index, place)| *place = number(iteration, rank, index));
    }

    #[track_caller]
    fn assert_holds(&mut self, expected: impl Fn(usize) -> i32) {
        let wrong = self.numbers().iter().enumerate().find(|&(index, &found)| found != expected(index));
        assert_eq!(wrong, None, "the first wrong element, with its index");
    }
}

fn number(iteration: usize, rank: usize, index: usize) -> i32 {
    ((iteration * 1009 + index + 1) * (2 * rank + 3)) as i32
}

fn sum(iteration: usize, ranks: Range<usize>, index: usize) -> i32 {
    ranks.map(|rank| number(iteration, rank, index)).sum()
}

fn options(ranks: usize, settings: Settings) -> Options {
    let devices = vec![Device::Host; ranks];
    Options { devices, timeout: TIMEOUT, reproducible: false, settings, trace: None, tuning: None }
}

fn request<'a>(kind: Kind<'a>, algorithm: Option<Algorithm>, inputs: &'a [Span], outputs: &'a [Span]) -> Request<'a> {
    let algorithm = algorithm.map(Method::BuiltIn);
    Request { outputs, dtype: Some(DType::Int32), algorithm, ..Request::new(kind, inputs) }
}

fn run(comm: &Communicator, kind: Kind, algorithm: Option<Algorithm>, inputs: &[Span], outputs: &[Span]) {
    comm.run(&request(kind, algorithm, inputs, outputs), &mut Uninterruptible).unwrap();
}

fn on_threads(count: usize, work: impl Fn(usize) + Sync) {
    let work = &work;
    std::thread::scope(|scope| (0..count).for_each(|index| _ = scope.spawn(move || work(index))));
}

/// Each has one rank.
fn as_processes(world_size: usize, settings: Settings, work: impl Fn(&Communicator, usize) + Sync) {
    let master = format!("@ignis-contention-{:x}", u128::from_ne_bytes(random_bytes().unwrap()));
    on_threads(world_size, |rank| {
        let bootstrap = BootstrapSettings {
            rank,
            world_size,
            master: master.clone(),
            job: Job { names: vec![String::new()], allocation: None },
            exits: None,
            is_spread: Some(false),
            version: String::new(),
            link_timeout: TIMEOUT,
            choices: vec![],
            keeps_address: false,
            secret: None,
        };
        let comm = Communicator::new(options(1, settings), Some(&bootstrap), &mut Uninterruptible).unwrap();
        work(&comm, rank);
        comm.destroy(&mut Uninterruptible).unwrap();
    });
}

/// The first call is prepared and the others repeat it, each on new values.
fn all_reduces(comm: &Communicator, algorithm: Option<Algorithm>, memory: Memory, count: usize, iterations: usize) {
    let ranks = &comm.ranks;
    let mut tensors = Vec::from_iter(ranks.devices.iter().map(|_| Tensor::new(memory, count)));
    let spans = Vec::from_iter(tensors.iter().map(Tensor::span));
    for iteration in 0..iterations {
        tensors.iter_mut().zip(ranks.first..).for_each(|(tensor, rank)| tensor.fill(iteration, rank));
        run(comm, Kind::AllReduce, algorithm, &spans, &[]);
        tensors.iter_mut().for_each(|tensor| tensor.assert_holds(|index| sum(iteration, 0..ranks.size, index)));
    }
}

/// In these, some ranks only give and others only take, so one may run ahead.
fn other_collectives(comm: &Communicator, algorithm: Option<Algorithm>, memory: Memory, count: usize) {
    let (rank, size) = (comm.ranks.first, comm.ranks.size);
    let (offset, share) = shard_range(count, size, rank);
    let [mut own, mut whole, mut shard] = [count, size * count, share].map(|count| Tensor::new(memory, count));
    for iteration in 0..4 {
        let root = iteration % 2;
        own.fill(iteration, rank);
        run(comm, Kind::AllGather, algorithm, &[own.span()], &[whole.span()]);
        whole.assert_holds(|index| number(iteration, index / count, index % count));

        own.fill(iteration + 4, rank);
        run(comm, Kind::ReduceScatter, algorithm, &[own.span()], &[shard.span()]);
        shard.assert_holds(|index| sum(iteration + 4, 0..size, offset + index));

        own.fill(iteration + 8, rank);
        run(comm, Kind::Reduce { root }, algorithm, &[own.span()], &[]);
        own.assert_holds(|index| sum(iteration + 8, if rank == root { 0..size } else { rank..rank + 1 }, index));

        own.fill(iteration + 12, rank);
        run(comm, Kind::Broadcast { root }, algorithm, &[own.span()], &[]);
        own.assert_holds(|index| number(iteration + 12, root, index));
    }
}

fn every_algorithm(processes: usize, settings: Settings, memory: Memory) {
    as_processes(processes, settings, |comm, _| {
        for &algorithm in Algorithm::ALL {
            for count in [2049, 9001] {
                all_reduces(comm, Some(algorithm), memory, count, 6);
            }
            other_collectives(comm, Some(algorithm), memory, 2500);
        }
    });
}

fn small_tiles() -> Settings {
    Settings { tile_bytes: Some(256), ..Settings::default() }
}

#[test]
fn communicators_share_the_thread_pool() {
    on_threads(2, |index| {
        let isolate = [Isolate::Off, Isolate::Contexts][index];
        let comm =
            Communicator::new(options(4, Settings { isolate, ..Settings::default() }), None, &mut Uninterruptible);
        for &algorithm in Algorithm::ALL {
            // Just enough traffic to wake the pool.
            all_reduces(comm.as_ref().unwrap(), Some(algorithm), Memory::Shared, (128 << 10) + 3, 3);
        }
    });
}

#[test]
fn small_inputs_go_inline() {
    as_processes(4, Settings::default(), |comm, _| {
        for count in [1, 100, 2048] {
            all_reduces(comm, None, Memory::Private, count, 100);
            other_collectives(comm, None, Memory::Private, count);
        }
    });
}

#[test]
fn processes_work_on_each_others_tensors() {
    every_algorithm(2, Settings::default(), Memory::Shared);
    every_algorithm(4, small_tiles(), Memory::Shared);
}

#[test]
fn processes_stage_private_tensors() {
    every_algorithm(2, Settings::default(), Memory::Private);
    every_algorithm(3, small_tiles(), Memory::Private);
}

#[test]
fn isolated_processes_stage_every_tensor() {
    every_algorithm(3, Settings { isolate: Isolate::Contexts, ..small_tiles() }, Memory::Shared);
}

#[test]
fn threads_take_over_each_others_pipelines() {
    as_processes(2, small_tiles(), |comm, _| {
        // A small machine would give each process one thread.
        match &mut *lock(&comm.shared.body) {
            Body::MultiProcess(multi) => multi.setup.resources.threads = 3,
            _ => panic!("the process is alone"),
        }
        all_reduces(comm, Some(Algorithm::Direct), Memory::Private, 50_000, 20);
    });
}

#[test]
fn messages_go_round_their_rings() {
    as_processes(3, Settings::default(), |comm, rank| {
        let (next, last) = (Pair { from: rank, to: (rank + 1) % 3 }, Pair { from: (rank + 2) % 3, to: rank });
        let mut tensors = [1, 50, 700].map(|count| [(); 2].map(|()| Tensor::new(Memory::Private, count)));
        for iteration in 0..RING_ENTRIES + 200 {
            let [sent, received] = &mut tensors[iteration % 3];
            sent.fill(iteration, rank);
            run(comm, Kind::Exchange { sends: &[next], recvs: &[last] }, None, &[sent.span()], &[received.span()]);
            received.assert_holds(|index| number(iteration, last.from, index));
        }
    });
}

#[test]
fn a_sender_runs_ahead_of_its_receiver() {
    as_processes(2, Settings::default(), |comm, rank| {
        let (pair, mut tensor) = (&[Pair { from: 0, to: 1 }], Tensor::new(Memory::Private, 300));
        for iteration in 0..3 * RING_ENTRIES {
            if rank == 0 {
                tensor.fill(iteration, 0);
                run(comm, Kind::Exchange { sends: pair, recvs: &[] }, None, &[tensor.span()], &[]);
            } else {
                run(comm, Kind::Exchange { sends: &[], recvs: pair }, None, &[], &[tensor.span()]);
                tensor.assert_holds(|index| number(iteration, 0, index));
            }
        }
    });
}

#[test]
fn queued_calls_mix_with_blocking_ones() {
    as_processes(3, small_tiles(), |comm, rank| {
        let mut tensors = [10, 3000, 5000].map(|count| Tensor::new(Memory::Shared, count));
        for iteration in 0..20 {
            let works = tensors.each_mut().map(|tensor| {
                tensor.fill(iteration, rank);
                comm.start(
                    request(Kind::AllReduce, None, &[tensor.span()], &[]),
                    Box::new(tensor.0.clone()),
                    Default::default(),
                )
                .unwrap()
            });
            if iteration % 2 == 0 {
                all_reduces(comm, None, Memory::Private, 7, 1);
            }
            for (tensor, work) in tensors.iter_mut().zip(works) {
                work.wait(&mut Uninterruptible).unwrap();
                tensor.assert_holds(|index| sum(iteration, 0..3, index));
            }
        }
    });
}

#[test]
fn a_process_that_refuses_does_not_wait() {
    as_processes(3, Settings::default(), |comm, rank| {
        for iteration in 0..60 {
            let reason = format!("reason {iteration}");
            if rank == iteration / 2 % 3 {
                comm.refuse(&reason, None, &mut Uninterruptible).unwrap();
            } else {
                let outcome = comm.barrier(comm.options.timeout, &mut Uninterruptible);
                assert!(matches!(&outcome, Err(Error::Mismatch(text)) if text.ends_with(&reason)), "{outcome:?}");
            }
        }
        all_reduces(comm, None, Memory::Shared, 3000, 2);
    });
}

#[test]
fn survivors_read_one_error_and_shrink() {
    for _ in 0..5 {
        as_processes(4, Settings::default(), |comm, rank| {
            if rank == 3 {
                return comm.abort();
            }
            let outcome = comm.barrier(comm.options.timeout, &mut Uninterruptible);
            assert!(matches!(&outcome, Err(Error::PeerLost { ranks, .. }) if *ranks == [3]), "{outcome:?}");
            let rest = comm.shrink(true, &mut Uninterruptible).unwrap();
            assert_eq!(rest.ranks.size, 3);
            all_reduces(&rest, None, Memory::Shared, 3000, 3);
        });
    }
}

#[test]
fn a_process_that_has_missed_a_growth_cannot_go_on_as_a_rival() {
    as_processes(3, Settings::default(), |comm, rank| {
        comm.barrier(TIMEOUT, &mut Uninterruptible).unwrap();
        if rank == 0 {
            let grown = Communicator::new(options(1, Settings::default()), None, &mut Uninterruptible).unwrap();
            comm.hand_over_to(&grown, &mut Uninterruptible).unwrap();
        } else {
            let refusal = comm.shrink(true, &mut Uninterruptible).err().map(|error| error.to_string());
            assert!(refusal.is_some_and(|text| text.contains("grown without this one")));
        }
    });
}

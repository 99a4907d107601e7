//! Every collective on host ranks, against plain loops. Small tiles let small inputs reach the pipelining.

use super::*;
use crate::memory::Span;
use crate::settings::Isolate;
use crate::settings::Settings;
use ignis_plan::{Algorithm, DType};
use ignis_sys::caller::Uninterruptible;
use proptest::prelude::*;

fn communicator(ranks: usize, proxied: bool, tile_bytes: usize) -> Communicator {
    let isolate = if proxied { Isolate::Contexts } else { Isolate::Off };
    let settings = Settings { isolate, tile_bytes: Some(tile_bytes), ..Settings::default() };
    Communicator::new(
        Options {
            devices: vec![Device::Host; ranks],
            timeout: Duration::MAX,
            reproducible: false,
            settings,
            trace: None,
            tuning: None,
        },
        None,
        &mut Uninterruptible,
    )
    .unwrap()
}

fn spans(tensors: &mut [Vec<i32>]) -> Vec<Span> {
    // SAFETY: every test keeps its vectors until the call has returned.
    tensors
        .iter_mut()
        .map(|tensor| unsafe { Span::new(tensor.as_mut_ptr() as u64, 4 * tensor.len(), Device::Host) })
        .collect()
}

fn request<'a>(kind: Kind<'a>, algorithm: Algorithm, inputs: &'a [Span], outputs: &'a [Span]) -> Request<'a> {
    Request {
        outputs,
        dtype: Some(DType::Int32),
        algorithm: Some(Method::BuiltIn(algorithm)),
        ..Request::new(kind, inputs)
    }
}

fn numbers(salt: usize, count: usize) -> Vec<i32> {
    (0..count).map(|index| ((salt + 1) * 1_000_003 + index * 7919).wrapping_mul(0x9e37_79b9) as i32).collect()
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn collectives_match_plain_loops(
        ranks in 1..10usize,
        count in 0..300usize,
        root in 0..10usize,
        algorithm in prop::sample::select(Algorithm::ALL),
        proxied: bool,
        tile_vectors in 1..9usize,
    ) {
        let (comm, root) = (communicator(ranks, proxied, 16 * tile_vectors), root % ranks);
        let run = |kind, mut inputs: Vec<Vec<i32>>, mut outputs: Vec<Vec<i32>>| {
            comm.run(&request(kind, algorithm, &spans(&mut inputs), &spans(&mut outputs)), &mut Uninterruptible).unwrap();
            (inputs, outputs)
        };
        let given: Vec<_> = (0..ranks).map(|rank| numbers(rank, count)).collect();
        let sum: Vec<i32> = (0..count).map(|index| given.iter().fold(0i32, |sum, tensor| sum.wrapping_add(tensor[index]))).collect();

        prop_assert_eq!(run(Kind::AllReduce, given.clone(), vec![]).0, vec![sum.clone(); ranks]);
        prop_assert_eq!(run(Kind::Broadcast { root }, given.clone(), vec![]).0, vec![given[root].clone(); ranks]);

        let mut reduced = given.clone();
        reduced[root] = sum.clone();
        prop_assert_eq!(run(Kind::Reduce { root }, given.clone(), vec![]).0, reduced);

        let mut shards: Vec<Vec<i32>> = sum.chunks(count.div_ceil(ranks).max(1)).map(<[i32]>::to_vec).collect();
        shards.resize(ranks, vec![]);
        let blank = |tensors: &[Vec<i32>]| tensors.iter().map(|tensor| vec![-1; tensor.len()]).collect::<Vec<_>>();
        prop_assert_eq!(run(Kind::ReduceScatter, given.clone(), blank(&shards)), (given, shards));

        let ragged: Vec<_> = (0..ranks * ranks).map(|pair| numbers(pair, count * pair % 97)).collect();
        let whole = vec![ragged[..ranks].concat(); ranks];
        prop_assert_eq!(run(Kind::AllGather, ragged[..ranks].to_vec(), blank(&whole)).1, whole);

        let turned: Vec<_> = (0..ranks * ranks).map(|pair| ragged[pair % ranks * ranks + pair / ranks].clone()).collect();
        prop_assert_eq!(run(Kind::AllToAll, ragged, blank(&turned)).1, turned);
    }

    #[test]
    fn refuses_exactly_the_overlaps_with_a_written_tensor(starts in prop::collection::vec(0..12usize, 3), root in 0..3usize) {
        let mut memory = [vec![0; 16]];
        let whole = spans(&mut memory)[0];
        let inputs: Vec<Span> = starts.iter().map(|start| whole.slice(4 * start, 16).unwrap()).collect();
        let overlaps = (0..3).any(|rank| rank != root && starts[rank].abs_diff(starts[root]) < 4);
        let outcome = communicator(3, false, 16).run(&request(Kind::Reduce { root }, Algorithm::Direct, &inputs, &[]), &mut Uninterruptible);
        prop_assert_eq!(matches!(outcome, Err(Error::Argument(text)) if text.contains("overlaps")), overlaps);
    }
}

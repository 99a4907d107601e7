use super::*;
use crate::communicator::{Explanation, Kind, Method, Planner};
use crate::memory::Device;
use crate::settings::Isolate;
use crate::transport;
use ignis_plan::cost::Demand;
use ignis_plan::{Algorithm, DType, Op, Reduction};
use proptest::prelude::*;

const NVSWITCH: &str = include_str!("../../../../spec/fixtures/topology/nvswitch.txt");
const TWO_SOCKETS: &str = include_str!("../../../../spec/fixtures/topology/two_sockets.txt");
const CUBE_MESH: &str = include_str!("../../../../spec/fixtures/topology/cube_mesh.txt");
const WORKSTATION: &str = include_str!("../../../../spec/fixtures/topology/workstation.txt");

fn ring_paths(matrix: &Matrix) -> Vec<Path> {
    let order = matrix.ring_order();
    let mut sorted = order.clone();
    sorted.sort_unstable();
    assert_eq!(sorted, matrix.ids());
    (0..order.len()).map(|at| matrix.path(order[at], order[(at + 1) % order.len()]).unwrap()).collect()
}

fn crossings(matrix: &Matrix, distance: Distance) -> usize {
    ring_paths(matrix).iter().filter(|path| path.distance == distance).count()
}

fn selector(text: &str, p2p: bool, ids: &[usize], isolate: Isolate) -> Selector {
    Selector::new(
        ids.iter().map(|&id| Device::Gpu(id)).collect(),
        Matrix::parse(text, p2p).unwrap(),
        isolate,
        transport::connect,
    )
}

fn explain(text: &str, p2p: bool, reproducible: bool, bytes: usize, dtype: DType) -> Explanation {
    let ids = Matrix::parse(text, p2p).unwrap().ids().to_vec();
    let mut planner = Planner::new(selector(text, p2p, &ids, Isolate::Off), reproducible, None, Default::default());
    planner.explain(Kind::AllReduce, bytes, None, Reduction { dtype, op: Op::Sum, scale: None }).unwrap()
}

#[test]
fn a_ring_crosses_between_sockets_twice_and_keeps_switches_together() {
    let matrix = Matrix::parse(TWO_SOCKETS, true).unwrap();
    assert_eq!((crossings(&matrix, Distance::System), crossings(&matrix, Distance::Switch)), (2, 4));
}

#[test]
fn a_ring_on_a_cube_mesh_takes_only_double_links() {
    assert_eq!(crossings(&Matrix::parse(CUBE_MESH, true).unwrap(), Distance::Nvlink(2)), 8);
}

#[test]
fn a_ring_keeps_the_given_order_where_all_are_equal() {
    assert_eq!(Matrix::parse(NVSWITCH, true).unwrap().ring_order(), [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(Matrix::default().ring_order(), [0usize; 0]);
}

#[test]
fn a_ring_of_32_visits_each_of_four_islands_once() {
    let path = |from: usize, to: usize| {
        let distance = if from % 4 == to % 4 { Distance::Nvlink(12) } else { Distance::System };
        Ok::<_, ()>(Path { distance, p2p: true, native_atomics: false })
    };
    assert_eq!(crossings(&Matrix::build(&(0..32).collect::<Vec<_>>(), path).unwrap(), Distance::System), 4);
}

#[test]
fn picks_each_pair_its_link() {
    let mixed = selector(TWO_SOCKETS, true, &[0, 0, 2, 1], Isolate::Off);
    assert_eq!([1, 2, 3].map(|to| mixed.link(0, to).name), ["device_memory", "pcie_p2p", "host_staged"]);
    assert_eq!(mixed.unit_of(), [0, 0, 1, 2]);
    assert_eq!(selector(NVSWITCH, true, &[0, 7], Isolate::Off).link(0, 1).name, "nvlink");
    assert_eq!(selector(NVSWITCH, true, &[0, 7], Isolate::Contexts).link(0, 1).name, "host_staged");
    assert_eq!(selector(WORKSTATION, false, &[0, 1], Isolate::Off).link(0, 1).name, "host_staged");
}

#[test]
fn isolation_makes_at_most_eight_units_of_a_gpu() {
    assert_eq!(selector(NVSWITCH, true, &[0; 3], Isolate::Streams).unit_of(), [0, 1, 2]);
    assert_eq!(selector(NVSWITCH, true, &[0; 64], Isolate::Streams).units(), 8);
}

#[test]
fn ranks_of_one_gpu_are_neighbours_in_the_ring() {
    assert_eq!(selector(WORKSTATION, true, &[0, 1, 0, 1], Isolate::Off).order(), [0, 2, 1, 3]);
}

#[test]
fn nvswitch_goes_direct_at_about_its_link_rate() {
    let large = explain(NVSWITCH, true, false, 1 << 30, DType::Float32);
    assert_eq!((large.algorithm, large.transports), (Method::DIRECT, vec!["nvlink"]));
    let wire_us = 2.0 * 7.0 / 8.0 * f64::from(1 << 30) / 450e3;
    assert!((1.0..1.05).contains(&(large.predicted_us / wire_us)), "{}", large.predicted_us);
}

#[test]
fn two_sockets_go_direct_when_small_and_round_the_ring_when_large() {
    let algorithm = |bytes| explain(TWO_SOCKETS, true, false, bytes, DType::Float32).algorithm;
    assert_eq!([1 << 10, 1 << 28].map(algorithm), [Algorithm::Direct, Algorithm::Ring].map(Method::BuiltIn));
}

#[test]
fn a_ring_is_never_chosen_at_the_cost_of_precision_or_reproducibility() {
    assert_eq!(explain(TWO_SOCKETS, true, false, 1 << 28, DType::BFloat16).algorithm, Method::DIRECT);
    assert_eq!(explain(TWO_SOCKETS, true, true, 1 << 28, DType::Float32).algorithm, Method::DIRECT);
}

#[test]
fn staging_is_predicted_slower_than_peer_access() {
    let [staged, mapped] = [false, true].map(|p2p| explain(WORKSTATION, p2p, false, 1 << 26, DType::Float32));
    assert_eq!(staged.transports, ["host_staged"]);
    assert!(staged.predicted_us > 2.0 * mapped.predicted_us);
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn any_cells_are_an_error_or_a_matrix_with_a_cost(
        size in 1..7usize,
        cells in prop::collection::vec("X|NV[0-9]{1,22}|NV[1-9]|PIX|PXB|PHB|NODE|SYS|SYS|PIX|GPU[0-9]{1,6}|\\PC{0,3}", 49),
        noise in "(\\PC|[\r\n\u{1b}\u{feff}]|GPU[0-9]){0,12}",
    ) {
        let row = |from: usize| (0..size).map(|to| if from == to { "X" } else { &cells[7 * from + to] }).collect::<Vec<_>>().join("\t");
        let rows = String::from_iter((0..size).map(|id| format!("GPU{id}\t{}\r\n", row(id))));
        let header = String::from_iter((0..size).map(|id| format!("\tGPU{id}")));
        for text in [format!("{header}\n{rows}{noise}"), format!("{noise}{header}\n{rows}"), noise.clone()] {
            match Matrix::parse(&text, true) {
                Ok(matrix) if matrix.ids().iter().copied().eq(0..size) => {
                    let cost = selector(&text, true, matrix.ids(), Isolate::Off).cost(&Demand::of_pairs(size, [(0, size - 1)]));
                    prop_assert!(cost.microseconds(1 << 20).is_finite() && matrix.ring_order().len() == size);
                }
                outcome => prop_assert!(matches!(outcome, Ok(_) | Err(ignis_error::Error::Topology(_)))),
            }
        }
    }

    #[test]
    fn a_damaged_table_is_an_error_or_a_whole_matrix(start in 0..700usize, length in 0..40usize, patch in "[ \t\nGPUNVX0-9]{0,6}") {
        let mut text = CUBE_MESH.to_string();
        text.replace_range(start.min(text.len())..(start + length).min(text.len()), &patch);
        match Matrix::parse(&text, true) {
            Ok(matrix) => prop_assert_eq!(matrix.ring_order().len(), matrix.ids().len()),
            Err(error) => prop_assert!(matches!(error, ignis_error::Error::Topology(_))),
        }
    }
}

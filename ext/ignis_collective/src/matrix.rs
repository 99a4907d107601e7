//! `Native::Matrix`: the paths behind `Topology::Matrix`.

use crate::errors::Result;
use crate::{gvl, names, wrapper};
use ignis_core::memory::Device;
use ignis_core::settings::{Isolate, is_peer_access_off};
use ignis_core::topology::{self, Selector};
use ignis_error::bail;
use ignis_plan::cost::Demand;
use ignis_plan::{Algorithm, Collective, KERNEL_RANKS};
use ignis_sys::gpu::DeviceManager;
use magnus::{Module, Object, RArray, RModule, Ruby, Symbol, Value, function, method};

#[magnus::wrap(class = "Ignis::Collective::Native::Matrix", free_immediately)]
pub struct Matrix(topology::Matrix);

/// The transport, performance rank, peer access, atomics and bandwidth.
type Path = (Symbol, usize, bool, bool, f64);

impl Matrix {
    fn discover(ruby: &Ruby, ids: Vec<usize>) -> Result<Self> {
        let peer_access = !is_peer_access_off()?;
        gvl::once(ruby, || topology::Matrix::discover(&DeviceManager::new(&ids), peer_access)).map(Self)
    }

    fn parse(text: String, p2p: bool) -> Result<Self> {
        Ok(Self(topology::Matrix::parse(&text, p2p)?))
    }

    fn subset(&self, ids: Vec<usize>) -> Result<Self> {
        Ok(Self(self.0.subset(DeviceManager::new(&ids).ids())?))
    }

    fn path(ruby: &Ruby, this: &Self, from: usize, to: usize) -> Option<Path> {
        let path = this.0.path(from, to)?;
        Some((
            ruby.to_symbol(path.interconnect().name()),
            path.performance_rank(),
            path.p2p,
            path.native_atomics,
            path.bandwidth_gbps(),
        ))
    }

    /// The cost model's time for an all-reduce of that many bytes on those GPUs.
    fn predict(ruby: &Ruby, this: &Self, ids: Vec<usize>, algorithm: Value, bytes: Value) -> Result<f64> {
        let (matrix, devices) = (this.0.subset(DeviceManager::new(&ids).ids())?, ids.iter().map(|&id| Device::Gpu(id)));
        let (selector, bytes) = (
            Selector::new(devices.collect(), matrix, Isolate::Off, ignis_core::transport::connect),
            names::natural(bytes, "A size")?,
        );
        let algorithm = names::ALGORITHMS.expect(ruby, algorithm, "algorithm")?.built_in().unwrap_or(Algorithm::Direct);
        if !(1..=KERNEL_RANKS).contains(&ids.len()) {
            bail!(Argument, "With GPUs, one node takes 1 to {KERNEL_RANKS} ranks");
        }
        let demand = || Demand::of(&algorithm.plan(Collective::AllReduce, selector.order()));
        gvl::once(ruby, || demand().map(|demand| selector.cost(&demand).microseconds(bytes)))
    }

    fn ring_order(ruby: &Ruby, this: &Self) -> RArray {
        ruby.ary_from_vec(this.0.ring_order())
    }
}

pub fn init(ruby: &Ruby, native: RModule) -> std::result::Result<(), magnus::Error> {
    let class = wrapper::define::<Matrix>(ruby, native, "Matrix")?;
    class.define_singleton_method("discover", function!(Matrix::discover, 1))?;
    class.define_singleton_method("parse", function!(Matrix::parse, 2))?;
    class.define_method("ids", method!(|this: &Matrix| this.0.ids().to_vec(), 0))?;
    class.define_method("subset", method!(Matrix::subset, 1))?;
    class.define_method("path", method!(Matrix::path, 2))?;
    class.define_method("predict", method!(Matrix::predict, 3))?;
    class.define_method("ring_order", method!(Matrix::ring_order, 0))?;
    Ok(())
}

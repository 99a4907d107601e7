//! What calls need and share: kernels, programs and working memory. Each is made on first use, before any
//! launch, so that a repeated call makes nothing.

use super::kernels::Module;
use super::peers::Peers;
use super::program::Programs;
use super::units::Units;
use crate::lru::Lru;
use crate::memory::{Allocation, Kind, Pool};
use crate::settings::Settings;
use ignis_error::Result;
use ignis_plan::Plan;
use ignis_sys::Caller;
use ignis_sys::gpu::Kernel;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Calls run one after another, so one allocation of each kind serves them all.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Scratch { unit: usize },
    Slots,
}

const KEPT_PROGRAMS: usize = 64;

/// The first is for long calls on few blocks. The last three are for a plan with more lanes than the GPU holds of the one before.
pub const BLOCK_SIZES: [usize; 5] = [1024, 256, 128, 64, 32];

#[derive(Clone, Copy)]
pub struct Loaded {
    pub kernel: Kernel,
    /// The blocks that fit on the GPU at once, for each of [`BLOCK_SIZES`].
    resident: [usize; BLOCK_SIZES.len()],
}

impl Loaded {
    pub fn resident_blocks(&self, threads: usize) -> usize {
        BLOCK_SIZES.iter().position(|&size| size == threads).map_or(0, |index| self.resident[index])
    }
}

pub struct Resources {
    pub units: Arc<Units>,
    pub settings: Settings,
    /// The working memory and programs of the call being prepared.
    pub held: Vec<Arc<Allocation>>,
    pub is_captured: bool,
    kernels: FxHashMap<Module, Arc<[Loaded]>>,
    programs: Lru<Arc<Plan>, Arc<Programs>>,
    memory: FxHashMap<Purpose, Arc<Allocation>>,
}

impl Resources {
    pub fn new(units: Units, settings: Settings) -> Self {
        Self {
            units: units.into(),
            settings,
            held: vec![],
            is_captured: false,
            kernels: Default::default(),
            programs: Lru::new(KEPT_PROGRAMS),
            memory: Default::default(),
        }
    }

    /// The module's kernel on each unit.
    pub fn kernels(&mut self, module: Module, caller: &mut dyn Caller) -> Result<Arc<[Loaded]>> {
        if let Some(kernels) = self.kernels.get(&module) {
            return Ok(kernels.clone());
        }
        // The driver's own wait in a load could be neither interrupted nor timed out.
        for (index, unit) in self.units.all.iter().enumerate().filter(|_| !self.is_captured) {
            let loaded = module.is_loaded(unit.context, self.settings.portable_kernels);
            if !loaded && !unit.context.synchronize(self.units.status.timeout, caller)? {
                return Err(self.units.timed_out(self.units.status.timeout, |late| late == index));
            }
        }
        let load = |context| {
            let kernel = module.load(context, self.settings.portable_kernels)?;
            Ok(Loaded { kernel, resident: BLOCK_SIZES.map(|threads| kernel.resident_blocks(threads).unwrap_or(0)) })
        };
        let kernels = caller.once(|| self.units.all.iter().map(|unit| load(unit.context)).collect())?;
        Ok(self.kernels.entry(module).or_insert(kernels).clone())
    }

    pub fn programs(
        &mut self,
        plan: &Arc<Plan>,
        peers: &mut dyn Peers,
        caller: &mut dyn Caller,
    ) -> Result<Arc<Programs>> {
        // Equal plans must count as one, since all processes have to upload at the same calls.
        let upload = || Programs::upload(plan, &self.units, peers, caller).map(Arc::new);
        let programs = self.programs.get_or_make(plan, upload)?;
        self.held.extend(programs.memory.iter().cloned());
        Ok(programs)
    }

    pub fn forget_programs(&mut self) {
        self.programs.clear();
    }

    /// The address of at least `bytes`, or 0 for none.
    pub fn memory(&mut self, purpose: Purpose, bytes: usize, caller: &mut dyn Caller) -> Result<u64> {
        Ok(self.allocation(purpose, bytes, caller)?.map_or(0, |memory| memory.address()))
    }

    pub fn allocation(
        &mut self,
        purpose: Purpose,
        bytes: usize,
        caller: &mut dyn Caller,
    ) -> Result<Option<Arc<Allocation>>> {
        if bytes == 0 {
            return Ok(None);
        }
        if self.memory.get(&purpose).is_none_or(|memory| memory.bytes() < bytes) {
            let kind = match purpose {
                Purpose::Scratch { unit } => Kind::Gpu(self.units.all[unit].context.device),
                Purpose::Slots => Kind::Pinned(self.units.all[0].context.device),
            };
            self.memory.remove(&purpose);
            self.memory.insert(purpose, caller.once(|| Pool::of(kind)?.allocate(bytes.next_power_of_two()))?);
        }
        let memory = &self.memory[&purpose];
        self.held.push(memory.clone());
        Ok(Some(memory.clone()))
    }
}

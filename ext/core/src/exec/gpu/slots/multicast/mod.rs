//! Calls through an NVSwitch. They are tiled calls whose slots are bound to a multicast object, so that one access folds or
//! writes a slot of every rank. Their headers and flags go through the mailboxes, as in any call through slots.

mod open;
mod trial;

use super::abi::SlotCall;
use super::prepare::Layout;
use super::tiled::{self, Locations, Room};
use super::{Areas, SlotJobs, SlotLaunches};
use crate::exec::gpu::{Engine, Module};
use crate::memory::Allocation;
use ignis_error::Result;
use ignis_plan::job::Job;
use ignis_plan::slots::{Operand, Protocol, Schedule};
use ignis_plan::{DType, Op, Reduction};
use ignis_sys::Caller;
use ignis_sys::gpu::{MulticastObject, Retired};
use std::sync::Arc;

/// Enough for 32 blocks to have tiles of 8 KiB among eight ranks.
const SLOTS_BYTES: usize = 16 << 20;

/// What a communicator keeps for such calls. Every launch must hold it.
pub struct Multicast {
    object: Retired<MulticastObject>,
    /// One for each of this process's units, which have a rank each.
    areas: Vec<Areas>,
    /// The mailboxes, unless they are those of a slot area.
    _mailboxes: Vec<Arc<Allocation>>,
    room: Room,
}

/// Why the switch cannot fold like that among so many ranks, without rounding more often than `:direct` does.
pub fn why_not_folded(Reduction { dtype, op, scale }: Reduction, ranks: usize) -> Option<String> {
    let (is_wide_integer, is_half) =
        (!dtype.is_float() && dtype.bytes() >= 4, dtype.is_float() && dtype.part().bytes() == 2);
    let can_fold = match op {
        Op::Sum => is_wide_integer || (dtype.is_float() && dtype.part().bytes() >= 2),
        Op::Avg => dtype.is_float() && dtype.part().bytes() >= 2,
        // What it makes of a NaN is not defined.
        Op::Min | Op::Max => is_wide_integer,
        Op::Prod => false,
    };
    // A bfloat16 has the exponents of the accumulator, so halving it rounds nothing more.
    let divides_exactly = dtype == DType::BFloat16 && ranks.is_power_of_two();
    if !can_fold {
        Some(format!("the switch has no :{op} of {dtype}"))
    } else if is_half && (scale.is_some() || (op == Op::Avg && !divides_exactly)) {
        Some(format!("the switch would round a sum to {dtype} before it is divided or scaled"))
    } else {
        None
    }
}

impl Multicast {
    /// `call` says where the tensors are.
    fn lay_out(&self, unit: usize, schedule: &Schedule, room: Room, call: &SlotJobs, parameter: SlotCall) -> Layout {
        let first_slot = &|operand: &Operand, _| match operand {
            Operand::Multicast(_) => self.object.address(),
            _ => self.object.copy(unit),
        };
        let locations = Locations { own_number: &|place| call.number_of(place), first_slot };
        let mut targets = schedule.batches.iter().flat_map(|batch| &batch.moves).flat_map(|step| &step.targets);
        let spreads = targets.any(|target| matches!(target, Operand::Multicast(_))).into();
        let layout = tiled::lay_out_schedule(schedule, room, &locations, SlotCall { spreads, ..parameter });
        Layout { module: Module::Multicast, ..layout }
    }
}

impl Engine {
    /// The launches of one of this process's units.
    pub fn prepare_multicast(
        &mut self,
        (multicast, unit): (&Multicast, usize),
        call: &SlotJobs,
        caller: &mut dyn Caller,
    ) -> Result<SlotLaunches> {
        let areas = &multicast.areas[unit];
        let lay_out = |job: &Job, parameter| {
            Ok(multicast.lay_out(unit, &areas.schedule(job, Protocol::Multicast)?, multicast.room, call, parameter))
        };
        self.prepare_layouts((unit, areas), call, &lay_out, caller)
    }
}

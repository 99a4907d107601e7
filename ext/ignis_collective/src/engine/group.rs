//! A `group` block, and the calls that lib/ collects in it.

use super::Engine;
use super::calls::{Ranks, Tensors, pin, read_scale};
use crate::errors::Result;
use crate::{gvl, names, work};
use ignis_core::communicator::{CallGroup, Request};
use ignis_error::bail;
use magnus::error::{ErrorType, Tag};
use magnus::rb_sys::AsRawValue;
use magnus::{Module, RArray, RClass, Ruby, TryConvert, Value, method};

/// A call's kind, inputs, outputs, ranks, size, op, scale and dtype, as `reduce` and `transfer` take them.
type Call = (Value, RArray, RArray, Value, Value, Value, Value, Value);

/// Yields, with `calls` among the open groups. Ruby's `ensure` could be interrupted, and leave the group open for good.
fn collect(ruby: &Ruby, this: &Engine, calls: Value) -> Result<Value> {
    this.open_groups.borrow_mut().push(calls.into());
    let outcome = ruby.yield_values(());
    this.open_groups.borrow_mut().retain(|&open| ruby.get_inner(open).as_raw() != calls.as_raw());
    let error = match outcome {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    // Nobody can tell which calls the other processes wait for.
    this.give_up();
    if let ErrorType::Jump(Tag::Break | Tag::Return) = error.error_type() {
        // SAFETY: this cancels the jump, which is not resumed.
        unsafe { rb_sys::rb_set_errinfo(ruby.qnil().as_raw()) };
        bail!(Communicator, "A group's block was left by break or return, so none of its calls were made");
    }
    Err(error.into())
}

/// `None` if there are none.
fn open_groups(ruby: &Ruby, this: &Engine) -> Option<RArray> {
    let groups = this.open_groups.borrow().clone();
    (!groups.is_empty()).then(|| ruby.ary_from_iter(groups))
}

fn run(ruby: &Ruby, this: &Engine, calls: RArray, streams: Value) -> Result<()> {
    let call = |index: usize| Call::try_convert(calls.entry(index as isize)?);
    let ranks = (0..calls.len()).map(|index| Ranks::read(call(index)?.3)).collect::<Result<Vec<_>>>()?;
    let mut requests = vec![];
    for (index, ranks) in ranks.iter().enumerate() {
        let (kind, .., op, scale, dtype) = call(index)?;
        let (op, scale, dtype) = (names::op(ruby, op)?, read_scale(ruby, scale)?, names::optional_dtype(ruby, dtype)?);
        requests.push(Request { op, scale, dtype, ..Request::new(ranks.kind(ruby, kind)?, &[]) });
    }

    let (_guard, communicator) = this.lock_for_call(ruby)?;
    let (pins, order, counts) = pin(ruby, &communicator, streams, false, |pins| {
        let add = |(index, request): (usize, &Request)| {
            let (_, inputs, outputs, _, size, ..) = call(index)?;
            let size = names::optional_natural(size, "A size in bytes")?;
            Tensors { kind: request.kind, inputs, outputs: Some(outputs), size }.add_to(pins, communicator.ranks.first)
        };
        requests.iter().enumerate().map(add).collect::<Result<Vec<_>>>()
    })?;
    let mut spans = pins.spans();
    for (request, counts) in requests.iter_mut().zip(counts) {
        [request.inputs, request.outputs] = counts.map(|count| spans.split_off(..count).unwrap_or_default());
    }
    communicator.check_capture(&order, None)?;
    let group = CallGroup::new(&requests, order, &communicator.ranks)?;
    let outcome = this.note(ruby, gvl::call_with(ruby, Some(&pins), |caller| communicator.run_group(&group, caller)));
    work::unpin_done(ruby);
    pins.finish(outcome)
}

pub fn init(class: RClass) -> std::result::Result<(), magnus::Error> {
    class.define_method("run_group", method!(run, 2))?;
    class.define_method("collect_group", method!(collect, 1))?;
    class.define_method("open_groups", method!(open_groups, 0))
}

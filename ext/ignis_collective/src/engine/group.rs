//! A `group` block, and the calls that lib/ collects in it.

use super::Engine;
use super::calls::{Parties, Tensors, pin, read_scale};
use crate::call_lock::is_in_trap_handler;
use crate::errors::Result;
use crate::names;
use ignis_core::communicator::{CallGroup, Request};
use ignis_error::bail;
use magnus::error::{ErrorType, Tag};
use magnus::rb_sys::{AsRawValue, FromRawValue};
use magnus::value::Opaque;
use magnus::{Module, RArray, RClass, Ruby, TryConvert, Value, gc, method};

/// A call's kind, inputs, outputs, ranks, size, op, scale and dtype, as `reduce` and `transfer` take them.
type Call = (Value, RArray, RArray, Value, Value, Value, Value, Value);

/// A `group` block that is running.
pub struct Open {
    /// What collects its calls, in lib/.
    calls: Opaque<Value>,
    fiber: Opaque<Value>,
    /// A trap handler runs in the main thread's fiber, but knows nothing of its group.
    is_in_trap_handler: bool,
}

impl Open {
    pub fn mark(&self, marker: &gc::Marker) {
        marker.mark(self.calls);
        marker.mark(self.fiber);
    }
}

fn current_fiber(_: &Ruby) -> Value {
    // SAFETY: this thread has the GVL.
    unsafe { Value::from_raw(rb_sys::rb_fiber_current()) }
}

/// Yields, with `calls` among the open groups. Ruby's `ensure` could be interrupted, and leave the group open for good.
fn collect(ruby: &Ruby, this: &Engine, calls: Value) -> Result<Value> {
    let open =
        Open { calls: calls.into(), fiber: current_fiber(ruby).into(), is_in_trap_handler: is_in_trap_handler(ruby)? };
    this.open_groups.borrow_mut().push(open);
    let outcome = ruby.yield_values(());
    // A group within a group has the same `calls`.
    let place =
        this.open_groups.borrow().iter().rposition(|open| ruby.get_inner(open.calls).as_raw() == calls.as_raw());
    if let Some(place) = place {
        this.open_groups.borrow_mut().remove(place);
    }
    let error = match outcome {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    // Nobody can tell which calls the other processes wait for.
    this.give_up_because("has left a group's block before its end".into());
    if let ErrorType::Jump(Tag::Break | Tag::Return) = error.error_type() {
        // SAFETY: this cancels the jump, which is not resumed.
        unsafe { rb_sys::rb_set_errinfo(ruby.qnil().as_raw()) };
        bail!(Communicator, "A group's block was left by break or return, so none of its calls were made");
    }
    Err(error.into())
}

/// What collects the calls of the code that is running, if it is in a group.
fn open_group(ruby: &Ruby, this: &Engine) -> Result<Option<Value>> {
    if this.open_groups.borrow().is_empty() {
        return Ok(None);
    }
    let (fiber, is_in_trap_handler) = (current_fiber(ruby).as_raw(), is_in_trap_handler(ruby)?);
    let is_own =
        |open: &&Open| ruby.get_inner(open.fiber).as_raw() == fiber && open.is_in_trap_handler == is_in_trap_handler;
    Ok(this.open_groups.borrow().iter().find(is_own).map(|open| ruby.get_inner(open.calls)))
}

fn run(ruby: &Ruby, this: &Engine, calls: RArray, streams: Value) -> Result<()> {
    let call = |index: usize| Call::try_convert(calls.entry(index as isize)?);
    let parties = (0..calls.len()).map(|index| Parties::read(call(index)?.3)).collect::<Result<Vec<_>>>()?;
    let mut requests = vec![];
    for (index, parties) in parties.iter().enumerate() {
        let (kind, .., op, scale, dtype) = call(index)?;
        let (op, scale, dtype) = (names::op(ruby, op)?, read_scale(ruby, scale)?, names::optional_dtype(ruby, dtype)?);
        let labels = parties.labels.clone();
        requests.push(Request { op, scale, dtype, labels, ..Request::new(parties.kind(ruby, kind)?, &[]) });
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
    let group = CallGroup::new(&requests, order.clone(), &communicator.ranks)?;
    for part in group.collectives().into_iter().chain(group.exchange()) {
        communicator.check_capture(&order, communicator.obstacle_to_graph(&part))?;
    }
    pins.finish(this.call_and_note(ruby, Some(&pins), |caller| communicator.run_group(&group, caller)))
}

pub fn init(class: RClass) -> std::result::Result<(), magnus::Error> {
    class.define_method("run_group", method!(run, 2))?;
    class.define_method("collect_group", method!(collect, 1))?;
    class.define_method("open_group", method!(open_group, 0))
}

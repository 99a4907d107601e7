//! `all_reduce_value` of a Float. If another rank has anything else, lib/ does the arithmetic.

use super::Attempt;
use crate::engine::Engine;
use crate::errors::{Result, namespace};
use crate::{gvl, values, work};
use ignis_plan::Op;
use ignis_reduce::scalar::fold_floats;
use magnus::value::ReprValue;
use magnus::{ExceptionClass, Float, IntoValue, Module, Ruby, Value};
use smallvec::SmallVec;

pub fn attempt(ruby: &Ruby, owner: Value, engine: &Engine, given: Value, op: Op) -> Attempt<Value> {
    let float = Float::from_value(given).filter(|_| engine.devices.len() == 1)?.to_f64();
    let (guard, communicator) = engine.try_lock(ruby)?;
    let (subject, line) = (values::subject(op), values::encode_float(float));
    let gathered = gvl::call(ruby, |caller| communicator.gather_bytes(&subject, line.as_bytes(), caller));
    work::unpin_done(ruby);
    drop(guard);
    Some(gathered.and_then(|lines| match fold(&lines, op) {
        Some(result) => Ok(result.into_value_with(ruby)),
        None => reduce_in_ruby(ruby, owner, engine, &lines, op),
    }))
}

/// `None` unless every line is a Float.
fn fold(lines: &[Vec<u8>], op: Op) -> Option<f64> {
    let floats: SmallVec<[f64; 16]> = lines.iter().map(|line| values::decode_float(line)).collect::<Option<_>>()?;
    fold_floats(&floats, op)
}

/// Every process finds a mismatch in the same lines. Any other exception is this one's alone, and it might repeat the call.
#[cold]
fn reduce_in_ruby(ruby: &Ruby, owner: Value, engine: &Engine, lines: &[Vec<u8>], op: Op) -> Result<Value> {
    let mismatch: ExceptionClass = namespace(ruby).const_get("MismatchError")?;
    let strings = ruby.ary_from_iter(lines.iter().map(|line| ruby.str_from_slice(line)));
    let outcome = owner.funcall("reduce_strings", (strings, ruby.to_symbol(op.name())));
    if outcome.as_ref().is_err_and(|error| !error.is_kind_of(mismatch)) {
        engine.give_up();
    }
    Ok(outcome?)
}

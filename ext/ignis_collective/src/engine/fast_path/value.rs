//! `all_reduce_value` of a Float. It sends the line that lib/'s `ValueCodec` would, since another rank may have an Integer.

use super::Attempt;
use crate::engine::Engine;
use crate::errors::{Result, namespace};
use crate::{gvl, work};
use ignis_plan::Op;
use magnus::value::ReprValue;
use magnus::{ExceptionClass, Float, IntoValue, Module, Ruby, Value};

pub fn attempt(ruby: &Ruby, owner: Value, engine: &Engine, given: Value, op: Op) -> Attempt<Value> {
    let float = Float::from_value(given).filter(|_| engine.devices.len() == 1)?.to_f64();
    let (guard, communicator) = (engine.call_lock.try_take(ruby)?, engine.started().ok()?);
    let subject = ["all_reduce_value with op :", op.name()].concat();
    let gathered = gvl::call(ruby, |caller| communicator.gather_bytes(&subject, &encode(float), caller));
    work::unpin_done(ruby);
    drop(guard);
    Some(gathered.and_then(|lines| match fold(&lines, op) {
        Some(result) => Ok(result.into_value_with(ruby)),
        None => reduce_in_ruby(ruby, owner, engine, &lines, op),
    }))
}

/// An `f`, and the bits in hexadecimal.
fn encode(float: f64) -> [u8; 17] {
    let digit = |place: usize| b"0123456789abcdef"[(float.to_bits() >> (64 - 4 * place) & 15) as usize];
    std::array::from_fn(|place| if place == 0 { b'f' } else { digit(place) })
}

fn decode(line: &[u8]) -> Option<f64> {
    u64::from_str_radix(str::from_utf8(line.strip_prefix(b"f")?).ok()?, 16).ok().map(f64::from_bits)
}

/// As lib/'s `ValueReduction` does. `None` unless every line is a Float.
fn fold(lines: &[Vec<u8>], op: Op) -> Option<f64> {
    let combine = |one: f64, other: f64| match op {
        Op::Sum | Op::Avg => one + other,
        Op::Prod => one * other,
        _ if one.is_nan() || other.is_nan() => f64::NAN,
        Op::Min => std::cmp::min_by(one, other, f64::total_cmp),
        Op::Max => std::cmp::max_by(one, other, f64::total_cmp),
    };
    let result = lines.iter().map(|line| decode(line)).reduce(|one, other| Some(combine(one?, other?)))??;
    Some(if op == Op::Avg { result / lines.len() as f64 } else { result })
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

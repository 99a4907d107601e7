//! Arrays of numbers to and from the bytes of a dtype.

use crate::errors::{Result, describe};
use crate::names;
use ignis_error::bail;
use ignis_reduce::scalar::{self, Number, Real};
use magnus::value::ReprValue;
use magnus::{Float, Integer, Object, RArray, RComplex, RModule, RString, Ruby, TryConvert, Value, function};

fn number(ruby: &Ruby, value: Value, index: usize) -> Result<Number> {
    if let Some(float) = Float::from_value(value) {
        return Ok(Number::Real(Real::Float(float.to_f64())));
    }
    if let Some(integer) = Integer::from_value(value)
        .and_then(|integer| integer.to_i64().map(i128::from).or_else(|_| integer.to_i128()).ok())
    {
        return Ok(Number::Real(Real::Integer(integer)));
    }
    if value.is_kind_of(ruby.class_true_class()) || value.is_kind_of(ruby.class_false_class()) {
        return Ok(Number::Bool(value.to_bool()));
    }
    if let Some(complex) = RComplex::from_value(value) {
        return Ok(Number::Complex(complex.real()?, complex.imag()?));
    }
    match value.is_kind_of(ruby.class_numeric()).then(|| f64::try_convert(value)) {
        Some(Ok(float)) => Ok(Number::Real(Real::Float(float))),
        _ => bail!(Argument, "Element {index} is {}, which is not a number", describe(value)),
    }
}

fn encode(ruby: &Ruby, values: RArray, dtype: Value) -> Result<RString> {
    let (dtype, count) = (names::dtype(ruby, dtype)?, values.len());
    let mut bytes = Vec::with_capacity(count * dtype.bytes());
    for index in 0..count {
        scalar::encode(dtype, number(ruby, values.entry(index as isize)?, index)?, &mut bytes)?;
    }
    Ok(ruby.str_from_slice(&bytes))
}

fn decode(ruby: &Ruby, binary: RString, dtype: Value) -> Result<RArray> {
    let (dtype, values) = (names::dtype(ruby, dtype)?, ruby.ary_new());
    // Making a number may start a collection, so the String is only ever read a piece at a time.
    const PIECE: usize = 1 << 16;
    for start in (0..binary.len()).step_by(PIECE) {
        // SAFETY: the bytes are copied at once.
        let piece = unsafe { binary.as_slice() }
            .get(start..)
            .unwrap_or_default()
            .chunks(PIECE)
            .next()
            .unwrap_or_default()
            .to_vec();
        for element in piece.chunks_exact(dtype.bytes()) {
            match scalar::decode(dtype, element) {
                Number::Real(Real::Float(float)) => values.push(float)?,
                Number::Real(Real::Integer(integer)) if integer < 0 => values.push(integer as i64)?,
                Number::Real(Real::Integer(integer)) => values.push(integer as u64)?,
                Number::Complex(real, imaginary) => {
                    values.push(RComplex::new(ruby.float_from_f64(real), ruby.float_from_f64(imaginary)))?
                }
                Number::Bool(truth) => values.push(truth)?,
            }
        }
        ruby.thread_check_ints()?;
    }
    Ok(values)
}

pub fn init(native: RModule) -> std::result::Result<(), magnus::Error> {
    native.define_singleton_method("encode", function!(encode, 2))?;
    native.define_singleton_method("decode", function!(decode, 2))
}

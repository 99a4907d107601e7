//! The numbers that a program holds: to and from single elements, and folded.

use crate::elements::{Accumulator, Brain, E4M3, E5M2, Element, Half};
use ignis_error::{Result, bail};
use ignis_plan::{DType, Op};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Real(Real),
    Complex(f64, f64),
    Bool(bool),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Real {
    Integer(i128),
    Float(f64),
}

impl Real {
    fn to_f64(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }
}

/// Appends the element nearest to `number`. An integer dtype takes only what it holds exactly.
pub fn encode(dtype: DType, number: Number, out: &mut Vec<u8>) -> Result<()> {
    match (number, dtype.is_complex()) {
        (Number::Complex(real, imaginary), true) => {
            [real, imaginary].into_iter().try_for_each(|part| encode_real(dtype.part(), Real::Float(part), out))
        }
        (Number::Bool(truth), _) if dtype == DType::Bool => encode_real(DType::UInt8, Real::Integer(truth.into()), out),
        (Number::Real(bit @ Real::Integer(0 | 1)), _) if dtype == DType::Bool => encode_real(DType::UInt8, bit, out),
        (_, _) if dtype == DType::Bool => bail!(Argument, "bool holds only true and false, or 1 and 0"),
        (Number::Complex(..), false) => bail!(Argument, "A complex number does not fit {dtype}"),
        (Number::Bool(truth), _) => bail!(Argument, "{truth} is not a number, and does not fit {dtype}"),
        (Number::Real(real), is_complex) => {
            encode_real(dtype.part(), real, out)?;
            if is_complex { encode_real(dtype.part(), Real::Float(0.0), out) } else { Ok(()) }
        }
    }
}

fn encode_real(dtype: DType, number: Real, out: &mut Vec<u8>) -> Result<()> {
    let bits = match dtype {
        DType::Float64 => number.to_f64().to_bits(),
        DType::Float32 => nearest_single(number).to_bits().into(),
        DType::Float16 => Half::narrow(odd_single(number)).into(),
        DType::BFloat16 => Brain::narrow(odd_single(number)).into(),
        DType::Float8E4M3 => E4M3::narrow(odd_single(number)).into(),
        DType::Float8E5M2 => E5M2::narrow(odd_single(number)).into(),
        _ => exact_integer(dtype, number)? as u64,
    };
    out.extend_from_slice(&bits.to_le_bytes()[..dtype.bytes()]);
    Ok(())
}

/// `element` is one element's bytes.
pub fn decode(dtype: DType, element: &[u8]) -> Number {
    if dtype.is_complex() {
        let (real, imaginary) = element.split_at(element.len() / 2);
        return Number::Complex(
            decode_real(dtype.part(), real).to_f64(),
            decode_real(dtype.part(), imaginary).to_f64(),
        );
    }
    if dtype == DType::Bool { Number::Bool(element != [0]) } else { Number::Real(decode_real(dtype, element)) }
}

fn decode_real(dtype: DType, element: &[u8]) -> Real {
    let mut padded = [0; 8];
    padded[..element.len()].copy_from_slice(element);
    let bits = u64::from_le_bytes(padded);
    let spare = 64 - 8 * dtype.bytes();
    match dtype {
        DType::Float64 => Real::Float(f64::from_bits(bits)),
        DType::Float32 => Real::Float(f32::from_bits(bits as u32).into()),
        DType::Float16 => Real::Float(Half::widen(bits as u16).into()),
        DType::BFloat16 => Real::Float(Brain::widen(bits as u16).into()),
        DType::Float8E4M3 => Real::Float(E4M3::widen(bits as u8).into()),
        DType::Float8E5M2 => Real::Float(E5M2::widen(bits as u8).into()),
        _ if is_signed(dtype) => Real::Integer(((bits << spare) as i64 >> spare).into()),
        _ => Real::Integer(bits.into()),
    }
}

fn is_signed(dtype: DType) -> bool {
    matches!(dtype, DType::Int64 | DType::Int32 | DType::Int16 | DType::Int8)
}

fn exact_integer(dtype: DType, number: Real) -> Result<i128> {
    let values = 1i128 << (8 * dtype.bytes());
    let range = if is_signed(dtype) { -values / 2..=values / 2 - 1 } else { 0..=values - 1 };
    let (integer, text) = match number {
        Real::Integer(integer) if range.contains(&integer) => return Ok(integer),
        Real::Integer(integer) => (None, integer.to_string()),
        Real::Float(float) => {
            (Some(float as i128).filter(|whole| float.fract() == 0.0 && range.contains(whole)), format!("{float:?}"))
        }
    };
    match integer {
        Some(integer) => Ok(integer),
        None => bail!(
            Argument,
            "{text} does not fit {dtype}, which holds whole numbers from {} to {}",
            range.start(),
            range.end()
        ),
    }
}

/// Folds in order, with the arithmetic of float64 tensors. `None` if there is nothing to fold.
pub fn fold_floats(floats: &[f64], op: Op) -> Option<f64> {
    let combine = match op {
        Op::Sum | Op::Avg => f64::plus,
        Op::Prod => f64::times,
        Op::Min => f64::least,
        Op::Max => f64::greatest,
    };
    let result = floats.iter().copied().reduce(combine)?;
    Some(if op == Op::Avg { result.over(floats.len() as u32) } else { result })
}

fn nearest_single(number: Real) -> f32 {
    match number {
        Real::Integer(integer) => integer as f32,
        Real::Float(float) => float as f32,
    }
}

/// Rounds to odd, so that rounding again to a narrower type gives what one rounding would.
fn odd_single(number: Real) -> f32 {
    let single = nearest_single(number);
    let error = match number {
        Real::Integer(integer) => (single.abs() as u128).partial_cmp(&integer.unsigned_abs()),
        Real::Float(float) => f64::from(single).abs().partial_cmp(&float.abs()),
    };
    match error {
        Some(std::cmp::Ordering::Greater) => f32::from_bits((single.to_bits() - 1) | 1),
        Some(std::cmp::Ordering::Less) => f32::from_bits(single.to_bits() | 1),
        _ => single,
    }
}

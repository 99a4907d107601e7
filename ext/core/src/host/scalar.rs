//! Single elements to and from the numbers that a program holds.

use super::elements::{Brain, E4M3, E5M2, Element, Half};
use crate::{DType, Result, bail};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

/// Appends the element nearest to `number`. An integer dtype takes only what it holds exactly.
pub fn encode(dtype: DType, number: Number, out: &mut Vec<u8>) -> Result<()> {
    let bits = match dtype {
        DType::Float64 => match number {
            Number::Integer(integer) => (integer as f64).to_bits(),
            Number::Float(float) => float.to_bits(),
        },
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
    let mut padded = [0; 8];
    padded[..element.len()].copy_from_slice(element);
    let bits = u64::from_le_bytes(padded);
    let spare = 64 - 8 * dtype.bytes();
    match dtype {
        DType::Float64 => Number::Float(f64::from_bits(bits)),
        DType::Float32 => Number::Float(f32::from_bits(bits as u32).into()),
        DType::Float16 => Number::Float(Half::widen(bits as u16).into()),
        DType::BFloat16 => Number::Float(Brain::widen(bits as u16).into()),
        DType::Float8E4M3 => Number::Float(E4M3::widen(bits as u8).into()),
        DType::Float8E5M2 => Number::Float(E5M2::widen(bits as u8).into()),
        _ if is_signed(dtype) => Number::Integer(((bits << spare) as i64 >> spare).into()),
        _ => Number::Integer(bits.into()),
    }
}

fn is_signed(dtype: DType) -> bool {
    matches!(dtype, DType::Int64 | DType::Int32 | DType::Int16 | DType::Int8)
}

fn exact_integer(dtype: DType, number: Number) -> Result<i128> {
    let values = 1i128 << (8 * dtype.bytes());
    let range = if is_signed(dtype) { -values / 2..=values / 2 - 1 } else { 0..=values - 1 };
    let (integer, text) = match number {
        Number::Integer(integer) if range.contains(&integer) => return Ok(integer),
        Number::Integer(integer) => (None, integer.to_string()),
        Number::Float(float) => {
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

fn nearest_single(number: Number) -> f32 {
    match number {
        Number::Integer(integer) => integer as f32,
        Number::Float(float) => float as f32,
    }
}

/// Rounds to odd, so that rounding again to a narrower type gives what one rounding would.
fn odd_single(number: Number) -> f32 {
    let single = nearest_single(number);
    let error = match number {
        Number::Integer(integer) => (single.abs() as u128).partial_cmp(&integer.unsigned_abs()),
        Number::Float(float) => f64::from(single).abs().partial_cmp(&float.abs()),
    };
    match error {
        Some(std::cmp::Ordering::Greater) => f32::from_bits((single.to_bits() - 1) | 1),
        Some(std::cmp::Ordering::Less) => f32::from_bits(single.to_bits() | 1),
        _ => single,
    }
}

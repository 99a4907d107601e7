//! The kernels' arithmetic, for float32, float64 and the integers.

use super::abi::Call;
use crate::report::{Result, violation};

const PROD: u32 = 1;
const MIN: u32 = 2;
const MAX: u32 = 3;
const AVG: u32 = 4;

macro_rules! fold {
    ($narrow:ty, $wide:ty, $sources:expr, $combine:expr, $finish:expr) => {{
        const SIZE: usize = size_of::<$narrow>();
        let element = |at: usize| {
            let numbers = $sources.iter().map(|source| <$narrow>::from_ne_bytes(source.as_chunks::<SIZE>().0[at]));
            let result = numbers.map(<$wide>::from).reduce($combine).expect("a move has a source");
            ($finish(result) as $narrow).to_ne_bytes()
        };
        (0..$sources[0].len() / SIZE).flat_map(element).collect()
    }};
}

/// An average divides, and a scale applies, only in a fold that `completes`.
pub fn fold(element: &str, call: &Call, completes: bool, sources: &[Vec<u8>]) -> Result<Vec<u8>> {
    let divisor = if completes && call.op == AVG { call.divisor } else { 1 };
    macro_rules! floats {
        ($float:ty) => {{
            let combine = |one: $float, other: $float| match call.op {
                PROD => one * other,
                MIN if !one.is_nan() && !other.is_nan() => std::cmp::min_by(one, other, <$float>::total_cmp),
                MAX if !one.is_nan() && !other.is_nan() => std::cmp::max_by(one, other, <$float>::total_cmp),
                _ => one + other,
            };
            let scale = if completes && call.scales != 0 { <$float>::from_bits(call.scale as _) } else { 1.0 };
            fold!($float, $float, sources, combine, |sum: $float| sum / divisor as $float * scale)
        }};
    }
    let combine = |one: i128, other: i128| match call.op {
        PROD => one.wrapping_mul(other),
        MIN => one.min(other),
        MAX => one.max(other),
        _ => one + other,
    };
    let divide = |sum: i128| sum / i128::from(divisor);
    Ok(match element {
        "Bytes" if sources.len() == 1 => sources[0].clone(),
        "Float32" => floats!(f32),
        "Float64" => floats!(f64),
        "Int8" => fold!(i8, i128, sources, combine, divide),
        "Int16" => fold!(i16, i128, sources, combine, divide),
        "Int32" => fold!(i32, i128, sources, combine, divide),
        "Int64" => fold!(i64, i128, sources, combine, divide),
        "UInt8" => fold!(u8, i128, sources, combine, divide),
        "UInt16" => fold!(u16, i128, sources, combine, divide),
        "UInt32" => fold!(u32, i128, sources, combine, divide),
        "UInt64" => fold!(u64, i128, sources, combine, divide),
        _ => violation!(NotSupported, "the stand-in does not fold {element}"),
    })
}

//! Each dtype: its accumulator, and how it widens and narrows. Gives the bits that kernels/elements.cuh
//! gives. Everything is free of branches and inlined, so that the loops in `fold` vectorize.

use crate::float16;
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use std::marker::PhantomData;

/// The elements that a fold keeps in registers at once.
pub const BLOCK: usize = 64;

pub trait Accumulator: Copy + Default {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn over(self, divisor: u32) -> Self;

    /// Only floats are ever scaled.
    #[inline(always)]
    fn scaled(self, _factor: f64) -> Self {
        self
    }
}

macro_rules! float_accumulator {
    ($($float:ty),+) => {$(
        impl Accumulator for $float {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self * other }
            /// The two orders differ only for zeros and NaN, where their union has the sign bit or is a NaN.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let (one, two) = (if self < other { self } else { other }, if other < self { other } else { self });
                Self::from_bits(one.to_bits() | two.to_bits())
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self { -(-self).least(-other) }
            #[inline(always)]
            fn over(self, divisor: u32) -> Self { self / divisor as Self }
            #[inline(always)]
            fn scaled(self, factor: f64) -> Self { self * factor as Self }
        }
    )+};
}
float_accumulator!(f32, f64);

macro_rules! integer_accumulator {
    ($($integer:ty),+) => {$(
        impl Accumulator for $integer {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn least(self, other: Self) -> Self { self.min(other) }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self { self.max(other) }
            #[inline(always)]
            fn over(self, divisor: u32) -> Self { (self as i128 / i128::from(divisor)) as Self }
        }
    )+};
}
integer_accumulator!(i8, i16, i32, i64, i128, u8, u16, u32, u64);

pub trait Element {
    type Bits: Copy + Default;
    type Wide: Accumulator;

    fn widen(bits: Self::Bits) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self::Bits;

    /// `HAS_F16` says that the running code may use the instructions of [`float16`].
    #[inline(always)]
    fn widen_block<const HAS_F16: bool>(bits: &[Self::Bits; BLOCK]) -> [Self::Wide; BLOCK] {
        convert(bits, Self::widen)
    }

    #[inline(always)]
    fn narrow_block<const HAS_F16: bool>(wide: &[Self::Wide; BLOCK]) -> [Self::Bits; BLOCK] {
        convert(wide, Self::narrow)
    }
}

#[inline(always)]
fn convert<A: Copy, B: Copy + Default>(from: &[A; BLOCK], each: impl Fn(A) -> B) -> [B; BLOCK] {
    let mut to = [B::default(); BLOCK];
    for index in 0..BLOCK {
        to[index] = each(from[index]);
    }
    to
}

/// A type that is its own accumulator.
pub struct Plain<T>(PhantomData<T>);

impl<T: Accumulator> Element for Plain<T> {
    type Bits = T;
    type Wide = T;

    #[inline(always)]
    fn widen(bits: T) -> T {
        bits
    }

    #[inline(always)]
    fn narrow(wide: T) -> T {
        wide
    }
}

/// An integer on its way to an exact mean. A double holds the sum of narrow ones exactly, and their
/// quotient is too far from the next integer for rounding to reach it.
pub struct Averaged<T>(PhantomData<T>);

macro_rules! averaged {
    ($wide:ty, $truncate:path: $($integer:ty),+) => {$(
        impl Element for Averaged<$integer> {
            type Bits = $integer;
            type Wide = $wide;
            #[inline(always)]
            fn widen(bits: $integer) -> $wide { bits.into() }
            #[inline(always)]
            fn narrow(wide: $wide) -> $integer { $truncate(wide) as $integer }
        }
    )+};
}
averaged!(f64, truncate: i8, i16, i32, u8, u16);
averaged!(f64, f64::from: u32);
averaged!(i128, i128::from: i64, u64);

/// Unlike `as`, this vectorizes.
#[inline(always)]
fn truncate(number: f64) -> i32 {
    let number = if number > i32::MIN.into() { number } else { i32::MIN.into() };
    let number = if number < i32::MAX.into() { number } else { i32::MAX.into() };
    // SAFETY: the number is now within range, and no NaN.
    unsafe { number.to_int_unchecked() }
}

pub struct Half;

impl Element for Half {
    type Bits = u16;
    type Wide = f32;

    fn widen(bits: u16) -> f32 {
        f16::from_bits(bits).to_f32()
    }

    fn narrow(wide: f32) -> u16 {
        f16::from_f32(wide).to_bits()
    }

    #[inline(always)]
    fn widen_block<const HAS_F16: bool>(bits: &[u16; BLOCK]) -> [f32; BLOCK] {
        let mut wide = [0.0; BLOCK];
        if HAS_F16 {
            for (to, from) in wide.as_chunks_mut().0.iter_mut().zip(bits.as_chunks().0) {
                // SAFETY: the caller runs with those instructions.
                *to = unsafe { float16::widen(*from) };
            }
        } else {
            bits.reinterpret_cast::<f16>().convert_to_f32_slice(&mut wide);
        }
        wide
    }

    #[inline(always)]
    fn narrow_block<const HAS_F16: bool>(wide: &[f32; BLOCK]) -> [u16; BLOCK] {
        let mut bits = [0; BLOCK];
        if HAS_F16 {
            for (to, from) in bits.as_chunks_mut().0.iter_mut().zip(wide.as_chunks().0) {
                // SAFETY: the caller runs with those instructions.
                *to = unsafe { float16::narrow(*from) };
            }
        } else {
            bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(wide);
        }
        bits
    }
}

/// Drops the low bits, rounding to nearest even.
#[inline(always)]
fn round_off(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
}

pub struct Brain;

impl Element for Brain {
    type Bits = u16;
    type Wide = f32;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> u16 {
        (if wide.is_nan() { 0x7fff } else { round_off(wide.to_bits(), 16) }) as u16
    }
}

/// Eight bits, `FRACTION` of them the fraction. `LARGEST` is the code of the largest finite value.
pub struct Float8<const FRACTION: u32, const LARGEST: u32>;
pub type E4M3 = Float8<3, 0x7e>;
pub type E5M2 = Float8<2, 0x7b>;

impl<const FRACTION: u32, const LARGEST: u32> Float8<FRACTION, LARGEST> {
    const BIAS: u32 = (1 << (6 - FRACTION)) - 1;
    const REBIAS: u32 = (127 - Self::BIAS) << 23;
    /// A float whose last place is the smallest denormal, so that denormals are its low bits.
    const ALIGNER: u32 = (127 + 24 - Self::BIAS - FRACTION) << 23;
}

impl<const FRACTION: u32, const LARGEST: u32> Element for Float8<FRACTION, LARGEST> {
    type Bits = u8;
    type Wide = f32;

    #[inline(always)]
    fn widen(bits: u8) -> f32 {
        let code = u32::from(bits) & 0x7f;
        let denormal = (f32::from_bits(Self::ALIGNER + code) - f32::from_bits(Self::ALIGNER)).to_bits();
        let finite = if code < 1 << FRACTION { denormal } else { (code << (23 - FRACTION)) + Self::REBIAS };
        // Only e5m2 has an infinity, 0x7c.
        let special = if code == 0x7c { f32::INFINITY } else { f32::NAN }.to_bits();
        f32::from_bits(if code > LARGEST { special } else { finite } | (u32::from(bits) & 0x80) << 24)
    }

    /// Shifted up, the code is a float16 but for its bias and e4m3's NaN.
    #[inline(always)]
    fn widen_block<const HAS_F16: bool>(bits: &[u8; BLOCK]) -> [f32; BLOCK] {
        if !HAS_F16 {
            return convert(bits, Self::widen);
        }
        let as_half = |bits: u8| {
            let code = u16::from(bits) & 0x7f;
            (if code == 0x7f { 0x7e00 } else { code << (10 - FRACTION) }) | (u16::from(bits) & 0x80) << 8
        };
        convert(&Half::widen_block::<HAS_F16>(&convert(bits, as_half)), |wide| wide * (1 << (15 - Self::BIAS)) as f32)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> u8 {
        let size = (wide.to_bits() & 0x7fff_ffff).min((LARGEST << (23 - FRACTION)) + Self::REBIAS);
        let denormal = (f32::from_bits(size) + f32::from_bits(Self::ALIGNER)).to_bits() - Self::ALIGNER;
        let normal = round_off(size.wrapping_sub(Self::REBIAS), 23 - FRACTION);
        let code = if size < Self::REBIAS + (1 << 23) { denormal } else { normal };
        (if wide.is_nan() { 0x7f } else { code | (wide.to_bits() >> 24 & 0x80) }) as u8
    }
}

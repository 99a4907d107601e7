//! The one data loop on the host: folds sources in order, or copies the only one, into every target.

use super::elements::{Accumulator, Averaged, BLOCK, Brain, E4M3, E5M2, Element, Half, Plain};
use crate::dtype::{Reduction, Scale};
use crate::{DType, Op};
use multiversion::multiversion;
use multiversion::target::{match_target, target_cfg_f};

pub struct Move<'a> {
    pub sources: &'a [u64],
    pub targets: &'a [u64],
    pub bytes: usize,
    pub reduction: Option<Reduction>,
    /// The number of ranks, if the fold has every rank's share. An average divides then, and a scale applies.
    pub completes: Option<u32>,
}

impl Move<'_> {
    /// # Safety
    /// Every address must be valid for `bytes`. A target may be a source, but not overlap one in part.
    pub unsafe fn run(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.reduction.filter(|_| self.sources.len() > 1 || self.factor().is_some()) {
                Some(reduction) => select(reduction)(self),
                None => self.targets.iter().for_each(|&target| copy_bytes(target, self.sources[0], self.bytes)),
            }
        }
    }

    fn divisor(&self) -> Option<u32> {
        self.completes.filter(|_| self.reduction.is_some_and(|reduction| reduction.op == Op::Avg))
    }

    fn factor(&self) -> Option<f64> {
        self.completes.and(self.reduction?.scale).map(Scale::factor)
    }
}

/// # Safety
/// Both ranges must be valid, and either apart or the same.
pub unsafe fn copy_bytes(target: u64, source: u64, bytes: usize) {
    if target != source && bytes > 0 {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy_nonoverlapping(source as *const u8, target as *mut u8, bytes) }
    }
}

const ADD: u8 = 0;
const MULTIPLY: u8 = 1;
const LEAST: u8 = 2;
const GREATEST: u8 = 3;

fn select(Reduction { dtype, op, .. }: Reduction) -> unsafe fn(&Move) {
    fn by_op<E: Element, Mean: Element>(op: Op) -> unsafe fn(&Move) {
        match op {
            Op::Sum => fold::<E, ADD>,
            Op::Prod => fold::<E, MULTIPLY>,
            Op::Min => fold::<E, LEAST>,
            Op::Max => fold::<E, GREATEST>,
            Op::Avg => fold::<Mean, ADD>,
        }
    }
    match dtype {
        DType::Float64 | DType::Complex128 => by_op::<Plain<f64>, Plain<f64>>(op),
        DType::Float32 | DType::Complex64 => by_op::<Plain<f32>, Plain<f32>>(op),
        DType::Float16 | DType::Complex32 => by_op::<Half, Half>(op),
        DType::BFloat16 => by_op::<Brain, Brain>(op),
        DType::Float8E4M3 => by_op::<E4M3, E4M3>(op),
        DType::Float8E5M2 => by_op::<E5M2, E5M2>(op),
        DType::Int64 => by_op::<Plain<i64>, Averaged<i64>>(op),
        DType::Int32 => by_op::<Plain<i32>, Averaged<i32>>(op),
        DType::Int16 => by_op::<Plain<i16>, Averaged<i16>>(op),
        DType::Int8 => by_op::<Plain<i8>, Averaged<i8>>(op),
        DType::UInt64 => by_op::<Plain<u64>, Averaged<u64>>(op),
        DType::UInt32 => by_op::<Plain<u32>, Averaged<u32>>(op),
        DType::UInt16 => by_op::<Plain<u16>, Averaged<u16>>(op),
        DType::UInt8 | DType::Bool => by_op::<Plain<u8>, Averaged<u8>>(op),
    }
}

/// The vector instructions that folds use on this processor.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+f16c", "x86_64+avx2+f16c"))]
pub fn instruction_set() -> &'static str {
    match_target! {
        "x86_64+avx512f" => "AVX-512",
        "x86_64+avx2" => "AVX2",
        _ => if cfg!(target_arch = "aarch64") { "NEON" } else { "baseline" },
    }
}

/// Compiled once for each target, and chosen at run time. NEON is part of every 64-bit Arm target.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+f16c", "x86_64+avx2+f16c"))]
unsafe fn fold<E: Element, const OP: u8>(work: &Move) {
    const F16C: bool = target_cfg_f!(target_feature = "f16c");
    let block_bytes = BLOCK * size_of::<E::Bits>();
    let (whole, ending) = (work.bytes - work.bytes % block_bytes, (work.divisor(), work.factor()));
    // SAFETY: each block lies within `bytes`, which `Move::run` vouches for.
    unsafe {
        for offset in (0..whole).step_by(block_bytes) {
            fold_block::<E, OP, F16C>(work, ending, offset, block_bytes);
        }
        if whole < work.bytes {
            fold_block::<E, OP, F16C>(work, ending, whole, work.bytes - whole);
        }
    }
}

/// Reads the block of every source before it writes any target, since targets are often sources.
#[inline(always)]
unsafe fn fold_block<E: Element, const OP: u8, const F16C: bool>(
    work: &Move,
    (divisor, factor): (Option<u32>, Option<f64>),
    offset: usize,
    bytes: usize,
) {
    // SAFETY: the caller's promise. No address need be aligned.
    let mut wide = unsafe { read::<E, F16C>(work.sources[0] + offset as u64, bytes) };
    for &source in &work.sources[1..] {
        // SAFETY: as above.
        let next = unsafe { read::<E, F16C>(source + offset as u64, bytes) };
        for (sum, &next) in wide.iter_mut().zip(&next) {
            *sum = match OP {
                ADD => sum.plus(next),
                MULTIPLY => sum.times(next),
                LEAST => sum.least(next),
                _ => sum.greatest(next),
            };
        }
    }
    if let (ADD, Some(divisor)) = (OP, divisor) {
        for sum in &mut wide {
            *sum = sum.over(divisor);
        }
    }
    if let Some(factor) = factor {
        for sum in &mut wide {
            *sum = sum.scaled(factor);
        }
    }
    let bits = E::narrow_block::<F16C>(&wide);
    for &target in work.targets {
        // SAFETY: as above.
        unsafe { std::ptr::copy_nonoverlapping(bits.as_ptr().cast(), (target as *mut u8).add(offset), bytes) };
    }
}

#[inline(always)]
unsafe fn read<E: Element, const F16C: bool>(address: u64, bytes: usize) -> [E::Wide; BLOCK] {
    let mut bits = [E::Bits::default(); BLOCK];
    // SAFETY: the caller's promise, and `bytes` is at most a block.
    unsafe { std::ptr::copy_nonoverlapping(address as *const u8, bits.as_mut_ptr().cast(), bytes) };
    E::widen_block::<F16C>(&bits)
}

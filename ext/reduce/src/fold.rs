//! The one data loop on the host: folds sources in order, or copies the only one, into every target.

use crate::elements::{Accumulator, Averaged, BLOCK, Brain, E4M3, E5M2, Element, Half, Plain};
use ignis_plan::{DType, Op, Reduction, Scale};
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

/// Which operands of a fold of narrow floats are partial results in float32.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Widths {
    /// A bit for each of the first 64. Any others are narrow.
    pub sources: u64,
    pub targets: bool,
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

    /// # Safety
    /// As for [`Self::run`]. A wide operand must be valid for as many float32 elements as the move has.
    pub unsafe fn run_with(&self, widths: Option<Widths>) {
        fn by_op<E: Element<Wide = f32>>(op: Op) -> unsafe fn(&Move, Widths) {
            if op == Op::Prod { fold_mixed::<E, MULTIPLY> } else { fold_mixed::<E, ADD> }
        }
        let Some((widths, Reduction { dtype, op, .. })) = widths.zip(self.reduction) else {
            // SAFETY: the caller's promise.
            return unsafe { self.run() };
        };
        let fold = match dtype.part() {
            DType::BFloat16 => by_op::<Brain>(op),
            DType::Float8E4M3 => by_op::<E4M3>(op),
            DType::Float8E5M2 => by_op::<E5M2>(op),
            _ => by_op::<Half>(op),
        };
        // SAFETY: the caller's promise.
        unsafe { fold(self, widths) }
    }

    pub fn divisor(&self) -> Option<u32> {
        self.completes.filter(|_| self.reduction.is_some_and(|reduction| reduction.op == Op::Avg))
    }

    pub fn factor(&self) -> Option<f64> {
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
    const HAS_F16: bool = target_cfg_f!(target_feature = "f16c") || cfg!(target_arch = "aarch64");
    let block_bytes = BLOCK * size_of::<E::Bits>();
    let (whole, ending) = (work.bytes - work.bytes % block_bytes, (work.divisor(), work.factor()));
    // SAFETY: each block lies within `bytes`, which `Move::run` vouches for.
    unsafe {
        for offset in (0..whole).step_by(block_bytes) {
            fold_block::<E, OP, HAS_F16>(work, ending, offset, block_bytes);
        }
        if whole < work.bytes {
            fold_block::<E, OP, HAS_F16>(work, ending, whole, work.bytes - whole);
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+f16c", "x86_64+avx2+f16c"))]
unsafe fn fold_mixed<E: Element<Wide = f32>, const OP: u8>(work: &Move, widths: Widths) {
    const HAS_F16: bool = target_cfg_f!(target_feature = "f16c") || cfg!(target_arch = "aarch64");
    let (count, ending) = (work.bytes / size_of::<E::Bits>(), (work.divisor(), work.factor()));
    let whole = count - count % BLOCK;
    // SAFETY: each block lies within the elements that `Move::run_with` vouches for.
    unsafe {
        for first in (0..whole).step_by(BLOCK) {
            fold_mixed_block::<E, OP, HAS_F16>(work, widths, ending, first, BLOCK);
        }
        if whole < count {
            fold_mixed_block::<E, OP, HAS_F16>(work, widths, ending, whole, count - whole);
        }
    }
}

/// The divisor and the factor, if a fold has them.
type Ending = (Option<u32>, Option<f64>);

/// Reads the block of every source before it writes any target, since targets are often sources.
#[inline(always)]
unsafe fn fold_block<E: Element, const OP: u8, const HAS_F16: bool>(
    work: &Move,
    ending: Ending,
    offset: usize,
    bytes: usize,
) {
    // SAFETY: the caller's promise. No address need be aligned.
    unsafe {
        let mut wide = read::<E, HAS_F16>(work.sources[0] + offset as u64, bytes);
        for &source in &work.sources[1..] {
            combine::<_, OP>(&mut wide, &read::<E, HAS_F16>(source + offset as u64, bytes));
        }
        end::<_, OP>(&mut wide, ending);
        write(&E::narrow_block::<HAS_F16>(&wide), work.targets, offset, bytes);
    }
}

#[inline(always)]
unsafe fn fold_mixed_block<E: Element<Wide = f32>, const OP: u8, const HAS_F16: bool>(
    work: &Move,
    widths: Widths,
    ending: Ending,
    first: usize,
    count: usize,
) {
    let (narrow, mut wide) = (size_of::<E::Bits>(), [if OP == ADD { -0.0 } else { 1.0 }; BLOCK]);
    // SAFETY: the caller's promise.
    unsafe {
        for (index, &source) in work.sources.iter().enumerate() {
            let next = match widths.sources.unbounded_shr(index as u32) & 1 {
                1 => read::<Plain<f32>, HAS_F16>(source + 4 * first as u64, 4 * count),
                _ => read::<E, HAS_F16>(source + (narrow * first) as u64, narrow * count),
            };
            combine::<_, OP>(&mut wide, &next);
        }
        end::<_, OP>(&mut wide, ending);
        if widths.targets {
            write(&wide, work.targets, 4 * first, 4 * count);
        } else {
            write(&E::narrow_block::<HAS_F16>(&wide), work.targets, narrow * first, narrow * count);
        }
    }
}

#[inline(always)]
fn combine<A: Accumulator, const OP: u8>(wide: &mut [A; BLOCK], next: &[A; BLOCK]) {
    for (sum, &next) in wide.iter_mut().zip(next) {
        *sum = match OP {
            ADD => sum.plus(next),
            MULTIPLY => sum.times(next),
            LEAST => sum.least(next),
            _ => sum.greatest(next),
        };
    }
}

#[inline(always)]
fn end<A: Accumulator, const OP: u8>(wide: &mut [A; BLOCK], (divisor, factor): Ending) {
    if let (ADD, Some(divisor)) = (OP, divisor) {
        for sum in &mut *wide {
            *sum = sum.over(divisor);
        }
    }
    if let Some(factor) = factor {
        for sum in wide {
            *sum = sum.scaled(factor);
        }
    }
}

#[inline(always)]
unsafe fn write<T>(block: &[T; BLOCK], targets: &[u64], offset: usize, bytes: usize) {
    for &target in targets {
        // SAFETY: the caller's promise, and `bytes` is at most a block.
        unsafe { std::ptr::copy_nonoverlapping(block.as_ptr().cast(), (target as *mut u8).add(offset), bytes) };
    }
}

#[inline(always)]
unsafe fn read<E: Element, const HAS_F16: bool>(address: u64, bytes: usize) -> [E::Wide; BLOCK] {
    let mut bits = [E::Bits::default(); BLOCK];
    // SAFETY: the caller's promise, and `bytes` is at most a block.
    unsafe { std::ptr::copy_nonoverlapping(address as *const u8, bits.as_mut_ptr().cast(), bytes) };
    E::widen_block::<HAS_F16>(&bits)
}

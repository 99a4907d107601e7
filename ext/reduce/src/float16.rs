//! The processor's conversions between float16 and float32, eight at a time and rounding to nearest even.
//!
//! # Safety
//! On x86-64 the caller must run with F16C. Every 64-bit Arm processor has its instructions.

pub use instructions::{narrow, widen};

#[cfg(target_arch = "x86_64")]
mod instructions {
    use bytemuck::cast;
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    #[inline(always)]
    pub unsafe fn widen(bits: [u16; 8]) -> [f32; 8] {
        // SAFETY: the caller's promise.
        cast(unsafe { _mm256_cvtph_ps(cast(bits)) })
    }

    #[inline(always)]
    pub unsafe fn narrow(wide: [f32; 8]) -> [u16; 8] {
        // SAFETY: the caller's promise.
        cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(wide)) })
    }
}

/// The intrinsics for these need a later Rust than ours. The `half` crate has them behind a check at run time, which
/// costs a call for every four elements.
#[cfg(target_arch = "aarch64")]
mod instructions {
    use std::arch::aarch64::{float32x4_t, uint16x8_t};
    use std::arch::asm;
    use std::mem::transmute;

    #[inline(always)]
    pub unsafe fn widen(bits: [u16; 8]) -> [f32; 8] {
        let (low, high): (float32x4_t, float32x4_t);
        // SAFETY: the instructions touch only these registers, and any bits are valid in each of the types.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {bits:v}.4h",
                "fcvtl2 {high:v}.4s, {bits:v}.8h",
                bits = in(vreg) transmute::<[u16; 8], uint16x8_t>(bits),
                low = out(vreg) low,
                high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
            transmute::<[float32x4_t; 2], [f32; 8]>([low, high])
        }
    }

    #[inline(always)]
    pub unsafe fn narrow(wide: [f32; 8]) -> [u16; 8] {
        let bits: uint16x8_t;
        // SAFETY: as above.
        unsafe {
            let [low, high] = transmute::<[f32; 8], [float32x4_t; 2]>(wide);
            asm!(
                "fcvtn {bits:v}.4h, {low:v}.4s",
                "fcvtn2 {bits:v}.8h, {high:v}.4s",
                low = in(vreg) low,
                high = in(vreg) high,
                bits = out(vreg) bits,
                options(pure, nomem, nostack),
            );
            transmute::<uint16x8_t, [u16; 8]>(bits)
        }
    }
}

/// Folds do not call these on other processors.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod instructions {
    use half::f16;

    pub unsafe fn widen(bits: [u16; 8]) -> [f32; 8] {
        bits.map(|bits| f16::from_bits(bits).to_f32())
    }

    pub unsafe fn narrow(wide: [f32; 8]) -> [u16; 8] {
        wide.map(|wide| f16::from_f32(wide).to_bits())
    }
}

//! float32 to and from bfloat16.

use crate::elements::{Brain, Element};
use multiversion::multiversion;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Narrow,
    Widen,
}

/// The addresses of `count` elements in both forms.
#[derive(Clone, Copy)]
pub struct Conversion {
    pub wide: u64,
    pub narrow: u64,
    pub count: usize,
}

/// # Safety
/// Both ranges must be valid, aligned and apart.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub unsafe fn convert(direction: Direction, conversion: Conversion) {
    let (wide, narrow) = (conversion.wide as *mut f32, conversion.narrow as *mut u16);
    // SAFETY: the caller's promise.
    unsafe {
        if direction == Direction::Narrow {
            for index in 0..conversion.count {
                *narrow.add(index) = Brain::narrow(*wide.add(index));
            }
        } else {
            for index in 0..conversion.count {
                *wide.add(index) = Brain::widen(*narrow.add(index));
            }
        }
    }
}

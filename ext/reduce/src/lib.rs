//! The CPU's loops for copies, reductions and conversions. Each is compiled for several instruction sets, and the best
//! that the processor has is chosen at run time.

mod convert;
mod elements;
mod float16;
mod fold;
pub mod scalar;

pub use convert::{Conversion, Direction, convert};
pub use fold::{Move, Widths, copy_bytes, instruction_set};

//! What lib/ and the fast path share of `all_reduce_value`. Ranks may take either in the same call.

use crate::errors::Result;
use crate::names;
use ignis_plan::Op;
use ignis_reduce::scalar::fold_floats;
use magnus::{Object, RModule, Ruby, Value, function};

/// What the processes must agree on.
pub fn subject(op: Op) -> String {
    ["all_reduce_value with op :", op.name()].concat()
}

/// An `f`, and the bits in hexadecimal.
pub fn encode_float(float: f64) -> String {
    format!("f{:x}", float.to_bits())
}

/// `None` if the word is no Float's.
pub fn decode_float(word: &[u8]) -> Option<f64> {
    u64::from_str_radix(str::from_utf8(word.strip_prefix(b"f")?).ok()?, 16).ok().map(f64::from_bits)
}

pub fn init(native: RModule) -> std::result::Result<(), magnus::Error> {
    fn subject_of(ruby: &Ruby, op: Value) -> Result<String> {
        Ok(subject(names::op(ruby, op)?))
    }
    fn fold(ruby: &Ruby, floats: Vec<f64>, op: Value) -> Result<Option<f64>> {
        Ok(fold_floats(&floats, names::op(ruby, op)?))
    }
    native.define_singleton_method("value_subject", function!(subject_of, 1))?;
    native.define_singleton_method("encode_float", function!(encode_float, 1))?;
    native.define_singleton_method("decode_float", function!(|word: String| decode_float(word.as_bytes()), 1))?;
    native.define_singleton_method("fold_floats", function!(fold, 2))
}

//! The elements of an NArray 0.6, which has no other way to give their address. They never move.

use super::Held;
use crate::errors::Result;
use ignis_error::bail;
use ignis_plan::DType;
use magnus::Value;
use magnus::rb_sys::AsRawValue;
use std::ffi::{c_char, c_int};

/// Ruby's `struct RData`, which rb-sys hides.
#[repr(C)]
struct Data {
    basic: rb_sys::RBasic,
    mark_and_free: [usize; 2],
    header: *const Header,
}

/// The start of `struct NARRAY`.
#[repr(C)]
struct Header {
    rank: c_int,
    total: c_int,
    typecode: c_int,
    shape: *const c_int,
    elements: *mut c_char,
}

pub fn hold(object: Value) -> Result<Held> {
    // SAFETY: lib/ has checked that the object is an NArray. One that wraps untyped data is the narray
    // gem's, and the data is that struct.
    let header = unsafe {
        let raw = object.as_raw();
        let is_data = rb_sys::RB_TYPE_P(raw, rb_sys::ruby_value_type::RUBY_T_DATA) && !rb_sys::RTYPEDDATA_P(raw);
        is_data.then(|| (*(raw as *const Data)).header.as_ref()).flatten()
    };
    let Some(header) = header else { bail!(Argument, "This NArray is not one of the narray gem") };
    let dtype = match header.typecode {
        1 => DType::UInt8,
        2 => DType::Int16,
        3 => DType::Int32,
        4 => DType::Float32,
        5 => DType::Float64,
        6 => DType::Complex64,
        7 => DType::Complex128,
        other => {
            bail!(Argument, "An NArray of typecode {other} has no dtype here. Convert it to numbers with to_f.")
        }
    };
    Ok(Held {
        address: header.elements as u64,
        bytes: header.total.max(0) as usize * dtype.bytes(),
        dtype: Some(dtype),
        home: None,
    })
}

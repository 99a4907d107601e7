//! Memory that an object exports through Ruby's MemoryView protocol.

use super::{Access, Held, Pins};
use crate::errors::Result;
use ignis_error::bail;
use ignis_plan::DType;
use magnus::rb_sys::{AsRawValue, protect};
use magnus::{Ruby, Value};
use rb_sys::rb_memory_view_t;
use std::ffi::CStr;
use std::marker::PhantomData;

/// Boxed, since an exporter may keep pointers into it.
pub struct View<'a>(Box<rb_memory_view_t>, PhantomData<&'a Ruby>);

impl Drop for View<'_> {
    fn drop(&mut self) {
        _ = protect(|| {
            // SAFETY: the view was got, and is released once, under the GVL.
            unsafe { rb_sys::rb_memory_view_release(&mut *self.0) };
            rb_sys::Qnil.into()
        });
    }
}

pub fn is_available(object: Value) -> Result<bool> {
    let mut available = false;
    protect(|| {
        // SAFETY: any Object may be asked.
        available = unsafe { rb_sys::rb_memory_view_available_p(object.as_raw()) };
        object.as_raw()
    })?;
    Ok(available)
}

impl Pins<'_> {
    pub(super) fn hold_memory_view(&mut self, object: Value, access: Access) -> Result<Held> {
        // SAFETY: all zeros is a valid empty view.
        let (mut raw, mut got): (Box<rb_memory_view_t>, _) = (Box::new(unsafe { std::mem::zeroed() }), false);
        // Some exporters refuse any flag, so ask for the simplest view and check the rest here.
        protect(|| {
            // SAFETY: the pointer is to the box.
            got = unsafe { rb_sys::rb_memory_view_get(object.as_raw(), &mut *raw, 0) };
            object.as_raw()
        })?;
        if !got {
            bail!(Argument, "The object would not export its memory, which may be freed or not contiguous");
        }
        let view = View(raw, PhantomData);
        if !is_contiguous(&view.0) {
            bail!(
                Argument,
                "The tensor is not contiguous: it is a strided view, such as one column of a matrix. Pass a contiguous copy."
            );
        }
        if access.writes() && view.0.readonly {
            return Err(self.frozen(object, "read-only"));
        }
        let bytes = view.0.byte_size.max(0) as usize;
        let held = Held { address: view.0.data as u64, bytes, dtype: dtype(&view.0)?, home: None };
        self.views.push(view);
        Ok(held)
    }
}

/// Row by row only: a transposed matrix would pair other elements than its peers.
fn is_contiguous(view: &rb_memory_view_t) -> bool {
    if view.strides.is_null() {
        return view.sub_offsets.is_null();
    }
    let mut expected = view.item_size;
    let dense = (0..view.ndim.max(0) as usize).rev().all(|axis| {
        // SAFETY: `strides`, and `shape` if there is one, have `ndim` entries.
        let (stride, length) =
            unsafe { (*view.strides.add(axis), if view.shape.is_null() { 2 } else { *view.shape.add(axis) }) };
        let fits = length <= 1 || stride == expected;
        expected = expected.saturating_mul(length);
        fits
    });
    dense && view.sub_offsets.is_null()
}

/// The format is `Array#pack`'s. None, or bits, means plain bytes.
fn dtype(view: &rb_memory_view_t) -> Result<Option<DType>> {
    if view.format.is_null() {
        return Ok(None);
    }
    // SAFETY: a format is a C string.
    let format = unsafe { CStr::from_ptr(view.format) }.to_string_lossy();
    Ok(Some(match (format.trim_end_matches(['<', '!', '_']), view.item_size) {
        ("" | "b8", _) => return Ok(None),
        ("d" | "D" | "E", 8) => DType::Float64,
        ("f" | "F" | "e", 4) => DType::Float32,
        ("q" | "l" | "j", 8) => DType::Int64,
        ("l" | "i", 4) => DType::Int32,
        ("s", 2) => DType::Int16,
        ("c", 1) => DType::Int8,
        ("Q" | "L" | "J", 8) => DType::UInt64,
        ("L" | "I" | "V", 4) => DType::UInt32,
        ("S" | "v", 2) => DType::UInt16,
        ("C", 1) => DType::UInt8,
        _ => bail!(
            Argument,
            "A MemoryView of format {format:?} has no dtype here: it must hold plain little-endian numbers"
        ),
    }))
}

//! An IO::Buffer's bytes.

use super::locks::Lock;
use super::{Access, Held, Pins};
use crate::errors::Result;
use ignis_core::bail;
use magnus::Value;
use magnus::rb_sys::{AsRawValue, protect};
use rb_sys::VALUE;
use std::ffi::{c_int, c_void};

// From ruby/io/buffer.h, alike in Ruby 3.1 to 4.0.
const INTERNAL: c_int = 2;
const MAPPED: c_int = 4;
const READONLY: c_int = 128;

unsafe extern "C" {
    fn rb_io_buffer_get_bytes(buffer: VALUE, base: *mut *mut c_void, size: *mut usize) -> c_int;
    fn rb_io_buffer_lock(buffer: VALUE) -> VALUE;
    fn rb_io_buffer_unlock(buffer: VALUE) -> VALUE;
}

impl Pins<'_> {
    pub(super) fn hold_io_buffer(&mut self, object: Value, access: Access) -> Result<Held> {
        let (mut base, mut bytes, mut flags) = (std::ptr::null_mut(), 0, 0);
        protect(|| {
            // SAFETY: the pointers are to locals, and Ruby checks the object's type.
            flags = unsafe { rb_io_buffer_get_bytes(object.as_raw(), &mut base, &mut bytes) };
            object.as_raw()
        })?;
        if base.is_null() && !magnus::value::ReprValue::funcall::<_, _, bool>(object, "null?", ())? {
            bail!(Argument, "The IO::Buffer is a slice of one that has been freed or resized");
        }
        if access == Access::Write && flags & READONLY != 0 {
            return Err(self.frozen(object, "read-only"));
        }
        // SAFETY: these are the lock and unlock of an IO::Buffer, which `Pins` has rooted.
        let lock = || unsafe { Lock::new(object, false, [rb_io_buffer_lock, rb_io_buffer_unlock]) };
        // A slice's lock does not stop its source from being freed, and a lock that the program holds may
        // end at any time.
        match (flags & (INTERNAL | MAPPED) != 0).then(lock) {
            Some(Ok(lock)) => self.locks.push(lock),
            _ => self.need_gvl = true,
        }
        Ok(Held { address: base as u64, bytes, dtype: None })
    }
}

//! An IO::Buffer's bytes.

use super::locks::{Lock, Protocol};
use super::{Access, Held, Pins};
use crate::errors::Result;
use crate::roots::Root;
use ignis_error::bail;
use ignis_reduce::copy_bytes;
use magnus::rb_sys::{AsRawValue, FromRawValue, protect};
use magnus::value::ReprValue;
use magnus::{RString, Value};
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

const PROTOCOL: Protocol = Protocol {
    // SAFETY: whoever uses it passes a live IO::Buffer.
    lock: |buffer| unsafe { rb_io_buffer_lock(buffer) },
    // SAFETY: as above.
    unlock: |buffer, _| _ = unsafe { rb_io_buffer_unlock(buffer) },
};

/// The `struct rb_io_buffer` of Ruby 3.
#[repr(C)]
struct Fields {
    base: u64,
    size: usize,
    flags: c_int,
    source: VALUE,
}

/// A copy that stands in for an IO::Buffer which cannot be locked.
pub struct Bounced {
    object: Root,
    copy: Vec<u8>,
    written: bool,
}

/// The address, the size and the flags.
fn locate(object: Value) -> Result<(u64, usize, c_int)> {
    let (mut base, mut bytes, mut flags) = (std::ptr::null_mut(), 0, 0);
    protect(|| {
        // SAFETY: the pointers are to locals, and Ruby checks the object's type.
        flags = unsafe { rb_io_buffer_get_bytes(object.as_raw(), &mut base, &mut bytes) };
        object.as_raw()
    })?;
    if base.is_null() && !object.funcall::<_, _, bool>("null?", ())? {
        bail!(Argument, "The IO::Buffer is a slice of one that has been freed or resized");
    }
    Ok((base as u64, bytes, flags))
}

/// Early Rubies forget in a slice that its source is read-only, and have no way to ask for that source.
fn has_read_only_source(object: Value) -> Result<bool> {
    if rb_sys::RUBY_API_VERSION_MAJOR > 3 {
        return Ok(false);
    }
    // SAFETY: it is an IO::Buffer, which keeps its source alive.
    let source = unsafe { Value::from_raw((*rb_sys::RTYPEDDATA_GET_DATA(object.as_raw()).cast::<Fields>()).source) };
    match RString::from_value(source) {
        Some(string) => Ok(string.is_frozen()),
        None => Ok(!source.is_nil() && locate(source)?.2 & READONLY != 0),
    }
}

impl Pins<'_> {
    pub(super) fn write_back_io_buffers(&self) -> Result<()> {
        for Bounced { object, copy, .. } in self.bounced.iter().flatten().filter(|bounced| bounced.written) {
            let (address, bytes, _) = locate(object.get(self.ruby))?;
            if bytes != copy.len() {
                bail!(Argument, "The IO::Buffer was freed or resized during the call");
            }
            // SAFETY: no Ruby code has run since the buffer was located.
            unsafe { copy_bytes(address, copy.as_ptr() as u64, bytes) };
        }
        Ok(())
    }

    pub(super) fn hold_io_buffer(&mut self, object: Value, access: Access) -> Result<Held> {
        let (mut address, bytes, flags) = locate(object)?;
        if access.writes() && (flags & READONLY != 0 || has_read_only_source(object)?) {
            return Err(self.frozen(object, "read-only"));
        }
        // SAFETY: it is an IO::Buffer, which `Pins` has rooted.
        let lock = || unsafe { Lock::new(object, false, PROTOCOL) };
        // A slice's lock does not stop its source from being freed, and a lock that the program holds may
        // end at any time.
        match ((flags & (INTERNAL | MAPPED) != 0).then(lock), &mut self.bounced) {
            (Some(Ok(lock)), _) => self.locks.push(lock),
            (_, None) => self.need_gvl = true,
            (_, Some(bounced)) => {
                let known = bounced.iter().position(|known| known.object.get(self.ruby).as_raw() == object.as_raw());
                if known.is_none() {
                    let mut copy = vec![0; bytes];
                    // SAFETY: no Ruby code has run since the buffer was located.
                    unsafe { copy_bytes(copy.as_mut_ptr() as u64, address, bytes) };
                    bounced.push(Bounced { object: Root::new(object), copy, written: false });
                }
                let index = known.unwrap_or(bounced.len() - 1);
                bounced[index].written |= access.writes();
                address = bounced[index].copy.as_mut_ptr() as u64;
            }
        }
        Ok(Held { address, bytes, dtype: None, home: None })
    }
}

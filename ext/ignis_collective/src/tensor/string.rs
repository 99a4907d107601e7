//! A String's bytes.

use super::locks::{self, Lock};
use super::{Access, Held, Pins};
use crate::errors::Result;
use magnus::rb_sys::{AsRawValue, protect};
use magnus::value::ReprValue;
use magnus::{RString, TryConvert, Value};

/// Bytes that fit in an object's slot may be moved into it by any compaction, even if the object is
/// pinned. No slot is this large.
const NEVER_EMBEDDED: usize = 2048;

impl Pins<'_> {
    pub(super) fn hold_string(&mut self, object: Value, access: Access) -> Result<Held> {
        let (string, raw, writes) = (RString::try_convert(object)?, object.as_raw(), access.writes());
        let locked = locks::held_for_writing(object);
        if writes && locked != Some(true) {
            make_writable(string)?;
        }
        if !string.is_frozen() {
            if locked.is_none() && string.capacity() < NEVER_EMBEDDED {
                // SAFETY: `raw` is a live String.
                protect(|| unsafe {
                    rb_sys::rb_str_modify_expand(raw, NEVER_EMBEDDED as _);
                    raw
                })?;
            }
            // SAFETY: these are the lock and unlock of a String, which `Pins` has rooted.
            self.locks.push(unsafe { Lock::new(object, writes, [rb_sys::rb_str_locktmp, unlock])? });
        }

        // SAFETY: no Ruby code runs while the slice is in use.
        let mut bytes = unsafe { string.as_slice() };
        if string.is_frozen() && bytes.len() < NEVER_EMBEDDED && access != Access::Inspect {
            self.copies.push(bytes.into());
            bytes = &self.copies[self.copies.len() - 1];
        }
        Ok(Held { address: bytes.as_ptr() as u64, bytes: bytes.len(), dtype: None })
    }
}

/// Ends any sharing with a copy. Raises if the String is frozen, or locked by another call.
pub fn make_writable(string: RString) -> Result<()> {
    // SAFETY: it is a live String.
    protect(|| unsafe {
        rb_sys::rb_str_modify(string.as_raw());
        string.as_raw()
    })?;
    Ok(())
}

/// Also forgets whether the bytes were ASCII: Ruby caches that, and they may have changed.
unsafe extern "C" fn unlock(string: rb_sys::VALUE) -> rb_sys::VALUE {
    // SAFETY: the caller passes a live String.
    unsafe {
        if let Some(string) = RString::from_value(magnus::rb_sys::FromRawValue::from_raw(string)) {
            string.enc_coderange_clear();
        }
        rb_sys::rb_str_unlocktmp(string)
    }
}

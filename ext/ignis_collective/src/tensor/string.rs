//! A String's bytes.
//!
//! A copy of a String shares its bytes until Ruby sees one of the two change, and no lock prevents that. So a call during
//! which other Ruby code may run writes to a working copy, and the String gets the result at the end.

use super::locks::{self, Lock, Protocol, State};
use super::{Access, Held, Pins};
use crate::errors::Result;
use crate::roots::Root;
use ignis_core::memory::{self, Allocation, Device, Span};
use ignis_core::tensor;
use ignis_error::bail;
use ignis_sys::caller::Uninterruptible;
use magnus::rb_sys::{AsRawValue, FromRawValue, protect};
use magnus::value::ReprValue;
use magnus::{RString, TryConvert, Value};
use rb_sys::VALUE;
use std::sync::Arc;

/// Bytes that fit in an object's slot may be moved into it by any compaction, even if the object is
/// pinned. No slot is this large.
const NEVER_EMBEDDED: usize = 2048;

// SAFETY: whoever uses it passes a live String.
const PROTOCOL: Protocol = Protocol { lock: |string| unsafe { rb_sys::rb_str_locktmp(string) }, unlock };

/// A String that the call writes.
pub struct Written {
    string: Root,
    working_copy: Option<Arc<Allocation>>,
}

impl Pins<'_> {
    pub(super) fn hold_string(&mut self, object: Value, access: Access) -> Result<Held> {
        let string = RString::try_convert(object)?;
        let locked = locks::state_of(object);
        // Only a communicator's call takes its turn after earlier ones, and writes a working copy back.
        let may_share_lock = |state: &State| self.call.is_some() || (state.is_written && state.working_copy.is_none());
        if access.writes() && (string.is_frozen() || !locked.as_ref().is_some_and(may_share_lock)) {
            make_writable(string)?;
        }
        if string.is_frozen() {
            return Ok(self.hold_frozen_string(string, access));
        }
        if locked.is_none() && string.capacity() < NEVER_EMBEDDED {
            // SAFETY: it is a live String.
            protect(|| unsafe {
                rb_sys::rb_str_modify_expand(object.as_raw(), NEVER_EMBEDDED as _);
                object.as_raw()
            })?;
        }
        // SAFETY: it is a String, which `Pins` has rooted.
        let lock = unsafe { Lock::new(object, access.writes(), PROTOCOL)? };
        let working_copy = match locked {
            Some(state) if access.writes() && !state.is_written => {
                Some(make_working_copy(string, &lock, Some(snapshot_of(string)?))?)
            }
            Some(state) => state.working_copy.filter(|_| access != Access::Inspect),
            None if access.writes() && self.lets_ruby_run() => Some(make_working_copy(string, &lock, None)?),
            None => None,
        };
        self.locks.push(lock);
        if access.writes() {
            self.written_strings.push(Written { string: Root::new(object), working_copy: working_copy.clone() });
        }
        let Some(copy) = working_copy else { return Ok(Held::of(span_of(string))) };
        // SAFETY: the allocation is kept with the span.
        let held = Held::of(unsafe { copy.span() });
        self.allocations.push(copy);
        Ok(held)
    }

    fn hold_frozen_string(&mut self, string: RString, access: Access) -> Held {
        if string.len() >= NEVER_EMBEDDED || access == Access::Inspect {
            return Held::of(span_of(string));
        }
        // SAFETY: no Ruby code runs while the slice is in use.
        let copy: Box<[u8]> = unsafe { string.as_slice() }.into();
        let held = Held { address: copy.as_ptr() as u64, bytes: copy.len(), dtype: None, home: None };
        self.copies.push(copy);
        held
    }

    pub(super) fn write_back_strings(&self) -> Result<()> {
        for Written { string, working_copy } in &self.written_strings {
            let Some(copy) = working_copy else { continue };
            let string = RString::try_convert(string.get(self.ruby))?;
            // SAFETY: it is a live String, which we have locked. Ruby unshares none that is locked.
            protect(|| unsafe { rb_sys::rb_str_unlocktmp(string.as_raw()) })?;
            // SAFETY: the allocation is held.
            let outcome = overwrite(string, unsafe { copy.span() });
            // SAFETY: it is a live String.
            protect(|| unsafe { rb_sys::rb_str_locktmp(string.as_raw()) })?;
            outcome?;
        }
        Ok(())
    }

    /// For after trap handlers have run, which they can even in a process with one thread.
    pub fn check_strings_unshared(&self) -> Result<()> {
        let is_shared = |written: &Written| {
            // SAFETY: it is a live String.
            let flags = unsafe { (*(written.string.get(self.ruby).as_raw() as *const rb_sys::RBasic)).flags };
            flags & rb_sys::ruby_fl_type::RUBY_ELTS_SHARED as VALUE != 0
        };
        if self.written_strings.iter().any(|written| written.working_copy.is_none() && is_shared(written)) {
            bail!(
                Communicator,
                "A trap handler has copied a String that the call was writing, and so the call has ended. Use a Buffer, or copy it after the call."
            );
        }
        Ok(())
    }
}

fn make_working_copy(string: RString, lock: &Lock, snapshot: Option<Root>) -> Result<Arc<Allocation>> {
    let copy = memory::allocate(Device::Host, string.len(), &mut Uninterruptible)?;
    // SAFETY: the allocation is held.
    tensor::copy(unsafe { copy.span() }, span_of(string), &mut Uninterruptible)?;
    lock.set_working_copy(copy.clone(), snapshot);
    Ok(copy)
}

/// A frozen copy. If the String could ever leave its present bytes for new ones, this keeps them alive.
fn snapshot_of(string: RString) -> Result<Root> {
    // SAFETY: it is a live String, and so is the result.
    Ok(Root::new(unsafe { Value::from_raw(protect(|| rb_sys::rb_str_new_frozen(string.as_raw()))?) }))
}

/// It holds until Ruby code runs, or for as long as the String is locked.
fn span_of(string: RString) -> Span {
    // SAFETY: as above.
    unsafe { Span::new(rb_sys::RSTRING_PTR(string.as_raw()) as u64, string.len(), Device::Host) }
}

/// Keeps other threads and trap handlers from changing the String.
///
/// # Safety
/// The String must stay alive and in place until the lock drops.
pub unsafe fn lock_for_writing<'a>(string: RString) -> Result<Lock<'a>> {
    // SAFETY: the caller's promise.
    unsafe { Lock::new(string.as_value(), true, PROTOCOL) }
}

/// Gives an unlocked String the bytes of a host span of its size.
pub fn overwrite(string: RString, source: Span) -> Result<()> {
    make_writable(string)?;
    Ok(tensor::copy(span_of(string), source, &mut Uninterruptible)?)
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
unsafe fn unlock(string: VALUE, _: VALUE) {
    // SAFETY: the caller passes a live String.
    unsafe {
        if let Some(string) = RString::from_value(Value::from_raw(string)) {
            string.enc_coderange_clear();
        }
        rb_sys::rb_str_unlocktmp(string);
    }
}

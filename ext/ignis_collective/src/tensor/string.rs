//! A String's bytes.
//!
//! A copy of a String shares its bytes until Ruby sees one of the two change, and no lock prevents that. So a call during
//! which other Ruby code may run writes to a working copy, and the String gets the result at the end. In a process with
//! one thread only a trap handler, a finalizer or another fiber can run, which is rare, so there the copy is put off until one is due.

use super::locks::{self, Lock, Protocol};
use super::{Access, Held, Pins};
use crate::errors::Result;
use crate::gvl;
use crate::roots::Root;
use ignis_core::memory::{self, Allocation, Device, Span};
use ignis_core::tensor;
use ignis_sys::caller::Uninterruptible;
use magnus::rb_sys::{AsRawValue, FromRawValue, protect};
use magnus::value::ReprValue;
use magnus::{RString, Ruby, TryConvert, Value};
use rb_sys::VALUE;
use std::cell::OnceCell;
use std::sync::Arc;

/// Bytes that fit in an object's slot may be moved into it by any compaction, even if the object is
/// pinned. No slot is this large.
const NEVER_EMBEDDED: usize = 2048;

// SAFETY: whoever uses it passes a live String.
const PROTOCOL: Protocol = Protocol { lock: |string| unsafe { rb_sys::rb_str_locktmp(string) }, unlock };

/// A String that the call writes.
pub struct Written {
    string: Root,
    working_copy: OnceCell<Arc<Allocation>>,
}

impl Pins<'_> {
    pub(super) fn hold_string(&mut self, object: Value, access: Access) -> Result<Held> {
        let string = RString::try_convert(object)?;
        let locked = locks::state_of(object);
        // Only a communicator's call takes its turn after the others that hold the String.
        let may_share_lock = locked.is_some() && (self.call.is_some() || self.writes_string(object));
        if access.writes() && (string.is_frozen() || !may_share_lock) {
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
                Some(make_working_copy(string, Some(snapshot_of(string)?))?)
            }
            Some(state) => state.working_copy.filter(|_| access != Access::Inspect),
            None if access.writes() && self.lets_ruby_run() => Some(make_working_copy(string, None)?),
            None => None,
        };
        self.locks.push(lock);
        if access.writes() {
            let working_copy = working_copy.clone().map_or_else(OnceCell::new, OnceCell::from);
            self.written_strings.push(Written { string: Root::new(object), working_copy });
        }
        let Some(copy) = working_copy else { return Ok(Held::of(span_of(string))) };
        // SAFETY: the allocation is kept with the span.
        let held = Held::of(unsafe { copy.span() });
        self.allocations.push(copy);
        Ok(held)
    }

    fn writes_string(&self, object: Value) -> bool {
        self.written_strings.iter().any(|written| written.string.get(self.ruby).as_raw() == object.as_raw())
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
            let Some(copy) = working_copy.get() else { continue };
            let string = RString::try_convert(string.get(self.ruby))?;
            // SAFETY: the allocation is held.
            while_unlocked(string, || overwrite(string, unsafe { copy.span() }))?;
        }
        Ok(())
    }

    /// How much [`Self::detach_strings`] would copy.
    pub fn string_bytes_in_place(&self) -> usize {
        let in_place = self.written_strings.iter().filter(|written| written.working_copy.get().is_none());
        in_place.filter_map(|written| RString::from_value(written.string.get(self.ruby))).map(RString::len).sum()
    }

    /// Must come before Ruby code runs in the middle of a call. Each String that is being written in place moves to new
    /// bytes, and leaves its old ones to the call as the working copy.
    pub fn detach_strings(&self) -> Result<()> {
        for Written { string, working_copy } in &self.written_strings {
            if working_copy.get().is_some() {
                continue;
            }
            let string = string.get(self.ruby);
            // One String may be under several tensors.
            let copy = match locks::state_of(string).and_then(|state| state.working_copy) {
                Some(copy) => copy,
                None => detach(RString::try_convert(string)?)?,
            };
            working_copy.get_or_init(|| copy);
        }
        Ok(())
    }
}

fn make_working_copy(string: RString, snapshot: Option<Root>) -> Result<Arc<Allocation>> {
    let copy = memory::allocate(Device::Host, string.len(), &mut Uninterruptible)?;
    // SAFETY: the allocation is held.
    tensor::copy(unsafe { copy.span() }, span_of(string), &mut Uninterruptible)?;
    locks::set_working_copy(string.as_value(), copy.clone(), snapshot);
    Ok(copy)
}

/// Moves a locked String to new bytes, and returns the old ones. A String that is too short to be shared stays where it is.
fn detach(string: RString) -> Result<Arc<Allocation>> {
    let (old, owner) = (span_of(string), snapshot_of(string)?);
    // SAFETY: the snapshot owns the bytes now, or else the locked String still does.
    let copy = Arc::new(unsafe { Allocation::adopt(owner, old.address(), old.bytes(), Device::Host) });
    locks::set_working_copy(string.as_value(), copy.clone(), None);
    while_unlocked(string, || make_writable(string)).map(|()| copy)
}

/// For changing a String that we have locked, since Ruby unshares none that is.
fn while_unlocked(string: RString, change: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: it is a live String.
    protect(|| unsafe { rb_sys::rb_str_unlocktmp(string.as_raw()) })?;
    let outcome = change();
    // SAFETY: it is a live String.
    protect(|| unsafe { rb_sys::rb_str_locktmp(string.as_raw()) })?;
    outcome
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

/// A new binary String with the bytes of a span. The program cannot have copied it yet, so it needs no working copy.
pub fn string_of(ruby: &Ruby, pins: &Pins, source: Span) -> Result<RString> {
    // SAFETY: with no bytes to copy, Ruby only allocates. The result is a live String.
    let string = unsafe { Value::from_raw(protect(|| rb_sys::rb_str_new(std::ptr::null(), source.bytes() as _))?) };
    let string = RString::try_convert(string)?;
    // SAFETY: the String is on the stack for as long as the lock.
    let _lock = unsafe { lock_for_writing(string)? };
    let target = span_of(string);
    gvl::call_with(ruby, Some(pins), |caller| tensor::copy(target, source, caller)).map(|()| string)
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

//! Locks on the objects that own a call's memory, counted: one object may be under several tensors, or be read
//! by several threads' calls, and Ruby refuses a second lock.

use crate::errors::Result;
use crate::roots::Root;
use ignis_core::memory::Allocation;
use ignis_sys::os::process::{PerProcess, lock};
use magnus::rb_sys::{AsRawValue, protect};
use magnus::{Ruby, Value};
use rb_sys::VALUE;
use rustc_hash::FxHashMap;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

/// How a kind of object is locked. Unlocking gets what locking has returned.
#[derive(Clone, Copy)]
pub struct Protocol {
    pub lock: unsafe fn(VALUE) -> VALUE,
    pub unlock: unsafe fn(VALUE, VALUE),
}

#[derive(Clone)]
pub struct State {
    holders: usize,
    token: VALUE,
    pub is_written: bool,
    /// What calls use in place of a String's own bytes.
    pub working_copy: Option<Arc<Allocation>>,
    /// Owns the bytes that calls were reading when the working copy was made.
    _snapshot: Option<Root>,
}

/// Changed only under the GVL.
static LOCKED: PerProcess<Mutex<FxHashMap<VALUE, State>>> = PerProcess::new();

pub struct Lock<'a> {
    object: VALUE,
    protocol: Protocol,
    gvl: PhantomData<&'a Ruby>,
}

/// `None` unless we hold the object's lock.
pub fn state_of(object: Value) -> Option<State> {
    lock(LOCKED.get()).get(&object.as_raw()).cloned()
}

/// For an object whose lock we hold.
pub fn set_working_copy(object: Value, copy: Arc<Allocation>, snapshot: Option<Root>) {
    if let Some(state) = lock(LOCKED.get()).get_mut(&object.as_raw()) {
        (state.is_written, state.working_copy, state._snapshot) = (true, Some(copy), snapshot);
    }
}

impl Lock<'_> {
    /// # Safety
    /// The protocol must suit the object, which must stay rooted until the lock drops.
    pub unsafe fn new(object: Value, is_written: bool, protocol: Protocol) -> Result<Self> {
        let object = object.as_raw();
        let is_locked = lock(LOCKED.get()).get_mut(&object).map(|state| state.holders += 1).is_some();
        if !is_locked {
            // SAFETY: the caller's promise.
            let token = protect(|| unsafe { (protocol.lock)(object) })?;
            lock(LOCKED.get())
                .insert(object, State { holders: 1, token, is_written, working_copy: None, _snapshot: None });
        }
        Ok(Self { object, protocol, gvl: PhantomData })
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        let mut locked = lock(LOCKED.get());
        let Some(state) = locked.get_mut(&self.object) else { return };
        state.holders -= 1;
        if state.holders > 0 {
            return;
        }
        let token = state.token;
        locked.remove(&self.object);
        drop(locked);
        _ = protect(|| {
            // SAFETY: the promise made to `new`.
            unsafe { (self.protocol.unlock)(self.object, token) };
            self.object
        });
    }
}

//! Ruby's locks on Strings and IO::Buffers, counted: one object may be under several tensors, or be read
//! by several threads' calls, and Ruby refuses a second lock.

use crate::errors::Result;
use ignis_core::process::{PerProcess, lock};
use magnus::rb_sys::{AsRawValue, protect};
use magnus::{Ruby, Value};
use rb_sys::VALUE;
use rustc_hash::FxHashMap;
use std::marker::PhantomData;
use std::sync::Mutex;

pub type Function = unsafe extern "C" fn(VALUE) -> VALUE;

#[derive(Clone, Copy)]
struct State {
    holders: usize,
    writable: bool,
}

/// Changed only under the GVL.
static LOCKED: PerProcess<Mutex<FxHashMap<VALUE, State>>> = PerProcess::new();

pub struct Lock<'a> {
    object: VALUE,
    unlock: Function,
    gvl: PhantomData<&'a Ruby>,
}

/// `None` unless we hold the object's lock, and otherwise whether it was taken for writing.
pub fn held_for_writing(object: Value) -> Option<bool> {
    lock(LOCKED.get()).get(&object.as_raw()).map(|state| state.writable)
}

impl Lock<'_> {
    /// # Safety
    /// The functions must suit the object, which must stay rooted until the lock drops.
    pub unsafe fn new(object: Value, writable: bool, [take, unlock]: [Function; 2]) -> Result<Self> {
        if held_for_writing(object).is_none() {
            // SAFETY: the caller's promise.
            protect(|| unsafe { take(object.as_raw()) })?;
        }
        lock(LOCKED.get()).entry(object.as_raw()).or_insert(State { holders: 0, writable }).holders += 1;
        Ok(Self { object: object.as_raw(), unlock, gvl: PhantomData })
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        let mut locked = lock(LOCKED.get());
        let Some(state) = locked.get_mut(&self.object) else { return };
        state.holders -= 1;
        if state.holders == 0 {
            locked.remove(&self.object);
            drop(locked);
            // SAFETY: the promise made to `new`.
            _ = protect(|| unsafe { (self.unlock)(self.object) });
        }
    }
}

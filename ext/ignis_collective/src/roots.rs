//! Ruby objects that only Rust refers to. They are kept alive, and kept from moving.

use crate::wrapper;
use ignis_sys::os::process::{PerProcess, lock};
use magnus::rb_sys::{AsRawValue, FromRawValue};
use magnus::{DataTypeFunctions, RModule, Ruby, TypedData, Value, gc};
use rb_sys::VALUE;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;

/// How many roots each object has. No Ruby call is made under this lock, since the GC takes it too.
static COUNTS: PerProcess<Mutex<FxHashMap<VALUE, usize>>> = PerProcess::new();

/// May be cloned and dropped on any thread.
pub struct Root(VALUE);

impl Root {
    pub fn new(value: Value) -> Self {
        Self::of(value.as_raw())
    }

    fn of(raw: VALUE) -> Self {
        *lock(COUNTS.get()).entry(raw).or_default() += 1;
        Self(raw)
    }

    pub fn get(&self, _: &Ruby) -> Value {
        // SAFETY: the object is marked and pinned for as long as this root exists.
        unsafe { Value::from_raw(self.0) }
    }
}

impl Clone for Root {
    fn clone(&self) -> Self {
        Self::of(self.0)
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = lock(COUNTS.get()).entry(self.0) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

/// The one object that marks them all. It has no write barrier, so every collection asks it again.
#[derive(TypedData)]
#[magnus(class = "Ignis::Collective::Native::Roots", mark)]
struct Roots(#[allow(dead_code)] u8);

impl DataTypeFunctions for Roots {
    fn mark(&self, marker: &gc::Marker) {
        // SAFETY: each key is a live object.
        lock(COUNTS.get()).keys().for_each(|&raw| marker.mark(unsafe { Value::from_raw(raw) }));
    }
}

pub fn init(ruby: &Ruby, native: RModule) -> Result<(), magnus::Error> {
    wrapper::define::<Roots>(ruby, native, "Roots")?;
    ruby.gc_register_mark_object(ruby.obj_wrap(Roots(0)));
    Ok(())
}

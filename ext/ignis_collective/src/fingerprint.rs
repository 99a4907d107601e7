//! Fingerprints of a model: of the objects that its modules refer to, and of the bytes in its tensors. With cold caches,
//! the walk over the modules takes 2 us a parameter in Ruby.

use crate::tensor::{Access, Pins};
use magnus::rb_sys::{AsRawId, AsRawValue};
use magnus::{Object, RArray, RClass, RModule, Ruby, function};
use rb_sys::ruby_value_type::{RUBY_T_HASH, RUBY_T_OBJECT};
use rb_sys::{ID, RB_TYPE_P, VALUE};
use std::ffi::c_int;
use std::hash::{DefaultHasher, Hasher};

const CONTINUE: c_int = 0;

struct Walk {
    classes: [VALUE; 2],
    registers: [ID; 2],
    buffers: ID,
    hasher: DefaultHasher,
}

unsafe extern "C" fn visit_variable(name: ID, value: VALUE, state: rb_sys::st_data_t) -> c_int {
    // SAFETY: Ruby passes a live value, and `state` is the walk. Nothing here raises, allocates or runs Ruby code.
    unsafe {
        let Walk { classes, registers, buffers, .. } = *(state as *const Walk);
        if registers.contains(&name) && RB_TYPE_P(value, RUBY_T_HASH) {
            rb_sys::rb_hash_foreach(value, Some(visit_entry), state as VALUE);
        } else if name == buffers && RB_TYPE_P(value, RUBY_T_HASH) {
            visit_entry(0, rb_sys::rb_hash_size(value), state as VALUE);
        } else if classes.iter().any(|&class| rb_sys::TEST(rb_sys::rb_obj_is_kind_of(value, class))) {
            visit_entry(0, value, state as VALUE);
        }
    }
    CONTINUE
}

unsafe extern "C" fn visit_entry(_: VALUE, value: VALUE, state: VALUE) -> c_int {
    // SAFETY: `state` is the walk, to which there is no other reference.
    unsafe { &mut *(state as *mut Walk) }.hasher.write_usize(value as usize);
    CONTINUE
}

/// A hash of the addresses of the owners' instance variables that are of either class, of the values in their
/// `@parameters` and `@modules`, and of the number of their `@buffers`.
fn fingerprint(ruby: &Ruby, owners: RArray, one: RClass, other: RClass) -> u64 {
    let registers = ["@parameters", "@modules"].map(|name| ruby.intern(name).as_raw());
    let buffers = ruby.intern("@buffers").as_raw();
    let mut walk = Walk { classes: [one.as_raw(), other.as_raw()], registers, buffers, hasher: DefaultHasher::new() };
    // SAFETY: no Ruby code runs during the walk, and the callback has the type that Ruby calls.
    unsafe {
        for owner in owners.as_slice().iter().filter(|owner| RB_TYPE_P(owner.as_raw(), RUBY_T_OBJECT)) {
            rb_sys::rb_ivar_foreach(owner.as_raw(), Some(visit_variable), &raw mut walk as _);
        }
    }
    walk.hasher.finish()
}

/// A checksum of the bytes of tensors on one device.
fn checksum(ruby: &Ruby, tensors: RArray) -> crate::errors::Result<u64> {
    let mut pins = Pins::new(ruby);
    pins.add_all(tensors, Access::Read, None)?;
    pins.hold()?;
    pins.run(|caller| ignis_core::tensor::checksum(pins.spans(), caller))
}

pub fn init(native: RModule) -> Result<(), magnus::Error> {
    native.define_singleton_method("checksum", function!(checksum, 1))?;
    native.define_singleton_method("fingerprint", function!(fingerprint, 3))
}

//! Memory that an FFI or a Fiddle pointer owns. Either frees it at the end of a block, from C, where no Ruby code can step in.
//!
//! So a call takes away the pointer's right to free, and gives it back at its end. Memory that the program has freed meanwhile
//! then goes when the pointer is collected. Neither library has an interface for that, so this reads their structs.

use super::Pins;
use super::locks::{self, Lock, Protocol};
use crate::errors::Result;
use ignis_error::bail;
use magnus::rb_sys::{AsRawValue, FromRawValue};
use magnus::value::ReprValue;
use magnus::{Ruby, Value};
use rb_sys::VALUE;
use std::ffi::{c_int, c_long};

#[derive(Clone, Copy)]
pub enum Library {
    FfiMemory,
    /// lib/ has its `free` raise while it is locked.
    FfiAuto,
    Fiddle,
}

/// The `Pointer` of ffi 1.x.
#[repr(C)]
struct Ffi {
    address: u64,
    size: c_long,
    flags_and_type_size: [c_int; 2],
    parent: VALUE,
    storage: usize,
    autorelease: bool,
    is_allocated: bool,
}

/// The start of Fiddle's `ptr_data`.
#[repr(C)]
struct Fiddle {
    address: u64,
    size: c_long,
    free_function: usize,
}

/// # Safety
/// The object must wrap a `T`.
unsafe fn data<T>(object: VALUE) -> *mut T {
    // SAFETY: the caller's promise. Ruby keeps the pointer of untyped data in the same place as that of typed data.
    unsafe { rb_sys::RTYPEDDATA_GET_DATA(object).cast() }
}

const FFI_MEMORY: Protocol = Protocol {
    // SAFETY: whoever uses it passes a live `FFI::MemoryPointer`.
    lock: |pointer| unsafe { std::mem::take(&mut (*data::<Ffi>(pointer)).is_allocated).into() },
    // SAFETY: as above.
    unlock: |pointer, was_allocated| unsafe { (*data::<Ffi>(pointer)).is_allocated |= was_allocated != 0 },
};
const FFI_AUTO: Protocol = Protocol { lock: |pointer| pointer, unlock: |_, _| () };
const FIDDLE: Protocol = Protocol {
    // SAFETY: whoever uses it passes a live `Fiddle::Pointer`.
    lock: |pointer| unsafe { std::mem::take(&mut (*data::<Fiddle>(pointer)).free_function) as VALUE },
    // SAFETY: as above.
    unlock: |pointer, before| unsafe {
        let function = &mut (*data::<Fiddle>(pointer)).free_function;
        if *function == 0 {
            *function = before as usize;
        }
    },
};

impl Pins<'_> {
    /// lib/ has checked the class of the pointer, which must be rooted.
    pub(super) fn hold_pointer(&mut self, pointer: Value, library: Library) -> Result<()> {
        let protocol = match library {
            // SAFETY: it is an `FFI::MemoryPointer`.
            Library::FfiMemory if unsafe { (*data::<Ffi>(pointer.as_raw())).storage } == 0 => {
                bail!(Argument, "The FFI::MemoryPointer has been freed")
            }
            Library::FfiMemory => FFI_MEMORY,
            Library::FfiAuto => FFI_AUTO,
            Library::Fiddle => FIDDLE,
        };
        // SAFETY: the protocol is that of the pointer's class.
        self.locks.push(unsafe { Lock::new(pointer, false, protocol)? });
        Ok(())
    }
}

/// The `FFI::Pointer` that this one is a slice of, or nil. lib/ has checked its class.
pub fn ffi_parent(ruby: &Ruby, pointer: Value) -> Value {
    // SAFETY: FFI keeps the parent alive.
    let parent = unsafe { Value::from_raw((*data::<Ffi>(pointer.as_raw())).parent) };
    if parent.to_bool() { parent } else { ruby.qnil().as_value() }
}

pub fn is_locked(ruby: &Ruby, object: Value) -> bool {
    crate::work::unpin_done(ruby);
    locks::state_of(object).is_some()
}

//! The addresses of Numo's and Cumo's arrays, which only their C functions give. Those check their argument's type.

use crate::errors::Result;
use ignis_error::bail;
use magnus::Value;
use magnus::rb_sys::{AsRawValue, protect};
use rb_sys::VALUE;
use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

/// Gives a pointer or an offset.
type Function = unsafe extern "C" fn(VALUE) -> usize;

struct Accessor(&'static CStr, OnceLock<Function>);

impl Accessor {
    const fn new(name: &'static CStr) -> Self {
        Self(name, OnceLock::new())
    }

    fn call(&self, array: Value) -> Result<usize> {
        if self.1.get().is_none() {
            // SAFETY: Ruby makes an extension's symbols global and never unloads it, and this one has that type.
            let found = unsafe {
                std::mem::transmute::<*mut c_void, Option<Function>>(libc::dlsym(libc::RTLD_DEFAULT, self.0.as_ptr()))
            };
            found.into_iter().for_each(|function| _ = self.1.set(function));
        }
        let Some(function) = self.1.get() else {
            bail!(Argument, "The array's library does not export {:?}. Pass a String from its to_binary.", self.0)
        };
        let mut answer = 0;
        protect(|| {
            // SAFETY: it takes any live object, and raises for one that is no array.
            answer = unsafe { function(array.as_raw()) };
            array.as_raw()
        })?;
        Ok(answer)
    }
}

/// For writing, an array that has borrowed a String's bytes gets its own first.
pub fn numo_address(array: Value, writes: bool) -> Result<usize> {
    static POINTERS: [Accessor; 2] =
        [Accessor::new(c"nary_get_pointer_for_read"), Accessor::new(c"nary_get_pointer_for_read_write")];
    static OFFSET: Accessor = Accessor::new(c"nary_get_offset");
    Ok(POINTERS[usize::from(writes)].call(array)?.wrapping_add(OFFSET.call(array)?))
}

pub fn cumo_address(array: Value, writes: bool) -> Result<usize> {
    static POINTERS: [Accessor; 2] = [
        Accessor::new(c"cumo_na_get_offset_pointer_for_read"),
        Accessor::new(c"cumo_na_get_offset_pointer_for_read_write"),
    ];
    POINTERS[usize::from(writes)].call(array)
}

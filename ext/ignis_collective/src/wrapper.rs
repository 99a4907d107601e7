//! The Ruby classes whose objects wrap a Rust value.

use magnus::rb_sys::AsRawValue;
use magnus::{Module, RClass, RModule, Ruby, TypedData, Value};

/// Defines the class of `T`, and has magnus look it up at once. That runs Ruby code under a lock, so at a later first use
/// a second thread could wait for the lock while it holds the GVL. By then `Native` would be private, too.
pub fn define<T: TypedData>(ruby: &Ruby, parent: RModule, name: &str) -> Result<RClass, magnus::Error> {
    parent.define_class(name, ruby.class_object())?;
    Ok(T::class(ruby))
}

/// What an object of ours wraps. Unlike magnus's conversion, this sets up no exception handler.
pub fn contents<T: TypedData>(value: &Value) -> Option<&T> {
    // SAFETY: a `DataType` is an `rb_data_type_t`, and an object of that type wraps a `T`. The reference to the
    // value keeps it on the stack, where the GC sees it.
    unsafe {
        let is_ours = rb_sys::rb_typeddata_is_kind_of(value.as_raw(), std::ptr::from_ref(T::data_type()).cast()) != 0;
        is_ours.then(|| &*rb_sys::RTYPEDDATA_GET_DATA(value.as_raw()).cast::<T>())
    }
}

//! What lib/ says that a foreign object is.

use super::pointers::Library;
use super::{Access, Owner};
use crate::errors::{Result, namespace};
use crate::names::Symbols;
use magnus::rb_sys::{AsRawValue, FromRawValue, protect};
use magnus::value::{Lazy, LazyId, ReprValue};
use magnus::{Module, RClass, RModule, RStruct, Ruby, TryConvert, Value};

#[derive(Clone, Copy)]
pub enum Description {
    /// It stands for another tensor.
    Tensor,
    Owned(Owner),
    /// With its library, if its subject can free the memory.
    Pointer(Option<Library>),
    /// A pointer from an adapter, which may know that it is the host's.
    Adapted {
        on_host: bool,
    },
}

static KINDS: Symbols<Description> = Symbols::new(|| {
    vec![
        ("on_host", Description::Adapted { on_host: true }),
        ("adapted", Description::Adapted { on_host: false }),
        ("pointer", Description::Pointer(None)),
        ("ffi_memory", Description::Pointer(Some(Library::FfiMemory))),
        ("ffi_auto", Description::Pointer(Some(Library::FfiAuto))),
        ("fiddle", Description::Pointer(Some(Library::Fiddle))),
        ("tensor", Description::Tensor),
        ("io_buffer", Description::Owned(Owner::IoBuffer)),
        ("narray", Description::Owned(Owner::NArray)),
        ("memory_view", Description::Owned(Owner::MemoryView)),
    ]
});

static TENSOR: Lazy<RModule> = Lazy::new(|ruby| namespace(ruby).const_get("Tensor").expect("lib/ defines Tensor"));
static DESCRIBED: Lazy<RClass> =
    Lazy::new(|ruby| ruby.get_inner(&TENSOR).const_get("Described").expect("lib/ defines Described"));

/// Mirrors `Tensor::Described`.
pub struct Described {
    pub kind: Description,
    pub subject: Value,
    pub address: u64,
    pub nbytes: Value,
    pub dtype: Value,
    pub reports_write: bool,
}

/// `sized` says that the call knows the size.
pub fn describe(ruby: &Ruby, object: Value, access: Access, sized: bool) -> Result<Described> {
    let ask = || {
        let access = ruby.sym_new(match access {
            Access::Inspect | Access::Read => "read",
            Access::Write => "write",
            Access::ReadWrite => "read_write",
        });
        ruby.get_inner(&TENSOR).funcall("describe", (object, sized, access))
    };
    let known = RStruct::from_value(object).filter(|known| known.is_kind_of(ruby.get_inner(&DESCRIBED)));
    let fields = known.map_or_else(ask, Ok)?;
    let mut values = [ruby.qnil().as_value(); 6];
    protect(|| {
        for (index, value) in values.iter_mut().enumerate() {
            // SAFETY: it is a live Struct, and the values stay on the stack.
            *value =
                unsafe { Value::from_raw(rb_sys::rb_struct_aref(fields.as_raw(), ruby.into_value(index).as_raw())) };
        }
        fields.as_raw()
    })?;
    let [kind, subject, address, nbytes, dtype, reports_write] = values;
    let (kind, address) = (KINDS.expect(ruby, kind, "kind of tensor")?, u64::try_convert(address)?);
    Ok(Described { kind, subject, address, nbytes, dtype, reports_write: reports_write.to_bool() })
}

/// Tells the tensor's adapter that a call has written it.
pub fn report_written(ruby: &Ruby, tensor: Value) -> Result<()> {
    static WRITTEN: LazyId = LazyId::new("written");
    let _: Value = ruby.get_inner(&TENSOR).funcall(*WRITTEN, (tensor,))?;
    Ok(())
}

//! The handles behind `Transport::IPCTransport`.

use crate::buffer::Buffer;
use crate::errors::Result;
use crate::tensor::{Access, Pins};
use crate::{gvl, names};
use ignis_core::memory::Device;
use ignis_core::sharing::{self, Shared};
use ignis_plan::DType;
use magnus::{IntoValue, Object, RModule, RString, Ruby, Value, function};

/// A raw pointer stands for the rest of its allocation.
fn export(ruby: &Ruby, tensor: Value, is_raw: bool) -> Result<RString> {
    let mut pins = Pins::new(ruby);
    pins.add(tensor, Access::Inspect, is_raw.then_some(0))?;
    pins.hold()?;
    let (span, allocation) = (pins.spans()[0], pins.allocations().first().cloned());
    Ok(ruby.str_from_slice(&gvl::once(ruby, || sharing::export(span, allocation.as_ref(), is_raw))?))
}

/// A Buffer; or the address, the size and the dtype, if the memory is this process's own.
fn import(ruby: &Ruby, handle: RString, device: Value) -> Result<Value> {
    // SAFETY: the bytes are copied at once.
    let handle = unsafe { handle.as_slice() }.to_vec();
    let gpu = if let Device::Gpu(id) = names::device(ruby, device)? { Some(id) } else { None };
    let (shared, dtype) = gvl::call(ruby, |caller| sharing::import(&handle, gpu, caller))?;
    let dtype = |bytes: usize| {
        dtype.filter(|dtype| bytes.is_multiple_of(dtype.bytes())).unwrap_or(DType::of_plain([bytes].into_iter()))
    };
    Ok(match shared {
        Shared::Mapped(memory) => Buffer::owning(memory.clone(), dtype(memory.bytes())).into_value_with(ruby),
        Shared::Own(address, bytes) => (address, bytes, ruby.to_symbol(dtype(bytes).name())).into_value_with(ruby),
    })
}

pub fn init(native: RModule) -> std::result::Result<(), magnus::Error> {
    native.define_singleton_method("export", function!(export, 2))?;
    native.define_singleton_method("import", function!(import, 2))
}

//! `Buffer`: memory from a pool, or a window on another tensor.

use crate::errors::Result;
use crate::tensor::{Access, Pins, string_of};
use crate::{gvl, names, pressure, wrapper};
use ignis_core::communicator::Made;
use ignis_core::memory::{self, Allocation, Device, Pool};
use ignis_core::tensor;
use ignis_error::bail;
use ignis_plan::DType;
use ignis_reduce::Direction;
use ignis_sys::os::process::Process;
use magnus::typed_data::Obj;
use magnus::value::{Opaque, ReprValue};
use magnus::{
    DataTypeFunctions, Module, Object, RArray, RModule, RString, Ruby, Symbol, TypedData, Value, function, gc, method,
};
use std::cell::{Cell, Ref, RefCell};
use std::sync::Arc;

#[derive(TypedData)]
#[magnus(class = "Ignis::Collective::Buffer", mark, size, free_immediately)]
pub struct Buffer {
    /// Calls hold their own reference, so a free cannot pull memory from under one.
    memory: RefCell<Option<Arc<Allocation>>>,
    /// What a view is a view of. It is looked at afresh by every call, since it may have changed.
    source: Option<Opaque<Value>>,
    pub offset: usize,
    pub bytes: usize,
    pub dtype: DType,
    device: Device,
    freed: Cell<bool>,
    process: Process,
}

impl DataTypeFunctions for Buffer {
    fn mark(&self, marker: &gc::Marker) {
        self.source.into_iter().for_each(|source| marker.mark(source));
    }

    fn size(&self) -> usize {
        size_of::<Self>() + if self.source.is_none() && !self.freed.get() { self.bytes } else { 0 }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.release();
    }
}

/// Keeps host memory mapped for a pointer that Ruby code can read through, even after a `free`.
#[magnus::wrap(class = "Ignis::Collective::Native::Lease", free_immediately)]
struct Lease(#[allow(dead_code)] Vec<Arc<Allocation>>);

impl Buffer {
    pub fn from_value(value: &Value) -> Option<&Self> {
        wrapper::contents(value)
    }

    pub fn check_usable(&self) -> Result<()> {
        self.process.check("Buffer")?;
        if self.freed.get() {
            bail!(Argument, "The Buffer has been freed");
        }
        Ok(())
    }

    pub fn allocation(&self) -> Option<Arc<Allocation>> {
        self.memory.borrow().clone()
    }

    /// [`Self::allocation`] without counting a reference. No Ruby code may run while this is held.
    pub fn peek_allocation(&self) -> Option<Ref<'_, Allocation>> {
        Ref::filter_map(self.memory.borrow(), Option::as_deref).ok()
    }

    /// Leaves memory that another process may still write, as part of a call that has failed.
    #[inline]
    pub fn move_if_needed(&self, ruby: &Ruby) -> Result<()> {
        let Some(old) = self.memory.borrow().as_ref().filter(|memory| memory.must_move()).cloned() else {
            return Ok(());
        };
        let new = gvl::call(ruby, |caller| memory::allocate_collecting(self.device, self.bytes, caller))?;
        let both = || gvl::Memory::from_iter([old.clone(), new.clone()]);
        // SAFETY: both are held, and are the call's keep-alive.
        gvl::call_on(ruby, &both, |caller| unsafe { tensor::copy(new.span(), old.span(), caller) })?;
        // Another thread may have moved it meanwhile, or freed it.
        if let Some(memory) = self.memory.borrow_mut().as_mut().filter(|memory| Arc::ptr_eq(memory, &old)) {
            *memory = new;
        }
        self.check_usable()
    }

    pub fn source(&self, ruby: &Ruby) -> Value {
        self.source.map_or(ruby.qnil().as_value(), |source| ruby.get_inner(source))
    }

    /// A tensor, what it is a view of, and so on.
    #[inline(always)]
    pub fn chain(ruby: &Ruby, tensor: Value) -> impl Iterator<Item = Value> {
        std::iter::successors(Some(tensor), |object| Some(Self::from_value(object)?.source(ruby)))
    }

    fn new(dtype: DType, device: Device, bytes: usize) -> Self {
        Self {
            memory: RefCell::default(),
            source: None,
            offset: 0,
            bytes,
            dtype,
            device,
            freed: Cell::new(false),
            process: Process::current(),
        }
    }

    fn allocate(ruby: &Ruby, count: Value, dtype: Value, device: Value) -> Result<Self> {
        let (dtype, device) = (names::dtype(ruby, dtype)?, names::device(ruby, device)?);
        let bytes = names::natural(count, "A Buffer's size")?.saturating_mul(dtype.bytes());
        Ok(Self::owning(gvl::call(ruby, |caller| memory::allocate_collecting(device, bytes, caller))?, dtype))
    }

    pub fn owning(allocation: Arc<Allocation>, dtype: DType) -> Self {
        pressure::tell();
        Self::one_of_many(allocation, dtype)
    }

    fn one_of_many(allocation: Arc<Allocation>, dtype: DType) -> Self {
        pressure::add(allocation.footprint());
        let buffer = Self::new(dtype, allocation.device(), allocation.bytes());
        buffer.memory.replace(Some(allocation));
        buffer
    }

    /// What a call has made, or nil. A Buffer whose sender had a label comes in a pair with that.
    pub fn all_of(ruby: &Ruby, made: Made) -> Option<RArray> {
        let (dtype, mut labels) = (made.dtype?, made.labels.into_iter());
        pressure::tell();
        let all = ruby.ary_new();
        let mut add = |buffer: Self| match labels.next().filter(|label| !label.is_empty()) {
            Some(label) => all.push((buffer, label)),
            None => all.push(buffer),
        };
        for allocation in made.memory {
            let whole = Self::one_of_many(allocation, dtype);
            if made.lengths.is_empty() {
                add(whole).ok()?;
                continue;
            }
            let (whole, mut offset) = (ruby.obj_wrap(whole), 0);
            for &bytes in &made.lengths {
                add(Self::view(whole, offset, bytes)).ok()?;
                offset += bytes;
            }
        }
        Some(all)
    }

    /// Without `dtype`, plain bytes are taken as `plain`; without that too, as float32 if they divide into it.
    fn borrow(ruby: &Ruby, object: Value, dtype: Value, nbytes: Value, plain: Value) -> Result<Self> {
        let (asked, mut pins) = (names::optional_dtype(ruby, dtype)?, Pins::new(ruby));
        pins.add(object, Access::Inspect, names::optional_natural(nbytes, "nbytes")?)?;
        pins.hold()?;
        let (span, bytes) = (pins.spans()[0], pins.spans()[0].bytes());
        let known = asked.or(span.dtype).or(names::optional_dtype(ruby, plain)?);
        let dtype = known.unwrap_or(DType::of_plain([bytes].into_iter()));
        if bytes % dtype.bytes() != 0 {
            bail!(Argument, "{bytes} bytes are not a whole number of {dtype} elements ({} bytes each)", dtype.bytes());
        }
        let mut view = Self::new(dtype, span.device(), bytes);
        view.source = Some(object.into());
        Ok(view)
    }

    fn slice(this: Obj<Self>, offset: Value, count: Value) -> Result<Self> {
        this.check_usable()?;
        let (offset, count, size) =
            (names::natural(offset, "offset")?, names::natural(count, "count")?, this.bytes / this.dtype.bytes());
        if offset + count > size {
            bail!(Argument, "Cannot take {count} elements from offset {offset} of a Buffer of {size}");
        }
        Ok(Self::view(this, offset * this.dtype.bytes(), count * this.dtype.bytes()))
    }

    fn view(whole: Obj<Self>, offset: usize, bytes: usize) -> Self {
        let mut view = Self::new(whole.dtype, whole.device, bytes);
        (view.source, view.offset) = (Some(whole.as_value().into()), offset);
        view
    }

    fn address(ruby: &Ruby, this: Obj<Self>) -> Result<u64> {
        let pins = Pins::of(ruby, &[(this.as_value(), Access::Inspect)])?;
        pins.allocations().iter().for_each(|allocation| allocation.fix_address());
        Ok(pins.spans()[0].address())
    }

    /// For a caller that does not keep it.
    fn present_address(ruby: &Ruby, this: Obj<Self>) -> Result<u64> {
        Ok(Pins::of(ruby, &[(this.as_value(), Access::Inspect)])?.spans()[0].address())
    }

    fn lease(ruby: &Ruby, this: Obj<Self>) -> Result<Lease> {
        Ok(Lease(Pins::of(ruby, &[(this.as_value(), Access::Inspect)])?.allocations().to_vec()))
    }

    /// A view is freed with what it views.
    fn is_freed(ruby: &Ruby, this: Obj<Self>) -> bool {
        Self::chain(ruby, this.as_value())
            .any(|object| Self::from_value(&object).is_some_and(|buffer| buffer.freed.get()))
    }

    fn release(&self) {
        self.freed.set(true);
        if let Some(allocation) = self.memory.take() {
            pressure::subtract(allocation.footprint());
        }
    }

    fn free(ruby: &Ruby, this: Obj<Self>) -> Result<()> {
        this.check_frozen()?;
        this.release();
        match Pool::existing(this.device.into()) {
            Some(pool) if pool.needs_trim() => gvl::once(ruby, || {
                pool.trim();
                Ok(())
            }),
            _ => Ok(()),
        }
    }

    fn binary(ruby: &Ruby, this: Obj<Self>) -> Result<RString> {
        let pins = Pins::of(ruby, &[(this.as_value(), Access::Read)])?;
        string_of(ruby, &pins, pins.spans()[0])
    }

    fn fill(ruby: &Ruby, this: Obj<Self>, element: RString) -> Result<()> {
        // SAFETY: the bytes are copied at once.
        let element = unsafe { element.as_slice() }.to_vec();
        if element.len() != this.dtype.bytes() {
            bail!(Argument, "A fill takes one element");
        }
        let pins = Pins::of(ruby, &[(this.as_value(), Access::Write)])?;
        pins.run(|caller| tensor::fill(pins.spans()[0], &element, caller))
    }
}

/// Copies bytes between any two tensors, whose dtypes must agree if both have one.
fn copy(ruby: &Ruby, target: Value, source: Value) -> Result<()> {
    let pins = Pins::of(ruby, &[(target, Access::Write), (source, Access::Read)])?;
    let (target, source) = (pins.spans()[0], pins.spans()[1]);
    if let Some((to, from)) = target.dtype.zip(source.dtype).filter(|(to, from)| to != from) {
        bail!(
            Argument,
            "Unequal dtypes: cannot copy {from} into {to}. Convert through to_a, or reinterpret with Buffer.wrap."
        );
    }
    pins.run(|caller| tensor::copy(target, source, caller))
}

/// Rounds float32 tensors into one bfloat16 tensor if `narrows`, and otherwise widens it back into them.
fn convert(ruby: &Ruby, packed: Value, tensors: RArray, narrows: bool) -> Result<()> {
    let (direction, [of_packed, of_tensors]) = if narrows {
        (Direction::Narrow, [Access::Write, Access::Read])
    } else {
        (Direction::Widen, [Access::Read, Access::Write])
    };
    let mut pins = Pins::new(ruby);
    pins.add(packed, of_packed, None)?;
    pins.add_all(tensors, of_tensors, None)?;
    pins.hold()?;
    pins.run(|caller| tensor::convert(direction, pins.spans()[0], &pins.spans()[1..], caller))
}

/// The seconds that `calls` plain copies take. `tensors` are targets and sources by turns.
fn time_copies(ruby: &Ruby, tensors: RArray, calls: usize) -> Result<f64> {
    let mut pins = Pins::new(ruby);
    pins.add_all(tensors, Access::Write, None)?;
    pins.hold()?;
    let (pairs, _) = pins.spans().as_chunks();
    pins.run(|caller| caller.once(|| ignis_core::tensor::floor::time_copies(pairs, calls)))
        .map(|time| time.as_secs_f64())
}

pub fn init(ruby: &Ruby, collective: RModule, native: RModule) -> std::result::Result<(), magnus::Error> {
    wrapper::define::<Lease>(ruby, native, "Lease")?;
    native.define_singleton_method("allocate_buffer", function!(Buffer::allocate, 3))?;
    native.define_singleton_method("borrow", function!(Buffer::borrow, 4))?;
    native.define_singleton_method("address_of", function!(Buffer::present_address, 1))?;
    native.define_singleton_method("copy", function!(copy, 2))?;
    native.define_singleton_method("time_copies", function!(time_copies, 2))?;
    native.define_singleton_method("convert", function!(convert, 3))?;

    let class = wrapper::define::<Buffer>(ruby, collective, "Buffer")?;
    class.define_method("nbytes", method!(|this: &Buffer| this.bytes, 0))?;
    class.define_method("size", method!(|this: &Buffer| this.bytes / this.dtype.bytes(), 0))?;
    class.define_method(
        "dtype",
        method!(|ruby: &Ruby, this: &Buffer| -> Symbol { ruby.to_symbol(this.dtype.name()) }, 0),
    )?;
    class.define_method("device", method!(|ruby: &Ruby, this: &Buffer| names::device_value(ruby, this.device), 0))?;
    class.define_method("address", method!(Buffer::address, 0))?;
    class.define_method("slice", method!(Buffer::slice, 2))?;
    class.define_method("to_binary", method!(Buffer::binary, 0))?;
    class.define_method("free", method!(Buffer::free, 0))?;
    class.define_method("freed?", method!(Buffer::is_freed, 0))?;
    class.define_private_method("lease", method!(Buffer::lease, 0))?;
    class.define_private_method("fill_with", method!(Buffer::fill, 1))?;
    Ok(())
}

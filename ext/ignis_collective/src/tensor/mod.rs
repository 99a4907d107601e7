//! Tensors become spans, and stay where they are until the call ends.
//!
//! That takes two passes. The first follows each tensor to the memory under it, and may run any Ruby code.
//! The second locks that memory and takes its address, after which nothing can move or free it.

mod accessors;
mod description;
mod io_buffer;
mod loans;
mod locks;
mod memory_view;
mod narray;
mod pointers;
mod string;
mod written;

pub use string::{lock_for_writing, make_writable, overwrite, string_of};
pub use written::Written;

use crate::buffer::Buffer;
use crate::errors::Result;
use crate::roots::Root;
use crate::{gvl, names};
use description::{Described, Description, describe};
use ignis_core::memory::{self, Allocation, Device, Home, Span};
use ignis_error::bail;
use ignis_plan::DType;
use ignis_sys::caller::{Caller, KeepAlive};
use magnus::value::ReprValue;
use magnus::{Integer, Object, RArray, RModule, RString, Ruby, Value, function};
use smallvec::SmallVec;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Only the address and size are wanted.
    Inspect,
    Read,
    Write,
    ReadWrite,
}

impl Access {
    fn writes(self) -> bool {
        matches!(self, Self::Write | Self::ReadWrite)
    }
}

/// Adapters that hand a tensor on more often than this are going round in a circle.
const MOST_HOPS: usize = 32;

/// Host memory that a Ruby object owns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    String,
    IoBuffer,
    NArray,
    MemoryView,
}

/// Such memory, once it is held.
struct Held {
    address: u64,
    bytes: usize,
    dtype: Option<DType>,
    home: Option<Home>,
}

impl Held {
    fn of(span: Span) -> Self {
        Self { address: span.address(), bytes: span.bytes(), dtype: span.dtype, home: span.home }
    }
}

/// The part of some memory that a tensor is.
#[derive(Clone, Copy)]
struct Window {
    offset: usize,
    /// `None` for all of it.
    bytes: Option<usize>,
    dtype: Option<DType>,
}

struct Pending {
    index: usize,
    owner: Owner,
    object: Root,
    access: Access,
    window: Window,
}

/// What matters of a communicator's call to the way that its tensors are held.
#[derive(Clone, Copy)]
pub struct Call {
    pub is_async: bool,
    pub has_peers: bool,
}

pub struct Pins<'a> {
    ruby: &'a Ruby,
    spans: SmallVec<[Span; 8]>,
    allocations: SmallVec<[Arc<Allocation>; 8]>,
    pending: Vec<Pending>,
    // Dropped in this order: an object is unlocked while it is still rooted.
    locks: Vec<locks::Lock<'a>>,
    views: Vec<memory_view::View<'a>>,
    roots: Vec<Root>,
    loans: loans::Loans,
    pub written: Written,
    copies: Vec<Box<[u8]>>,
    written_strings: Vec<string::Written>,
    need_gvl: bool,
    call: Option<Call>,
    /// `Some` if memory that only the GVL protects is to be copied instead, for a call that may have to wait.
    bounced: Option<Vec<io_buffer::Bounced>>,
}

impl<'a> Pins<'a> {
    pub fn new(ruby: &'a Ruby) -> Self {
        let (spans, allocations) = Default::default();
        Self {
            ruby,
            spans,
            allocations,
            pending: vec![],
            locks: vec![],
            views: vec![],
            roots: vec![],
            loans: Default::default(),
            written: Written::default(),
            copies: vec![],
            written_strings: vec![],
            need_gvl: false,
            call: None,
            bounced: None,
        }
    }

    pub fn for_call(ruby: &'a Ruby, call: Call) -> Self {
        Self { call: Some(call), bounced: call.has_peers.then(Vec::new), ..Self::new(ruby) }
    }

    /// Whether the program may run while the call writes, other than in a trap handler.
    fn lets_ruby_run(&self) -> bool {
        self.call.is_some_and(|call| call.is_async) || !self.ruby.thread_alone()
    }

    /// Memory that could not be taken back from other processes after a failure is never given to them.
    fn push(&mut self, mut span: Span, allocation: Option<Arc<Allocation>>) {
        if self.call.is_some_and(|call| call.has_peers) && allocation.as_ref().is_some_and(|it| !it.is_revocable()) {
            span.home = None;
        }
        self.spans.push(span);
        self.allocations.extend(allocation);
    }

    /// Pins a few tensors whole.
    pub fn of(ruby: &'a Ruby, tensors: &[(Value, Access)]) -> Result<Self> {
        let mut pins = Self::new(ruby);
        tensors.iter().try_for_each(|&(tensor, access)| pins.add(tensor, access, None))?;
        pins.hold().map(|()| pins)
    }

    /// The first pass. `bytes` takes only that much of the tensor, and lets it be a raw pointer.
    pub fn add(&mut self, tensor: Value, access: Access, bytes: Option<usize>) -> Result<()> {
        let (mut object, mut window, mut hops) = (tensor, Window { offset: 0, bytes, dtype: None }, 0);
        loop {
            if RString::from_value(object).is_some() {
                self.check_writable(object, access)?;
                self.defer(Owner::String, object, access, window);
                return Ok(());
            }
            let Some(buffer) = Buffer::from_value(&object) else {
                let Some(next) = self.add_foreign(object, access, window)? else { return Ok(()) };
                (object, hops) = (next, hops + 1);
                if hops > MOST_HOPS {
                    bail!(Argument, "The adapter of {} never arrives at any memory", tensor.class().inspect());
                }
                continue;
            };
            buffer.check_usable()?;
            self.check_writable(object, access)?;
            let bytes = window.length_in(buffer.bytes)?;
            window = Window {
                offset: window.offset + buffer.offset,
                bytes: Some(bytes),
                dtype: window.dtype.or(Some(buffer.dtype)),
            };
            buffer.move_if_needed(self.ruby)?;
            let Some(allocation) = buffer.allocation() else {
                object = buffer.source(self.ruby);
                continue;
            };
            // SAFETY: the allocation is kept with the span.
            self.push(window.cut(unsafe { allocation.span() })?, Some(allocation));
            return Ok(());
        }
    }

    /// [`Self::add`] for each element. An adapter's code may change the Array meanwhile.
    pub fn add_all(&mut self, tensors: RArray, access: Access, bytes: Option<usize>) -> Result<()> {
        (0..tensors.len()).try_for_each(|index| self.add(tensors.entry(index as isize)?, access, bytes))
    }

    /// Asks lib/ what the object is. Returns the tensor that it stands for, if any.
    fn add_foreign(&mut self, object: Value, access: Access, mut window: Window) -> Result<Option<Value>> {
        self.roots.push(Root::new(object));
        let Described { kind, subject, address, nbytes, dtype, reports_write } =
            describe(self.ruby, object, access, window.bytes.is_some())?;
        self.check_writable(object, access)?;
        if reports_write {
            self.written.add(object);
        }
        window.dtype = window.dtype.or(names::optional_dtype(self.ruby, dtype)?);
        let description = match kind {
            Description::Tensor => return Ok(Some(subject)),
            Description::Owned(owner) => {
                self.defer(owner, subject, access, window);
                return Ok(None);
            }
            pointer => pointer,
        };
        // An adapted tensor is its own subject, or holds it.
        if let Description::Pointer(owner) = description {
            self.roots.push(Root::new(subject));
            if let Some(library) = owner {
                self.hold_pointer(subject, library)?;
            }
        }
        let stated = names::optional_natural(nbytes, "A tensor's size")?;
        let bytes = stated.unwrap_or(window.offset + window.bytes.unwrap_or(0));
        // SAFETY: a program that lies about a raw pointer is beyond help. Its owner is rooted.
        let (span, allocation) = unsafe {
            match description {
                // Checking a node pointer takes two system calls.
                Description::Adapted { on_host: true } if address != 0 => {
                    (Span::new(address, bytes, Device::Host), None)
                }
                _ => memory::resolve(address, bytes)?,
            }
        };
        if let Description::Adapted { .. } = description {
            self.loans.add(span);
        }
        self.push(window.cut(span)?, allocation);
        Ok(None)
    }

    fn defer(&mut self, owner: Owner, object: Value, access: Access, window: Window) {
        self.pending.push(Pending { index: self.spans.len(), owner, object: Root::new(object), access, window });
        // SAFETY: an empty span, which `hold` replaces.
        self.spans.push(unsafe { Span::new(0, 0, Device::Host) });
    }

    /// The second pass. A MemoryView's exporter may run Ruby code, so those go first. Making a String
    /// writable may move its bytes, so writers come before readers.
    pub fn hold(&mut self) -> Result<()> {
        let mut pending = std::mem::take(&mut self.pending);
        pending.sort_by_key(|pending| (pending.owner != Owner::MemoryView, !pending.access.writes()));
        for Pending { index, owner, object: root, access, window } in pending {
            let object = root.get(self.ruby);
            self.roots.push(root);
            let held = match owner {
                Owner::String => self.hold_string(object, access)?,
                Owner::IoBuffer => self.hold_io_buffer(object, access)?,
                Owner::NArray => narray::hold(object)?,
                Owner::MemoryView => self.hold_memory_view(object, access)?,
            };
            // SAFETY: the object is rooted, and locked or otherwise unable to let go of its bytes.
            let mut span = unsafe { Span::new(held.address, held.bytes, Device::Host) };
            (span.dtype, span.home) = (held.dtype, held.home);
            self.spans[index] = window.cut(span)?;
        }
        Ok(())
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    pub fn allocations(&self) -> &[Arc<Allocation>] {
        &self.allocations
    }

    /// Keeps another object alive for as long as the tensors.
    pub fn root(&mut self, object: Value) {
        self.roots.push(Root::new(object));
    }

    /// Whether some tensor is safe only while no other Ruby code runs.
    pub fn need_gvl(&self) -> bool {
        self.need_gvl
    }

    /// Runs engine code on the tensors, outside any communicator.
    pub fn run<T>(&self, work: impl FnOnce(&mut dyn Caller) -> ignis_error::Result<T>) -> Result<T> {
        self.finish(gvl::call_with(self.ruby, Some(self), work))
    }

    /// Comes after a call that was waited for. It runs Ruby code, so the `outcome` of a communicator's must have been noted.
    pub fn finish<T>(&self, outcome: Result<T>) -> Result<T> {
        let written_back = if outcome.is_ok() { self.write_back() } else { Ok(()) };
        self.written.report_after(self.ruby, outcome).and_then(|value| written_back.map(|()| value))
    }

    /// Gives the results to the tensors whose copies the call has written.
    pub fn write_back(&self) -> Result<()> {
        self.write_back_strings().and_then(|()| self.write_back_io_buffers())
    }

    /// Whether some tensor can be used only by a call that is made at once, and waited for.
    pub fn are_fragile(&self) -> bool {
        self.need_gvl || self.bounced.as_ref().is_some_and(|bounced| !bounced.is_empty())
    }

    /// Keeps the memory, but no lock: that is enough for a GPU or another process, which use no Ruby object's bytes.
    pub fn keep_alive(&self) -> KeepAlive {
        Box::new((self.allocations.clone(), self.roots.clone()))
    }

    /// An address given as an Integer is frozen, but its memory is not.
    fn check_writable(&self, object: Value, access: Access) -> Result<()> {
        let refused = access.writes() && object.is_frozen() && Integer::from_value(object).is_none();
        if refused { Err(self.frozen(object, "frozen")) } else { Ok(()) }
    }

    fn frozen(&self, object: Value, state: &str) -> crate::errors::Error {
        let message = format!("can't write to a {state} {}; pass a writable copy", object.class().inspect());
        magnus::Error::new(self.ruby.exception_frozen_error(), message).into()
    }
}

impl Window {
    fn length_in(self, available: usize) -> Result<usize> {
        let bytes = self.bytes.unwrap_or(available);
        if self.offset + bytes > available {
            bail!(Argument, "The tensor has only {available} bytes, but {} are asked for", self.offset + bytes);
        }
        Ok(bytes)
    }

    fn cut(self, whole: Span) -> Result<Span> {
        let mut span = whole.slice(self.offset, self.length_in(whole.bytes())?).unwrap_or(whole);
        span.dtype = self.dtype.or(whole.dtype);
        Ok(span)
    }
}

pub fn init(native: RModule) -> std::result::Result<(), magnus::Error> {
    fn is_on_loan(ruby: &Ruby, address: u64, bytes: usize) -> bool {
        crate::work::unpin_done(ruby);
        loans::is_on_loan(address, bytes)
    }
    native.define_singleton_method("memory_view?", function!(memory_view::is_available, 1))?;
    native.define_singleton_method("ffi_parent", function!(pointers::ffi_parent, 1))?;
    native.define_singleton_method("locked?", function!(pointers::is_locked, 1))?;
    native.define_singleton_method("numo_address", function!(accessors::numo_address, 2))?;
    native.define_singleton_method("cumo_address", function!(accessors::cumo_address, 2))?;
    native.define_singleton_method("on_loan?", function!(is_on_loan, 2))
}

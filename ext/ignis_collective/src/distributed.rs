//! The steps behind `DistributedBuffer`. Its env carries what they need from one process to another.

use crate::buffer::Buffer;
use crate::errors::Result;
use crate::{gvl, names, wrapper};
use ignis_core::sharing::distributed;
use ignis_plan::DType;
use ignis_sys::gpu::Sharing;
use magnus::{Module, Object, RArray, RModule, RString, Ruby, Symbol, Value, function, method};
use std::cell::Cell;

#[magnus::wrap(class = "Ignis::Collective::Native::Shard", free_immediately)]
struct Shard {
    ticket: Vec<u8>,
    shard: Cell<Option<distributed::Shard>>,
}

impl Shard {
    fn new(ruby: &Ruby, device: Value, fabric: Option<Symbol>, bytes: usize, whole: usize) -> Result<Self> {
        let device = names::device(ruby, device)?;
        let shard =
            gvl::call(ruby, |caller| distributed::Shard::new(device, sharing(ruby, fabric), bytes, whole, caller))?;
        Ok(Self { ticket: shard.ticket.clone(), shard: Some(shard).into() })
    }
}

/// `fabric` is nil on one node, and else the buffer's location.
fn sharing(ruby: &Ruby, fabric: Option<Symbol>) -> Sharing {
    fabric.map_or(Sharing::Descriptor, |location| Sharing::Fabric { in_host: location == ruby.sym_new("host") })
}

fn granularity(ruby: &Ruby, device: Value, fabric: Option<Symbol>) -> Result<usize> {
    let (device, sharing) = (names::device(ruby, device)?, sharing(ruby, fabric));
    gvl::once(ruby, || distributed::granularity(device, sharing))
}

/// A Buffer of bytes over all the shards.
fn assemble(ruby: &Ruby, tickets: RArray, each: usize, device: Value, gpu: Option<usize>) -> Result<Buffer> {
    // SAFETY: the bytes are copied at once.
    let read = |index| tickets.entry::<RString>(index).map(|ticket| unsafe { ticket.as_slice() }.to_vec());
    let tickets = (0..tickets.len() as isize).map(read).collect::<std::result::Result<Vec<_>, _>>()?;
    let device = names::device(ruby, device)?;
    let memory = gvl::call(ruby, |caller| distributed::assemble(&tickets, each, device, gpu, caller))?;
    Ok(Buffer::owning(ignis_core::memory::remember(memory), DType::UInt8))
}

pub fn init(ruby: &Ruby, native: RModule) -> std::result::Result<(), magnus::Error> {
    let class = wrapper::define::<Shard>(ruby, native, "Shard")?;
    class.define_singleton_method("new", function!(Shard::new, 4))?;
    class.define_singleton_method("granularity", function!(granularity, 2))?;
    class.define_singleton_method("assemble", function!(assemble, 4))?;
    class.define_method("ticket", method!(|ruby: &Ruby, this: &Shard| ruby.str_from_slice(&this.ticket), 0))?;
    class.define_method("withdraw", method!(|this: &Shard| drop(this.shard.take()), 0))?;
    Ok(())
}

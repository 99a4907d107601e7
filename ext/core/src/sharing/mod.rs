//! Handles through which another process on this node maps one tensor.

pub mod distributed;

use crate::ipc::descriptor_server::{ANSWER_TIMEOUT, Contact, DescriptorServer, request_descriptor};
use crate::memory::{self, Allocation, Device, Home, Span};
use crate::peer_access::RemoteTarget;
use crate::sharing::distributed::AfterQueuedWork;
use ignis_error::{Error, Result, bail};
use ignis_plan::DType;
use ignis_sys::Caller;
use ignis_sys::gpu::{self, Context, Export, Imported, Retired};
use ignis_sys::os::mapping::Mapping;
use ignis_sys::os::memory::page_size;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::sync::Arc;

/// A handle that is damaged on its way could name any memory, so it ends in this much of its hash.
const CHECKED_BYTES: usize = 8;

#[derive(Serialize, Deserialize)]
enum Source {
    /// Each with the descriptor server's alias for the allocation.
    Arena(NonZeroU64),
    Slab(NonZeroU64),
    Allocation(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
struct Handle {
    owner: Contact,
    /// In the owner's process.
    address: u64,
    source: Source,
    offset: usize,
    bytes: usize,
    dtype: Option<DType>,
    /// For GPU memory: what a process on another GPU tests its link against.
    target: Option<RemoteTarget>,
}

pub enum Shared {
    Mapped(Arc<Allocation>),
    /// This very process has made the handle, for that address and size.
    Own(u64, usize),
}

/// With `to_end`, the handle is for all of the allocation from the span's start on.
pub fn export(span: Span, allocation: Option<&Arc<Allocation>>, to_end: bool) -> Result<Vec<u8>> {
    let address = span.address();
    let (source, offset, rest) = match (allocation.and_then(|own| Some((own, own.home()?))), gpu::locate(address)) {
        (Some((own, home)), _) => {
            own.fix_pages();
            let source = if home.id == Home::ARENA { Source::Arena } else { Source::Slab };
            (
                source(DescriptorServer::get()?.alias(own, home)),
                home.offset_of(address),
                own.bytes() - (address - own.address()) as usize,
            )
        }
        (None, Some(extent)) => {
            let handle = Context::primary(extent.device)?.ipc_handle(extent.start)?;
            (Source::Allocation(handle.into()), address - extent.start, extent.bytes)
        }
        (None, None) => bail!(Argument, "Other processes cannot map this host memory. Copy it into a Buffer."),
    };
    let (owner, bytes) = (DescriptorServer::get()?.contact.clone(), if to_end { rest } else { span.bytes() });
    let target = if let Device::Gpu(id) = span.device() { Some(RemoteTarget::of(id)?) } else { None };
    let handle = Handle { owner, address, source, offset: offset as usize, bytes, dtype: span.dtype, target };
    let mut encoded = postcard::to_stdvec(&handle).unwrap_or_default();
    encoded.extend_from_slice(&Sha256::digest(&encoded)[..CHECKED_BYTES]);
    Ok(encoded)
}

/// GPU memory is mapped for `gpu`.
pub fn import(encoded: &[u8], gpu: Option<usize>, caller: &mut dyn Caller) -> Result<(Shared, Option<DType>)> {
    let (body, check) = encoded.split_at(encoded.len().saturating_sub(CHECKED_BYTES));
    let handle = postcard::from_bytes(body).ok().filter(|_| Sha256::digest(body)[..CHECKED_BYTES] == *check);
    let Some(Handle { owner, address, source, offset, bytes, dtype, target }) = handle else {
        bail!(Argument, "These {} bytes are not a handle from export_handle, or have been changed", encoded.len())
    };
    if owner.name == DescriptorServer::get()?.contact.name {
        if let Source::Arena(alias) | Source::Slab(alias) = source
            && DescriptorServer::get()?.home_behind(alias).is_none()
        {
            bail!(Transport, "The memory has been freed");
        }
        return Ok((Shared::Own(address, bytes), dtype));
    }
    if !DescriptorServer::get()?.reaches(&owner, ANSWER_TIMEOUT, caller)? {
        bail!(Transport, "The process {}, whose handle this is, has ended or is on another node", owner.pid);
    }
    let context = || match gpu {
        Some(id) => Context::primary(id),
        None => bail!(Argument, "The handle is for GPU memory, so dst_device: must be a GPU"),
    };
    if let Some(target) = target {
        target.require_link(context()?.device, &owner, caller)?;
    }
    // SAFETY: each range is within the mapping that comes with it.
    let memory = unsafe {
        match source {
            Source::Arena(id) => {
                let ((file, _), lead) = (request_descriptor(&owner, id, caller)?, offset % page_size());
                let mapping = Mapping::of(file.as_fd(), (offset - lead) as u64, (lead + bytes).max(1));
                let mapping = mapping.map_err(Error::system("Mapping another process's shared memory"))?;
                let start = mapping.address() + lead as u64;
                Allocation::adopt(mapping, start, bytes, Device::Host)
            }
            Source::Slab(id) => {
                let ((file, size), context) = (request_descriptor(&owner, id, caller)?, context()?);
                let slab = caller
                    .once(|| Imported::new(context, &[Export::Descriptor(file.as_fd())], size, &[context.device]))?;
                let start = slab.address() + offset as u64;
                Allocation::adopt(
                    Retired::new(AfterQueuedWork(context, slab)),
                    start,
                    bytes,
                    Device::Gpu(context.device),
                )
            }
            Source::Allocation(handle) => {
                let (context, handle) = (context()?, handle.try_into().unwrap_or([0; 64]));
                let opened = caller.once(|| context.open_ipc(handle))?;
                let start = opened.address + offset as u64;
                Allocation::adopt(
                    Retired::new(AfterQueuedWork(context, opened)),
                    start,
                    bytes,
                    Device::Gpu(context.device),
                )
            }
        }
    };
    Ok((Shared::Mapped(memory::remember(memory)), dtype))
}

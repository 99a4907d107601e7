//! One range of addresses over memory from several processes. Each makes a shard and says where it can be fetched; then
//! each maps them all, end to end. The system frees a shard once no process maps it.
//!
//! On one node a shard is a file descriptor, and between nodes a fabric handle.

use crate::ipc::descriptor_server::{ANSWER_TIMEOUT, Contact, DescriptorServer, Offer, request_descriptor};
use crate::memory::{Allocation, Device, Span};
use crate::peer_access::RemoteTarget;
use crate::tensor;
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::gpu::{self, Context, Export, FabricHandle, Imported, Registered, Retired, Sharing};
use ignis_sys::os::mapping::{Mapping, anonymous_file, set_length};
use ignis_sys::os::memory::total_memory;
use serde::{Deserialize, Serialize};
use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

const HOST_GRANULARITY: usize = 2 << 20;
/// Where a shard can be fetched.
#[derive(Serialize, Deserialize)]
enum Ticket {
    /// A GPU's shard comes with the target to test the link against.
    DescriptorServer(Contact, NonZeroU64, Option<RemoteTarget>),
    Fabric(Vec<u8>),
}

enum Fetched {
    File(OwnedFd),
    Fabric(FabricHandle),
}

/// For a driver call that fails only for want of fabric handles.
fn lacks_fabric(error: Error) -> Error {
    let Error::Device(cause) = error else { return error };
    Error::Transport(format!(
        "A DistributedBuffer across nodes needs fabric handles (multi-node NVLink) and a running IMEX service, and this node lacks them: {cause}"
    ))
}

/// What the size of a shard on that device must be a multiple of.
pub fn granularity(device: Device, sharing: Sharing) -> Result<usize> {
    match (device, sharing) {
        (Device::Host, Sharing::Descriptor) => Ok(HOST_GRANULARITY),
        (Device::Host, _) => Err(lacks_fabric(Error::Device("this process has no GPU".into()))),
        (Device::Gpu(id), Sharing::Descriptor) => gpu::Slab::granularity(Context::primary(id)?, sharing),
        (Device::Gpu(id), _) => gpu::Slab::granularity(Context::primary(id)?, sharing).map_err(lacks_fabric),
    }
}

/// This process's shard, which others can fetch until this drops.
pub struct Shard {
    /// What they must be told.
    pub ticket: Vec<u8>,
    _offer: Option<Offer>,
    _slab: Option<Retired<gpu::Slab>>,
}

impl Shard {
    /// It starts as zeros. `whole` is the size of all the shards together.
    pub fn new(device: Device, sharing: Sharing, bytes: usize, whole: usize, caller: &mut dyn Caller) -> Result<Self> {
        let out_of_memory = |cause: String| {
            Error::OutOfMemory(format!("Out of memory allocating a shard of {bytes} bytes on {device}: {cause}"))
        };
        let (file, slab) = match device {
            Device::Host if whole > total_memory() => {
                return Err(out_of_memory(format!("all shards take {whole}, and it has {}", total_memory())));
            }
            Device::Host => {
                let file = anonymous_file().and_then(|file| set_length(&file, bytes as u64).map(|()| file));
                (file.map_err(|error| out_of_memory(error.to_string()))?, None)
            }
            Device::Gpu(id) => {
                let slab = caller.once(|| gpu::Slab::shared(Context::primary(id)?, bytes, sharing).map(Retired::new));
                let slab = if sharing == Sharing::Descriptor { slab } else { slab.map_err(lacks_fabric) };
                let slab =
                    slab.map_err(
                        |error| if let Error::OutOfMemory(cause) = error { out_of_memory(cause) } else { error },
                    )?;
                // SAFETY: the slab outlives the fill.
                tensor::fill(unsafe { Span::new(slab.address(), bytes, device) }, &[0], caller)?;
                if sharing != Sharing::Descriptor {
                    let ticket = Ticket::Fabric(slab.export_to_fabric().map_err(lacks_fabric)?.into());
                    return Ok(Self {
                        ticket: postcard::to_stdvec(&ticket).unwrap_or_default(),
                        _offer: None,
                        _slab: Some(slab),
                    });
                }
                (slab.export()?, Some(slab))
            }
        };
        let server = DescriptorServer::get()?;
        let offer = server.offer((file, bytes));
        let target = if let Device::Gpu(id) = device { Some(caller.once(|| RemoteTarget::of(id))?) } else { None };
        Ok(Self {
            ticket: postcard::to_stdvec(&Ticket::DescriptorServer(server.contact.clone(), offer.id, target))
                .unwrap_or_default(),
            _offer: Some(offer),
            _slab: slab,
        })
    }
}

/// Maps the shards of `each` bytes that the tickets stand for. Host memory is made addressable for `gpu`, and so
/// for every GPU.
pub fn assemble(
    tickets: &[Vec<u8>],
    each: usize,
    device: Device,
    gpu: Option<usize>,
    caller: &mut dyn Caller,
) -> Result<Allocation> {
    let shards = tickets.iter().map(|ticket| fetch(ticket, each, device, caller)).collect::<Result<Vec<_>>>()?;
    let exports = Vec::from_iter(shards.iter().map(|shard| match shard {
        Fetched::File(file) => Export::Descriptor(file.as_fd()),
        Fetched::Fabric(handle) => Export::Fabric(handle),
    }));
    let files =
        exports.iter().filter_map(|export| if let Export::Descriptor(file) = *export { Some(file) } else { None });
    let (files, bytes) = (Vec::from_iter(files), tickets.len() * each);
    if device == Device::Host && files.len() < exports.len() {
        return Err(lacks_fabric(Error::Device("this process has no GPU".into())));
    }
    caller.once(|| {
        if let Device::Gpu(id) = device {
            let imported = Imported::new(Context::primary(id)?, &exports, each, &[id]);
            let imported = if files.is_empty() { imported.map_err(lacks_fabric) } else { imported }?;
            let address = imported.address();
            // SAFETY: the range is that mapping.
            return Ok(unsafe {
                Allocation::adopt(
                    Retired::new(AfterQueuedWork(Context::primary(id)?, imported)),
                    address,
                    bytes,
                    device,
                )
            });
        }
        let mapping = Mapping::of_all(&files, each)
            .map_err(|error| Error::OutOfMemory(format!("Out of memory mapping {bytes} bytes of shards: {error}")))?;
        let address = mapping.address();
        // SAFETY: the range is that mapping, which is unregistered before it is unmapped.
        unsafe {
            let Some(context) = gpu.map(Context::primary).transpose()? else {
                return Ok(Allocation::adopt(mapping, address, bytes, device));
            };
            let registered = Registered::new(context, address, bytes)?;
            Ok(Allocation::adopt(Retired::new(AfterQueuedWork(context, (registered, mapping))), address, bytes, device))
        }
    })
}

/// The program's own kernels may have been given the address.
pub(crate) struct AfterQueuedWork<T>(pub &'static Context, #[allow(dead_code)] pub T);

impl<T> Drop for AfterQueuedWork<T> {
    fn drop(&mut self) {
        _ = self.0.synchronize(Duration::MAX, &mut ignis_sys::caller::Uninterruptible);
    }
}

/// `device` is the one that the shard is to be mapped for.
fn fetch(ticket: &[u8], bytes: usize, device: Device, caller: &mut dyn Caller) -> Result<Fetched> {
    let (contact, id, target) = match postcard::from_bytes(ticket) {
        Ok(Ticket::DescriptorServer(contact, id, target)) => (contact, id, target),
        Ok(Ticket::Fabric(handle)) if handle.len() == size_of::<FabricHandle>() => {
            return Ok(Fetched::Fabric(std::array::from_fn(|index| handle[index])));
        }
        _ => bail!(Transport, "The env has changed the bytes that it was given to pass on"),
    };
    let pid = contact.pid;
    if !DescriptorServer::get()?.reaches(&contact, ANSWER_TIMEOUT, caller)? {
        bail!(
            Transport,
            "The process {pid}, which holds a shard, has ended, or is another user's or on another node though the env says single_host?"
        );
    }
    if let (Device::Gpu(gpu), Some(target)) = (device, target) {
        target.require_link(gpu, &contact, caller)?;
    }
    match request_descriptor(&contact, id, caller)? {
        (file, size) if size == bytes => Ok(Fetched::File(file)),
        _ => bail!(Transport, "The shard of the process {pid} does not have {bytes} bytes"),
    }
}

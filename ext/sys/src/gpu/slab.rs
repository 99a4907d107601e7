//! Memory from the driver, in pieces that a pool cuts up.

use super::api::{self, gpu};
use super::driver::is_amd;
use super::hip::{self, hip, sys::hipDeviceMallocUncached};
use super::{Context, launch_lock};
use cudarc::driver::sys;
use ignis_error::{Result, bail};
use std::os::fd::{FromRawFd, OwnedFd};

pub(super) const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

pub(super) const FABRIC: sys::CUmemAllocationHandleType = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC;

/// Names memory for any process of an NVLink domain, on whichever node.
pub type FabricHandle = [u8; 64];

/// Who can be given virtual memory, and where it lies.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    Descriptor,
    /// With `in_host`, it is the memory of the host that is nearest to the GPU.
    Fabric {
        in_host: bool,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Virtual memory, which peers and other processes can map.
    Mapped,
    /// For a GPU without virtual memory management, and for every pool on AMD.
    Plain,
    /// Host memory that every GPU can address.
    Pinned,
}

pub struct Slab {
    context: &'static Context,
    kind: Kind,
    address: u64,
    bytes: usize,
    /// Stays open so that the memory can be exported.
    handle: Option<sys::CUmemGenericAllocationHandle>,
    /// Whether virtual memory has got as far as that. HIP crashes if it is to undo a step that was never taken.
    is_mapped: bool,
}

impl Slab {
    pub fn pinned(context: &'static Context, bytes: usize) -> Result<Self> {
        let (_quiet, _entered) = (launch_lock(), context.enter()?);
        let mut pointer = std::ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe {
            gpu!(cuMemHostAlloc(&mut pointer, bytes, sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP))?
        };
        Ok(Self { context, kind: Kind::Pinned, address: pointer as u64, bytes, handle: None, is_mapped: false })
    }

    pub fn on_gpu(context: &'static Context, bytes: usize) -> Result<Self> {
        if is_amd() {
            let _quiet = launch_lock();
            return Ok(Self::plain(context, context.allocate(bytes)?, bytes));
        }
        Self::shared(context, bytes, Sharing::Descriptor)
    }

    /// For AMD. Only such memory shows a running kernel what a peer writes, so flags and packets must lie in it.
    pub fn fine_grained(context: &'static Context, bytes: usize) -> Result<Self> {
        let (_quiet, _entered, mut address) = (launch_lock(), context.enter()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { hip!(hipExtMallocWithFlags(&mut address, bytes, hipDeviceMallocUncached)) }.check()?;
        Ok(Self::plain(context, address, bytes))
    }

    fn plain(context: &'static Context, address: u64, bytes: usize) -> Self {
        Self { context, kind: Kind::Plain, address, bytes, handle: None, is_mapped: false }
    }

    pub fn shared(context: &'static Context, bytes: usize, sharing: Sharing) -> Result<Self> {
        let make = |for_rdma| {
            let kind = if context.gpu.virtual_memory { Kind::Mapped } else { Kind::Plain };
            let mut slab = Self { context, kind, address: 0, bytes, handle: None, is_mapped: false };
            slab.map(sharing, for_rdma)?;
            slab.grant(context.device).map(|()| slab)
        };
        match make(context.gpu.offers_rdma) {
            // Drivers for WSL2 offer memory for network adapters, and then fail to map it.
            Err(_) if context.gpu.offers_rdma => make(false),
            outcome => outcome,
        }
    }

    fn map(&mut self, sharing: Sharing, for_rdma: bool) -> Result<()> {
        let (_quiet, _entered) = (launch_lock(), self.context.enter()?);
        // SAFETY: the pointers are to locals and fields. After a failure, Drop undoes the steps that succeeded.
        unsafe {
            if self.kind == Kind::Plain {
                return gpu!(cuMemAlloc_v2(&mut self.address, self.bytes));
            }
            let mut handle = 0;
            self.bytes = self.bytes.next_multiple_of(Self::granularity(self.context, sharing)?);
            gpu!(cuMemCreate(&mut handle, self.bytes, &properties(self.context, sharing, for_rdma), 0))?;
            self.handle = Some(handle);
            gpu!(cuMemAddressReserve(&mut self.address, self.bytes, 0, 0, 0))?;
            gpu!(cuMemMap(self.address, self.bytes, 0, handle, 0))?;
        }
        self.is_mapped = true;
        Ok(())
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// What the size of virtual memory on that GPU must be a multiple of.
    pub fn granularity(context: &Context, sharing: Sharing) -> Result<usize> {
        let (mut bytes, minimum) = (0, sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM);
        // SAFETY: the pointers are to locals.
        unsafe { gpu!(cuMemGetAllocationGranularity(&mut bytes, &properties(context, sharing, false), minimum))? };
        Ok(bytes)
    }

    /// Lets a GPU read and write the slab.
    pub fn grant(&self, device: usize) -> Result<()> {
        if self.kind == Kind::Mapped { grant(self.context, self.address, self.bytes, device) } else { Ok(()) }
    }

    /// A descriptor through which another process can map the slab. That of virtual memory keeps it alive.
    pub fn export(&self) -> Result<OwnedFd> {
        if is_amd() && self.kind == Kind::Plain {
            return hip::export_handle(&self.context.ipc_handle(self.address)?);
        }
        let Some(handle) = self.handle.filter(|_| self.context.gpu.exports_descriptors) else {
            bail!(Device, "GPU {} cannot share its memory through file descriptors", self.context.device)
        };
        export(self.context, handle)
    }

    /// Only virtual memory has one.
    pub(super) fn handle(&self) -> Option<sys::CUmemGenericAllocationHandle> {
        self.handle
    }

    /// For a slab with [`Sharing::Fabric`]. The handle holds only while the slab does.
    pub fn export_to_fabric(&self) -> Result<FabricHandle> {
        let Some(handle) = self.handle else { bail!(Device, "GPU {} has no virtual memory", self.context.device) };
        let (_entered, mut exported) = (self.context.enter()?, [0; size_of::<sys::CUmemFabricHandle>()]);
        // SAFETY: the pointer is to a local of the handle's size.
        unsafe { gpu!(cuMemExportToShareableHandle(exported.as_mut_ptr().cast(), handle, FABRIC, 0))? };
        Ok(exported)
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let (_quiet, Ok(_entered)) = (launch_lock(), self.context.enter()) else { return };
        // SAFETY: the pool holds no allocation in this slab.
        unsafe {
            match (self.kind, self.handle) {
                (Kind::Pinned, _) => _ = api::cuMemFreeHost(self.address as *mut _),
                (Kind::Plain, _) => _ = api::cuMemFree_v2(self.address),
                (Kind::Mapped, None) => {}
                (Kind::Mapped, Some(handle)) => {
                    if self.is_mapped {
                        _ = api::cuMemUnmap(self.address, self.bytes);
                    }
                    if self.address != 0 {
                        _ = api::cuMemAddressFree(self.address, self.bytes);
                    }
                    _ = api::cuMemRelease(handle);
                }
            }
        }
    }
}

pub(super) fn export(context: &Context, handle: sys::CUmemGenericAllocationHandle) -> Result<OwnedFd> {
    let (_entered, mut descriptor) = (context.enter()?, -1i32);
    // SAFETY: the pointer is to a local, and the descriptor that it gets is ours to close.
    unsafe {
        gpu!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), handle, DESCRIPTOR, 0))?;
        Ok(OwnedFd::from_raw_fd(descriptor))
    }
}

/// Lets a GPU read and write mapped virtual memory, which ignores `cuCtxEnablePeerAccess`.
pub(super) fn grant(context: &Context, address: u64, bytes: usize, device: usize) -> Result<()> {
    let (_quiet, _entered) = (launch_lock(), context.enter()?);
    let access = sys::CUmemAccessDesc {
        location: location(device),
        flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    // SAFETY: the driver checks that the range is mapped.
    unsafe { gpu!(cuMemSetAccess(address, bytes, &access, 1)) }
}

fn properties(context: &Context, sharing: Sharing, for_rdma: bool) -> sys::CUmemAllocationProp {
    // SAFETY: all zeros is a valid value.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location(context.device);
    match sharing {
        Sharing::Descriptor if context.gpu.exports_descriptors => properties.requestedHandleTypes = DESCRIPTOR,
        Sharing::Descriptor => {}
        Sharing::Fabric { .. } => properties.requestedHandleTypes = FABRIC,
    }
    if sharing == (Sharing::Fabric { in_host: true }) {
        let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA;
        properties.location = sys::CUmemLocation { type_, id: context.gpu.numa_node.unwrap_or(0) };
    } else {
        properties.allocFlags.gpuDirectRDMACapable = for_rdma.into();
    }
    properties
}

pub(super) fn location(device: usize) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device as i32 }
}

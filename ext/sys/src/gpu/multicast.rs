//! NVSwitch multicast: one address for memory that lies once on each GPU of a team.

use super::driver::cuda;
use super::slab::{DESCRIPTOR, export, grant};
use super::{Context, Slab, launch_lock};
use cudarc::driver::sys;
use ignis_error::{Result, bail};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

/// A multicast object, as one process holds it. Dropping it calls the driver, so it is held as [`super::Retired`].
pub struct MulticastObject {
    context: &'static Context,
    handle: sys::CUmemGenericAllocationHandle,
    bytes: usize,
    /// The memory of this process's GPUs, in the order of binding.
    copies: Vec<(&'static Context, Slab)>,
    address: u64,
    is_mapped: bool,
}

impl MulticastObject {
    /// For a team of that many GPUs. The context's must have multicast.
    pub fn new(context: &'static Context, gpus: usize, least_bytes: usize) -> Result<Self> {
        let (_quiet, _entered) = (launch_lock(), context.enter()?);
        let minimum = sys::CUmulticastGranularity_flags::CU_MULTICAST_GRANULARITY_MINIMUM;
        let mut properties = sys::CUmulticastObjectProp {
            numDevices: gpus as u32,
            size: least_bytes,
            handleTypes: DESCRIPTOR.0.into(),
            flags: 0,
        };
        let (mut granularity, mut handle) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            cuda!(cuMulticastGetGranularity(&mut granularity, &properties, minimum))?;
            properties.size = least_bytes.next_multiple_of(granularity.max(1));
            cuda!(cuMulticastCreate(&mut handle, &properties))?;
        }
        Ok(Self::of(context, handle, properties.size))
    }

    /// From what [`Self::export`] has given another process.
    pub fn import(context: &'static Context, file: BorrowedFd, bytes: usize) -> Result<Self> {
        let (_quiet, _entered, mut handle) = (launch_lock(), context.enter()?, 0);
        // SAFETY: the pointer is to a local, and the driver takes a descriptor in place of the second.
        unsafe { cuda!(cuMemImportFromShareableHandle(&mut handle, file.as_raw_fd() as usize as *mut _, DESCRIPTOR))? };
        Ok(Self::of(context, handle, bytes))
    }

    fn of(context: &'static Context, handle: sys::CUmemGenericAllocationHandle, bytes: usize) -> Self {
        Self { context, handle, bytes, copies: vec![], address: 0, is_mapped: false }
    }

    /// A descriptor, and the object's bytes.
    pub fn export(&self) -> Result<(OwnedFd, usize)> {
        export(self.context, self.handle).map(|file| (file, self.bytes))
    }

    pub fn add(&self, gpu: &Context) -> Result<()> {
        let (_quiet, _entered) = (launch_lock(), gpu.enter()?);
        // SAFETY: the handle is alive.
        unsafe { cuda!(cuMulticastAddDevice(self.handle, gpu.gpu.handle)) }
    }

    /// Gives each of this process's GPUs its copy, and maps the object for them. Every process must have added its GPUs, or
    /// the driver waits for the rest, and nothing interrupts that.
    pub fn bind(&mut self, gpus: &[&'static Context]) -> Result<()> {
        for &gpu in gpus {
            let slab = Slab::on_gpu(gpu, self.bytes)?;
            let Some(memory) = slab.handle() else { bail!(Device, "GPU {} has no virtual memory", gpu.device) };
            let (_quiet, _entered) = (launch_lock(), gpu.enter()?);
            // SAFETY: both handles are alive, and the slab is at least as long as the object.
            unsafe { cuda!(cuMulticastBindMem(self.handle, 0, memory, 0, self.bytes, 0))? };
            self.copies.push((gpu, slab));
        }
        self.map()?;
        gpus.iter().try_for_each(|gpu| grant(self.context, self.address, self.bytes, gpu.device))
    }

    fn map(&mut self) -> Result<()> {
        let (_quiet, _entered) = (launch_lock(), self.context.enter()?);
        // SAFETY: the pointer is to a field. After a failure, Drop undoes what succeeded.
        unsafe {
            cuda!(cuMemAddressReserve(&mut self.address, self.bytes, 0, 0, 0))?;
            cuda!(cuMemMap(self.address, self.bytes, 0, self.handle, 0))?;
        }
        self.is_mapped = true;
        Ok(())
    }

    /// Only `multimem` instructions may use it, and only once every process has bound its memory.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The ordinary address of the copy of one of the GPUs that were given to [`Self::bind`].
    pub fn copy(&self, index: usize) -> u64 {
        self.copies[index].1.address()
    }
}

impl Drop for MulticastObject {
    fn drop(&mut self) {
        let (_quiet, Ok(_entered)) = (launch_lock(), self.context.enter()) else { return };
        // SAFETY: queued work holds what it uses, so none uses this.
        unsafe {
            for (gpu, _) in &self.copies {
                _ = sys::cuMulticastUnbind(self.handle, gpu.gpu.handle, 0, self.bytes);
            }
            if self.is_mapped {
                _ = sys::cuMemUnmap(self.address, self.bytes);
            }
            if self.address != 0 {
                _ = sys::cuMemAddressFree(self.address, self.bytes);
            }
            _ = sys::cuMemRelease(self.handle);
        }
    }
}

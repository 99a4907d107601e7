//! Other processes' memory, made addressable for this one's GPUs.

use super::api::{self, gpu};
use super::driver::{cuda, is_amd};
use super::ipc::Opened;
use super::slab::{DESCRIPTOR, FABRIC, FabricHandle, grant};
use super::{Context, hip, launch_lock};
use cudarc::driver::sys;
use ignis_error::{Error, Result};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

#[derive(Clone, Copy)]
pub enum Export<'a> {
    Descriptor(BorrowedFd<'a>),
    Fabric(&'a FabricHandle),
}

/// Exported slabs, end to end. The mapping keeps their memory alive, even if their process dies.
pub struct Imported(Import);

enum Import {
    Virtual(Mappings),
    /// One slab of a pool on AMD.
    Plain(Opened),
}

impl Imported {
    /// `context` is one of a GPU among `devices`, all of which may then read and write the memory.
    pub fn new(context: &'static Context, slabs: &[Export], each: usize, devices: &[usize]) -> Result<Self> {
        if let [Export::Descriptor(file)] = slabs
            && is_amd()
            && let Some(handle) = hip::handle_in(*file)
        {
            // HIP maps it for all of the GPU's peers too.
            return context.open_ipc(handle).map(|opened| Self(Import::Plain(opened)));
        }
        Mappings::new(context, slabs, each, devices).map(|mappings| Self(Import::Virtual(mappings)))
    }

    pub fn address(&self) -> u64 {
        match &self.0 {
            Import::Virtual(mappings) => mappings.address,
            Import::Plain(opened) => opened.address,
        }
    }
}

struct Mappings {
    context: &'static Context,
    address: u64,
    each: usize,
    reserved: usize,
    mapped: usize,
    /// Some versions of HIP use a descriptor after its import.
    files: Vec<OwnedFd>,
}

impl Mappings {
    fn new(context: &'static Context, slabs: &[Export], each: usize, devices: &[usize]) -> Result<Self> {
        let mut imported = Self { context, address: 0, each, reserved: slabs.len(), mapped: 0, files: vec![] };
        imported.map(slabs)?;
        devices.iter().try_for_each(|&device| grant(context, imported.address, slabs.len() * each, device))?;
        Ok(imported)
    }

    fn map(&mut self, slabs: &[Export]) -> Result<()> {
        let (_quiet, _entered) = (launch_lock(), self.context.enter()?);
        // SAFETY: the pointers are to a field and a local. After a failure, Drop undoes what succeeded.
        unsafe {
            gpu!(cuMemAddressReserve(&mut self.address, self.reserved * self.each, 0, 0, 0))?;
            for slab in slabs {
                let handle = self.import(*slab)?;
                let mapped = gpu!(cuMemMap(self.address + (self.mapped * self.each) as u64, self.each, 0, handle, 0));
                _ = api::cuMemRelease(handle);
                mapped?;
                self.mapped += 1;
            }
        }
        Ok(())
    }

    fn import(&mut self, slab: Export) -> Result<u64> {
        let (name, kind) = match slab {
            Export::Descriptor(file) if is_amd() => {
                let kept = file.try_clone_to_owned().map_err(Error::system("Copying a file descriptor"))?;
                return hip::import_virtual(kept.as_fd()).inspect(|_| self.files.push(kept));
            }
            Export::Descriptor(file) => (file.as_raw_fd() as usize, DESCRIPTOR),
            Export::Fabric(bytes) => (bytes.as_ptr() as usize, FABRIC),
        };
        let mut handle = 0;
        // SAFETY: the pointer is to a local, and the name is of its kind.
        unsafe { cuda!(cuMemImportFromShareableHandle(&mut handle, name as *mut _, kind)) }.map(|()| handle)
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        let (_quiet, Ok(_entered)) = (launch_lock(), self.context.enter()) else { return };
        // SAFETY: queued work holds what it uses, so none uses this.
        unsafe {
            (0..self.mapped)
                .for_each(|index| _ = api::cuMemUnmap(self.address + (index * self.each) as u64, self.each));
            if self.address != 0 {
                _ = api::cuMemAddressFree(self.address, self.reserved * self.each);
            }
        }
    }
}

/// Host memory that every GPU can address. Copies take the host's address, and all else [`Context::address_of`] that.
pub struct Registered {
    context: &'static Context,
    address: u64,
}

impl Registered {
    /// # Safety
    /// The range must stay mapped until the result has dropped.
    pub unsafe fn new(context: &'static Context, address: u64, bytes: usize) -> Result<Self> {
        let (_quiet, _entered) = (launch_lock(), context.enter()?);
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller's promise.
        unsafe { gpu!(cuMemHostRegister_v2(address as *mut _, bytes, flags))? };
        Ok(Self { context, address })
    }
}

impl Context {
    /// The address that this GPU has for a byte of [`Registered`] memory.
    pub fn address_of(&self, on_host: u64) -> Result<u64> {
        if self.gpu.keeps_host_addresses {
            return Ok(on_host);
        }
        let _entered = self.enter()?;
        let mut on_gpu = 0;
        // SAFETY: the first pointer is to a local, and the second is only looked up.
        unsafe { gpu!(cuMemHostGetDevicePointer_v2(&mut on_gpu, on_host as *mut _, 0)) }.map(|()| on_gpu)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let (_quiet, Ok(_entered)) = (launch_lock(), self.context.enter()) else { return };
        // SAFETY: queued work holds what it uses, so none uses this.
        _ = unsafe { api::cuMemHostUnregister(self.address as *mut _) };
    }
}

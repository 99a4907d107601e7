//! The driver's own IPC handles, for memory from `cuMemAlloc` or `hipMalloc`. Under CUDA such a mapping does not keep the memory
//! alive, unlike an exported slab, so collectives use one only on AMD.

use super::api::{self, gpu};
use super::{Context, launch_lock};
use cudarc::driver::sys;
use ignis_error::Result;

pub type IpcHandle = [u8; 64];

pub struct Opened {
    context: &'static Context,
    pub address: u64,
}

impl Context {
    /// `start` is that of an allocation.
    pub fn ipc_handle(&self, start: u64) -> Result<IpcHandle> {
        let (_entered, mut handle) = (self.enter()?, sys::CUipcMemHandle { reserved: [0; 64] });
        // SAFETY: the pointer is to a local, and the address is only looked up.
        unsafe { gpu!(cuIpcGetMemHandle(&mut handle, start))? };
        Ok(bytemuck::cast(handle.reserved))
    }

    pub fn open_ipc(&'static self, handle: IpcHandle) -> Result<Opened> {
        const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
        let (_quiet, _entered, mut address) = (launch_lock(), self.enter()?, 0);
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(handle) };
        // SAFETY: the pointer is to a local, and the driver checks the handle.
        unsafe { gpu!(cuIpcOpenMemHandle_v2(&mut address, handle, LAZY_ENABLE_PEER_ACCESS))? };
        Ok(Opened { context: self, address })
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let (_quiet, Ok(_entered)) = (launch_lock(), self.context.enter()) else { return };
        // SAFETY: queued work holds what it uses, so none uses this.
        _ = unsafe { api::cuIpcCloseMemHandle(self.address) };
    }
}

//! The driver's copies and fills.

use super::api::gpu;
use super::driver::{cuda, is_amd};
use super::hip::{hip, sys::hipMemcpyHostToDevice};
use super::{Context, Stream};
use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemorytype};
use ignis_error::Result;
use std::ptr::null_mut;

impl Stream {
    /// Queues a copy from another GPU to this stream's. Without peer access, only this form of copy can
    /// stage virtual memory.
    ///
    /// # Safety
    /// Both ranges must be valid until the stream has run the copy.
    pub unsafe fn copy_from_peer(self, target: u64, peer: &Context, source: u64, bytes: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        if is_amd() {
            let (to, from) = (self.context.gpu.handle, peer.gpu.handle);
            // SAFETY: the caller's promise.
            return unsafe { hip!(hipMemcpyPeerAsync(target, to, source, from, bytes, self.raw())) }.check();
        }
        // SAFETY: the caller's promise.
        unsafe { cuda!(cuMemcpyPeerAsync(target, self.context.raw(), source, peer.raw(), bytes, self.raw())) }
    }

    /// Queues a copy within this stream's GPU, or between it and the host.
    ///
    /// # Safety
    /// Both ranges must be valid until the stream has run the copy.
    pub unsafe fn copy(self, target: u64, source: u64, bytes: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller's promise. Unified addressing tells the driver where each range lives.
        unsafe { gpu!(cuMemcpyAsync(target, source, bytes, self.raw())) }
    }

    /// Queues a copy of two rows of that `width`, which lie `pitch` bytes apart on the host, to adjacent bytes on this stream's GPU.
    ///
    /// # Safety
    /// Both ranges must be valid until the stream has run the copy.
    pub unsafe fn upload_rows(self, target: u64, source: u64, width: usize, pitch: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        if is_amd() {
            let (kind, stream) = (hipMemcpyHostToDevice, self.raw());
            // SAFETY: the caller's promise.
            return unsafe { hip!(hipMemcpy2DAsync(target, width, source, pitch, width, 2, kind, stream)) }.check();
        }
        let copy = CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: source as *const _,
            srcDevice: 0,
            srcArray: null_mut(),
            srcPitch: pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: null_mut(),
            dstDevice: target,
            dstArray: null_mut(),
            dstPitch: width,
            WidthInBytes: width,
            Height: 2,
        };
        // SAFETY: the caller's promise.
        unsafe { cuda!(cuMemcpy2DAsync_v2(&copy, self.raw())) }
    }

    /// # Safety
    /// The range must be device memory that is valid until the stream has run the fill.
    pub unsafe fn fill(self, target: u64, byte: u8, bytes: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { gpu!(cuMemsetD8Async(target, byte, bytes, self.raw())) }
    }
}

impl Context {
    /// Writes to device memory that nothing is using yet, without waiting for queued work.
    ///
    /// # Safety
    /// The target must have room for the data.
    pub unsafe fn upload(&'static self, target: u64, data: &[u8]) -> Result<()> {
        let stream = super::OwnedStream::new(self, false)?;
        // SAFETY: the caller's promise, and the data is borrowed until the stream is idle.
        unsafe { stream.get().copy(target, data.as_ptr() as u64, data.len())? };
        stream.get().block()
    }
}

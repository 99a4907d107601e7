//! The memory of one Buffer.

use super::Pool;
use crate::memory::{Device, Home, Span};
use ignis_error::Result;
use ignis_sys::gpu::Context;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

enum Owner {
    Pool(&'static Pool, Home),
    Other { device: Device, _memory: Box<dyn Send + Sync> },
}

pub struct Allocation {
    owner: Owner,
    address: u64,
    bytes: usize,
    revocation: Revocation,
}

/// What [`super::revoke`] needs to know of an allocation, and what it has done to it.
#[derive(Default)]
struct Revocation {
    is_impossible: AtomicBool,
    has_private_pages: AtomicBool,
    must_move: AtomicBool,
}

impl Allocation {
    pub(super) fn pooled(pool: &'static Pool, address: u64, bytes: usize, home: Home) -> Self {
        Self { owner: Owner::Pool(pool, home), address, bytes, revocation: Revocation::default() }
    }

    /// Memory from no pool.
    ///
    /// # Safety
    /// The range must be writable on `device` for as long as `memory` lives.
    pub unsafe fn adopt(memory: impl Send + Sync + 'static, address: u64, bytes: usize, device: Device) -> Self {
        let owner = Owner::Other { device, _memory: Box::new(memory) };
        Self { owner, address, bytes, revocation: Revocation::default() }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn device(&self) -> Device {
        match self.owner {
            Owner::Pool(pool, _) => pool.device(),
            Owner::Other { device, .. } => device,
        }
    }

    /// The bytes that it keeps from other use.
    pub fn footprint(&self) -> usize {
        if let Owner::Pool(pool, _) = self.owner { pool.length(self.bytes) } else { self.bytes }
    }

    pub fn home(&self) -> Option<Home> {
        match self.owner {
            Owner::Pool(_, home) if !self.revocation.has_private_pages.load(Acquire) => Some(home),
            _ => None,
        }
    }

    /// Whether a collective may let other processes address it. If not, it is staged like another library's memory.
    pub fn is_revocable(&self) -> bool {
        !self.revocation.is_impossible.load(Acquire)
    }

    /// For when a pointer or a graph has its address, so that it can never move.
    pub fn fix_address(&self) {
        if self.device() != Device::Host {
            self.fix_pages();
        }
    }

    /// For when another process may map it.
    pub fn fix_pages(&self) {
        self.revocation.is_impossible.store(true, Release);
    }

    pub(super) fn mark_private(&self) {
        self.revocation.has_private_pages.store(true, Release);
    }

    pub(super) fn ask_to_move(&self) {
        self.revocation.must_move.store(self.is_revocable(), Release);
    }

    /// Whether its Buffer must take other memory before it is used again.
    pub fn must_move(&self) -> bool {
        self.revocation.must_move.load(Acquire)
    }

    /// Fills the start of GPU memory that nothing is using yet, without waiting for queued work.
    pub fn upload(&self, context: &'static Context, data: &[u8]) -> Result<()> {
        assert!(data.len() <= self.bytes);
        // SAFETY: the data fits.
        unsafe { context.upload(self.address, data) }
    }

    /// # Safety
    /// The allocation must outlive the span's use; see [`Span::new`].
    pub unsafe fn span(&self) -> Span {
        // SAFETY: the caller's promise.
        let mut span = unsafe { Span::new(self.address, self.bytes, self.device()) };
        span.home = self.home();
        span
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Owner::Pool(pool, home) = self.owner {
            pool.free(self.address, self.bytes, self.revocation.has_private_pages.get_mut().then_some(home));
        }
    }
}

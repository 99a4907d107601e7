//! The memory of one Buffer.

use super::Pool;
use crate::{Device, Home, Span};

enum Owner {
    Pool(&'static Pool, Home),
    Other { device: Device, _memory: Box<dyn Send + Sync> },
}

pub struct Allocation {
    owner: Owner,
    address: u64,
    bytes: usize,
}

impl Allocation {
    pub(super) fn pooled(pool: &'static Pool, address: u64, bytes: usize, home: Home) -> Self {
        Self { owner: Owner::Pool(pool, home), address, bytes }
    }

    /// Memory from no pool.
    ///
    /// # Safety
    /// The range must be writable on `device` for as long as `memory` lives.
    pub unsafe fn adopt(memory: impl Send + Sync + 'static, address: u64, bytes: usize, device: Device) -> Self {
        Self { owner: Owner::Other { device, _memory: Box::new(memory) }, address, bytes }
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

    pub fn home(&self) -> Option<Home> {
        if let Owner::Pool(_, home) = self.owner { Some(home) } else { None }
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
        if let Owner::Pool(pool, _) = self.owner {
            pool.free(self.address, self.bytes);
        }
    }
}

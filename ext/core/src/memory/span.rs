//! What is left of a tensor once it reaches the engine.

use ignis_plan::DType;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    Host,
    Gpu(usize),
}

impl Device {
    /// The device as Ruby code writes it.
    pub fn literal(self) -> String {
        match self {
            Self::Host => ":cpu".into(),
            Self::Gpu(id) => id.to_string(),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => out.write_str("the host (:cpu)"),
            Self::Gpu(id) => write!(out, "GPU {id}"),
        }
    }
}

/// A piece of memory that other processes can map. An address may come back as other memory, but an id never does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Home {
    pub id: NonZeroU64,
    /// The address that the piece's first byte has, or would have, in its own process.
    pub base: u64,
}

impl Home {
    /// The one file behind all of a process's host Buffers.
    pub const ARENA: NonZeroU64 = NonZeroU64::MIN;

    pub fn new_id() -> NonZeroU64 {
        static ISSUED: AtomicU64 = AtomicU64::new(1);
        Self::ARENA.saturating_add(ISSUED.fetch_add(1, Ordering::Relaxed))
    }

    pub fn offset_of(self, address: u64) -> u64 {
        address.wrapping_sub(self.base)
    }
}

/// Contiguous bytes on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    address: u64,
    bytes: usize,
    device: Device,
    /// `None` for plain bytes, such as a String's.
    pub dtype: Option<DType>,
    /// Set for memory from one of our pools, which every peer with access to the device can address.
    pub home: Option<Home>,
    /// The driver's id of another library's GPU allocation.
    pub allocation_id: Option<NonZeroU64>,
}

impl Span {
    /// # Safety
    /// The bytes must lie on `device`, and stay valid until every call that is given the span has returned
    /// and dropped its [`Caller::keep_alive`](ignis_sys::Caller::keep_alive). They must be writable if a call writes them.
    pub unsafe fn new(address: u64, bytes: usize, device: Device) -> Self {
        Self { address, bytes, device, dtype: None, home: None, allocation_id: None }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// `None` if the range does not lie within the span.
    pub fn slice(&self, offset: usize, bytes: usize) -> Option<Self> {
        (offset.checked_add(bytes)? <= self.bytes).then(|| Self {
            address: self.address + offset as u64,
            bytes,
            ..*self
        })
    }

    pub fn with_dtype(self, dtype: Option<DType>) -> Self {
        Self { dtype, ..self }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        overlap((self.address, self.bytes), (other.address, other.bytes))
    }
}

/// Whether two ranges share a byte. Each is an address and a length.
pub fn overlap((one, one_bytes): (u64, usize), (other, other_bytes): (u64, usize)) -> bool {
    one.max(other) < (one + one_bytes as u64).min(other + other_bytes as u64)
}

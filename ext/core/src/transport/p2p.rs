//! Between GPUs with peer access: kernels address the peer's memory.

use crate::Result;
use crate::device::DeviceManager;
use crate::memory::{Kind, Pool};

/// Opens every link that the driver allows, for other libraries' memory and for our pools. Discovery
/// reports a link that the driver refuses here as one without peer access.
pub fn connect(devices: &DeviceManager) -> Result<()> {
    for ((from, to), enabled) in devices.enable_peer_access(true)? {
        if enabled {
            Pool::of(Kind::Gpu(to))?.grant(from)?;
        }
    }
    Ok(())
}

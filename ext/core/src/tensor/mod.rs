//! Work on tensors outside any communicator.

mod checksum;
mod compress;
pub mod floor;
mod transfer;
mod upload;

pub use checksum::checksum;
pub use compress::convert;
pub use transfer::{copy, copy_as_team, fill};
pub use upload::Upload;

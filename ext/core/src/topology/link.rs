//! What joins two ranks.

use super::Path;
use crate::memory::Device;

/// A kind of link that some transport makes.
#[derive(Debug, PartialEq)]
pub struct Link {
    /// As `explain` and tuning files have it.
    pub name: &'static str,
    /// Whether the peer's memory can be addressed. Otherwise the link is proxied, and the bytes are sent or staged.
    pub is_mapped: bool,
    /// Why two ranks get it. It completes "because ..." in the log.
    pub reason: &'static str,
}

/// All that a transport may ask about two ranks.
pub struct Ends {
    pub devices: [Device; 2],
    /// Whether they are in one memory, which `IGNIS_ISOLATE` has not split.
    pub in_one_unit: bool,
    pub in_one_process: bool,
    pub on_one_node: bool,
    /// Between their GPUs, if those differ.
    pub path: Option<Path>,
    /// False if their processes have found that they cannot map each other's memory.
    pub may_map: bool,
}

/// Chooses the link between two ranks.
pub type Connect = fn(&Ends) -> &'static Link;

//! The GPUs, and the links between them.

pub const DEVICES: usize = 8;
pub const MULTIPROCESSORS: u32 = 16;
pub const BLOCKS_A_MULTIPROCESSOR: u32 = 4;

pub fn are_linked(one: usize, other: usize) -> bool {
    one != other
        && match std::env::var("STAND_IN_PEERS").as_deref() {
            Ok("all") => true,
            Ok("none") => false,
            Ok("islands") => one / 4 == other / 4,
            other => panic!("STAND_IN_PEERS must be all, none or islands, not {other:?}"),
        }
}

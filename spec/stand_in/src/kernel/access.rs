//! Checks each load and store of a kernel, and says where the host keeps its bytes.

use crate::api::multicast::list_copies;
use crate::machine::{Link, MOST_GPUS};
use crate::memory::{GRANULARITY, Region, View};
use crate::report::{Result, violation};

/// As in kernels/thread.h, where the values are made.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
#[allow(dead_code)]
pub enum Access {
    Read,
    Write,
    Poll,
    /// A release or an atomic whose scope is one GPU.
    WriteForOwnGpu,
    /// These two get the address of a list of all GPUs' copies.
    MulticastRead,
    MulticastWrite,
}

const CACHED_REGIONS: usize = 64;

pub struct Accesses<'a> {
    view: View<'a>,
    /// Regions that have passed the view's checks, by a hash of the address.
    checked: [Option<(Region, Link)>; CACHED_REGIONS],
    /// Where the accesses go that a link loses.
    nowhere: u128,
    copies: [*mut u8; MOST_GPUS + 1],
    pub has_written: bool,
    pub has_polled: bool,
    /// The GPUs whose memory has had an access of 16 bytes, a bit each. Flags are shorter.
    pub touched: u8,
}

impl<'a> Accesses<'a> {
    pub fn new(view: View<'a>) -> Self {
        Self {
            view,
            checked: [None; CACHED_REGIONS],
            nowhere: 0,
            copies: [std::ptr::null_mut(); MOST_GPUS + 1],
            has_written: false,
            has_polled: false,
            touched: 0,
        }
    }

    pub fn reach(&mut self, address: u64, bytes: usize, access: Access) -> Result<*mut u8> {
        let context = self.view.context;
        if address & (bytes as u64 - 1) != 0 {
            violation!(IllegalAddress, "{context} uses {address:#x}, which is misaligned for {bytes} bytes");
        }
        if let Access::MulticastRead | Access::MulticastWrite = access {
            let writes = access == Access::MulticastWrite;
            list_copies(&self.view.for_multimem(address, bytes)?, address, writes, &mut self.copies)?;
            self.has_written |= writes;
            return Ok(self.copies.as_mut_ptr().cast());
        }
        let entry = &mut self.checked[address as usize / GRANULARITY % (CACHED_REGIONS - 3)];
        let (region, link) = match entry {
            Some(known) if known.0.holds(address, bytes) => &*known,
            _ => {
                let region = self.view.for_access(address, bytes)?;
                &*entry.insert((region, region.link_from(context.device)))
            }
        };
        let owner = region.device();
        if access == Access::Poll && owner.is_some_and(|owner| owner != context.device) {
            violation!(IllegalAddress, "{context} polls {address:#x}, which is in another GPU's memory");
        }
        if access == Access::Poll && !region.is_fine_grained {
            violation!(IllegalAddress, "{context} polls {address:#x}, which is coarse-grained");
        }
        if access == Access::WriteForOwnGpu && owner != Some(context.device) {
            violation!(IllegalAddress, "{context} signals at {address:#x} with a scope that ends at its own memory");
        }

        let writes = matches!(access, Access::Write | Access::WriteForOwnGpu);
        self.has_written |= writes;
        self.has_polled |= access == Access::Poll;
        if let (Some(owner), 16) = (owner, bytes) {
            self.touched |= 1 << owner;
        }
        let is_lost = crate::faults::loses(context.device, region, address, bytes, writes);
        match if is_lost { Link::Lossy { reads_arrive: false, writes_arrive: false } } else { *link } {
            Link::Lossy { reads_arrive, writes_arrive } if !(if writes { writes_arrive } else { reads_arrive }) => {
                self.nowhere = u128::MAX;
                Ok((&raw mut self.nowhere).cast())
            }
            _ => Ok(region.host_address(address)),
        }
    }
}

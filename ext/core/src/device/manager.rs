//! A set of GPUs, and the peer access between them.

use super::driver::{Driver, cuda};
use super::{Context, launch_lock};
use crate::Result;
use crate::process::{PerProcess, lock};
use cudarc::driver::sys::{self, CUdevice_P2PAttribute as PeerAttribute, CUresult};
use rustc_hash::FxHashMap;
use std::sync::Mutex;

#[derive(Clone, Copy, PartialEq)]
enum Access {
    /// A user turned it on, and may turn it off.
    Optional,
    /// Another library turned it on, or a communicator counts on it.
    Permanent,
    /// The driver would not, as when a GPU has eight peers already.
    Refused,
}

static ACCESS: PerProcess<Mutex<FxHashMap<(usize, usize), Access>>> = PerProcess::new();

pub struct DeviceManager {
    ids: Vec<usize>,
}

impl DeviceManager {
    /// Keeps the first of each id.
    pub fn new(ids: &[usize]) -> Self {
        let firsts = ids.iter().enumerate().filter(|(index, id)| !ids[..*index].contains(id));
        Self { ids: firsts.map(|(_, &id)| id).collect() }
    }

    pub fn ids(&self) -> &[usize] {
        &self.ids
    }

    fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.ids.iter().flat_map(|&from| self.ids.iter().filter(move |&&to| to != from).map(move |&to| (from, to)))
    }

    /// Whether `from` can address the memory of `to`, and whether it has atomics there.
    pub fn peer_support(from: usize, to: usize) -> Result<(bool, bool)> {
        let refused = lock(ACCESS.get()).get(&(from, to)) == Some(&Access::Refused);
        let (from, to, mut access, mut atomics) = (Driver::gpu(from)?.handle, Driver::gpu(to)?.handle, 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            cuda!(cuDeviceCanAccessPeer(&mut access, from, to))?;
            cuda!(cuDeviceGetP2PAttribute(
                &mut atomics,
                PeerAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
                from,
                to
            ))?;
        }
        Ok((access != 0 && !refused, atomics != 0))
    }

    /// Turns on what peer access there is, and says for each pair whether it is on.
    pub fn enable_peer_access(&self, permanent: bool) -> Result<Vec<((usize, usize), bool)>> {
        self.pairs()
            .map(|(from, to)| Ok(((from, to), Self::peer_support(from, to)?.0 && enable(from, to, permanent)?)))
            .collect()
    }

    /// Turns off the peer access that nothing else counts on.
    pub fn disable_peer_access(&self) -> Result<()> {
        let mut access = lock(ACCESS.get());
        for (from, to) in self.pairs() {
            if access.get(&(from, to)) == Some(&Access::Optional) {
                let (peer, _entered) = (Context::primary(to)?, Context::primary(from)?.enter()?);
                let _quiet = launch_lock();
                // SAFETY: both contexts are never destroyed.
                unsafe { cuda!(cuCtxDisablePeerAccess(peer.raw()))? };
                access.remove(&(from, to));
            }
        }
        Ok(())
    }
}

fn enable(from: usize, to: usize, permanent: bool) -> Result<bool> {
    let mut access = lock(ACCESS.get());
    let (peer, _entered) = (Context::primary(to)?, Context::primary(from)?.enter()?);
    let _quiet = launch_lock();
    // SAFETY: both contexts are never destroyed.
    let state = match unsafe { sys::cuCtxEnablePeerAccess(peer.raw(), 0) } {
        CUresult::CUDA_SUCCESS => Access::Optional,
        CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {
            access.get(&(from, to)).copied().unwrap_or(Access::Permanent)
        }
        CUresult::CUDA_ERROR_TOO_MANY_PEERS | CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED => Access::Refused,
        status => return super::driver::check(status, "cuCtxEnablePeerAccess").map(|()| false),
    };
    access.insert((from, to), if permanent && state == Access::Optional { Access::Permanent } else { state });
    Ok(state != Access::Refused)
}

//! A set of GPUs, and the peer access between them.

use super::api::{Status, gpu};
use super::driver::{Driver, cuda, is_amd};
use super::hip::{self, hip};
use super::{Context, launch_lock};
use crate::os::process::{PerProcess, lock};
use cudarc::driver::sys::{self, CUdevice_P2PAttribute as PeerAttribute};
use ignis_error::Result;
use rustc_hash::FxHashMap;
use std::sync::Mutex;

#[derive(Clone, Copy, PartialEq)]
enum Access {
    /// A user turned it on, and may turn it off.
    Optional,
    /// Another library turned it on, or a communicator counts on it.
    Permanent,
    /// The link has failed its test, or the driver would not enable it, as when a GPU has eight peers already.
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

    pub fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.ids.iter().flat_map(|&from| self.ids.iter().filter(move |&&to| to != from).map(move |&to| (from, to)))
    }

    /// Whether `from` can address the memory of `to`, and whether it has atomics there.
    pub fn peer_support(from: usize, to: usize) -> Result<(bool, bool)> {
        let refused = lock(ACCESS.get()).get(&(from, to)) == Some(&Access::Refused);
        let (from, to, mut access, mut atomics) = (Driver::gpu(from)?.handle, Driver::gpu(to)?.handle, 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            gpu!(cuDeviceCanAccessPeer(&mut access, from, to))?;
            // Across PCIe, an AMD GPU's caches do not see a peer's writes while a kernel runs.
            if is_amd() {
                let is_xgmi = hip::is_xgmi(from, to);
                return Ok((access != 0 && is_xgmi && !refused, is_xgmi));
            }
            cuda!(cuDeviceGetP2PAttribute(
                &mut atomics,
                PeerAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
                from,
                to
            ))?;
        }
        Ok((access != 0 && !refused, atomics != 0))
    }

    /// Lets `from` address the memory of `to`, if the driver will. That says nothing of whether the link works.
    pub fn enable_peer_access(from: usize, to: usize, permanent: bool) -> Result<bool> {
        if !Self::peer_support(from, to)?.0 {
            return Ok(false);
        }
        let mut access = lock(ACCESS.get());
        let (peer, _entered) = (Context::primary(to)?, Context::primary(from)?.enter()?);
        let _quiet = launch_lock();
        // SAFETY: both contexts are never destroyed.
        let code = unsafe {
            if is_amd() {
                hip!(hipDeviceEnablePeerAccess(peer.gpu.handle, 0)).code
            } else {
                sys::cuCtxEnablePeerAccess(peer.raw(), 0) as u32
            }
        };
        let state = match code {
            0 => Access::Optional,
            Status::PEER_ACCESS_ALREADY_ENABLED => access.get(&(from, to)).copied().unwrap_or(Access::Permanent),
            // Whatever the reason, staging needs no peer access.
            _ => Access::Refused,
        };
        access.insert((from, to), if permanent && state == Access::Optional { Access::Permanent } else { state });
        Ok(state != Access::Refused)
    }

    /// Whether [`Self::enable_peer_access`] has turned it on, or found it on.
    pub(super) fn has_peer_access(from: usize, to: usize) -> bool {
        lock(ACCESS.get()).get(&(from, to)).is_some_and(|&access| access != Access::Refused)
    }

    /// Takes a link for absent from now on. Left enabled, it would also spoil other libraries' copies.
    pub fn refuse_peer_access(from: usize, to: usize) -> Result<()> {
        let before = lock(ACCESS.get()).insert((from, to), Access::Refused);
        if before == Some(Access::Optional) { disable(from, to) } else { Ok(()) }
    }

    /// Turns off the peer access that nothing else counts on.
    pub fn disable_peer_access(&self) -> Result<()> {
        let mut access = lock(ACCESS.get());
        for (from, to) in self.pairs() {
            if access.get(&(from, to)) == Some(&Access::Optional) {
                disable(from, to)?;
                access.remove(&(from, to));
            }
        }
        Ok(())
    }
}

fn disable(from: usize, to: usize) -> Result<()> {
    let (peer, _entered) = (Context::primary(to)?, Context::primary(from)?.enter()?);
    let _quiet = launch_lock();
    // SAFETY: both contexts are never destroyed.
    unsafe {
        if is_amd() {
            hip!(hipDeviceDisablePeerAccess(peer.gpu.handle)).check()
        } else {
            cuda!(cuCtxDisablePeerAccess(peer.raw()))
        }
    }
}

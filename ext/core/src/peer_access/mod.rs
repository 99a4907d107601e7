//! Between GPUs with peer access: kernels address the peer's memory. No link is used before a kernel has proved it.

mod probe;

use crate::ipc::Import;
use crate::ipc::descriptor_server::{Contact, DescriptorServer, Offer};
use crate::memory::{Kind, Pool};
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::gpu::{Context, DeviceManager, Driver, Export, Imported, Retired, Slab};
use ignis_sys::os::process::{PerProcess, lock};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// For a test that no communicator's `timeout:` covers.
const TIMEOUT: Duration = Duration::from_secs(300);

/// The memory that links to one of this process's GPUs are tested against. It lasts as long as the process.
struct Target {
    slab: Arc<Slab>,
    offer: Option<Offer>,
}

static TARGETS: PerProcess<Mutex<FxHashMap<usize, Target>>> = PerProcess::new();
/// This process's GPU, and the UUID of the GPU whose memory it addresses.
type Link = (usize, String);

/// Each tested link, with how it has failed, if it has.
static TESTED: PerProcess<Mutex<FxHashMap<Link, Option<String>>>> = PerProcess::new();

fn with_target<T>(gpu: usize, act: impl FnOnce(&mut Target) -> Result<T>) -> Result<T> {
    let mut targets = lock(TARGETS.get());
    let target = match targets.remove(&gpu) {
        Some(target) => target,
        None => Target { slab: probe::new_target(Context::primary(gpu)?)?.into(), offer: None },
    };
    act(targets.entry(gpu).or_insert(target))
}

fn outcome(from: usize, to_uuid: &str) -> Option<bool> {
    lock(TESTED.get()).get(&(from, to_uuid.into())).map(Option::is_none)
}

fn record(from: usize, to_uuid: &str, works: bool) -> bool {
    let failure = (!works).then(|| "a kernel could not write and read across the link".into());
    lock(TESTED.get()).entry((from, to_uuid.into())).or_insert(failure).is_none()
}

/// Takes a link for broken from now on, although it has passed the probe.
pub fn distrust(from: usize, to_uuid: &str, cause: &str) {
    lock(TESTED.get()).insert((from, to_uuid.into()), Some(cause.into()));
}

/// The UUID of each GPU to which that one's link has failed, and how it has.
pub fn failures_from(gpu: usize) -> Vec<(String, String)> {
    let tested = lock(TESTED.get());
    let own = tested.iter().filter(|((from, _), _)| *from == gpu);
    own.filter_map(|((_, to), failure)| Some((to.clone(), failure.clone()?))).collect()
}

/// Whether a test has shown that each of two GPUs can address the other's memory.
pub fn is_proved(one: usize, other: usize) -> bool {
    let works = |from, to| Driver::gpu(to).is_ok_and(|to| outcome(from, &to.uuid) == Some(true));
    works(one, other) && works(other, one)
}

/// Turns peer access on between two of this process's GPUs if it works both ways, and else off for good.
fn enable(one: usize, other: usize, permanent: bool, timeout: Duration, caller: &mut dyn Caller) -> Result<bool> {
    let directions = [(one, other), (other, one)];
    for (from, to) in directions {
        if !caller.once(|| DeviceManager::enable_peer_access(from, to, false))? || !test(from, to, timeout, caller)? {
            caller
                .once(|| directions.iter().try_for_each(|&(from, to)| DeviceManager::refuse_peer_access(from, to)))?;
            return Ok(false);
        }
    }
    caller.once(|| {
        directions
            .iter()
            .try_fold(true, |all, &(from, to)| Ok(all && DeviceManager::enable_peer_access(from, to, permanent)?))
    })
}

fn test(from: usize, to: usize, timeout: Duration, caller: &mut dyn Caller) -> Result<bool> {
    let uuid = &Driver::gpu(to)?.uuid;
    if let Some(works) = outcome(from, uuid) {
        return Ok(works);
    }
    let slab = caller.once(|| with_target(to, |target| Ok(target.slab.clone())))?;
    let is_granted = caller.once(|| Ok(slab.grant(from).is_ok()))?;
    // SAFETY: the slab is a target, and has been granted.
    let works =
        is_granted && unsafe { probe::reaches(Context::primary(from)?, slab.address(), slab, timeout, caller)? };
    Ok(record(from, uuid, works))
}

/// Opens the link between two of this process's GPUs for a communicator: for other libraries' memory, and for our pools.
/// Returns false if it does not work.
pub fn connect(one: usize, other: usize, timeout: Duration, caller: &mut dyn Caller) -> Result<bool> {
    let works = enable(one, other, true, timeout, caller)?;
    if works {
        caller.once(|| Pool::of(Kind::Gpu(one))?.grant(other).and(Pool::of(Kind::Gpu(other))?.grant(one)))?;
    }
    Ok(works)
}

/// Turns on, for the program's own use, the peer access that works. Says for each ordered pair whether it is on.
pub fn enable_all(devices: &DeviceManager, caller: &mut dyn Caller) -> Result<Vec<((usize, usize), bool)>> {
    devices.pairs().map(|(from, to)| Ok(((from, to), enable(from, to, false, TIMEOUT, caller)?))).collect()
}

/// What another process needs to test its link to a GPU of this one.
#[derive(Clone, Serialize, Deserialize)]
pub struct RemoteTarget {
    pub uuid: String,
    /// At this process's descriptor server. `None` if the GPU cannot share its memory through descriptors.
    pub id: Option<NonZeroU64>,
}

impl RemoteTarget {
    pub fn of(gpu: usize) -> Result<Self> {
        let id = with_target(gpu, |target| {
            if target.offer.is_none()
                && let Ok(file) = target.slab.export()
            {
                target.offer = Some(DescriptorServer::get()?.offer((file, target.slab.bytes())));
            }
            Ok(target.offer.as_ref().map(|offer| offer.id))
        })?;
        Ok(Self { uuid: Driver::gpu(gpu)?.uuid.clone(), id })
    }

    /// Whether the link from one of this process's GPUs works.
    ///
    /// # Safety
    /// `mapping` must be of this target, and granted to that GPU.
    pub unsafe fn test(
        &self,
        from: usize,
        mapping: Import,
        timeout: Duration,
        caller: &mut dyn Caller,
    ) -> Result<bool> {
        if let Some(works) = outcome(from, &self.uuid) {
            return Ok(works);
        }
        // SAFETY: the caller's promise.
        let works = unsafe { probe::reaches(Context::primary(from)?, mapping.address(), mapping, timeout, caller)? };
        Ok(record(from, &self.uuid, works))
    }

    /// For memory that the program itself is to address, where nothing can be staged. `owner` has made the target.
    pub fn require_link(&self, from: usize, owner: &Contact, caller: &mut dyn Caller) -> Result<()> {
        if Driver::gpu(from)?.uuid == self.uuid {
            return Ok(());
        }
        if crate::settings::is_peer_access_off()? {
            bail!(Transport, "GPU {from} cannot address the memory of {}, since IGNIS_P2P is off", self.uuid);
        }
        if outcome(from, &self.uuid) == Some(true) {
            return Ok(());
        }
        if let Some(id) = self.id {
            let (file, bytes) = crate::ipc::descriptor_server::request_descriptor(owner, id, caller)?;
            let map = || Imported::new(Context::primary(from)?, &[Export::Descriptor(file.as_fd())], bytes, &[from]);
            let works = match caller.once(map) {
                Err(Error::Device(_)) => false,
                // SAFETY: the mapping has just been made for that GPU.
                mapping => unsafe { self.test(from, Arc::new(Retired::new(mapping?)), TIMEOUT, caller)? },
            };
            if works {
                return Ok(());
            }
        }
        bail!(
            Transport,
            "GPU {from} cannot address the memory of {}: the two have no peer access, or it has failed a test",
            self.uuid
        )
    }
}

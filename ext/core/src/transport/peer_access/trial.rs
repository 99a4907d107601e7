//! Tests the links between the GPUs of several processes, before any is used.

use crate::control::{Group, Members};
use crate::peer_access::{self, RemoteTarget};
use crate::set::Set;
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::gpu::DeviceManager;

/// For each process, the processes that it can map, and that can map it. Its own bit says that its GPUs can map each other,
/// without which it maps no one. `advertised` is what this process expects of that, and `gpus` are its own, each once.
pub fn test_links(group: &mut Group, gpus: &[usize], advertised: Set, caller: &mut dyn Caller) -> Result<Vec<Set>> {
    let members = group.members.clone();
    let offered = if (advertised & members.others()).is_empty() { &[] } else { gpus };
    let own = caller.once(|| offered.iter().map(|&gpu| RemoteTarget::of(gpu)).collect::<Result<Vec<_>>>())?;
    let targets = group.gather("initialize!", &own, caller)?;
    let working = match test_own_links(&members, gpus, advertised, &targets, caller) {
        Err(Error::Timeout { message, ranks }) if ranks.is_empty() => {
            return Err(Error::Timeout { message, ranks: members.own_ranks().collect() });
        }
        outcome => outcome?,
    };
    let all = group.gather("initialize!", &working, caller)?;
    let both_ways = |process: usize| all[process].iter().filter(|&peer| all[peer].has(process)).collect();
    Ok((0..all.len()).map(both_ways).collect())
}

/// The processes of `advertised` that this one's GPUs reach. `targets` are those of each process.
fn test_own_links(
    members: &Members,
    gpus: &[usize],
    advertised: Set,
    targets: &[Vec<RemoteTarget>],
    caller: &mut dyn Caller,
) -> Result<Set> {
    let mut working = advertised & Set::of(members.me);
    if working.is_empty() {
        return Ok(working);
    }
    for (one, other) in DeviceManager::new(gpus).pairs().filter(|(one, other)| one < other) {
        if !peer_access::connect(one, other, members.timeout, caller)? {
            return Ok(Set::NONE);
        }
    }
    for process in (advertised & members.others()).iter() {
        if reaches(members, gpus, process, &targets[process], caller)? {
            working.insert(process);
        }
    }
    Ok(working)
}

fn reaches(
    members: &Members,
    gpus: &[usize],
    process: usize,
    targets: &[RemoteTarget],
    caller: &mut dyn Caller,
) -> Result<bool> {
    for target in targets {
        let Some(id) = target.id else { return Ok(false) };
        let mapping = match members.import(process, id, gpus, caller) {
            Err(Error::Device(_) | Error::Transport(_)) => return Ok(false),
            outcome => outcome?,
        };
        for &gpu in gpus {
            // SAFETY: the mapping has just been made for these GPUs.
            if !unsafe { target.test(gpu, mapping.clone(), members.timeout, caller)? } {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
